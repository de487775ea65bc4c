"""Whether another VM of the fleet has claimed a task. The task's own fields cannot tell, as a reset wipes them."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from autoscaler_node import runs
from autoscaler_node.api import Calls
from autoscaler_node.mailbox import exactly, project_name


class Rivals:
    """A VM lists a task in its mailbox before it looks here, so of two that claim one task, at least one waits."""

    def __init__(self, api: Calls, fleet: str, worker: str) -> None:
        self._api = api
        self._project_name = project_name(fleet)
        self._project: list[str] = []
        self._worker = worker

    def of(self, task: runs.Row) -> list[str]:
        """The other VMs that run this queued task, or are about to."""
        states = self._states_naming(task["id"]) if self._project else []
        if not states:
            # Our own mailbox names the task, so the project has been made anew, or has not been looked up yet.
            query = {"name": exactly(self._project_name), "only_fields": ["id"], "search_hidden": True}
            self._project = [row["id"] for row in self._api.call("projects.get_all", **query)["projects"]]
            states = self._states_naming(task["id"]) if self._project else []
        return [state["vm"] for state in states if state["worker"] != self._worker and _has_claimed(state, task)]

    def _states_naming(self, task: str) -> list[dict[str, Any]]:
        rows = self._api.call(
            "tasks.get_all",
            project=self._project,
            status=["created"],
            _any_={"fields": ["configuration.state.value"], "pattern": task},
            only_fields=["configuration.state"],
            search_hidden=True,
        )["tasks"]
        states = []
        for row in rows:
            # An item that somebody has edited into nonsense must not keep the task from starting.
            with contextlib.suppress(KeyError, ValueError):
                states.append(json.loads(row["configuration"]["state"]["value"]))
        return states


def _has_claimed(state: dict[str, Any], task: runs.Row) -> bool:
    if task["id"] not in (claim["id"] for claim in state.get("tasks", ())):
        return False
    if task["status_reason"] not in (runs.REQUEUED_REASON, runs.PUT_BACK_REASON):
        return True
    # The controller knew that no earlier run lived, though a lost or silent VM's mailbox may still list one.
    return bool(state.get("runs", {}).get(task["id"], {}).get("began", "") > task["status_changed"])
