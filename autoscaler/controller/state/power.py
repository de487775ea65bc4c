"""Records the stops and starts of VMs."""

from dataclasses import dataclass

from autoscaler.controller.state.backoff import BackoffTable
from autoscaler.controller.state.boot_times import BootTimes
from autoscaler.controller.state.context import Context
from autoscaler.controller.state.vm_table import VmTable
from autoscaler.controller.tags import stopped_at
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission, Vm, VmKey
from autoscaler.planning.start_times import LATE_CALL_S, STOP_TIMEOUT_S
from autoscaler.provider import AuthFailed, Instance, InstanceState, NoCapacity, ProviderError, QuotaExceeded, Unclear
from autoscaler_node.launch_keys import next_launch

_SAME_IN_EVERY_RUN = (
    *("id", "pool", "cloud", "machine", "type", "slots", "zone", "subnet", "image"),
    *("price_per_hour", "settings", "instance_state"),
)


@dataclass(frozen=True)
class Power:
    """The callers of `stop`, `start` and `follow_listing` hold the lock. The other methods take it."""

    context: Context
    vms: VmTable
    backoff: BackoffTable
    times: BootTimes

    def stop(self, vm: Vm, why: str) -> None:
        now = self.context.clock()
        self.vms.move(self.vms.update(vm, stopped_at=now, startable_from=now), VmState.STOPPING, Reason.KEPT, why)

    def start(self, vm: Vm, why: str) -> None:
        """Replace the stopped run with the next one, in one step, so that the pool's count stays the same."""
        launch = next_launch(vm.launch, vm.id)
        if (launch, vm.id) in self.vms.by_key:
            self.vms.move(vm, VmState.TERMINATING, Reason.START_FAILED, "it has been started before, and not by us")
            return
        self.vms.move(vm, VmState.GONE, Reason.STARTED)
        offer = self.context.catalog.offer_of(vm)
        next_run = Vm(
            **{name: getattr(vm, name) for name in _SAME_IN_EVERY_RUN},
            launch=launch,
            placement=offer.placement if offer else "",
            created_at=self.context.clock(),
            first_created_at=vm.born_at,
            state=VmState.STARTING,
            reason=Reason.STARTED,
            admission=Admission.NO,
        )
        self.vms.add(next_run, why)

    def follow_listing(self, vm: Vm, instance: Instance) -> Vm:
        """Apply what the instance's tags and state say of a stop or a start of this very run."""
        vms, now = self.vms, self.context.clock()
        if vm.state is VmState.STARTING and instance.state is InstanceState.RUNNING:
            return self._accept_start(vm)
        if vm.stopped_at is None:
            if (since := stopped_at(instance.tags)) is None and not vm.is_kept:
                return vm
            # The last controller's call may still be on its way.
            since = now if since is None else min(since, now)
            vm = vms.update(vm, stopped_at=since, startable_from=min(now, since + STOP_TIMEOUT_S) + LATE_CALL_S)
        if vm.state in (VmState.STOPPED, VmState.TERMINATING, VmState.GONE):
            return vm
        if not instance.startable:
            return vms.move(vm, VmState.STOPPING, Reason.KEPT, "its tags say that it was being stopped")
        if vm.state is VmState.STOPPING and vm.stopped_at and vm.startable_from == vm.stopped_at:
            self.times.stops.note(vm, now - vm.stopped_at)
        return vms.move(vm, VmState.STOPPED, Reason.KEPT)

    def note_stop_unanswered(self, key: VmKey) -> None:
        with self.context.lock:
            for vm in self.vms.find([key]):
                self.vms.update(vm, startable_from=self.context.clock() + LATE_CALL_S)

    def note_stop_refused(self, key: VmKey, error: ProviderError) -> None:
        with self.context.lock:
            for vm in self.vms.find([key]):
                if vm.state is VmState.STOPPING:
                    self.vms.move(vm, VmState.TERMINATING, Reason.STOP_FAILED, f"it cannot be stopped: {error}")

    def note_start_accepted(self, key: VmKey) -> None:
        with self.context.lock:
            for vm in self.vms.find([key]):
                if vm.state is VmState.STARTING:
                    self._accept_start(self.vms.update(vm, instance_state=InstanceState.PENDING))

    def note_start_failed(self, key: VmKey, error: ProviderError) -> None:
        with self.context.lock:
            for vm in [vm for vm in self.vms.find([key]) if vm.state is VmState.STARTING]:
                offer = self.context.catalog.offer_of(vm)
                has_no_login = isinstance(error, AuthFailed) and not error.signed_in
                if offer and (has_no_login or isinstance(error, NoCapacity | QuotaExceeded)):
                    # The zone's other stopped VMs would be refused too, and then lost.
                    self.backoff.after_refusal(offer, str(error), self.context.clock(), long=False, kind=error.kind)
                elif isinstance(error, Unclear):
                    self.backoff.after_unanswered_start(vm.cloud)
                self.vms.move(vm, VmState.TERMINATING, Reason.START_FAILED, f"it cannot be started: {error}")

    def _accept_start(self, vm: Vm) -> Vm:
        vm = self.vms.update(vm, start_accepted_at=self.context.clock())
        return self.vms.reconcile(self.vms.move(vm, VmState.BOOTING, Reason.STARTED), Reason.REPORTED, "")
