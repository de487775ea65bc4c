"""Makes all calls to one cloud. Each cloud has its own worker, so that a slow one holds up nothing else."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from autoscaler.controller.act.launcher import Launcher
from autoscaler.controller.act.stops_and_starts import StopsAndStarts
from autoscaler.controller.cloud_calls import CloudCalls
from autoscaler.controller.observe.accounts import AccountCheck
from autoscaler.controller.observe.consoles import Consoles
from autoscaler.controller.state.fleet import FleetState
from autoscaler.controller.state.listings import Listing
from autoscaler.model.clouds import CloudStatus
from autoscaler.model.states import VmState
from autoscaler.model.vm import Vm, VmKey
from autoscaler.planning.removal import may_terminate
from autoscaler.provider import (
    AuthFailed,
    Instance,
    InstanceState,
    InvalidRequest,
    PartlyListed,
    Provider,
    ProviderError,
)
from autoscaler.provider.runs import LAUNCH_TAG
from autoscaler.text.plurals import counted

SLOW_RETRY_S = 60
TERMINATE_AGAIN_S = 20


class CloudWorker:
    """Each `step` terminates the VMs that are due, advances launches, starts and stops, and lists the cloud."""

    def __init__(self, name: str, provider: Provider[Any, Any], fleet: FleetState) -> None:
        self.name = name
        self._provider = provider
        self._fleet = fleet
        self._calls = CloudCalls(name, fleet.clock)
        self._launcher = Launcher(name, provider, fleet, self._calls)
        self._power = StopsAndStarts(name, provider, fleet, self._calls)
        self._consoles = Consoles(name, provider, fleet, self._calls)
        self._account = AccountCheck(name, provider, fleet, self._calls)
        self._list_at = fleet.clock()
        # A probe launches at once, and its launch finds the same faults.
        self._verified = fleet.probe is not None

    def reconfigure(self, provider: Provider[Any, Any]) -> None:
        """A call that is under way ends with the old provider."""
        self._verified = False
        if provider is self._provider:
            return
        self._fleet.launches.forget_pending(self.name)
        self._provider = self._launcher.provider = self._power.provider = self._consoles.provider = provider
        self._account = AccountCheck(self.name, provider, self._fleet, self._calls)
        self.list_soon()

    def step(self) -> None:
        fleet = self._fleet
        if self.name not in fleet.clouds.statuses:
            return
        is_held_by_probe = any(self.name in claim.holds for claim in fleet.reading.probes.values())
        is_barred = is_held_by_probe or self._status.moved
        changes = () if is_barred else (self._terminate_due, self._launcher.step, self._power.step)
        for duty in (*changes, self._list_if_due, self._verify_once, self._consoles.read_unheard):
            if self._calls.allowed:
                duty()
                fleet.commits.commit()
        has_left = self.name not in fleet.config.clouds and self._status.listed_at is not None
        if has_left and fleet.drop_cloud_if_unused(self.name):
            fleet.events.emit("cloud-emptied", "the cloud has left the config, and has no more VMs", cloud=self.name)

    def read(self) -> None:
        """Bring the state up to date with this cloud, or raise `ProviderError`.

        After `PartlyListed`, the zones that did answer are up to date. After any other error, nothing has changed.
        """
        began_at, partly = self._fleet.clock(), None
        with self._calls.guarded():
            try:
                instances = list(self._provider.list())
            except PartlyListed as error:
                instances, partly = list(error.instances), error
            doubt = self._provider.doubt()
            expected, listed = [vm for vm in self._fleet.vms.living() if vm.cloud == self.name], _keys(instances)
            if partly:
                expected = [vm for vm in expected if vm.zone and vm.zone not in partly.unread]
            # A listing can lag, so a VM counts as absent only if a lookup by its id does not find it either.
            unlisted = {vm.id for vm in expected if vm.key not in listed}
            instances += self._provider.lookup(unlisted) if unlisted else []
        present = _keys(instances)
        absent = [vm.key for vm in expected if vm.key not in present]
        listing = Listing(
            cloud=self.name,
            began_at=began_at,
            instances=instances,
            absent=absent,
            same_account=self._account.check(present, absent),
            lag=self._provider.listing_lag,
            doubt=doubt,
            unread=partly.unread if partly else {},
        )
        self._fleet.apply_listing(listing)
        self._launcher.wants_listing = False
        if partly:
            raise partly

    def list_soon(self) -> None:
        self._list_at = min(self._list_at, self._fleet.clock() + 1)

    def assume_listings(self, moment: float) -> float:
        """Act as if the cloud had been listed until then without news, for the simulator. Return the next time."""
        interval = self._provider.listing_interval
        if self._list_at < moment and self._status.listed_at is not None:
            self._list_at += interval * math.ceil((moment - self._list_at) / interval)
            self._fleet.clouds.note_listed(self.name, self._list_at - interval, self._status.doubt)
        return self._list_at

    def objections(self) -> list[str]:
        """Return why the cloud would refuse its machines, as far as it can be asked. A launch finds the rest."""
        found = []
        for name, pool in self._fleet.config.pools.items():
            for index, machine in enumerate(pool.machines):
                try:
                    with self._calls.guarded():
                        if machine.cloud == self.name and self._calls.allowed:
                            self._provider.verify(machine.spec)
                except InvalidRequest as error:
                    found.append(f"pools.{name}.machines[{index}]: {error}")
                except ProviderError:
                    continue
        return found

    @property
    def _status(self) -> CloudStatus:
        return self._fleet.clouds.statuses[self.name]

    def _verify_once(self) -> None:
        if not self._verified and self._status.listed_at is not None:
            self._verified = True
            for objection in self.objections():
                self._fleet.events.emit("cloud-config", objection, cloud=self.name, warn=True)

    def _list_if_due(self) -> None:
        fleet, subject = self._fleet, f"listing {self.name}"
        if fleet.clock() < self._list_at and (not self._launcher.wants_listing or self._status.error):
            return
        pause = self._provider.listing_interval
        try:
            self.read()
        except ProviderError as error:
            needs_a_person = isinstance(error, AuthFailed | InvalidRequest)
            fleet.clouds.note_listing_failed(self.name, str(error), needs_a_person=needs_a_person)
            fleet.events.report_fault(subject, f"cloud-{error.kind}", f"cannot list VMs: {error}", cloud=self.name)
            pause = SLOW_RETRY_S if needs_a_person else pause
        else:
            fleet.events.clear_fault(subject)
            # A failed tidying is tried again after the next listing.
            with contextlib.suppress(ProviderError), self._calls.guarded():
                if fleet.is_leader or fleet.probe:
                    self._provider.tidy()
        self._list_at = fleet.clock() + pause

    def _terminate_due(self) -> None:
        fleet, now, subject = self._fleet, self._fleet.clock(), f"terminating on {self.name}"
        if not ((due := self._due(now)) and fleet.leadership.holds_lock):
            return
        # A decision must be stored before it is carried out.
        fleet.commits.wait()
        self._consoles.read_before_terminating(due)
        # Both steps can take long, and a silent VM may have been heard meanwhile.
        stored = {vm.key for vm in due}
        due = [vm for vm in self._due(now) if vm.key in stored]
        if not (due and self._calls.allowed and fleet.leadership.holds_lock):
            return
        fleet.vms.note_terminate_sent([vm.key for vm in due], now)
        try:
            with self._calls.guarded():
                failures = self._provider.terminate([vm.id for vm in due])
        except ProviderError as error:
            failures = {vm.id: error for vm in due}
        if fleet.probe:
            self.list_soon()
        fleet.clouds.note_termination(self.name, next(map(str, failures.values()), None))
        if failures:
            vm_id, first = next(iter(failures.items()))
            message = f"cannot terminate {counted(len(failures), 'VM')}, and will keep trying; {vm_id}: {first}"
            fleet.events.report_fault(subject, f"cloud-{first.kind}", message, cloud=self.name)
            for failure in failures.values():
                self._calls.obey(failure)
        else:
            fleet.events.clear_fault(subject)

    def _due(self, now: float) -> list[Vm]:
        fleet, terminating = self._fleet, VmState.TERMINATING
        # The time of the read is taken before the VMs, so that it cannot be newer than their reports.
        read_at = fleet.reading.read_at if fleet.is_leader else None
        return [
            vm
            for vm in fleet.vms.all()
            if vm.state is terminating
            and vm.cloud == self.name
            and vm.instance_state not in (None, InstanceState.TERMINATING)
            and (vm.terminate_sent_at is None or now - vm.terminate_sent_at >= TERMINATE_AGAIN_S)
            and (fleet.probe or may_terminate(vm, fleet.pools.rules_for(vm), read_at))
            and not fleet.vms.has_later_run(vm)
        ]


def _keys(instances: Sequence[Instance]) -> set[VmKey]:
    return {(instance.tags.get(LAUNCH_TAG, ""), instance.id) for instance in instances}
