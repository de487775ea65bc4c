"""Applies what VMs have written in their mailboxes."""

import operator
from dataclasses import dataclass

from autoscaler.clearml.fleet_record import VmReport
from autoscaler.clearml.messages import NodeStatus, Waited
from autoscaler.controller.state.backoff import BackoffTable
from autoscaler.controller.state.context import Context
from autoscaler.controller.state.events import EventLog
from autoscaler.controller.state.meter import Meter
from autoscaler.controller.state.queues import Queues
from autoscaler.controller.state.requeues import RequeueTimers
from autoscaler.controller.state.timers import Timers
from autoscaler.controller.state.vm_table import BEFORE_ADMISSION, VmTable
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import MISSED_BEAT_S, Admission, Vm

PROVES_FIT_S = 300
"""A task that has run for this long shows that its VM can start tasks."""


@dataclass(frozen=True)
class Reports:
    """Reconciles VMs with their mailboxes. Its caller holds the lock."""

    context: Context
    vms: VmTable
    events: EventLog
    backoff: BackoffTable
    meter: Meter
    queues: Queues
    requeues: RequeueTimers
    timers: Timers

    def apply(self, report: VmReport, server_now: float) -> None:
        vms, status, control = self.vms, report.status, report.control
        vm = vms.by_key.get((status.launch, status.vm)) or vms.add(
            Vm(
                launch=status.launch,
                id=status.vm,
                cloud=status.cloud,
                pool=status.pool,
                created_at=self.context.clock(),
            ),
            "found by its mailbox",
        )
        before = vm
        waited = self.timers.inherited(vm)
        in_doubt = not vm.report and _may_be_from_backup(vm, report, server_now, waited)
        # The mailbox also holds the orders of earlier controllers.
        has_later_drain = control.drain and (not vm.drain or control.drain.number > vm.drain.number)
        vm = vms.update(
            vm,
            mailbox=report.mailbox,
            mail_changed_at=report.changed_at,
            drain=control.drain if has_later_drain else vm.drain,
            pause=vm.pause or control.pause,
            spared=vm.spared or (control.spared and not vm.report),
            held_at=vm.held_at or control.held_at,
        )

        # A phase that this release does not know counts as admitted.
        admitted = control.admit or status.admitted or status.phase not in BEFORE_ADMISSION
        if vm.admission is Admission.UNKNOWN or (admitted and vm.admission is Admission.NO):
            vm = vms.save(vm, admission=Admission.YES if admitted else Admission.NO)
        is_new = status is not vm.report and status != vm.report
        # A boot script that runs again on a working VM knows nothing of the VM's tasks.
        if is_new and not (vm.admission is Admission.YES and status.phase in ("booting", "failed")):
            if vm.report and _looks_older(status, vm.report) and vm.older_report in (None, status):
                vm = vms.update(vm, older_report=status, may_have_unread_report=True)
            else:
                vm, reported_at = self._hear(vm, status), _written_at(report, waited)
                vm = vms.update(vm, reported_at=reported_at, report_in_doubt=in_doubt, older_report=None)
        vm = vms.note_delivery(vm, control)
        code = Reason.PREEMPTED if status.preempted else Reason.REPORTED
        vm = vms.reconcile(vm, code, ", ".join([f"task {task.id}" for task in status.tasks]))
        # A change of state has an event of its own, which names the tasks.
        if before.report and vm.report and vm.report is not before.report and vm.state is before.state:
            known = {task.id for task in before.report.tasks}
            if taken := [f"task {task.id}" for task in vm.report.tasks if task.id not in known]:
                self.events.emit("task-taken", ", ".join(taken), vm=vm)

    def _hear(self, vm: Vm, status: NodeStatus) -> Vm:
        now, before, idle_since = self.context.clock(), vm.report, vm.idle_since
        if before and status.admitted and not before.admitted:
            idle_since = now
        elif not before or len(before.tasks) > len(status.tasks) or before.finished != status.finished:
            idle_since = now - status.idle_s
        self._note_fitness(vm, status)
        # The timings in the first report that a controller reads were the last controller's to count.
        if before:
            self._pass_on_timings(vm, status)
        self.queues.note_served(status.queues or ())
        if status.lost_pops > (before.lost_pops if before else 0):
            self.requeues.seek_stranded()
        vm = self.vms.update(
            vm,
            report=status,
            heard_at=now,
            may_have_unread_report=False,
            idle_since=idle_since,
            slots=status.slots or vm.slots,
            inherited_runs=(),
            timings_seen=max([vm.timings_seen, *(timing.number for timing in status.timings)]),
            # The first report that a controller reads may be old, so it does not show that the silence has ended.
            spared=vm.spared and not before,
        )
        if not before or before.tasks != status.tasks:
            self.meter.note(vm, now)
        return vm

    def _pass_on_timings(self, vm: Vm, status: NodeStatus) -> None:
        for timing in status.timings:
            if timing.number > vm.timings_seen:
                for listener in self.events.timing_listeners:
                    listener(self.context.pools.name_of(vm), timing)

    def _note_fitness(self, vm: Vm, status: NodeStatus) -> None:
        if not status.unfit:
            if status.finished or any(task.began_s > PROVES_FIT_S for task in status.running):
                self.backoff.after_task(vm)
            return
        # If this is the first report, the VM's stored state shows whether the last controller has counted the fault.
        working = vm.state in (VmState.BOOTING, VmState.READY, VmState.IDLE, VmState.BUSY)
        if not (vm.report.unfit if vm.report else not working):
            message = f"the VM cannot run tasks, and takes no more: {status.unfit}"
            self.events.emit("vm-unfit", message, vm=vm, warn=True)
            self.backoff.after_boot_failure(vm, f"a VM could not run tasks: {status.unfit}", unfit=True)


def _written_at(report: VmReport, waited: Waited | None) -> float:
    """Return when the VM wrote its report. The last controller's orders may have renewed the mailbox's time since."""
    if waited and waited.reported_at and waited.beat == report.status.beat:
        return min(waited.reported_at, report.changed_at)
    return report.changed_at


def _may_be_from_backup(vm: Vm, report: VmReport, server_now: float, waited: Waited | None) -> bool:
    """Judge the first report that a controller reads. An old one is believed as far as the last controller agrees."""
    status = report.status
    if vm.admission is Admission.UNKNOWN and status.phase in ("booting", "ready") and not report.control.admit:
        # With no database, nothing else shows that the VM was not admitted since, and a mistake would kill its task.
        return True
    if waited and waited.beat is not None and waited.beat >= status.beat:
        return waited.in_doubt or waited.beat > status.beat
    if vm.state is VmState.BUSY and not status.tasks:
        # The mailbox's age cannot tell, because the last controller's own writes renew it.
        return True
    agreed = vm.state is VmState.IDLE or vm.admission is Admission.NO or status.phase == "failed"
    return not agreed and server_now - report.changed_at > MISSED_BEAT_S


def _looks_older(status: NodeStatus, known: NodeStatus) -> bool:
    """A supervisor that restarts can count from a lower beat, but the other counts only ever grow."""

    def progress(one: NodeStatus) -> tuple[int, ...]:
        ending = one.phase == "drained", one.closing, one.preempted, len(one.handed_back)
        return *ending, one.declined, one.lost_pops, len(one.tasks)

    if not known.admitted or status.finished != known.finished:
        return known.admitted and status.finished < known.finished
    return status.beat < known.beat and all(map(operator.le, progress(status), progress(known)))
