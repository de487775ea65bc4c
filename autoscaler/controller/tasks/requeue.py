"""Decides what becomes of a task that has lost its VM: it goes back to its queue, or it is ended with the reason."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from autoscaler.clearml.queues import read_queues, tasks_run_by_others
from autoscaler.clearml.session import ClearMLError, Refused, Server, get_all
from autoscaler.clearml.tasks import InterruptedTask, end_task, interrupted_tasks, requeue
from autoscaler.config.checks.queue_names import is_queue_id
from autoscaler.config.models import Pool
from autoscaler.controller.state.fleet import FleetState
from autoscaler.controller.tasks.loss_notices import LossNotices, cloud_says, describe_loss
from autoscaler.model.catalog import currency_of
from autoscaler.model.states import Reason
from autoscaler.model.vm import Vm
from autoscaler.text.plurals import counted
from autoscaler_node.supervisor.task_console import money
from autoscaler_node.supervisor.tasks import SERVICE_SLOT

LOOK_BACK_S = 14 * 24 * 3600
"""A requeue that was cut short is finished if a controller comes back within this time."""
UNCLEAR_PAUSE_S = 60
"""An enqueue that got no answer may still be on its way, and a second one could run the task twice."""
NEVER_REQUEUED = {
    "controller": "a pipeline is never requeued, as it would start its steps again",
    "optimizer": "an optimizer is never requeued, as it would start its trials again",
}
"""Why a task of each of these types is never requeued, in any pool."""
RESTART_TAG = "autoscaler-restart"
"""In a services pool, only a task with this tag is requeued."""
STABLE_AFTER_S = 3600
"""Once a service has run for this long, its earlier losses no longer count, as it may live through dozens."""


class Requeuer:
    """Settles tasks. ClearML calls are slow, so it reads a VM again after them before it judges the VM's tasks."""

    def __init__(self, fleet: FleetState, server: Server) -> None:
        self._fleet = fleet
        self._server = server
        self.notices = LossNotices(server, fleet.clock)

    def settle(self, vms: list[Vm]) -> None:
        """Settle the tasks of VMs that run nothing any more. They are found by worker, as a report may be lost."""
        fleet = self._fleet
        if not vms or fleet.clock() < fleet.requeues.allowed_from:
            return
        tasks = self.interrupted_tasks(map(fleet.vms.latest, vms))
        launch_by_id = {vm.id: vm.launch for vm in fleet.vms.living() if not vm.is_restartable}
        for vm in vms:
            # A cloud may have given its id to a new VM.
            if launch_by_id.get(vm.id, vm.launch) == vm.launch:
                own = self._ran_on(vm, tasks)
                for task in own:
                    if _may_have_died_with(fleet.vms.latest(vm), task):
                        self.settle_task(task, vm)
                listed = [vm.report.worker, *(task.worker for task in vm.report.tasks)] if vm.report else []
                self.notices.unlist({*listed, *(task.worker for task in own)})
            fleet.vms.note_tasks_settled(vm.key)

    def take_back(self, vms: list[Vm]) -> None:
        """Settle the tasks that these VMs have ended and handed back. Their other tasks may run on for weeks."""
        if not vms or self._fleet.clock() < self._fleet.requeues.allowed_from:
            return
        handed_back = [(vm, vm.report.handed_back) for vm in vms if vm.report]
        tasks = self.interrupted_tasks(vms)
        for vm, ids in handed_back:
            for task in self._ran_on(vm, tasks):
                if task.id in ids:
                    self.settle_task(task, vm)
                    self.notices.unlist([task.worker])
            self._fleet.vms.note_taken_back(vm.key, ids)

    def interrupted_tasks(self, vms: Iterable[Vm] = ()) -> list[InterruptedTask]:
        # If two VMs report one task, the later run is the one that its status can be about.
        told = sorted(((task, run) for vm in vms for task, run in vm.runs.items()), key=lambda pair: pair[1].began)
        known = dict(told)
        return interrupted_tasks(self._server, stopped_since=self._server.now() - LOOK_BACK_S, known=known)

    def settle_task(self, task: InterruptedTask, vm: Vm) -> None:
        """Requeue or end a task whose run is known to be dead."""
        fleet, vm = self._fleet, self._fleet.vms.latest(vm)
        pool, run = fleet.pools.rules_for(vm), vm.runs.get(task.id)
        # A restored server brings back old runs of tasks that have since moved to another VM.
        if any(other.key != vm.key and _runs_later(other, task) for other in fleet.vms.living()):
            return
        # After a reset, a VM's old agent may name itself the last worker of a run that somebody else has started.
        may_be_new_run = task.status == "in_progress" and run and run.started != task.started
        if may_be_new_run and task.id in tasks_run_by_others(self._server, f"{fleet.config.fleet}:"):
            fleet.requeues.seek_stranded()
            return
        task = _with_this_attempt(task, vm)
        is_service = _is_service(task, pool)
        losses = task.earlier.since_stable if is_service else task.requeue_number
        what = f"its VM {vm.id} {task.fate}"
        silenced = _was_removed_for_silence(vm) and bool(vm.report and len(vm.report.tasks) == 1)
        if vm.drain and vm.drain.reason == Reason.FORCED:
            self._end(task, vm, "stopped", f"its VM {vm.id} was removed by `autoscaler down --force`")
        elif task.stopped_by_user or (run and run.aborted):
            self._end(task, vm, "stopped", f"its user stopped it, and {what}")
        elif vm.ran_out_of_memory and not (task.never_began or _was_taken_away(vm)):
            reason = f"its VM {vm.id} was killed because it ran out of memory. Use less memory, or a larger machine"
            self._end(task, vm, "failed", reason, Reason.OUT_OF_MEMORY)
        elif not task.never_began and (never := _why_never_requeued(task, is_service=is_service)):
            self._end(task, vm, "failed", f"{what}, and {never}")
        elif not task.never_began and losses > pool.max_requeues:
            self._end(task, vm, "failed", f"{what}, and max_requeues is {pool.max_requeues}")
        elif silenced and task.silenced_its_last_vm and not (is_service and task.ran_s >= STABLE_AFTER_S):
            reason = f"its VM {vm.id} fell silent under it, as did the one before: the task may be freezing its machine"
            self._end(task, vm, "failed", reason)
        elif not (queue := self._queue_for(task, vm, pool)):
            self._end(task, vm, "failed", f"{what}, and its queue no longer exists")
        else:
            try:
                requeue(self._server, task, queue, silenced_its_vm=silenced)
            except Refused as refusal:
                if queue != self._queue_for(task, vm, pool):
                    raise
                self._end(task, vm, "failed", f"{what}, and it could not be requeued: {refusal}")
            except ClearMLError:
                fleet.requeues.hold_for(UNCLEAR_PAUSE_S)
                fleet.requeues.seek_stranded()
                raise
            else:
                count = "it never began" if task.never_began else f"{losses} of {pool.max_requeues}"
                place = "end" if task.may_block_its_queue else "front"
                message = f"task {task.id} is back at the {place} of its queue ({count})"
                loss = describe_loss(task, vm, was_silent=_was_removed_for_silence(vm))
                code = _clouds_doing(vm)
                fleet.events.emit("task-requeued", f"{message}: {loss}" if code else message, vm=vm, code=code)
                limit = "" if task.never_began else f" (requeue {losses} of at most {pool.max_requeues})"
                self.notices.tell(task, f"{loss} The task is back at the {place} of its queue{limit}.")

    def _ran_on(self, vm: Vm, tasks: list[InterruptedTask]) -> list[InterruptedTask]:
        worker = f"{self._fleet.config.fleet}:{vm.pool}:{vm.id}:"
        return [task for task in tasks if f"{task.worker}:".startswith(worker)]

    def _queue_for(self, task: InterruptedTask, vm: Vm, pool: Pool) -> str | None:
        """Return the id of the queue that now stands for the one from which the task was taken."""
        fleet = self._fleet
        name = _queue_name(task, vm) or fleet.queues.former.get(task.queue or "", "")
        if not any(queue.name == name for served in fleet.config.pools.values() for queue in served.queues):
            if task.queue and get_all(self._server, "queues", id=[task.queue], only_fields=["id"]):
                return task.queue
            if name:
                made_again = read_queues(self._server, [name], 1, fleet.queues.last_ids).get(name)
                return made_again.id if made_again else None
            if not pool.queues:
                return None
            # The widest queue has room for the task, whichever queue it came from.
            name = max(pool.queues, key=lambda queue: queue.slots_per_task).name
        if queue := read_queues(self._server, [name], 1, fleet.queues.ids).get(name):
            return queue.id
        if is_queue_id(name):
            return None
        raise ClearMLError(f"task {task.id} is requeued once queue {name} has been made again")

    def _total_cost(self, task: InterruptedTask, vm: Vm) -> str:
        fleet = self._fleet
        if task.never_began or not task.earlier.cost:
            return ""
        cost = money(task.earlier.cost, currency_of(vm, fleet.pools.name_of(vm), fleet.catalog, fleet.config))
        return f" The estimated cost of its {counted(task.earlier.attempts, 'attempt')} is {cost}."

    def _end(self, task: InterruptedTask, vm: Vm, status: str, reason: str, code: Reason | None = None) -> None:
        if ended := end_task(self._server, task, status, reason):
            message = f"task {task.id} is marked {ended}: {reason}"
            self._fleet.events.emit("task-lost", message, vm=vm, code=code or _clouds_doing(vm), warn=True)
            self.notices.tell(
                task, f"this task is marked {ended}: {reason}.{cloud_says(vm)}{self._total_cost(task, vm)}"
            )


def _with_this_attempt(task: InterruptedTask, vm: Vm) -> InterruptedTask:
    """Add the interrupted run to the task's earlier attempts, with its share of the VM's price."""
    if task.never_began:
        return task
    run, report = vm.runs.get(task.id), vm.report
    slots = 1 if vm.slots == 1 else run and report and (report.queues or {}).get(run.queue)
    cost = vm.price_per_hour * task.ran_s / 3600 * slots / vm.slots if vm.price_per_hour is not None and slots else None
    was_stable = task.ran_s >= STABLE_AFTER_S
    return replace(task, earlier=task.earlier.including(task.requeue_number, cost, was_stable=was_stable))


def _may_have_died_with(vm: Vm, task: InterruptedTask) -> bool:
    report = vm.report
    if report and (task.id in vm.runs or task.id in report.handed_back or any(t.id == task.id for t in report.tasks)):
        return True
    if report and report.runs is None:
        # The watchdog may have stopped it days before the VM was lost.
        return not task.timed_out
    if not report or vm.report_in_doubt:
        return True
    # The VM would have listed the run, unless its agent was still reporting after the last state that was read.
    return datetime.fromisoformat(task.reported).timestamp() >= vm.reported_at


def _runs_later(vm: Vm, task: InterruptedTask) -> bool:
    if task.id in vm.live_runs:
        return vm.runs[task.id].began > task.changed
    return task.id in vm.inherited_runs


def _was_taken_away(vm: Vm) -> bool:
    return bool(vm.reclaimed or (vm.report and vm.report.preempted))


def _clouds_doing(vm: Vm) -> Reason | None:
    """Return the code of a task's event, if the cloud has ended its VM or knows why it ended."""
    return Reason.PREEMPTED if _was_taken_away(vm) else Reason.ENDED_BY_CLOUD if vm.cloud_reason else None


def _was_removed_for_silence(vm: Vm) -> bool:
    """While its cloud cannot be listed, a VM that was preempted looks silent too."""
    is_removed = vm.terminate_sent_at is not None or (vm.drain and vm.drain.reason == Reason.SILENT)
    return bool(is_removed) and vm.is_quiet(vm.listed_running_at)


def _queue_name(task: InterruptedTask, vm: Vm) -> str:
    """Return the config's name for the task's queue, or an empty string if the VM has not reported it."""
    if run := vm.runs.get(task.id):
        return run.queue
    running = zip(vm.report.tasks, vm.report.running, strict=False) if vm.report else ()
    return next((one.queue for claim, one in running if claim.id == task.id), "")


def _is_service(task: InterruptedTask, pool: Pool) -> bool:
    # Once a pool has left the config, only its workers' names show that it was a services pool.
    return pool.services or (not pool.queues and task.worker.rpartition(":")[2].startswith(SERVICE_SLOT))


def _why_never_requeued(task: InterruptedTask, *, is_service: bool) -> str | None:
    if is_service and RESTART_TAG not in task.tags and task.type not in NEVER_REQUEUED:
        return f"the tasks of a services pool are never requeued, unless they have the tag {RESTART_TAG}"
    return NEVER_REQUEUED.get(task.type)
