"""Counts each VM's billed time, by day and by what the VM was doing."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from autoscaler.clearml.messages import Heartbeat, RunningTask, SpendTotals
from autoscaler.clearml.owners import Owner
from autoscaler.controller.state.context import Context
from autoscaler.model.budgets import Spent
from autoscaler.model.catalog import MachineId, Machines, counted_as, price_of, stopped_price_of
from autoscaler.model.states import VmState
from autoscaler.model.vm import MISSED_BEAT_S, Admission, Vm, VmKey
from autoscaler.provider import InstanceState
from autoscaler.store.records import Account, Activity, Usage
from autoscaler.store.store import Store

_POWERED = (InstanceState.PENDING, InstanceState.RUNNING, InstanceState.UNKNOWN)
_NOBODY = Owner("", "")
LISTED_WITHIN_S = 30
AWAIT_PRICE_S = 900
"""A VM's time waits this long for a price that is being read, before it is saved without one."""

UsageByTask = dict[tuple[str, str, Activity, str], Usage]
"""Usage by day, pool, activity and task."""


@dataclass(slots=True)
class _Span:
    """How far one VM has been counted, and what it was doing then."""

    since: float | None = None
    """The end of the counted time. It is None until any of the VM's time has been counted."""
    first: float = math.inf
    """The start of the counted time."""
    pool: str = ""
    price: float | None = None
    awaits: MachineId | None = None
    """The machine whose price is being read, if the VM has none yet."""
    booting: bool = True
    tasks: tuple[RunningTask, ...] | None = None
    """This is None until the VM has been heard. What it then says is the best guess for the time before."""


def day_around(moment: float, zone: ZoneInfo) -> tuple[str, float, float]:
    """Return the date of a moment, and when that day begins and ends."""
    date = datetime.fromtimestamp(moment, zone).date()
    begins, ends = (datetime.combine(day, time(), zone).timestamp() for day in (date, date + timedelta(days=1)))
    return date.isoformat(), begins, ends


def by_account(usage: UsageByTask, owners: Mapping[str, Owner]) -> dict[Account, Usage]:
    rows: dict[Account, Usage] = defaultdict(Usage)
    for (day, pool, activity, task), one in usage.items():
        rows[Account(day, pool, activity, *owners.get(task, _NOBODY))].add(one)
    return rows


class Meter:
    """The only writer of spend. Its callers hold the lock."""

    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        now = self._began_at = context.clock()
        self._zone = ZoneInfo(context.config.timezone)
        self._day = day_around(now, self._zone)
        self._spans: dict[VmKey, _Span] = defaultdict(_Span)
        self._unsaved: UsageByTask = defaultdict(Usage)
        self._held: dict[MachineId, tuple[float, UsageByTask]] = {}
        """The time that waits for a machine's first price, and since when. A launch does not wait for the price."""
        self._totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        """The cost by day or month, and then by pool."""
        for account, usage in store.spend(since=self._day[0][:8] + "01").items():
            self._add_cost(account.day, account.pool, usage.cost)
        # The last controller may have had a fast clock.
        self._from = self.stored_until = min(now, store.metered_until() or -math.inf)
        self._described = {vm.key for vm in store.vms() if vm.confirmed}
        self._uncounted_from: dict[str, float] = {}
        """See `SpendTotals.uncounted_from`."""
        self.saved_totals: SpendTotals | None = None
        """The totals at the last save. The heartbeat carries them, for a controller with another database or none."""
        self.moved: dict[str, dict[str, float]] = {}
        """What renames add to `_totals`, which go by each pool's name at the time, as the database does."""
        self._inherited_until = -math.inf
        self._inherited: dict[VmKey, float] = {}
        """The VMs whose mailboxes came with the inherited totals, each with when its cloud should have described it."""

    def follow_renames(self, last: Heartbeat | None = None) -> None:
        """Move a renamed pool's spend to its new name. At a start, `last` is the last controller's heartbeat."""
        inherited, day, renamed = last and last.tally, self._day[0], self._context.pools.renamed
        before, moved = last.moved_spend if last else self.moved, {}
        if last and inherited:
            self._inherited_until = min(inherited.until, max(self._began_at, last.at))
        for period in (day, day[:7]):
            theirs = inherited.totals.get(period, {}) if inherited else {}
            shift = defaultdict(float, before.get(period, {}))
            spent = {old: max(self._totals[period].get(old, 0), theirs.get(old, 0)) + shift[old] for old in renamed}
            for old, new in renamed.items():
                shift[old] -= spent[old]
                shift[new] += spent[old]
            if shift:
                moved[period] = dict(shift)
        self.moved = moved

    def inherit(self, totals: SpendTotals | None, vms: Iterable[Vm]) -> None:
        """Continue from the last controller's totals. `follow_renames` must have been called first."""
        if not totals:
            return
        pools, totals = self._context.pools, totals.model_copy(update={"until": self._inherited_until})
        self.saved_totals, self._from = totals, max(self._from, totals.until)
        self._uncounted_from = totals.uncounted_from
        self._inherited = dict.fromkeys(self._spans, self._context.clock() + LISTED_WITHIN_S)
        theirs = defaultdict(float, {(when, pool): by[pool] for when, by in totals.totals.items() for pool in by})
        # The reports that came with the totals have been counted already, and so has the time with no controller.
        later = [(max(span.first, totals.until), span.since, span.pool, span.price) for span in self._spans.values()]
        # The database may be newer than the totals, and yet lack earlier spend. A rename would count that twice.
        for vm in () if pools.renamed else vms:
            if vm.confirmed and vm.state is not VmState.TERMINATING and not vm.is_kept:
                since = max(vm.created_at, totals.until)
                later.append((since, self.stored_until, pools.charged_to(vm), vm.price_per_hour))
        for since, until, pool, price in later:
            for day, seconds in self._days(since, until or -math.inf):
                for period in (day, day[:7]):
                    theirs[period, pool] += seconds * (price or 0) / 3600
        for (period, pool), cost in theirs.items():
            self._totals[period][pool] = max(cost, self._totals[period][pool])

    def follow_config(self) -> None:
        self._zone = ZoneInfo(self._context.config.timezone)
        self._day = day_around(self._context.clock(), self._zone)
        self.follow_renames()

    def note(self, vm: Vm, now: float) -> None:
        """Count the VM's time so far. From here on its time is put down to what it is doing now."""
        span = self._spans[vm.key]
        if span.tasks is None:
            _note_activity(span, vm)
        until = _billed_until(vm, now)
        # The totals move on while a cloud cannot be listed, so the next controller could not make up for this time.
        guessed = not vm.confirmed and vm.admission is Admission.YES and now > self._inherited.get(vm.key, math.inf)
        since = max(self._from, -math.inf if guessed else vm.created_at) if span.since is None else span.since
        pool = self._context.pools.charged_to(vm)
        if span.since is None and pool != vm.pool:
            # The inherited totals have the VM's earlier time, perhaps under its pool's old name.
            since = max(since, self._inherited_until)
        if span.since is None and vm.launch in self._uncounted_from and not (guessed or vm.key in self._described):
            since = max(self._uncounted_from[vm.launch], vm.created_at)
        if until > since and (vm.confirmed or guessed):
            span.first, span.pool, machines = min(span.first, since), pool, self._context.catalog.machines(pool)
            span.since, span.price = until, _lowest_price(vm, machines) if guessed else price_of(vm, machines)
            span.awaits = self._awaited(pool, vm) if span.price is None else None
            for day, seconds in self._days(since, until):
                self._count(span, vm.slots, day, seconds)
        if vm.costs_only_disks:
            self._count_disks(span, vm, pool, max(since, until), now)
        _note_activity(span, vm)

    def _count_disks(self, span: _Span, vm: Vm, pool: str, since: float, now: float) -> None:
        until = min(now, vm.terminate_sent_at or now, vm.missing_since or now)
        price = stopped_price_of(vm, self._context.catalog.machines(pool))
        for day, seconds in self._days(since, until):
            cost = seconds * (price or 0) / 3600
            self._unsaved[day, pool, Activity.STOPPED, ""].add(Usage(seconds, seconds * (price is None), cost))
            self._add_cost(day, pool, cost)
            span.first, span.since, span.pool, span.price = min(span.first, since), until, pool, price

    def note_all(self, vms: Iterable[Vm], now: float) -> None:
        for vm in vms:
            self.note(vm, now)

    def price_of(self, vm: Vm) -> float | None:
        return price_of(vm, self._context.catalog.machines(self._context.pools.charged_to(vm)))

    def price_held_time(self, *, give_up: bool = False) -> None:
        """Release the time whose price has arrived, or will not arrive."""
        catalog, now = self._context.catalog, self._context.clock()
        for (pool, key), (since, held) in list(self._held.items()):
            is_awaited = (pool, key) in catalog.fetched and catalog.fetched[pool, key].is_awaited
            if is_awaited and not give_up and now - since < AWAIT_PRICE_S:
                continue
            del self._held[pool, key]
            price = machine.price_per_hour if (machine := catalog.machines(pool).get(key)) else None
            for account, usage in held.items():
                priced = usage if price is None else Usage(seconds=usage.seconds, cost=usage.seconds * price / 3600)
                self._unsaved[account].add(priced)
                self._add_cost(account[0], pool, priced.cost)

    def forget(self, vm: Vm) -> None:
        self._spans.pop(vm.key, None)
        self._inherited.pop(vm.key, None)

    def spent_on(self, day: str) -> Spent:
        return Spent(today=self._by_present_name(day), this_month=self._by_present_name(day[:7]))

    def day_of(self, moment: float) -> tuple[str, float, float]:
        day = self._day
        if not day[1] <= moment < day[2]:
            day = self._day = day_around(moment, self._zone)
        return day

    def unsaved_tasks(self) -> set[str]:
        return {task for *_, task in self._unsaved if task}

    def take_unsaved(self, until: float, tasks: Collection[str], launches: set[str]) -> UsageByTask | None:
        """Take out the unsaved usage of idle slots and of `tasks`. Every VM must have been noted at `until`.

        `launches` holds the launches that may have VMs which their cloud has yet to describe.
        """
        if not self._unsaved:
            return None
        today = self.day_of(until)[0]
        uncounted = launches - {launch for (launch, _), span in self._spans.items() if span.since is not None}
        self.saved_totals = SpendTotals(
            until=until,
            totals={period: self._totals[period] for period in (today, today[:7])},
            uncounted_from={one: self._uncounted_from.get(one, max(0, self._from)) for one in sorted(uncounted)},
        )
        return {key: self._unsaved.pop(key) for key in list(self._unsaved) if not key[3] or key[3] in tasks}

    def put_back(self, usage: UsageByTask) -> None:
        for key, one in usage.items():
            self._unsaved[key].add(one)

    def _awaited(self, pool: str, vm: Vm) -> MachineId | None:
        catalog = self._context.catalog
        machine = pool, counted_as(vm, catalog.machines(pool))
        return machine if machine in catalog.fetched and catalog.fetched[machine].is_awaited else None

    def _by_present_name(self, period: str) -> dict[str, float]:
        totals = dict(self._totals.get(period, {}))
        return totals | {pool: totals.get(pool, 0) + cost for pool, cost in self.moved.get(period, {}).items()}

    def _days(self, since: float, until: float) -> Iterator[tuple[str, float]]:
        """Yield each day of a span of time, with the seconds that fall in it."""
        while since < until:
            day, _, midnight = self.day_of(since)
            yield day, min(until, midnight) - since
            since = midnight

    def _count(self, span: _Span, slots: int, day: str, seconds: float) -> None:
        pool, price, used = span.pool, span.price, sum(task.slots for task in span.tasks or ())
        shares = [(Activity.BUSY, task.id, task.slots) for task in span.tasks or ()]
        if used < slots:
            shares.append((Activity.BOOTING if span.booting else Activity.IDLE, "", slots - used))
        into = self._unsaved
        if span.awaits:
            into = self._held.setdefault(span.awaits, (self._context.clock(), defaultdict(Usage)))[1]
        for activity, task, share in shares:
            usage, part = into[day, pool, activity, task], seconds * share / max(slots, used)
            usage.seconds += part
            if price is None:
                usage.unpriced_seconds += part
            else:
                usage.cost += part * price / 3600
        self._add_cost(day, pool, seconds * (price or 0) / 3600)

    def _add_cost(self, day: str, pool: str, cost: float) -> None:
        self._totals[day][pool] += cost
        self._totals[day[:7]][pool] += cost


def _lowest_price(vm: Vm, machines: Machines) -> float | None:
    prices = (machine.price_per_hour for machine in machines.values() if machine.cloud == vm.cloud)
    return min((price for price in prices if price is not None), default=None)


def _note_activity(span: _Span, vm: Vm) -> None:
    span.booting, span.tasks = vm.admission is not Admission.YES, vm.report.tasks if vm.report else None


def _billed_until(vm: Vm, now: float) -> float:
    """Return until when the VM is known to have been billed. A VM that is not listed yet is caught up once it is."""
    if vm.costs_only_disks:
        return min(now, max(vm.stopped_at or 0, vm.listed_running_at))
    # A start that got no answer may never have happened.
    if vm.was_deallocated or (vm.was_started and vm.instance_state not in _POWERED and not vm.report):
        return min(now, max(vm.listed_running_at, vm.reported_at if vm.report else -math.inf))
    just_launched = vm.instance_state is None and vm.placement is not None
    is_there = vm.state is not VmState.GONE and vm.missing_since is None
    is_running = is_there and (just_launched or vm.instance_state in _POWERED)
    if vm.terminate_sent_at is not None and vm.terminate_sent_at <= (vm.missing_since or math.inf):
        # The call may have failed, and a silent VM that is heard again may then work on for days.
        works_on = is_running and vm.heard_at > vm.terminate_sent_at + MISSED_BEAT_S
        return now if works_on else min(now, max(vm.terminate_sent_at, vm.listed_running_at))
    if is_running:
        return now
    # The VM may have gone days ago, while no controller ran.
    return min(now, vm.reported_at if vm.report else -math.inf)
