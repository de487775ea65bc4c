"""Writes each VM's orders into its mailbox."""

from collections.abc import Mapping
from functools import lru_cache

from autoscaler.clearml.fleet_project import FleetProject
from autoscaler.clearml.messages import ADMITTED, NOT_ADMITTED, AdmittingControl, Control, MachineFacts
from autoscaler.controller.cost.children import Children
from autoscaler.controller.state.fleet import FleetState
from autoscaler.model.catalog import currency_of, price_of
from autoscaler.model.vm import Admission, Vm
from autoscaler_node.clearml.task_images import NO_IMAGE

DELIVERY_S = 5
"""Orders that are not written by then wait for the next turn, so that a thousand admissions hold up no heartbeat."""
_YES = Admission.YES


class ControlWriter:
    """Reconciles what each mailbox holds with what it should hold, so a failed write or a new mailbox needs no care."""

    def __init__(self, fleet: FleetState, project: FleetProject, children: Children) -> None:
        self._fleet = fleet
        self._project = project
        self._children = children

    def deliver(self) -> None:
        fleet, down = self._fleet, self._fleet.reading.record.down
        fleet.vms.close_terminating(force=bool(down and down.force))
        head_starts, renamed, narrows = fleet.published.head_starts, fleet.queues.renamed, self._children.spent_since
        due = []
        for vm in fleet.vms.living():
            control = _control_for(vm, self._plain_control(vm), head_starts)
            if renamed and (own := _served_by(vm, renamed)):
                control = control.model_copy(update={"renamed": own})
            if control.admit and (fleet.catalog.pod_clouds or vm.images or (vm.delivered and vm.delivered.images)):
                control = self._with_images(control, vm)
            if narrows and self._children.narrows(vm):
                control = control.model_copy(update={"only_tasks": self._only_tasks(vm)})
            if control is not vm.delivered and vm.mailbox and control != vm.delivered:
                due.append((vm, vm.mailbox, control))
        until = fleet.clock() + DELIVERY_S
        for vm, mailbox, control in due:
            if fleet.clock() > until or not fleet.is_leader:
                return
            if self._project.write_control(mailbox, self._with_boot_times(control, vm)):
                fleet.vms.note_delivery(vm.key, control)
            else:
                fleet.vms.note_mailbox_gone(vm.key)

    def _plain_control(self, vm: Vm) -> Control:
        """Return the orders of a VM of which nothing special is asked."""
        if vm.admission is not _YES:
            return NOT_ADMITTED
        if not (vm.confirmed and vm.report and "machine" in vm.report.obeys):
            # Until the cloud has described the VM, what an earlier controller told it stands.
            told = vm.delivered.machine if vm.delivered else None
            return Control(admit=True, machine=told) if told else ADMITTED
        fleet, pool = self._fleet, self._fleet.pools.name_of(vm)
        price, currency = price_of(vm, fleet.catalog.machines(pool)), currency_of(vm, pool, fleet.catalog, fleet.config)
        return _admitted_on(vm.cloud, vm.type, vm.zone, vm.spot, price, currency)

    def _with_images(self, control: Control, vm: Vm) -> Control:
        fleet, pool = self._fleet, self._fleet.pools.name_of(vm)
        images = fleet.catalog.images_of(vm, pool)
        if images is None and pool in fleet.catalog.pools_with_pods:
            # The VM may be from before its machine had Docker. One that does have it ignores this.
            images = (NO_IMAGE,)
        yields_to = fleet.published.last_plan.yielding.get(vm.key, ())
        return control.model_copy(update={"images": images, "yields_to": yields_to})

    def _with_boot_times(self, control: Control, vm: Vm) -> Control:
        if not control.admit or not vm.report or vm.report.admitted:
            return control
        now, server_now = self._fleet.clock(), self._fleet.server_clock()
        return AdmittingControl(**dict(control), launched_at=server_now - (now - vm.created_at), admitted_at=server_now)

    def _only_tasks(self, vm: Vm) -> tuple[str, ...]:
        # The list changes with every pop, and a full VM has no use for it.
        return self._children.only_tasks.get(self._fleet.pools.name_of(vm), ()) if vm.used_slots < vm.slots else ()


@lru_cache(maxsize=1024)
def _admitted_on(
    cloud: str, kind: str, zone: str | None, spot: bool, price: float | None, currency: str | None
) -> Control:
    machine = MachineFacts(cloud=cloud, type=kind, zone=zone, spot=spot, price_per_hour=price, currency=currency)
    return Control(admit=True, machine=machine)


def _control_for(vm: Vm, plain: Control, head_starts: Mapping[str, dict[str, float]]) -> Control:
    if not (vm.drain or vm.pause or vm.held_at or vm.spared or vm.pool in head_starts):
        return plain
    orders = {"drain": vm.drain, "pause": vm.pause, "held_at": vm.held_at, "spared": vm.spared}
    return plain.model_copy(update=orders | {"head_start": head_starts.get(vm.pool, {})})


def _served_by(vm: Vm, renamed: Mapping[str, str]) -> dict[str, str]:
    served = (vm.report and vm.report.queues) or {}
    return {name: present for name, present in renamed.items() if name in served}
