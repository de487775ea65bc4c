"""In a pool with pods, a worker takes only the tasks of its own image, and overtakes the others.

A task must not be overtaken for ever for lack of room, so the workers of other images then give way.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from autoscaler.model.actions import Plan
from autoscaler.model.catalog import takes
from autoscaler.model.launches import PendingLaunch
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Vm
from autoscaler.planning.allocation import LaunchAllocator, SlotBin
from autoscaler.planning.removal import retire
from autoscaler_node.clearml.task_images import NO_IMAGE

UNSCHEDULED_S = 15
"""A pod that has had no node for this long is taken to lack room."""
LEAVES_IN_S = 120
"""The place of a worker that takes longer to leave, as on a dead node, is no longer counted on."""


def runs_of_images(snapshot: Snapshot, queue: str, first: int, last: int) -> Iterator[tuple[str, int]]:
    """Yield each image with the number of consecutive tasks that name it, for these places in the queue."""
    known = snapshot.images.get(queue, ())[first:last]
    for image, run in groupby(known):
        yield image, len(list(run))
    if rest := last - first - len(known):
        yield NO_IMAGE, rest


class GiveWay:
    """Finds places for tasks in the order in which they wait. Call `to` for each run of tasks once it is placed."""

    def __init__(
        self,
        members: Collection[Vm],
        pending: Sequence[PendingLaunch],
        bins: Sequence[SlotBin],
        allocator: LaunchAllocator,
        now: float,
        result: Plan,
    ) -> None:
        self._bins, self._allocator, self._result = bins, allocator, result
        self._leaving = [vm for vm in members if _is_leaving(vm) and vm.leaving_for(now) < LEAVES_IN_S]
        self._unscheduled = [launch for launch in pending if launch.age_s >= UNSCHEDULED_S]
        self._exhausted: set[tuple[str, int]] = set()
        """No further place can be freed for these images and widths."""
        self.is_needed = False
        """Some task lacks a place, which must not go to a worker that no task needs."""

    def to(self, image: str, width: int, tasks: int, unserved: int) -> None:
        for launch in [one for one in self._unscheduled if one.task_image == image][: tasks - unserved]:
            self._unscheduled.remove(launch)
            self._free_places(1, image, [vm for vm in self._others(image) if vm.machine == launch.offer.machine])
        if unserved and (image, width) not in self._exhausted:
            fitting = [vm for vm in self._others(image) if self._allocator.would_use_place_of(vm, width, image)]
            if not self._free_places(unserved, image, fitting):
                self._exhausted.add((image, width))

    def _others(self, image: str) -> list[Vm]:
        """Return the workers that could make room: those that leave, and those that cannot take such a task."""
        staying = (one.vm for one in self._bins if one.vm and one.slots and not takes(one.images, image))
        # A worker that already waits for an earlier task overtakes no later one.
        return self._leaving + [vm for vm in staying if vm.key not in self._result.yielding]

    def _free_places(self, count: int, image: str, fitting: list[Vm]) -> bool:
        """Count on workers that leave, and then retire idle ones. Return whether those were enough."""
        self.is_needed |= bool(fitting)
        keys = {vm.key for vm in fitting}
        for vm in [vm for vm in self._leaving if vm.key in keys][:count]:
            self._leaving.remove(vm)
            keys.remove(vm.key)
            count -= 1
        for one in reversed(self._bins):
            if count and one.vm and one.vm.key in keys and one.vm.state is VmState.IDLE and not one.needed:
                what = f"the image {image}" if image else "the pool's own image"
                self._result.actions.append(retire(one.vm, Reason.PLACE_NEEDED, f"its place is needed for {what}"))
                one.slots, one.free, one.needed = 0, 0, True
                keys.remove(one.vm.key)
                count -= 1
        if count:
            # Nobody can tell which task will end first, so all of them wait, and the first that is idle is retired.
            self._result.yielding.update(dict.fromkeys(keys, (image,)))
        return not count


def _is_leaving(vm: Vm) -> bool:
    return vm.state in (VmState.DRAINED, VmState.TERMINATING) or (vm.closing and not vm.used_slots)
