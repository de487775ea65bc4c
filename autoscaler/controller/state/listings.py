"""Applies what a cloud says of its VMs. The cloud is the truth about which VMs exist."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autoscaler.controller.settings_key import decrypt_tag
from autoscaler.controller.state.clouds import Clouds
from autoscaler.controller.state.context import Context
from autoscaler.controller.state.events import EventLog
from autoscaler.controller.state.intent_table import IntentTable
from autoscaler.controller.state.power import Power
from autoscaler.controller.state.requeues import RequeueTimers
from autoscaler.controller.state.vm_table import VmTable
from autoscaler.controller.tags import (
    CLOUD_TAG,
    CREATED_TAG,
    DEADLINE_TAG,
    MACHINE_TAG,
    POOL_TAG,
    SETTINGS_TAG,
    SLOTS_TAG,
    images_in,
    number_in,
)
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission, Vm, VmKey
from autoscaler.provider import FLEET_TAG, Instance, InstanceState
from autoscaler.provider.runs import LAUNCH_TAG, STARTED_TAG
from autoscaler.text.shortening import shortened
from autoscaler_node.escaping import harmless
from autoscaler_node.launch_keys import is_later_run, next_launch

NEW_VM_LAGS = 4
"""A VM that was never listed has this many times the provider's `listing_lag` to appear."""
LAST_REPORT_S = 10
"""A report that a VM wrote just before its end can be read this much later."""
LONGEST_REASON = 600


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One answer of one cloud, which is complete for all placements that are not `unread`."""

    cloud: str
    began_at: float
    instances: Iterable[Instance]
    absent: Iterable[VmKey]
    """The VMs that the cloud does not know, even when it is asked for them by id."""
    same_account: bool
    """The answer is known to be from the account that has the VMs."""
    lag: float
    """The provider's `listing_lag`."""
    doubt: str | None
    unread: Mapping[str, str]
    """See `PartlyListed`."""


@dataclass(frozen=True)
class Listings:
    """Reconciles VMs with their clouds. Its caller holds the lock."""

    context: Context
    vms: VmTable
    intents: IntentTable
    clouds: Clouds
    events: EventLog
    requeues: RequeueTimers
    power: Power
    adopts: Callable[[Vm], bool]
    """This says whether an unknown VM of the fleet is ours to manage. A probe takes on only the VMs of probes."""

    def apply(self, listing: Listing, read_at: float | None) -> None:
        fleet, launches = self.context.config.fleet, {}
        for instance in listing.instances:
            # An instance without a launch key is not of our making, whatever other tags it has.
            if instance.tags.get(FLEET_TAG) == fleet and LAUNCH_TAG in instance.tags:
                launches[instance.id] = instance.tags[LAUNCH_TAG]
                self._note_listed(listing.cloud, instance)
        for vm in self.vms.find(listing.absent):
            if (listed := launches.get(vm.id)) and is_later_run(listed, vm.launch, vm.id):
                self.vms.move(self.vms.update(vm, tasks_settled=True), VmState.GONE, Reason.STARTED)
            elif not (listed and vm.confirmed and vm.launch == next_launch(listed, vm.id)):
                self._note_absent(vm, listing, read_at)

    def note_launched(self, cloud: str, instance: Instance) -> None:
        if vm := self.vms.by_key.get((instance.tags[LAUNCH_TAG], instance.id)):
            self.vms.save(vm, **self._description(vm, instance))
        else:
            vm = self._new_vm(cloud, instance)
            self.vms.add(vm, vm.machine_text)

    def note_gone(self, vm: Vm, why: str) -> None:
        if vm.state is VmState.GONE:
            return
        code = Reason.REMOVED if vm.state is VmState.TERMINATING else Reason.ENDED_BY_CLOUD
        if self.vms.update(self.vms.move(vm, VmState.GONE, code, why), tasks_settled=False).may_have_left_tasks:
            self.requeues.seek_stranded()

    def _note_listed(self, cloud: str, instance: Instance) -> None:
        vms, configured = self.vms, self.context.config.clouds
        vm = vms.by_key.get((instance.tags[LAUNCH_TAG], instance.id))
        next_run = vms.by_key.get((next_launch(instance.tags[LAUNCH_TAG], instance.id), instance.id))
        if is_behind := bool(next_run and next_run.confirmed):
            # The start has yet to change the tags, or the listing lags. It then shows only that the VM exists.
            assert next_run
            vm, is_ending = next_run, instance.state in (InstanceState.TERMINATING, InstanceState.GONE)
            instance = replace(instance, state=instance.state if is_ending else vm.instance_state or instance.state)
        if not vm:
            vm = self._new_vm(cloud, instance)
            if instance.state is InstanceState.GONE or not self.adopts(vm):
                return
            vm = vms.add(vm, "found by its tags")
        if vm.cloud != cloud:
            # Two entries under `clouds` can see the same VMs. This one steps in only for a VM that has lost its own.
            has_its_own = vm.cloud in configured or cloud not in configured
            if has_its_own and vm.cloud in self.clouds.statuses and vm.missing_since is None:
                return
            vm = vms.save(vm, cloud=cloud)
        if vm.state is VmState.STOPPING and instance.state is InstanceState.TERMINATING:
            # Some clouds show a stop and a deletion alike. After a deletion, the VM will be missing.
            instance = replace(instance, state=InstanceState.STOPPED)
        if vm.instance_state is None or instance.image not in (None, vm.image):
            vm = vms.save(vm, **self._description(vm, instance))
        running_at = self.context.clock() if instance.state is InstanceState.RUNNING else vm.listed_running_at
        vm = vms.update(
            vm, instance_state=instance.state, missing_since=None, unlisted=False, listed_running_at=running_at
        )
        if instance.reclaimed is not vm.reclaimed:
            vm = vms.update(vm, reclaimed=instance.reclaimed)
        if not is_behind and (instance.reason or instance.out_of_memory or vm.cloud_reason):
            out_of_memory = vm.out_of_memory or instance.out_of_memory
            vm = vms.update(vm, cloud_reason=_cloud_reason(vm, instance), out_of_memory=out_of_memory)

        if instance.state is InstanceState.GONE:
            self.note_gone(vm, instance.reason or "")
        elif instance.state is InstanceState.TERMINATING:
            if vm.state is not VmState.GONE:
                vms.move(vm, VmState.TERMINATING, Reason.ENDED_BY_CLOUD, instance.reason or "")
        elif vm.state is VmState.GONE:
            state = VmState.BOOTING if vm.terminate_sent_at is None else VmState.TERMINATING
            vms.reconcile(vms.move(vm, state, Reason.ADOPTED, "the cloud lists it again"), Reason.REPORTED, "")
        if not is_behind:
            self.power.follow_listing(vms.by_key[vm.key], instance)

    def _note_absent(self, vm: Vm, listing: Listing, read_at: float | None) -> None:
        now, lag = self.context.clock(), listing.lag
        missing_since = now if vm.missing_since is None else vm.missing_since
        vm = self.vms.update(vm, missing_since=missing_since)
        # The database, or the answer to a replayed launch, can name a VM that ended long ago.
        new_since = min(vm.watched_since, vm.created_at) if vm.confirmed else vm.watched_since
        if vm.instance_state is None and now - new_since < NEW_VM_LAGS * lag:
            return
        # A cloud does not object when it is told to end a VM that it does not know, so the account must be certain.
        ended = listing.same_account and vm.terminate_sent_at is not None and vm.terminate_sent_at <= missing_since
        expected = vm.state is VmState.TERMINATING and (ended or vm.instance_state is InstanceState.TERMINATING)
        # A probe removes its own VMs, which hold no task, so a controller need not wait for their silence.
        is_over = (vm.probe and not self.context.probe and listing.same_account) or vm.has_gone_quiet(read_at)
        if expected or (is_over and now - missing_since >= lag):
            self.note_gone(vm, "the cloud no longer has it")
        elif not vm.confirmed and vm.admission is Admission.NO and vm.launch not in self.intents.by_key:
            why = "it runs our boot script, but its cloud does not list it as ours"
            self.vms.move(vm, VmState.GONE, Reason.NOT_OURS, why)
        elif vm.heard_at > missing_since + max(lag, LAST_REPORT_S) and not vm.probe:
            vm = self.vms.update(vm, unlisted=True)
            message = f"{vm.id} still reports, but {vm.cloud} does not list it: has the account or region changed?"
            self.events.report_fault(f"finding VMs on {vm.cloud}", "vm-unlisted", message, vm=vm)

    def _new_vm(self, cloud: str, instance: Instance) -> Vm:
        tags = instance.tags
        vm = Vm(
            launch=tags[LAUNCH_TAG],
            id=instance.id,
            cloud=tags.get(CLOUD_TAG, cloud),
            pool=tags.get(POOL_TAG, ""),
            created_at=self.context.clock(),
        )
        return vm.replace(**self._description(vm, instance))

    def _description(self, vm: Vm, instance: Instance) -> dict[str, Any]:
        """Return the fields of a VM that come from its instance and its tags."""
        tags, created_at = instance.tags, vm.created_at
        run_began_at = number_in(tags, STARTED_TAG) or instance.created_at
        if run_began_at and not vm.confirmed:
            # The cloud's clock need not agree with ours, by which the VM's time is counted.
            ordered_at = intent.created_at if (intent := self.intents.by_key.get(vm.launch)) else 0
            created_at = min(max(run_began_at, ordered_at), self.context.clock())
        first_created_at = number_in(tags, CREATED_TAG) or instance.created_at
        return {
            "machine": tags.get(MACHINE_TAG, ""),
            "slots": number_in(tags, SLOTS_TAG) or vm.slots,
            "created_at": created_at,
            "first_created_at": min(first_created_at, created_at) if vm.was_started and first_created_at else None,
            "type": instance.type or vm.type,
            "spot": instance.spot,
            "zone": instance.zone,
            "subnet": instance.subnet or vm.subnet,
            "image": instance.image or vm.image,
            "images": images_in(tags, instance.image),
            "settings": decrypt_tag(tags.get(SETTINGS_TAG), self.context.settings_key),
            "deadline": number_in(tags, DEADLINE_TAG),
        }


def _cloud_reason(vm: Vm, instance: Instance) -> str | None:
    """Return what the cloud says is wrong, on one line. The cause of a VM's end outlasts its deletion."""
    said = shortened(" ".join(harmless(instance.reason or "").split()).rstrip("."), LONGEST_REASON) or None
    if instance.state in (InstanceState.PENDING, InstanceState.RUNNING):
        return said
    # A cloud explains our own stop or termination too. A pod's node can fail after that, and hold it up.
    is_our_doing = vm.stopped_at is not None or vm.terminate_sent_at is not None
    had_ended = vm.reason in (Reason.BOOT_FAILED, Reason.OUT_OF_MEMORY, Reason.POWERED_OFF)
    is_no_news = not said or (is_our_doing and not vm.is_pod) or (had_ended and vm.cloud_reason)
    return vm.cloud_reason if is_no_news else said
