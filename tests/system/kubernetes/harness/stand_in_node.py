"""A node that tells the API server what a kubelet would, and runs nothing."""

import threading
import uuid
from datetime import UTC, datetime

import requests

from tests.system.harness.waiting import wait_for
from tests.system.kubernetes.harness.control_plane import pod_path

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
POLL_S = 0.2
ENDED = "Succeeded", "Failed"


class StandInNode:
    """Takes pods while its `with` block runs, and is then removed with them.

    It reports each new pod as running, unless `starts_pods` is false, and confirms each deletion, unless
    `confirms_deletions` is false. A test may change both at any time.
    """

    def __init__(self, cluster, labels=None, *, gpus=0, cpu="64", memory="512Gi", pods=110, taints=()):
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.starts_pods = self.confirms_deletions = True
        self._cluster = cluster
        self._path = f"/api/v1/nodes/{self.name}"
        self._labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"} | (labels or {})
        self._taints = list(taints)
        self._capacity = {"cpu": cpu, "memory": memory, "pods": str(pods), "ephemeral-storage": "1Ti"}
        self._capacity |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
        self._silent = threading.Event()

    def __enter__(self):
        node = {"metadata": {"name": self.name, "labels": self._labels}, "spec": {"taints": self._taints}}
        self._cluster.call("POST", "/api/v1/nodes", node)
        # If the control plane first sees the lease with no time, it takes no later time for a renewal.
        lease = {"holderIdentity": self.name, "renewTime": _now("microseconds")}
        self._cluster.call("POST", LEASES, {"metadata": {"name": self.name}, "spec": lease})
        self.revive()
        return self

    def __exit__(self, *_):
        self.die()
        self._cluster.remove_node(self.name)

    def die(self):
        """The node falls silent. The control plane notices after NODE_GRACE_S: see `wait_until_unreachable`."""
        self._silent.set()
        self._thread.join()

    def wait_until_unreachable(self):
        wait_for(lambda: "node.kubernetes.io/unreachable" in self._taint_keys(), f"{self.name} to count as dead")

    def revive(self):
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": _now()}
        status = {"capacity": self._capacity, "allocatable": self._capacity, "conditions": [ready]}
        self._cluster.call("PATCH", f"{self._path}/status", {"status": status})
        self._silent.clear()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        own = {taint["key"] for taint in self._taints}
        wait_for(lambda: self._taint_keys() == own, f"{self.name} to take pods")

    def remove(self):
        """As `kubectl delete node` does. The control plane collects the node's pods about a minute later."""
        self._cluster.request("DELETE", self._path)

    def pods(self):
        return self._cluster.pods_on(self.name)

    def end_container(self, name, exit_code, reason="Error", message=""):
        """An out-of-memory kill is (137, "OOMKilled"), and a clean exit (0, "Completed")."""
        self._end_container(self._pod(name), exit_code, reason, message)

    def keep_waiting(self, name, reason, message=""):
        """Such as "ImagePullBackOff". Set `starts_pods` to false before the pod is created."""
        self._report(self._pod(name), "Pending", {"waiting": {"reason": reason, "message": message}})

    def _pod(self, name):
        def find():
            return next((pod for pod in self.pods() if pod["metadata"]["name"] == name), None)

        return wait_for(find, f"{name} to be scheduled on {self.name}")

    def _taint_keys(self):
        return self._cluster.taint_keys(self.name)

    def _run(self):
        while not self._silent.wait(POLL_S):
            self._cluster.call("PATCH", f"{LEASES}/{self.name}", {"spec": {"renewTime": _now("microseconds")}})
            for pod in self.pods():
                try:
                    self._sync(pod)
                except requests.HTTPError as error:
                    # The pod has gone or changed since it was listed.
                    if error.response.status_code not in (404, 409):
                        raise

    def _sync(self, pod):
        if "deletionTimestamp" in pod["metadata"]:
            if self.confirms_deletions:
                if pod["status"]["phase"] not in ENDED:
                    self._end_container(pod, 0, "Completed", "")
                self._confirm_deletion(pod)
        elif self.starts_pods and pod["status"]["phase"] == "Pending" and "containerStatuses" not in pod["status"]:
            unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            self._report(pod, "Running", {"running": {"startedAt": _now()}}, unchanged)

    def _end_container(self, pod, exit_code, reason, message):
        ended = {"exitCode": exit_code, "reason": reason, "message": message, "finishedAt": _now()}
        self._report(pod, "Failed" if exit_code else "Succeeded", {"terminated": ended})

    def _report(self, pod, phase, state, metadata=None):
        ready = phase == "Running"
        containers = [
            {"name": each["name"], "image": each["image"], "imageID": "", "restartCount": 0, "ready": ready}
            | {"state": state}
            for each in pod["spec"]["containers"]
        ]
        status = {"phase": phase, "startTime": pod["status"].get("startTime", _now()), "containerStatuses": containers}
        status["conditions"] = [{"type": kind, "status": str(ready)} for kind in ("Ready", "ContainersReady")]
        self._cluster.call("PATCH", f"{pod_path(pod)}/status", {"metadata": metadata or {}, "status": status})

    def _confirm_deletion(self, pod):
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        self._cluster.request("DELETE", pod_path(pod), options)


def _now(precision="seconds"):
    return datetime.now(UTC).isoformat(timespec=precision)
