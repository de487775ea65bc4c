"""Remembers which settings have booted, and reports at once when a change of the config has broken a pool."""

from collections.abc import Iterable

from autoscaler.controller.state.fleet import FleetState
from autoscaler.model.actions import Action, Admit, Drain, Hold, Terminate
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission, Vm
from autoscaler.planning.failed_boots import FAILED_BOOTS
from autoscaler.text.plurals import counted

_REPLACED = (Reason.OUTDATED, Reason.QUEUES_CHANGED, Reason.POOL_REMOVED)


class SettingsWatch:
    """Follows the boots and the replacements among the applied actions."""

    def __init__(self, fleet: FleetState) -> None:
        self._fleet = fleet
        self._replacing: set[str] = set()
        """The pools that have given up a VM for its settings since their last good boot."""
        self._reported: set[str] = set()
        """The settings tags whose failure has been reported."""

    def note(self, actions: Iterable[Action]) -> None:
        fleet = self._fleet
        for action in actions:
            match action:
                case Admit(vm) | Terminate(vm) | Hold(vm) if vm.task_image:
                    # A boot in a task's image does not try the pool's own.
                    pass
                case Admit(vm) if vm.settings and self._is_current(vm) and not vm.was_started:
                    fleet.publish(
                        booted={**fleet.published.booted, (vm.pool, vm.machine): (vm.settings, fleet.clock())}
                    )
                    self._replacing.discard(vm.pool)
                case Drain(vm, code=code) if code in _REPLACED and not self._is_current(vm):
                    self._replacing.add(fleet.pools.name_of(vm))
                case Terminate(vm, code, reason) | Hold(vm, code, reason) if (
                    code in FAILED_BOOTS and not vm.was_started
                ):
                    self._report_if_new(vm, reason)

    def _is_current(self, vm: Vm) -> bool:
        return vm.settings == self._fleet.settings.get((vm.pool, vm.machine))

    def _report_if_new(self, failed: Vm, reason: str) -> None:
        fleet, tag = self._fleet, failed.settings
        worked, _ = fleet.published.booted.get((failed.pool, failed.machine), (None, 0))
        if not tag or tag == worked or tag in self._reported or not self._is_current(failed):
            return
        admitted = (vm for vm in fleet.vms.living() if vm.admission is Admission.YES)
        old = [vm for vm in admitted if fleet.pools.name_of(vm) == failed.pool]
        has_changed = worked or failed.pool in self._replacing or not all(map(self._is_current, old))
        if not has_changed or any(vm.settings == tag for vm in old):
            return
        self._reported.add(tag)
        working = sum(vm.state in (VmState.IDLE, VmState.BUSY) for vm in old)
        fate = f"it has {counted(working, 'older VM')} at work" if working else "it has no VM left that takes tasks"
        message = (
            f"the new settings of pool {failed.pool} have failed to boot, and {fate}. To go back, undo the change and "
            f"reload the config. `autoscaler logs` has the boot log of {failed.id}: {reason}"
        )
        fleet.events.emit("settings-failed", message, vm=failed, warn=True)
