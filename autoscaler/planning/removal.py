"""Decides when a VM must go whatever the demand, and how it can go without killing a task."""

import math

from autoscaler.clearml.messages import Down
from autoscaler.config import format_duration
from autoscaler.config.models import Pool
from autoscaler.model.actions import Drain, Terminate
from autoscaler.model.probe_vms import UNCLAIMED_FOR_S
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission, Vm
from autoscaler.planning.silence import given_up_on
from autoscaler.planning.start_times import LATE_CALL_S
from autoscaler.provider import InstanceState

STILL_UNHEARD_S = 30
"""A VM that cannot reach ClearML tries again every 15 s, and its console may be out of date."""


def ends_now(vm: Vm, pool: Pool, down: Down | None, now: float) -> Terminate | None:
    """Return a `Terminate` if the VM must end now. No other rule can end a VM that may have been admitted."""
    if vm.state is VmState.DRAINED:
        if vm.report and vm.report.lost_at_stop:
            return Terminate(vm, Reason.STOP_FAILED, f"it is not kept, because {vm.report.lost_at_stop}")
        preempted = vm.report and vm.report.preempted
        return Terminate(
            vm, Reason.DRAINED, _quoting(vm, "it was preempted or shut down") if preempted else "it has drained"
        )
    if vm.state is VmState.FAILED and vm.report:
        return Terminate(vm, Reason.BOOT_FAILED, f"boot step {vm.report.step} failed: {vm.report.error}")
    if vm.instance_state is InstanceState.STOPPED and not _may_be_listed_from_before_its_start(vm, now):
        return _after_power_off(vm)
    if down and down.force:
        return Terminate(vm, Reason.FORCED, "the fleet was forced down")
    if vm.admission is Admission.NO:
        if vm.too_slow:
            return Terminate(vm, Reason.TOO_SLOW, vm.too_slow)
        if vm.console and vm.cut_off_at is not None and not vm.report and now - vm.cut_off_at >= STILL_UNHEARD_S:
            codes = ", ".join(finding["code"] for finding in vm.console.findings)
            return Terminate(vm, Reason.UNREACHABLE, "it cannot reach ClearML" + (f" ({codes})" if codes else ""))
        is_booting = vm.state in (VmState.STARTING, VmState.BOOTING)
        if is_booting and now - vm.watched_since > pool.boot_timeout.total_seconds():
            progress = f"it was at step {vm.report.step}" if vm.report else "it never reached ClearML"
            reason = f"not ready in {format_duration(pool.boot_timeout)}; {progress}"
            return Terminate(vm, Reason.BOOT_TIMEOUT, _quoting(vm, reason))
        if vm.state is VmState.READY and vm.draining:
            # This VM will never be admitted, so no limit on silence would ever end it.
            return Terminate(vm, Reason.DRAINED, "it was told to drain, and it was never admitted")
        return None
    return given_up_on(vm, pool, now)


def _after_power_off(vm: Vm) -> Terminate:
    if vm.is_pod and vm.admission is Admission.NO and not vm.reclaimed:
        # A pod that cannot boot has ended, and may never have reached ClearML to say why.
        return Terminate(vm, Reason.BOOT_FAILED, _quoting(vm, "it did not start"))
    if vm.out_of_memory:
        return Terminate(vm, Reason.OUT_OF_MEMORY, _quoting(vm, "it ran out of memory"))
    return Terminate(vm, Reason.POWERED_OFF, _quoting(vm, "it has ended" if vm.is_pod else "it is powered off"))


def _quoting(vm: Vm, reason: str) -> str:
    return f"{reason}: {vm.cloud_reason}" if vm.cloud_reason else reason


def _may_be_listed_from_before_its_start(vm: Vm, now: float) -> bool:
    if vm.is_pod:
        # A kubelet that is cut off from the API cannot take back its last pull error.
        return vm.admission is not Admission.NO and vm.listed_running_at == -math.inf and not vm.is_quiet(now)
    lags_until = max(vm.watched_since, vm.start_accepted_at) + LATE_CALL_S
    # A listing that lagged stays the last one for as long as the cloud cannot be listed.
    is_contradicted = vm.listed_running_at < lags_until and bool(vm.report) and not vm.is_quiet(now)
    return vm.state is VmState.STARTING or (vm.was_started and (now < lags_until or is_contradicted))


def may_terminate(vm: Vm, pool: Pool, read_at: float | None) -> bool:
    """Check a termination again, just before it is sent. `read_at` is None unless this controller is the leader.

    While a cloud refuses the call, a silent VM may be heard again, or another controller may admit it.
    """
    if vm.has_drained:
        # Another leader may have started it since.
        return read_at is not None or not vm.is_restartable
    if read_at is None or (vm.mailbox and vm.closed_at is None):
        return False
    never_admitted = vm.admission is Admission.NO and not vm.report_in_doubt
    if never_admitted or vm.instance_state is InstanceState.STOPPED:
        return True
    if Reason.FORCED in (vm.reason, vm.drain and vm.drain.reason):
        return True
    return bool(given_up_on(vm, pool, read_at))


def ends_with_probe(vm: Vm, snapshot: Snapshot, now: float) -> Terminate | None:
    """Judge a probe's VM. A probe that is alive removes its own VMs, and first reads the console of one that failed."""
    claim = snapshot.probes.get(vm.probe or "")
    if snapshot.down and not (claim and claim.down == snapshot.down.id):
        return Terminate(vm, Reason.FLEET_DOWN, "the fleet is down")
    if vm.drain_asked:
        return Terminate(vm, Reason.USER_DRAIN, "a drain was asked for")
    if vm.deadline is not None and snapshot.server_now > vm.deadline:
        return Terminate(vm, Reason.PROBE_OVER, "it was started to be probed, and is past its deadline")
    if not claim and now - vm.claimed_at > UNCLAIMED_FOR_S:
        return Terminate(vm, Reason.PROBE_OVER, "the `autoscaler probe` that started it is gone")
    return None


def retire(vm: Vm, code: Reason, reason: str) -> Terminate | Drain:
    """Remove a VM safely: at once if it can hold no task, and otherwise after its tasks."""
    if vm.admission is Admission.NO:
        return Terminate(vm, code, f"{reason}, and it was never admitted")
    return Drain(vm, "after_tasks", code, reason)


def unwanted(vm: Vm, queues: dict[str, int] | None, down: Down | None) -> Terminate | Drain | None:
    """Return the action that removes a VM which the user or the config no longer wants.

    `queues` holds the `slots_per_task` of the pool's queues. It is None if the pool has left the config.
    """
    if down:
        return retire(vm, Reason.FLEET_DOWN, "the fleet is down")
    if vm.drain_asked:
        return retire(vm, Reason.USER_DRAIN, "a drain was asked for")
    if queues is None:
        return retire(vm, Reason.POOL_REMOVED, f"pool {vm.pool} is no longer in the config")
    if vm.report and vm.report.queues not in (None, queues):
        # Otherwise the VM would be counted on for tasks that it will never take.
        return retire(vm, Reason.QUEUES_CHANGED, "the pool's queues have changed since it booted")
    return None
