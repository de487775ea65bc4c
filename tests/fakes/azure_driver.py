"""Drives the provider against the fake Azure, without sleeping."""

import uuid
from pathlib import Path

import pytest

from autoscaler.provider import FLEET_TAG, Context, LaunchRequest, Machine, Pending
from autoscaler_azure import AzureOptions, AzureProvider, AzureSettings
from tests.fakes.azure_model import SIZE

SCRIPT = b"\x1f\x8b boot script"
both_modes = pytest.mark.parametrize("mode", ["Uniform", "Flexible"])


def provider_for(cloud, fleet="acme", **changes):
    settings = AzureSettings.model_validate({k: v for k, v in (cloud | changes).items() if k != "provider"})
    return AzureProvider(Context(fleet=fleet, cloud="azure", folder=Path()), settings)


def machine_with(type=SIZE, options=None, **fields):
    return Machine(type=type, options=AzureOptions.model_validate(options or {}), **fields)


def request_for(provider, count=1, zone="", **fields):
    key, machine = uuid.uuid4().hex, machine_with(**fields)
    tags = {FLEET_TAG: provider.context.fleet, "autoscaler-pool": "gpu", "autoscaler-launch": key}
    resolved = provider.resolve(machine, zone)
    return LaunchRequest(
        key=key, count=count, machine=machine, placement=zone, tags=tags, user_data=SCRIPT, resolved=resolved
    )


def outcome(provider, request):
    for _ in range(200):
        if not isinstance(answer := provider.launch(request), Pending):
            return answer
    raise AssertionError("the launch stays pending")


def launch(provider, count=1, **fields):
    return outcome(provider, request_for(provider, count, **fields))


def step_until(provider, request, condition):
    for _ in range(20):
        assert isinstance(provider.launch(request), Pending)
        if condition():
            return
    raise AssertionError("the launch never got there")


def ids(vms):
    return {vm.id for vm in vms}
