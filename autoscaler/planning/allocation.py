"""Packs a pool's tasks into the slots that it has, and chooses stopped or new VMs for the rest."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from autoscaler.config.models import MachineEntry, Pool
from autoscaler.model.catalog import Images, MachineId, Offer, counted_as, present_price_of, takes
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.states import VmState
from autoscaler.model.vm import Vm
from autoscaler.planning.limits import PAUSED, BudgetTracker
from autoscaler.planning.same_zone import Location, location_of
from autoscaler.planning.start_times import beats_a_launch, stop_ends_in
from autoscaler_node.clearml.task_images import NO_IMAGE

ELSEWHERE = "it cannot be launched there"
_BOOTING = (VmState.BOOTING, VmState.READY)


@dataclass(slots=True)
class SlotBin:
    """The slots of one VM, whether it exists or is yet to be launched."""

    slots: int
    free: int
    vm: Vm | None = None
    needed: bool = False
    lacks: Collection[str] = ()
    """The queues that the pool has gained since the VM booted."""
    machine: str = ""
    """The machine's key, if the VM is yet to be launched."""
    images: Images = None


def fill(bins: Iterable[SlotBin], tasks: int, width: int, queue: str = "", image: str = NO_IMAGE) -> int:
    """Place tasks of `width` slots each, and return how many are left over."""
    for slot_bin in bins:
        if not tasks:
            break
        placed = min(tasks, slot_bin.free // width)
        if placed and queue not in slot_bin.lacks and takes(slot_bin.images, image):
            slot_bin.free -= placed * width
            slot_bin.needed = True
            tasks -= placed
    return tasks


class LaunchAllocator:
    """Chooses one pool's new VMs within its limits, and explains why there can be no more."""

    def __init__(
        self,
        name: str,
        pool: Pool,
        snapshot: Snapshot,
        in_use: Counter[str],
        booting: Counter[str] | None = None,
        budgets: BudgetTracker | None = None,
        home: Location | None = None,
        stopped: Sequence[Vm] = (),
        now: float = 0,
    ) -> None:
        """`in_use` counts the VMs that are or may be billed, and `booting` those not yet ready, by machine key."""
        self._name = name
        self._pool = pool
        self._snapshot = snapshot
        self.machines = snapshot.catalog.machines(name)
        self._in_use = in_use
        self._booting = booting or Counter()
        self._budgets = budgets
        self.home = home
        """Where `same_zone` keeps the pool. An empty pool's first VM decides it."""
        clouds = (*(machine.cloud for machine in pool.machines), *sorted(snapshot.uncounted_by_pool.get(name, ())))
        unsure = (snapshot.uncounted[cloud] for cloud in clouds if cloud in snapshot.uncounted)
        self._barred = PAUSED if name in snapshot.paused else next(unsure, None)
        self.allocated: dict[tuple[Offer, str], int] = {}
        """The new VMs by offer and by `Launch.task_image`."""
        self._now = now
        self.stopped = sorted(stopped, key=self._first_to_start)
        """The stopped VMs that have not been chosen."""
        self.started: list[Vm] = []
        self.awaited: list[Vm] = []
        self.unplaced: Counter[int] = Counter()
        """The tasks that have got no VM, by their width."""

    @property
    def size(self) -> int:
        return self._in_use.total()

    @property
    def pending(self) -> int:
        """The number of VMs that have been asked for and do not exist yet, this plan's included."""
        earlier = (launch.count for launch in self._snapshot.pending if launch.offer.pool == self._name)
        return sum(earlier) + sum(self.allocated.values()) + len(self.started)

    def allocate(self, tasks: int, width: int, image: str = NO_IMAGE, *, one_each: bool = False) -> list[SlotBin]:
        """Add VMs for as many of the tasks as the limits allow: stopped ones, new ones, and last other kept ones."""
        bins: list[SlotBin] = []

        def left() -> int:
            return tasks - sum(1 if one_each else one.slots // width for one in bins)

        if self.stopped:
            bins += self._start(tasks, width, image, one_each=one_each, only_if_better=True)
        bins += self._launch(left(), width, image, one_each=one_each)
        if self.stopped:
            bins += self._start(left(), width, image, one_each=one_each, only_if_better=False)
        if left() > 0:
            self.unplaced[width] += left()
        return bins

    def allocate_to_stop(self, count: int) -> list[SlotBin]:
        """Add new VMs for `min_stopped`."""
        unkept = self._snapshot.unkept
        keys = [key for key in self.machines if self.can_stop(key) and (self._name, key) not in unkept]
        return self._launch(count, 1, NO_IMAGE, one_each=True, keys=[k for k in keys if not self._tasks_come_first(k)])

    def can_stop(self, key: str) -> bool:
        machine, snapshot = (self._name, key), self._snapshot
        is_stoppable = machine in snapshot.catalog.stoppable and machine not in snapshot.unstartable
        return bool(self._pool.keep_stopped) and is_stoppable

    def lacks_place_of(self, vm: Vm, width: int) -> bool:
        """Return whether only a `max` keeps a launch this wide from the VM's place."""
        own, freed = counted_as(vm, self.machines), present_price_of(vm, self.machines) or 0
        is_full = self.size >= self._pool.max or (own in self.machines and self._headroom(own, self.machines[own]) <= 0)
        return is_full and self._fits_in_place_of(own, width, freed, refused=(), unbootable=())

    def _tasks_come_first(self, key: str) -> bool:
        """Return whether any pool's tasks wait for the money or the quota that a new VM of this machine would take."""
        snapshot, machine = self._snapshot, self.machines[key]
        shares_per_hour = self._budgets and None in self._budgets.lacking(self._name, 0)
        if shares_per_hour and any(entry.code == "budget" for entry in snapshot.last_waiting):
            return True
        pools = {entry.pool for entry in snapshot.last_waiting}
        denied = (snapshot.catalog.machine(offer) for offer in snapshot.over_quota if offer.pool in pools)
        return any(one and (one.cloud, one.type) == (machine.cloud, machine.type) for one in denied)

    def _first_to_start(self, vm: Vm) -> tuple[object, ...]:
        """Preferred machines come first, and then the newest VMs, as their caches are the freshest."""
        rank = [*self.machines, vm.machine].index(vm.machine)
        return vm.state is not VmState.STOPPED, rank, -(vm.stopped_at or 0), vm.key

    def _is_too_wide(self, vm: Vm, slots: int, width: int) -> bool:
        """Return whether a preferred, narrower machine could be launched. A task may hold its VM for weeks."""
        return slots < vm.slots and any(
            width <= machine.slots < vm.slots and self._offer(key) and self._headroom(key, machine) > 0
            for key, machine in takewhile(lambda entry: entry[0] != vm.machine, self.machines.items())
        )

    def _start(self, tasks: int, width: int, image: str, *, one_each: bool, only_if_better: bool) -> list[SlotBin]:
        """A VM that cannot be started just yet is set aside for the tasks all the same."""
        bins: list[SlotBin] = []
        for vm in list(self.stopped):
            if tasks <= 0:
                break
            if not (self._suits(vm.machine, vm.slots, width, image) and self._can_start(vm)):
                continue
            is_too_wide = self._is_too_wide(vm, width if one_each else tasks * width, width)
            if only_if_better and (is_too_wide or not beats_a_launch(vm, self._snapshot, self._now)):
                continue
            machine, freed = self.machines[vm.machine], present_price_of(vm, self.machines) or 0
            if self._budgets and not self._budgets.take(self._name, machine, 1, freed):
                continue
            self.stopped.remove(vm)
            (self.started if stop_ends_in(vm, self._snapshot, self._now) == 0 else self.awaited).append(vm)
            if self._pool.same_zone and not self.home:
                self.home = location_of(vm, self._snapshot)
            bins.append(SlotBin(vm.slots, vm.slots, images=self._snapshot.catalog.images_of(vm, self._name)))
            tasks -= 1 if one_each else vm.slots // width
        return bins

    def _can_start(self, vm: Vm) -> bool:
        snapshot, offer = self._snapshot, self._snapshot.catalog.offer_of(vm)
        if self._barred or vm.instance_state is None or vm.missing_since is not None or vm.machine not in self.machines:
            return False
        if self._headroom(vm.machine, self.machines[vm.machine]) < 0:
            return False
        if self.home and not self.home.meets(location_of(vm, snapshot)):
            return False
        if vm.cloud in (*snapshot.unlistable, *snapshot.not_starting) or (vm.cloud, vm.zone) in snapshot.unread_zones:
            return False
        # A VM that has booted before may well start while new ones fail to boot.
        boots_fail = (self._name, vm.machine) in snapshot.unbootable and offer not in snapshot.refused
        return offer not in snapshot.in_backoff or boots_fail

    def _launch(
        self, tasks: int, width: int, image: str, *, one_each: bool, keys: Collection[str] | None = None
    ) -> list[SlotBin]:
        """Add new VMs, from the most preferred machines."""
        bins: list[SlotBin] = []
        for key, machine in self.machines.items():
            if tasks <= 0 or machine.cloud in self._snapshot.awaited:
                break
            offer = self._offer(key)
            is_chosen = (keys is None or key in keys) and self._suits(key, machine.slots, width, image)
            if self._barred or not is_chosen or not offer:
                continue
            images = self._snapshot.catalog.images_of_new(self._name, key, image)
            task_image = images[0] if images else NO_IMAGE
            tasks_each = 1 if one_each else machine.slots // width
            count = min(-(-tasks // tasks_each), self._headroom(key, machine))
            if (self._name, key) in self._snapshot.on_trial:
                count = min(count, 1 - self._booting[key])
            if (self._name, task_image) in self._snapshot.failing_images:
                count = 0 if self._why_image_waits(task_image) else min(count, 1)
            batch = self._room_in_batch(key)
            is_cut_short, count = batch < count, int(min(count, batch))
            if self._budgets and count > 0:
                count = self._budgets.take(self._name, machine, count)
            if count > 0:
                self.allocated[offer, task_image] = self.allocated.get((offer, task_image), 0) + count
                if self._pool.same_zone and not self.home:
                    self.home = Location(machine.cloud, frozenset([offer.placement]))
                self._in_use[key] += count
                self._booting[key] += count
                bins += [SlotBin(machine.slots, machine.slots, machine=key, images=images) for _ in range(count)]
                tasks -= count * tasks_each
            if is_cut_short and not self._room_in_batch(key):
                # The quota may fit more than this batch, so the other tasks wait for the answer.
                break
        return bins

    def _suits(self, key: str, slots: int, width: int, image: str) -> bool:
        return slots >= width and (
            not image or takes(self._snapshot.catalog.images_of_new(self._name, key, image), image)
        )

    def _why_image_waits(self, image: str) -> str | None:
        """After a failed boot in a task's image, one pod at a time tries it again."""
        snapshot, name = self._snapshot, self._name
        if (name, image) not in snapshot.failing_images:
            return None
        coming = [vm.task_image for vm in snapshot.vms if vm.pool == name and vm.state in _BOOTING]
        coming += [launch.task_image for launch in snapshot.pending if launch.offer.pool == name]
        coming += [task_image for _, task_image in self.allocated]
        on_trial = "a pod has failed to boot in it, so one is tried at a time" if image in coming else None
        return snapshot.failing_images[name, image] or on_trial

    def would_use_place_of(self, vm: Vm, width: int, image: str) -> bool:
        """Return whether a worker for such a task could be launched once this one is gone."""
        snapshot, own = self._snapshot, counted_as(vm, self.machines)
        freed = present_price_of(vm, self.machines) or 0
        for key, machine in self.machines.items():
            is_pod = machine.cloud in snapshot.catalog.pod_clouds
            if self._barred or not self._suits(key, machine.slots, width, image) or self._over_budget(machine, freed):
                continue
            if (is_pod and self._why_image_waits(image)) or (self._name, key) in snapshot.unbootable:
                continue
            offers, frees_its_room = self._offers(key), is_pod and key == own
            if frees_its_room and any(offer in snapshot.short_of_room for offer in offers):
                return True
            is_at_limit = self._headroom(key, machine) <= 0 or self._over_budget(machine)
            is_below_own_max = machine.max is None or self._in_use[key] - (key == own) < machine.max
            # Otherwise a worker would be retired, and launched again, each time that a refusal's back-off ends.
            likely = (offer for offer in offers if frees_its_room or offer not in snapshot.refused)
            if is_at_limit and is_below_own_max and any(offer not in snapshot.in_backoff for offer in likely):
                return True
        return False

    def has_offer(self, width: int, image: str = NO_IMAGE) -> bool:
        """Return whether a VM this wide could be launched if the pool's `max` allowed it."""
        return not self._barred and any(
            self._suits(key, machine.slots, width, image)
            and not self._why_image_waits(image)
            and self._offer(key)
            and (machine.max is None or self._in_use[key] < machine.max)
            and not self._over_budget(machine)
            for key, machine in self.machines.items()
        )

    def can_grow(self) -> bool:
        return self._in_use.total() < self._pool.max and self.has_offer(1)

    def has_room_for_canary(self) -> bool:
        """Return whether one more VM fits, either now or once a machine's back-off from a failed boot has ended."""
        failing = any((self._name, key) in self._snapshot.unbootable for key in self.machines)
        return self.can_grow() or (failing and self._in_use.total() < self._pool.max)

    def holds_the_quota(self, own: str) -> bool:
        """Return whether a quota allows a new VM of machine `own` only in the place of an existing one."""
        snapshot = self._snapshot
        if self._barred or own not in self.machines or (self._name, own) in snapshot.unbootable or self.can_grow():
            return False
        return any(offer in snapshot.over_quota for offer in self._offers(own))

    def can_replace(self, own: str, width: int = 1) -> bool:
        """Return whether a VM of machine `own` can go, because one this wide is likely to start in its place."""
        freed = (self.machines[own].price_per_hour or 0) if own in self.machines else 0
        return self._fits_in_place_of(own, width, freed, self._snapshot.refused, self._snapshot.unbootable)

    def _fits_in_place_of(
        self, own: str, width: int, freed: float, refused: Collection[Offer], unbootable: Collection[MachineId]
    ) -> bool:
        snapshot = self._snapshot
        if self._barred or (self._name, own) in unbootable:
            return False
        return any(
            machine.slots >= width
            and (self._name, key) not in unbootable
            and not self._over_budget(machine, freed)
            and (machine.max is None or self._in_use[key] - (key == own) < machine.max)
            and any(offer not in snapshot.in_backoff and offer not in refused for offer in self._offers(key))
            for key, machine in self.machines.items()
        )

    def obstacle(self, width: int, image: str = NO_IMAGE) -> tuple[str, str]:
        """Return why `allocate` gave too few VMs, as a code and in words."""
        if self._barred == PAUSED:
            return "paused", PAUSED
        suited = {
            key: machine for key, machine in self.machines.items() if self._suits(key, machine.slots, width, image)
        }
        if image and not suited:
            return "image", f"the image {image} needs a pod or Docker mode, and no such machine has {width} slots"
        if why := self._why_image_waits(image):
            return "image", f"the image {image} does not start: {why}"
        over_budget = [self._over_budget(machine) for machine in suited.values()]
        if self._budgets and self._budgets.closing(self._name) and over_budget and all(over_budget):
            # The budget is the cause even at the pool's max, since a VM that comes free will not take the task.
            return "budget", str(over_budget[0])
        if self._in_use.total() >= self._pool.max:
            window = self._snapshot.windows.get(self._name)
            by_schedule = ", by its schedule" if window and window.max is not None else ""
            return "at-max", f"the pool is at its max of {self._pool.max}{by_schedule}"
        if self._barred:
            return "no-offer", self._barred
        if over_budget and all(over_budget):
            return "budget", str(over_budget[0])
        reasons, held_back = [], False
        for key, machine in suited.items():
            backoffs = (self._snapshot.in_backoff.get(offer) for offer in self._offers(key))
            why = f"at its max of {machine.max}" if self._headroom(key, machine) <= 0 else next(backoffs, ELSEWHERE)
            held_back |= self._could_launch_elsewhere(key, machine)
            why = why or self._over_budget(machine)
            if not why and (self._name, key) in self._snapshot.on_trial:
                why = "its boots have failed again and again, so one VM is tried at a time"
            if not (why or self._room_in_batch(key)):
                why = "a quota has refused a larger launch, so a smaller one is tried first"
            reasons.append(f"{machine.type} on {machine.cloud}: {why or 'a preferred cloud has yet to answer'}")
        if held_back:
            return "same-zone", f"same_zone keeps the pool in {self.home} while it has VMs: {'; '.join(reasons)}"
        return "no-offer", "; ".join(reasons)

    def _could_launch_elsewhere(self, key: str, machine: MachineEntry) -> bool:
        if self._offer(key) or self._headroom(key, machine) <= 0 or self._over_budget(machine):
            return False
        offers = self._snapshot.catalog.offers_of(self._name, key)
        return any(offer not in self._snapshot.in_backoff for offer in offers)

    def _over_budget(self, machine: MachineEntry, freed: float = 0) -> str | None:
        return self._budgets.obstacle(self._name, machine, freed) if self._budgets else None

    def _room_in_batch(self, key: str) -> float:
        if (most := self._snapshot.largest_batches.get((self._name, key))) is None:
            return math.inf
        asked = [(one.offer, one.count) for one in self._snapshot.pending if not one.overdue]
        asked += [(offer, count) for (offer, _), count in self.allocated.items()]
        return max(0, most - sum(count for offer, count in asked if (offer.pool, offer.machine) == (self._name, key)))

    def _headroom(self, key: str, machine: MachineEntry) -> int:
        in_pool = self._pool.max - self._in_use.total()
        return in_pool if machine.max is None else min(in_pool, machine.max - self._in_use[key])

    def _offers(self, key: str) -> list[Offer]:
        home, cloud, offers = self.home, self.machines[key].cloud, self._snapshot.catalog.offers_of(self._name, key)
        return [offer for offer in offers if home.admits(cloud, offer.placement)] if home else offers

    def _offer(self, key: str) -> Offer | None:
        return next((offer for offer in self._offers(key) if offer not in self._snapshot.in_backoff), None)
