"""Keeps each running task's status on the server true to the run on this VM."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from autoscaler_node import runs
from autoscaler_node.journal import Claim
from autoscaler_node.tasks import Tasks

LOOK_EVERY_S = 10
# Where our mends do not reach them, the agent and the SDK wipe out an abort as they start.
EAGER_LOOK_S = 1
EAGER_FOR_S = 120

log = logging.getLogger("supervisor")


class RunWatch:
    def __init__(self, tasks: Tasks, clock: Callable[[], float]) -> None:
        self._tasks = tasks
        self._clock = clock
        self.look_at = -math.inf

    def look_soon(self) -> None:
        self.look_at = self._clock() + EAGER_LOOK_S

    def look(self, claims: list[Claim]) -> None:
        """Notes on each claim what it finds. Call it at `look_at`."""
        now, tasks, pause = self._clock(), self._tasks.statuses(claims), LOOK_EVERY_S
        for claim in claims:
            task = tasks.get(claim.task, {})
            if runs.predates(task, claim.started, claim.began):
                log.warning("the server has forgotten that task %s runs here; it is marked as running", claim.task)
                self._tasks.reclaim(claim)
            elif runs.is_run_of(task, claim.worker, claim.started):
                self._follow(claim, task)
                if task["status_reason"].startswith(runs.TAKEN_REASON) and now - claim.popped_at < EAGER_FOR_S:
                    pause = EAGER_LOOK_S
            elif runs.is_superseded(task, claim.worker, claim.began):
                log.warning("task %s has been started again by %s", claim.task, task.get("last_worker"))
                claim.superseded = True
        self.look_at = now + pause

    def _follow(self, claim: Claim, task: runs.Row) -> None:
        claim.note(task)
        if claim.aborted and task["status"] == "in_progress" and not runs.is_aborted(task):
            log.info("the abort of task %s was wiped out, and is sent again", claim.task)
            self._tasks.abort(claim)
