"""Judges admitted VMs that are silent, or that report and yet do nothing."""

from datetime import timedelta

from autoscaler.config import format_duration
from autoscaler.config.models import Pool
from autoscaler.model.actions import Drain, Terminate
from autoscaler.model.catalog import Images, takes
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import MISSED_BEAT_S, Vm

TIME_TO_ACT_S = 60
"""A VM has this long, beyond its `poll_interval`, to take a task or to answer a drain."""
LONG_WAIT_S = 120
TIME_TO_ACT_IN_LONG_WAIT_S = 20
"""The time is shorter once a task has waited long, or each VM that cannot pop would make it wait anew."""


def silence_limit(vm: Vm, pool: Pool) -> timedelta:
    """Return the limit that holds unless the mass-silence breaker spares the VM."""
    return pool.silence_timeout if vm.known_idle else pool.busy_silence_timeout


def given_up_on(vm: Vm, pool: Pool, now: float) -> Terminate | None:
    """Return a `Terminate` if the VM has been silent, or has ignored a drain, for longer than its limit."""
    idle, limit = vm.known_idle, silence_limit(vm, pool)
    if vm.spared:
        limit = max(limit, pool.mass_silence_timeout)
    if vm.surely_silent_for(now) > limit.total_seconds():
        return Terminate(vm, Reason.SILENT, f"silent for over {format_duration(limit)}")
    # A VM reads its mailbox before every pop, so this one can start nothing now.
    if idle and vm.closed_at is not None and vm.heard_at - max(vm.closed_at, vm.idle_since) > limit.total_seconds():
        reason = f"it runs no task, and has not answered a drain request for {format_duration(limit)}"
        return Terminate(vm, Reason.UNRESPONSIVE, reason)
    return None


def insist(vm: Vm, pool: Pool) -> Drain | None:
    """Make an unanswered "if idle" drain unconditional. Until then the VM may take a task, so it cannot be removed."""
    if vm.state is VmState.DRAINING and not vm.used_slots and _has_had_time(pool, vm.heard_at - vm.moved_at):
        return Drain(vm, "after_tasks", Reason.UNRESPONSIVE, "it does not answer a drain request")
    return None


def queue_left_waiting(vm: Vm, pool: Pool, snapshot: Snapshot, now: float, images: Images) -> str | None:
    """Return a queue whose first task this VM should have taken long ago."""
    waiting = [queue for queue in pool.queues if snapshot.demand.get(queue.name) and queue.slots_per_task <= vm.slots]
    waiting = [queue for queue in waiting if all(takes(images, one) for one in snapshot.images.get(queue.name, ())[:1])]
    # The VM may be keeping its slots free for a wide task.
    if not (vm.report and vm.report.admitted) or any(
        queue.slots_per_task > vm.slots - vm.used_slots for queue in waiting
    ):
        return None
    free_since = max(vm.idle_since, now + vm.pause_ends_at() - snapshot.server_now)
    for queue in waiting:
        waited = snapshot.waited.get(queue.name, 0)
        since = max(free_since, now - waited) + pool.head_start.total_seconds()
        if waited > LONG_WAIT_S and now - since > TIME_TO_ACT_IN_LONG_WAIT_S + pool.poll_interval.total_seconds():
            return queue.name
        # Counting from the last heartbeat alone, a VM that fell silent would keep the task waiting through both delays.
        if _has_had_time(pool, max(vm.heard_at, now - MISSED_BEAT_S) - since):
            return queue.name
    return None


def _has_had_time(pool: Pool, seconds: float) -> bool:
    return seconds > TIME_TO_ACT_S + pool.poll_interval.total_seconds()
