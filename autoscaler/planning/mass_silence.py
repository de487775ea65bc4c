"""A circuit breaker for removals. When much of a pool falls silent at once, the network is the likelier cause.

The breaker then spares the silent VMs, whose tasks may be running on. It releases one as soon as a witness shows that
the silence is the VM's own: that is another VM in the same zone and subnet that still reaches ClearML.
"""

from collections import Counter, defaultdict

from autoscaler.config import format_duration
from autoscaler.model.actions import BreakerResult, BreakerState, Waiting
from autoscaler.model.events import Notice
from autoscaler.model.pools import KnownPools
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import QUIET_AFTER_S, Admission, Vm, VmKey
from autoscaler.planning.limits import limited
from autoscaler.planning.replacement import soonest_free
from autoscaler.planning.silence import silence_limit
from autoscaler.provider import InstanceState
from autoscaler_node.supervisor import HEARTBEAT_S

FEWEST_VMS = 2
SHARE = 1 / 2
AT_ONCE_S = 300
WITNESS_FOR_S = 180
"""A witness must be heard for this long, because VMs are not all heard again in the moment that an outage ends."""

_Network = tuple[str, str | None, str | None]
"""A cloud, a zone and a subnet."""


class MassSilenceBreaker:
    """One evaluation of the breaker. It works on copies, and leaves its snapshot unchanged."""

    def __init__(self, pools: KnownPools, snapshot: Snapshot, now: float) -> None:
        self._pools = pools
        self._snapshot = snapshot
        self._now = now
        self._spared: set[VmKey] = set()
        self._witnessed_since: dict[VmKey, float] = {}
        self._witnessed_by_boot: set[VmKey] = set()
        self._made_room = set(snapshot.breaker.made_room)
        self._notices: list[Notice] = []

    def evaluate(self) -> BreakerResult:
        snapshot = self._snapshot
        # VMs that are cut off together were last heard up to one heartbeat apart.
        heard_by = self._now - (QUIET_AFTER_S - HEARTBEAT_S)
        candidates = [vm for vm in snapshot.all_vms if vm.heard_at < heard_by or vm.spared]
        if not (candidates or snapshot.breaker.spared):
            return BreakerResult()
        unheard: dict[str, list[Vm]] = defaultdict(list)
        for vm in candidates:
            if _may_work(vm) and not snapshot.down and not _is_unwanted(vm):
                unheard[self._pools.name_of(vm)].append(vm)
                if vm.spared:
                    self._spared.add(vm.key)
        for pool, vms in unheard.items():
            self._trip_if_many(pool, [vm for vm in vms if 0 < heard_by - vm.heard_at <= AT_ONCE_S])
        self._release_witnessed([vm for vms in unheard.values() for vm in vms if vm.key in self._spared])
        for entry in snapshot.last_waiting:
            if entry.pool in unheard and entry.pool not in self._made_room and self._is_full(entry):
                self._make_room_for_a_witness(entry.pool, [vm for vm in unheard[entry.pool] if vm.key in self._spared])
        spared = dict(Counter(pool for pool, vms in unheard.items() for vm in vms if vm.key in self._spared))
        for pool in sorted(snapshot.breaker.spared.keys() - spared.keys()):
            self._notices.append(
                Notice("brake-released", "silent VMs are removed as usual again", pool=pool, warn=False)
            )
        state = BreakerState(
            spared,
            self._witnessed_since,
            frozenset(self._witnessed_by_boot),
            frozenset(self._made_room & spared.keys()),
        )
        changes = {vm.key: not vm.spared for vm in candidates if vm.spared != (vm.key in self._spared)}
        return BreakerResult(state, changes, self._notices)

    def _trip_if_many(self, pool: str, together: list[Vm]) -> None:
        is_news = any(vm.is_quiet(self._now) and vm.key not in self._spared for vm in together)
        if len(together) < FEWEST_VMS or not is_news:
            return
        if len(together) < SHARE * (working := sum(map(_may_work, self._members(pool)))):
            return
        self._spared.update(vm.key for vm in together)
        if pool not in self._snapshot.breaker.spared:
            limit = format_duration(self._pools.rules_for(together[0]).mass_silence_timeout)
            message = (
                f"{len(together)} of {working} VMs fell silent at once, so they are not removed for up to {limit}, "
                "unless another VM in their zone and subnet is heard. "
                "Check their network path to ClearML. If they are lost, `autoscaler drain` the pool."
            )
            self._notices.append(Notice("brake", message, pool=pool))

    def _release_witnessed(self, spared: list[Vm]) -> None:
        before, now = self._snapshot.breaker, self._now
        self._witnessed_by_boot = self._spared & before.witnessed_by_boot
        heard: set[_Network] = set()
        booted: dict[_Network, list[Vm]] = defaultdict(list)
        for vm in self._snapshot.all_vms if spared else ():
            if vm.report and vm.confirmed and vm.admission is Admission.YES and vm.key not in self._spared:
                booted[_network(vm)].append(vm)
                # A VM that its cloud failed to terminate may be heard again, and work on.
                if (_may_work(vm) or (vm.state is VmState.TERMINATING and vm.used_slots)) and not vm.is_quiet(now):
                    heard.add(_network(vm))
        for vm in spared:
            if any(_has_booted_since(new, vm.heard_at) for new in booted[_network(vm)]):
                self._witnessed_by_boot.add(vm.key)
            if _network(vm) in heard or vm.key in self._witnessed_by_boot:
                since = self._witnessed_since[vm.key] = before.witnessed_since.get(vm.key, now)
                # Until then, the witness may only be the last VM to be cut off.
                if now >= max(since + WITNESS_FOR_S, vm.heard_at + AT_ONCE_S + QUIET_AFTER_S + 1):
                    self._spared.remove(vm.key)

    def _is_full(self, waiting: Waiting) -> bool:
        """Return whether only the pool's own VMs keep another from being launched, by `max`, `per_hour` or a quota."""
        snapshot, name = self._snapshot, waiting.pool
        if waiting.code == "budget":
            return not any(pool == name for pool, _ in snapshot.over_budget)
        if not (pool := self._pools.config.pools.get(name)) or waiting.code not in ("at-max", "no-offer"):
            return False
        of_machines = sum(pool.max if one.max is None else one.max for one in snapshot.catalog.machines(name).values())
        most = min(limited(name, pool, snapshot).max, of_machines)
        return len(self._members(name)) == most or any(offer.pool == name for offer in snapshot.over_quota)

    def _make_room_for_a_witness(self, pool: str, spared: list[Vm]) -> None:
        """Give up one VM if tasks wait, since a full pool has no room for a VM that could explain the silence."""
        overdue = [vm for vm in spared if self._is_overdue(vm)]
        if not overdue or any(vm.key in self._witnessed_since for vm in spared):
            return
        silent_since = max(vm.heard_at for vm in overdue)
        # One VM is enough: a real outage must not cost a task for each replacement that fails.
        if all(_may_work(vm) and vm.created_at <= silent_since for vm in self._members(pool)):
            self._made_room.add(pool)
            vm = min(overdue, key=soonest_free)
            self._spared.remove(vm.key)
            message = f"the pool is full and tasks wait, so {vm.id} is given up, to see whether a new VM is heard"
            self._notices.append(Notice("brake-probing", message, vm))

    def _members(self, pool: str) -> list[Vm]:
        return [vm for vm in self._snapshot.all_vms if vm.state is not VmState.GONE and self._pools.name_of(vm) == pool]

    def _is_overdue(self, vm: Vm) -> bool:
        return vm.surely_silent_for(self._now) > silence_limit(vm, self._pools.rules_for(vm)).total_seconds()


def _has_booted_since(new: Vm, moment: float) -> bool:
    return new.created_at > moment and (new.has_drained or new.heard_at > moment + AT_ONCE_S)


def _network(vm: Vm) -> _Network:
    return vm.cloud, vm.zone, vm.subnet


def _may_work(vm: Vm) -> bool:
    ending = vm.state in (VmState.DRAINED, VmState.TERMINATING, VmState.GONE) or vm.is_kept
    exists = vm.missing_since is None and vm.instance_state is not InstanceState.STOPPED
    return vm.admission is Admission.YES and exists and not ending


def _is_unwanted(vm: Vm) -> bool:
    return vm.drain_asked or bool(vm.drain and vm.drain.reason == Reason.USER_DRAIN)
