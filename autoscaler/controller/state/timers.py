"""Keeps the VMs' timeouts fair across outages and restarts.

Only time that a controller has watched counts, since ClearML may have been down or its clock may have jumped
meanwhile. A controller hands its waits on in the heartbeat, so that a restart starts no timeout afresh.
"""

from collections.abc import Mapping

from autoscaler.clearml.messages import Waited
from autoscaler.controller.state.clouds import Clouds
from autoscaler.controller.state.context import Context
from autoscaler.controller.state.vm_table import VmTable
from autoscaler.model.states import VmState
from autoscaler.model.vm import MISSED_BEAT_S, Admission, Vm

GRACE_S = 60
"""After a start, every VM has the time of two heartbeats in which to be heard."""
MOST_VMS = 200
"""Only the longest waits are handed on. Idle VMs read the heartbeat, so it must stay small."""


class Timers:
    """Moves the timer fields of VMs."""

    def __init__(self, context: Context, vms: VmTable, clouds: Clouds) -> None:
        self._context = context
        self._vms = vms
        self._clouds = clouds
        self._inherited: dict[str, Waited] = {}
        self._graced_until = 0.0

    def extend_timeouts(self, seconds: float) -> None:
        """Take a time in which nothing could be read out of every timeout."""
        with self._context.lock:
            now = self._context.clock()
            self._graced_until += max(0, seconds)
            for vm in list(self._vms.by_key.values()):
                heard_at = min(now, vm.heard_at + seconds)
                self._vms.update(
                    vm,
                    watched_since=min(now, vm.watched_since + seconds),
                    heard_at=heard_at,
                    may_have_unread_report=vm.may_have_unread_report or now - heard_at <= MISSED_BEAT_S,
                    idle_since=min(now, vm.idle_since + seconds),
                    claimed_at=min(now, vm.claimed_at + seconds),
                    closed_at=vm.closed_at and min(now, vm.closed_at + seconds),
                    unneeded_since=None,
                    # The outage may be what has cut the VM off.
                    cut_off_at=None if vm.cut_off_at is None else now,
                )

    def assume_heartbeats(self, every_s: float) -> None:
        """Act as if every VM had kept up its heartbeat. The simulator skips heartbeats that carry no news."""
        with self._context.lock:
            now = self._context.clock()
            for vm in [vm for vm in self._vms.by_key.values() if vm.heard_at < now - every_s]:
                self._vms.update(vm, heard_at=now)

    def inherit(self, waits: Mapping[str, Waited]) -> None:
        with self._context.lock:
            self._inherited, self._graced_until = dict(waits), self._context.clock() + GRACE_S

    def inherited(self, vm: Vm) -> Waited | None:
        """Return what the last controller said of a VM, until that has been added to the VM's own timers."""
        return self._inherited.get(_name(vm))

    def resume(self) -> None:
        """Add the last controller's waits to this one's, once the grace is over."""
        if not self._inherited:
            return
        with self._context.lock:
            now = self._context.clock()
            for vm in self._vms.living():
                earlier = self.inherited(vm)
                if earlier and (not vm.report or vm.report.beat <= (earlier.beat or vm.report.beat)):
                    vm = self._vms.update(vm, inherited_runs=earlier.tasks)
                if earlier and now >= self._graced_until:
                    waited = self._waited(vm, now)
                    del self._inherited[_name(vm)]
                    self._vms.update(
                        vm,
                        heard_at=now - waited.silent_s,
                        watched_since=min(vm.watched_since, now - waited.booting_s),
                        closed_at=vm.closed_at and min(vm.closed_at, now - waited.closed_s),
                    )
            if now >= self._graced_until and not self._clouds.never_listed():
                self._inherited = {}

    def handover(self, now: float) -> dict[str, Waited]:
        """Return the waits that the next controller needs."""
        with self._context.lock:
            waits = {
                _name(vm): self._waited(vm, now)
                for vm in self._vms.living()
                if now - vm.heard_at > MISSED_BEAT_S or vm.state is not VmState.BUSY or self._inherited
                if not vm.is_kept
            }
        notable = (name for name, one in waits.items() if one.in_doubt or _longest(one) > MISSED_BEAT_S)
        return {name: waits[name] for name in sorted(notable, key=lambda name: -_longest(waits[name]))[:MOST_VMS]}

    def _waited(self, vm: Vm, now: float) -> Waited:
        earlier, beat = self.inherited(vm) or Waited(), vm.report.beat if vm.report else None
        unheard = beat in (None, earlier.beat)
        booting = vm.admission is Admission.NO and vm.state in (VmState.STARTING, VmState.BOOTING)
        closed = vm.closed_at is not None and vm.known_idle and not vm.has_drained
        return Waited(
            beat=beat,
            tasks=tuple(sorted({*vm.live_runs, *vm.inherited_runs})),
            in_doubt=vm.report_in_doubt,
            reported_at=vm.reported_at if vm.report else None,
            silent_s=round(now - vm.heard_at + (earlier.silent_s if unheard else 0)),
            booting_s=round(now - vm.watched_since + earlier.booting_s) if booting else 0,
            closed_s=round(now - (vm.closed_at or now) + earlier.closed_s) if closed else 0,
        )


def _name(vm: Vm) -> str:
    return " ".join(vm.key)


def _longest(waited: Waited) -> float:
    return max(waited.silent_s, waited.booting_s, waited.closed_s)
