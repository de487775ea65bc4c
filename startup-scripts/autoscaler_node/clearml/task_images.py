"""Looks up the container images that queued tasks name. The controller and the supervisor must agree on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from autoscaler_node.clearml.api import Calls
from autoscaler_node.escaping import escaped

LOOK_AHEAD = 500
"""In a pool with pods, only this many tasks of a queue can start. That is also the most rows in one answer."""
NO_IMAGE = ""
LONGEST_NAME = 600

Entry = tuple[str, str]
"""An entry of a queue is a task's id and the time at which it was added."""


def image_of(task: Mapping[str, Any]) -> str:
    """Return the image that a task names. Like the agent, this takes any further words for Docker's arguments."""
    words = ((task.get("container") or {}).get("image") or "").split()
    # Messages quote the name. One that this changes is not valid either way.
    return escaped(words[0][:LONGEST_NAME]) if words else NO_IMAGE


class TaskImages:
    """Asks once for each entry. A task that is edited has to be enqueued again, which makes a new entry."""

    def __init__(self, api: Calls) -> None:
        self._api = api
        self._known: dict[str, dict[Entry, str]] = {}

    def of(self, queue: str, entries: Sequence[Entry]) -> list[str]:
        """Return the image of each of the queue's first entries."""
        entries, known = entries[:LOOK_AHEAD], self._known.get(queue, {})
        read = {}
        if new := [entry[0] for entry in entries if entry not in known]:
            rows = self._api.call("tasks.get_all", id=new, only_fields=["id", "container"], search_hidden=True)["tasks"]
            read = {row["id"]: image_of(row) for row in rows}
        self._known[queue] = {entry: known.get(entry, read.get(entry[0], NO_IMAGE)) for entry in entries}
        return [self._known[queue][entry] for entry in entries]
