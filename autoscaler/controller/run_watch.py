"""Keeps the status of running tasks true where their VMs may be unable to: in a silence, and after a restore."""

from autoscaler.clearml.messages import Run
from autoscaler.clearml.session import Server, suppress_refusal
from autoscaler.clearml.tasks import read_tasks
from autoscaler.controller.fleet import Fleet
from autoscaler.planning.vm import Vm
from autoscaler_node import runs
from autoscaler_node.api import UNKNOWN_TASK, WRONG_STATUS
from autoscaler_node.tasks import reclaim

LOOK_EVERY_S = 60
PING_EVERY_S = 900
"""The server's watchdog stops a task after two hours with no sign of life, and its agent later kills it for that."""


class RunWatch:
    def __init__(self, fleet: Fleet, server: Server) -> None:
        self._fleet = fleet
        self._server = server
        self._look_at = fleet.clock()
        self._pinged_at: dict[str, float] = {}
        self._seen_queued: set[tuple[str, str]] = set()
        """Running tasks that stand in a queue, each with when it was added, once they have been looked at."""

    def step(self) -> None:
        self._reclaim_queued()
        if self._fleet.clock() >= self._look_at:
            self._look_after_silent_vms()
            self._look_at = self._fleet.clock() + LOOK_EVERY_S

    def _reclaim_queued(self) -> None:
        fleet = self._fleet
        with fleet.lock:
            added = {
                task: at for queue in fleet.queues.values() for task, at in zip(queue.tasks, queue.added, strict=True)
            }
            running = {task: vm for vm in (fleet.living() if added else ()) for task in vm.live_runs if task in added}
            # One that was enqueued before its run began has only just been popped, or has come back from a backup.
            older = {(task, added[task]) for task, vm in running.items() if added[task] < vm.runs[task].began}
            new = {task: _run_on(running[task], task) for task, _ in older - self._seen_queued}
        for row in read_tasks(self._server, new):
            vm, worker, run = new[row["id"]]
            if runs.predates(row, run.started, run.began):
                reclaim(self._server, row["id"], worker)
                message = f"task {row['id']} runs on {vm.id}, and is taken out of the queue that a backup brought back"
                fleet.event("task-reclaimed", message, vm=vm, warn=True)
        self._seen_queued = older

    def _look_after_silent_vms(self) -> None:
        fleet, now = self._fleet, self._fleet.clock()
        with fleet.lock:
            silent = [(vm, vm.report) for vm in fleet.living() if vm.report and fleet.has_gone_quiet(vm)]
            claimed = {task.id: _run_on(vm, task.id) for vm, report in silent for task in report.tasks}
        self._pinged_at = {task: at for task, at in self._pinged_at.items() if task in claimed}
        for row in read_tasks(self._server, claimed):
            task, (vm, worker, run) = row["id"], claimed[row["id"]]
            if row["status"] != "in_progress" or not runs.is_run_of(row, worker, run.started):
                continue
            if run.aborted or runs.is_aborted(row):
                # An abort is only a message, which the watchdog would write over. An agent that lives obeys this too.
                with suppress_refusal(UNKNOWN_TASK, WRONG_STATUS):
                    reason = f"it was aborted while its VM {vm.id} was silent"
                    self._server.call("tasks.stopped", task=task, status_reason=reason, status_message=reason)
            elif now >= self._pinged_at.get(task, now - PING_EVERY_S) + PING_EVERY_S:
                self._server.call("tasks.ping", task=task)
                self._pinged_at[task] = now


def _run_on(vm: Vm, task: str) -> tuple[Vm, str, Run]:
    """With its worker."""
    assert vm.report
    return vm, next(one.worker for one in vm.report.tasks if one.id == task), vm.runs.get(task, Run())
