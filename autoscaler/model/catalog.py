"""The catalog of what each pool can launch: its machines, with their slots and prices, and where they can be placed."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autoscaler.clearml.prices import FetchedPrice
from autoscaler.config import Config, MachineEntry, Pool
from autoscaler.config.models.limits import FETCHED_CURRENCY
from autoscaler.model.vm import Vm
from autoscaler.provider import Provider
from autoscaler_node.clearml.task_images import NO_IMAGE

MachineId = tuple[str, str]
"""A machine is named by its pool and its key."""
Machines = Mapping[str, MachineEntry]
"""One pool's machines by key, in order of preference."""
Images = tuple[str, ...] | None
"""A worker takes the tasks that name one of these images, with `NO_IMAGE` for none. None stands for any task."""
STOPPED_SHARE = 0.01
"""A typed price does not say what the disks cost. On a GPU machine they come to about this share."""


@dataclass(frozen=True)
class Offer:
    """One machine of one pool, in one zone or subnet."""

    pool: str
    machine: str
    placement: str


@dataclass(frozen=True)
class Catalog:
    """The planner and the reports read machines and prices only from here, and never from the config."""

    pools: Mapping[str, Machines] = field(default_factory=dict)
    placements: Mapping[MachineId, Sequence[str]] = field(default_factory=dict)
    """The zones or subnets of each machine, best first."""
    stoppable: frozenset[MachineId] = frozenset()
    fetched: Mapping[MachineId, FetchedPrice] = field(default_factory=dict)
    """The machines whose `price_per_hour` here comes from their cloud, or is yet to."""
    pod_clouds: frozenset[str] = frozenset()
    """The clouds whose workers are pods. A pod has one image for life, which may be one that a task has named."""
    with_docker: frozenset[MachineId] = frozenset()

    @classmethod
    def of(cls, config: Config, providers: Mapping[str, Provider[Any, Any]] | None = None) -> "Catalog":
        """Build the catalog of a config. Only providers know placements, so without them it has none."""
        catalog = cls({name: machine_keys(pool) for name, pool in config.pools.items()})
        catalog = replace(
            catalog,
            pod_clouds=frozenset(name for name, cloud in config.clouds.items() if cloud.runs_containers),
            with_docker=frozenset(one for one, m in catalog.entries() if config.pools[one[0]].agent_for(m).docker),
        )
        if providers is None:
            return catalog
        placements = {one: providers[m.cloud].placements(m.spec) for one, m in catalog.entries()}
        stoppable = (one for one, m in catalog.entries() if not m.spot and providers[m.cloud].can_stop(m.spec))
        return replace(catalog, placements=placements, stoppable=frozenset(stoppable))

    def machines(self, pool: str) -> Machines:
        """Return the pool's machines. A pool that has left the config has none."""
        return self.pools.get(pool, {})

    def machine(self, offer: Offer) -> MachineEntry | None:
        return self.machines(offer.pool).get(offer.machine)

    def entries(self) -> Iterator[tuple[MachineId, MachineEntry]]:
        return (((pool, key), machine) for pool, machines in self.pools.items() for key, machine in machines.items())

    def offers_of(self, pool: str, key: str) -> list[Offer]:
        return [Offer(pool, key, placement) for placement in self.placements[pool, key]]

    def offer_of(self, vm: Vm) -> Offer | None:
        """Return the offer that the VM came from, if that is known and still in the config."""
        places = (vm.placement, vm.subnet, vm.zone, "")
        offers = (Offer(vm.pool, vm.machine, place) for place in places if place is not None)
        return next((offer for offer in offers if offer in self.offers), None)

    def images_of_new(self, pool: str, key: str, task_image: str = NO_IMAGE) -> Images:
        """Return what a new worker of this machine takes, if it is launched for a task that names `task_image`."""
        if pool not in self.pools_with_pods or (pool, key) in self.with_docker:
            return None
        machine = self.machines(pool).get(key)
        if not machine or machine.cloud not in self.pod_clouds:
            return (NO_IMAGE,)
        own = (NO_IMAGE, machine.image or NO_IMAGE)
        return own if task_image in own else (task_image,)

    def images_of(self, vm: Vm, pool: str) -> Images:
        """Return what an existing worker takes. Until its cloud has described a pod, its mailbox must tell."""
        images = vm.images or (vm.delivered and vm.delivered.images) or ()
        # Only a pod is told of a named image, and its cloud may have left the config.
        if any(images) or vm.cloud in self.pod_clouds:
            return images
        return self.images_of_new(pool, vm.machine)

    @cached_property
    def pools_with_pods(self) -> frozenset[str]:
        return frozenset(pool for (pool, _), machine in self.entries() if machine.cloud in self.pod_clouds)

    @cached_property
    def offers(self) -> dict[Offer, str]:
        """Every offer, with the name of its cloud."""
        return {offer: machine.cloud for one, machine in self.entries() for offer in self.offers_of(*one)}


def takes(images: Images, task_image: str) -> bool:
    return images is None or task_image in images


def machine_keys(pool: Pool) -> dict[str, MachineEntry]:
    """Give each machine a key that survives restarts and edits. VMs carry it in a tag, so it must never change."""
    names = [f"{m.cloud}/{m.type}/{'spot' if m.spot else 'on-demand'}" for m in pool.machines]
    numbered = (f"{name}/{names[:index].count(name)}" for index, name in enumerate(names))
    keys = (hashlib.sha256(name.encode()).hexdigest()[:12] for name in numbered)
    return dict(zip(keys, pool.machines, strict=True))


def counted_as(vm: Vm, machines: Machines) -> str:
    """Return the key whose `max` the VM counts against. An edit of the config can change its machine's key."""
    if vm.machine in machines:
        return vm.machine
    alike = (key for key, m in machines.items() if (m.cloud, m.type, m.spot) == (vm.cloud, vm.type, vm.spot))
    return next(alike, vm.machine)


def price_of(vm: Vm, machines: Machines) -> float | None:
    """Return the hourly price of the VM's machine, or else the last price that was known."""
    machine = machines.get(counted_as(vm, machines))
    return vm.price_per_hour if not machine or machine.price_per_hour is None else machine.price_per_hour


def currency_of(vm: Vm, pool: str, catalog: Catalog, config: Config) -> str | None:
    """Return the currency of the VM's price, if that is known."""
    return FETCHED_CURRENCY if (pool, counted_as(vm, catalog.machines(pool))) in catalog.fetched else config.currency


def stopped_price_of(vm: Vm, machines: Machines) -> float | None:
    """Return the hourly price of a stopped VM's disks."""
    machine, price = machines.get(counted_as(vm, machines)), price_of(vm, machines)
    if machine and machine.stopped_price_per_hour is not None:
        return machine.stopped_price_per_hour
    return None if price is None else price * STOPPED_SHARE


def present_price_of(vm: Vm, machines: Machines) -> float | None:
    return stopped_price_of(vm, machines) if vm.costs_only_disks else price_of(vm, machines)


def count_by_machine(vms: Iterable[Vm], machines: Machines) -> Counter[str]:
    return Counter([vm.machine if vm.machine in machines else counted_as(vm, machines) for vm in vms])
