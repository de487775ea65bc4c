"""Says what state a pod is in, and why, from the pod alone."""

import re
from dataclasses import replace

from autoscaler.provider import TAG_PREFIX, Instance, InstanceState
from autoscaler_kubernetes.manifests import IMAGE_NOTE, TYPE_NOTE
from autoscaler_kubernetes.objects import (
    Json,
    condition,
    created_at,
    is_deleted,
    name_of,
    node_of,
    one_line,
    seconds,
    worker_state,
)
from autoscaler_kubernetes.passthrough import WORKER

CONFIRM_WITHIN_S = 30
"""A kubelet confirms a deletion at most this long after the grace period."""
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "the pod was evicted from node {node}, as by `kubectl drain`",
    "PreemptionByScheduler": "the pod was preempted on node {node} by one of higher priority",
    "DeletionByTaintManager": "the pod was evicted by a taint on node {node}",
    "DeletionByPodGC": "the pod's node {node} is gone, or was declared out of service",
}
_NO_BASH = re.compile(r'"bash": executable file not found|executable file .bash. not found')
_OWN_LIMIT = re.compile(r"exceed(s|ed) (the|its) (total limit|limit|local ephemeral)")


def as_instance(pod: Json, now: float) -> Instance:
    notes, phase = pod["metadata"].get("annotations", {}), pod["status"].get("phase")
    phase = "Running" if phase == "Pending" and "running" in worker_state(pod) else phase
    instance = Instance(
        id=name_of(pod),
        state={"Pending": InstanceState.PENDING, "Running": InstanceState.RUNNING}.get(phase, InstanceState.UNKNOWN),
        tags={key: value for key, value in notes.items() if key.startswith(TAG_PREFIX)},
        type=notes.get(TYPE_NOTE, ""),
        image=notes.get(IMAGE_NOTE),
        created_at=created_at(pod),
    )
    # A sidecar that a webhook has added can keep the phase at Running.
    if phase in ("Succeeded", "Failed") or _ending(pod):
        instance = _ended(replace(instance, state=InstanceState.STOPPED), pod)
    elif is_deleted(pod):
        disruption = _disruption(pod)
        reason = "; ".join(filter(None, (disruption or "the pod was deleted", _silence(pod, now))))
        instance = replace(instance, reason=reason, reclaimed=True if disruption else None)
    elif not node_of(pod):
        instance = replace(instance, reason=why_unscheduled(pod))
    else:
        instance = replace(instance, reason=_silence(pod, now))
    return replace(instance, state=InstanceState.TERMINATING) if is_deleted(pod) else instance


def why_unscheduled(pod: Json) -> str | None:
    message = re.split(" preemption:| no new claims to deallocate", condition(pod, "PodScheduled").get("message", ""))[
        0
    ]
    return f"no node takes the pod: {one_line(message)}" if message else None


def why_unrunnable(image: str | None, message: str) -> str | None:
    """Return the fault, if the runtime's message shows that the image can never run the boot script."""
    if _NO_BASH.search(message):
        return f"the image {image} has no bash; a worker needs bash, git and Python 3.9 or later"
    if "exec format error" in message:
        return f"the image {image} was built for another CPU architecture than the node's"
    return None


def _ending(pod: Json) -> Json:
    return dict(worker_state(pod).get("terminated", {}))


def _ended(instance: Instance, pod: Json) -> Instance:
    status, ending, node = pod["status"], _ending(pod), node_of(pod)
    said = one_line(status.get("message") or status.get("reason", ""))
    if _OWN_LIMIT.search(said):
        return replace(instance, reason=f"the pod was evicted for passing its own limit: {said}", reclaimed=False)
    if disruption := _disruption(pod):
        return replace(instance, reason=disruption, reclaimed=True)
    # A runtime can also give this reason to a container that outlived the kill of one of its processes.
    if ending.get("reason") == "OOMKilled" and ending["exitCode"]:
        worker = next(one for one in pod["spec"]["containers"] if one["name"] == WORKER)
        limit = worker["resources"].get("limits", {}).get("memory")
        reason = f"the pod ran out of memory, and was killed; its limit is {limit}, which options.memory sets"
        return replace(instance, reason=reason, out_of_memory=True, reclaimed=False)
    if status.get("reason"):
        return replace(instance, reason=f"node {node} ended or refused the pod: {said}", reclaimed=True)
    if ending.get("reason") in ("ContainerStatusUnknown", "Unknown"):
        return replace(instance, reason=f"node {node} lost the pod's container, as in a restart", reclaimed=True)
    if is_deleted(pod) and not ending.get("exitCode"):
        return replace(instance, reason="the pod was deleted")
    reason = why_unrunnable(instance.image, _last_line(ending)) or _exit(pod)
    return replace(instance, reason=reason, reclaimed=False)


def _exit(pod: Json) -> str:
    endings = [("container", _ending(pod))] + [
        (f"init container {one['name']}", one["state"].get("terminated", {}))
        for one in pod["status"].get("initContainerStatuses", ())
        if one["state"].get("terminated", {}).get("exitCode")
    ]
    for which, ending in endings:
        if ending:
            last_line = _last_line(ending)
            return f"the pod's {which} exited with status {ending['exitCode']}" + f": {last_line}" * bool(last_line)
    return "the pod has ended"


def _last_line(ending: Json) -> str:
    return one_line(ending.get("message", "").strip().rpartition("\n")[2])


def _disruption(pod: Json) -> str | None:
    """The condition is set before an eviction that may yet fail, so ask only of a pod that is deleted or has ended."""
    target = condition(pod, "DisruptionTarget")
    if target.get("status") != "True":
        return None
    if known := _DISRUPTIONS.get(target.get("reason", "")):
        return known.format(node=node_of(pod))
    return f"the pod was evicted from node {node_of(pod)}: {one_line(target.get('message', ''))}"


def _silence(pod: Json, now: float) -> str | None:
    """A kubelet sets both conditions. The control plane clears only Ready, and only for a node that is not ready."""
    ready, node = condition(pod, "Ready"), node_of(pod)
    is_marked = ready.get("status") == "False" and condition(pod, "ContainersReady").get("status") == "True"
    if is_marked and ready.get("reason") != "ReadinessGatesNotReady":
        return f"node {node} does not answer or is not ready; the pod may still be running there"
    if node and is_deleted(pod) and now > seconds(pod["metadata"]["deletionTimestamp"]) + CONFIRM_WITHIN_S:
        return f"node {node} has not confirmed its end; the pod may still be running there"
    return None
