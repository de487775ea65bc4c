"""A node with a real kubelet and containerd, in a guest. It runs pods, but enforces none of their limits."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

from tests.system.harness import host
from tests.system.harness.guest import Guest
from tests.system.harness.machine import Machine
from tests.system.harness.names import CLOUD_RESOLVER
from tests.system.harness.servers import serve_folder
from tests.system.harness.waiting import wait_for
from tests.system.kubernetes.harness import images
from tests.system.kubernetes.harness.control_plane import NODE_GRACE_S, PORT

# Reserved for documentation, like the guests' own subnet.
POD_SUBNET = "198.51.100.0/24"
LABELS = {"kubelet": "real"}
"""A node selector for this node."""
VOLUME = "/srv/volume"

CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
registry.config_path = "/etc/containerd/hosts"
cni.bin_dir = "/opt/layers/cni"
"""
CNI = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": POD_SUBNET, "routes": [{"dst": "0.0.0.0/0"}]}}
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "clusterDNS": [CLOUD_RESOLVER],
    "clusterDomain": "cluster.local",
    "nodeLeaseDurationSeconds": NODE_GRACE_S // 3,
    # A changed ConfigMap reaches its volumes this often. The default is a minute.
    "syncFrequency": "3s",
}
# The kubelet exits unless it can set these three, or finds them set. They belong to the machine that runs the tests,
# and are read-only in a guest, so plain files cover them there.
USER_DATA = f"""#!/bin/bash
set -e
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
    file=$(mktemp)
    echo "${{setting#*=}}" >"$file"
    mount --bind "$file" "/proc/sys/${{setting%=*}}"
done
ln -s null /dev/kmsg
systemctl start containerd
systemd-run --unit=kubelet /opt/programs/kubelet --config=/etc/kubelet.json --kubeconfig=/etc/kubeconfig \\
    --node-labels={",".join(map("=".join, LABELS.items()))}
"""


@dataclass(frozen=True, kw_only=True)
class _Node(Machine):
    mounts: dict

    def nspawn_options(self):
        # containerd's overlays cannot lie on the guest's own, and runc makes calls that nspawn filters by default.
        options = ["--tmpfs=/var/lib/containerd", "--tmpfs=/var/lib/kubelet", "--system-call-filter=keyctl bpf"]
        return options + [f"--bind-ro={source}:{target}" for target, source in self.mounts.items()]


class Kubelet:
    """Takes pods while its `with` block runs, and is then removed with them. It has the images of `images.LAYERS`.

    Its pods reach the bridge's address, and ask `serve_names`. `packages_url` has clearml-agent and TASK_REQUIREMENT.
    """

    def __init__(self, cluster, image, layers, folder):
        self._cluster, self._image, self._layers, self._folder = cluster, image, layers, folder

    def __enter__(self):
        cluster, network = self._cluster, self._cluster.network
        with ExitStack() as cleanup:
            self.packages_url = cleanup.enter_context(serve_folder(network.address, self._image.served))
            self.guest = self._new_guest()
            self.name = self.guest.name
            cleanup.callback(cluster.remove_node, self.name)
            cleanup.enter_context(self.guest)
            host.run("ip", "route", "replace", POD_SUBNET, "via", self.guest.address)
            self.guest.wait_for_user_data()
            self.load_images(images.standard_images(self._layers))
            wait_for(lambda: cluster.taint_keys(self.name) == set(), "the kubelet to take pods", 120)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def load_images(self, described):
        """As `images.write_archive` takes them."""
        archive = self._folder / "images/archive.tar"
        images.write_archive(archive, described)
        self._ctr("images", "import", "/opt/images/archive.tar")
        archive.unlink()

    def add_volume(self):
        """An empty PersistentVolume of root's, for the next claim that names no class."""
        self.guest.run("mkdir", "--mode=755", VOLUME)
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [self.name]}]}
        spec = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": VOLUME}}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [here]}}
        self._cluster.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": self.name}, "spec": spec})

    def execute(self, namespace, pod, *command):
        """As `kubectl exec` does."""
        return self._ctr("tasks", "exec", "--exec-id=test", self._container(namespace, pod), *command)

    def kill(self, namespace, pod):
        """Every process of the pod ends at once, as in an out-of-memory kill."""
        self._ctr("tasks", "kill", "--signal=SIGKILL", self._container(namespace, pod))

    def _new_guest(self):
        cluster, network, url = self._cluster, self._cluster.network, self.packages_url
        kubeconfig = cluster.write_kubeconfig("kubelet", cluster.token, f"https://{network.address}:{PORT}")
        files = {
            "etc/containerd/config.toml": CONTAINERD,
            f"etc/containerd/hosts/{images.REGISTRY}/hosts.toml": f'server = "{url}"\n[host."{url}"]\n',
            "etc/cni/net.d/pods.conflist": json.dumps(CNI),
            "etc/kubelet.json": json.dumps(KUBELET),
            "etc/kubeconfig": kubeconfig.read_text(),
        }
        (self._folder / "images").mkdir()
        mounts = {
            "/opt/programs": cluster.programs,
            "/opt/layers": self._layers,
            "/opt/images": self._folder / "images",
        }
        return Guest(self._image, network, self._folder, user_data=USER_DATA, machine=_Node(mounts=mounts), files=files)

    def _container(self, namespace, pod):
        def find():
            status = self._cluster.call("GET", f"/api/v1/namespaces/{namespace}/pods/{pod}")["status"]
            return status.get("containerStatuses", [{}])[0].get("containerID")

        return wait_for(find, f"the container of {pod}").removeprefix("containerd://")

    def _ctr(self, *arguments):
        return self.guest.run("ctr", "--namespace=k8s.io", *arguments, timeout_s=180)
