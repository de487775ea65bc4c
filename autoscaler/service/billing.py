"""Warns, as `run` stops, of VMs that cannot end their own bill."""

from collections import Counter, defaultdict

import structlog

from autoscaler.model.states import VmState
from autoscaler.provider import InstanceState
from autoscaler.reporting.service_state import ServiceState
from autoscaler.text.plurals import counted

log = structlog.get_logger()


def warn_of_billing(service: ServiceState) -> None:
    """This waits for no lock and makes no call, so that it cannot keep `run` from stopping."""
    if not (view := service.peek()):
        return
    config = view.config
    machines = {machine.cloud: machine.spec for pool in config.pools.values() for machine in pool.machines}
    billing = {cloud for cloud, machine in machines.items() if config.provider(cloud).deallocate_script(machine)}
    types: dict[str, Counter[str]] = defaultdict(Counter)
    for vm in view.vms.values():
        is_going = vm.state is VmState.GONE or vm.instance_state is InstanceState.TERMINATING or vm.is_kept
        deallocates = (vm.fingerprint or {}).get("deallocates")
        if not is_going and (deallocates == "no" or (deallocates is None and vm.cloud in billing)):
            types[vm.cloud][vm.type or "of unknown type"] += 1
    for cloud, counts in sorted(types.items()):
        listed = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        message = (
            f"{counted(counts.total(), 'VM')} on {cloud} ({listed}) will go on being billed in full, even after a "
            "power-off, as no right to deallocate has been shown. Start `autoscaler run` again, or run "
            "`autoscaler down`. `autoscaler doctor --policy` prints the grant that a VM needs to deallocate itself"
        )
        log.warning("still-billed", cloud=cloud, message=message)
