"""Says what has gone wrong with a pool's VMs, for the answers of `why`. The texts may quote a cloud or a VM."""

from collections.abc import Collection, Iterable

from autoscaler.clearml.messages import Obstacle, is_alive
from autoscaler.model.view import FleetView
from autoscaler.model.vm import Vm
from autoscaler.planning.inputs import FAILED_BOOT
from autoscaler.provider import InstanceState
from autoscaler.reporting.forecast import Forecast

MOST_NAMED = 3


def failed_boots(forecast: Forecast, pool: str, images: Collection[str]) -> list[Obstacle]:
    """Return the failed boots that stand in the way of tasks that name these images."""
    failed = (one for one in forecast.obstacles if one.pool == pool and one.kind == FAILED_BOOT)
    return [one for one in failed if not one.image or one.image in images]


def describe_boot(failed: Obstacle) -> str:
    """Complete the clause "the task waits because"."""
    cause = failed.why.rstrip(".")
    return cause if failed.image in cause else f"in the image {failed.image}, {cause}"


def stuck_among(vms: Iterable[Vm], view: FleetView) -> dict[str, str]:
    """Return a message for each stuck VM. The controller has watched for longer, and may reach more clouds."""
    heartbeat = view.record.heartbeat
    known = heartbeat.stuck if heartbeat and not view.leads and is_alive(heartbeat, view.server_now) else {}
    texts = {vm.id: vm.stuck_text if vm.is_stuck(view.now) else known.get(vm.id) for vm in vms}
    return {vm: text for vm, text in texts.items() if text}


def troubles_of(vms: Collection[Vm], view: FleetView, images: Collection[str] = ()) -> list[str]:
    """Quote the clouds on the VMs that are stuck, have a task, or are slow to start for a task of these images.

    A failed boot is an `Obstacle` instead.
    """
    stuck = stuck_among(vms, view)
    starting = {vm.id for vm in vms if vm.instance_state is InstanceState.PENDING and vm.task_image in ("", *images)}
    others = (vm for vm in vms if vm.cloud_reason and (vm.used_slots or vm.id in starting) and vm.id not in stuck)
    texts = [*(text.rstrip(".") for text in stuck.values()), *(f"VM {vm.id}: {vm.cloud_reason}" for vm in others)]
    return texts[:MOST_NAMED] + ["`autoscaler status` shows the others"] * (len(texts) > MOST_NAMED)
