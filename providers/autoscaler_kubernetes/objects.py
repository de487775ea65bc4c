"""Reads the fields of pods and events."""

from datetime import datetime
from typing import Any

from autoscaler_kubernetes.passthrough import WORKER

Json = dict[str, Any]


def name_of(thing: Json) -> str:
    return str(thing["metadata"]["name"])


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def created_at(thing: Json) -> float:
    return seconds(thing["metadata"]["creationTimestamp"])


def last_seen_at(event: Json) -> float:
    return seconds(event["lastTimestamp"]) if event.get("lastTimestamp") else created_at(event)


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def is_deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def worker_state(pod: Json) -> Json:
    return next((one["state"] for one in pod["status"].get("containerStatuses", ()) if one["name"] == WORKER), {})


def is_starting(pod: Json) -> bool:
    """Return whether the pod's worker has yet to run, as far as the API knows."""
    # A sidecar that a webhook has added can keep the phase at Pending while the worker runs a task.
    has_run = worker_state(pod).keys() & {"running", "terminated"}
    return pod["status"].get("phase") == "Pending" and not (has_run or is_deleted(pod))


def condition(pod: Json, kind: str) -> Json:
    return next((one for one in pod["status"].get("conditions", ()) if one["type"] == kind), {})


def one_line(text: str, longest: int = 400) -> str:
    """Return text from the cluster or from a container, fit to stand inside a message."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:longest].rstrip(".")
