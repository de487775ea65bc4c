"""NVIDIA's GPU models, and which images and drivers can run them."""

import re
from typing import Any, NamedTuple

from autoscaler.provider.findings import Finding
from autoscaler.provider.hardware import GpuSpec
from autoscaler.provider.values import Machine

_NO_LAST = 9999


class _Drivers(NamedTuple):
    """The first and the last branch of the data-centre driver that support a model."""

    first: int
    last: int = _NO_LAST


_MODELS = {
    "K80": _Drivers(0, 470),
    **dict.fromkeys(("M60", "P4", "P40", "P100", "V100"), _Drivers(0, 580)),
    **dict.fromkeys(("T4", "T4G", "A10", "A10G", "A100"), _Drivers(470)),
    **dict.fromkeys(("L4", "L40", "H100"), _Drivers(525)),
    **dict.fromkeys(("L40S", "H200", "GH200"), _Drivers(535)),
    **dict.fromkeys(("B200", "GB200", "RTX PRO 6000"), _Drivers(570)),
    **dict.fromkeys(("B300", "GB300"), _Drivers(580)),
}
_LEAVE_IT = "Leave out image and agent.install_gpu_driver, and the VM gets a pair that suits its GPU."


def gpu_model(name: str) -> str:
    """Return the model in a cloud's name for a GPU, such as T4 for nvidia-tesla-t4. An unknown name is only tidied."""
    words = [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if word not in ("NVIDIA", "TESLA", "SERVER")]
    return next((word for word in words if word in _MODELS), " ".join(words))


def needs_proprietary_driver(model: str) -> bool:
    """Return whether the GPU is older than Turing, so that an image with the open kernel modules cannot run it."""
    return model in _MODELS and _MODELS[model].last != _NO_LAST


def gpu_finding(machine: Machine[Any], gpus: GpuSpec, image: str, has_driver: bool | None) -> Finding:
    """Judge whether a machine's GPUs will have a driver. `has_driver` is None if that is unknown of the image.

    An image whose driver cannot run these GPUs has none. The machine must name the image: a provider's own choice needs
    no judging, apart from `hardware_finding`.
    """
    kind = machine.type
    if problem := hardware_finding(machine, gpus, has_driver):
        return problem
    if not gpus.count or machine.gpus == 0:
        return Finding.ok(f"{kind} needs no GPU driver")
    if machine.install_driver:
        return Finding.ok(f"{kind} gets its driver from agent.install_gpu_driver")
    if has_driver:
        return Finding.ok(f"going by its name, {image} has an NVIDIA driver")
    if has_driver is None:
        return Finding.unchecked(
            f"cannot tell whether {image} has an NVIDIA driver", "`autoscaler probe --task` boots a VM and finds out."
        )
    message = f"{kind} has a GPU, but {image} has no NVIDIA driver" + f" for the {gpus.model}" * bool(gpus.model)
    if machine.script_may_install_driver:
        return Finding.note("image", message, "Make sure that agent.init_script installs one.")
    remedy = _LEAVE_IT if gpus.model else 'Set image to one with a driver, or set agent.install_gpu_driver: "580".'
    return Finding.failed("image", message, remedy)


def hardware_finding(machine: Machine[Any], gpus: GpuSpec, has_driver: bool | None = None) -> Finding | None:
    """Return a failure if the machine's `gpus` or `install_gpu_driver` cannot work on these GPUs."""
    kind, branch = machine.type, machine.install_driver
    if machine.gpus and machine.gpus != gpus.count:
        message = f"gpus is {machine.gpus}, but {kind} has {gpus.count} NVIDIA GPU{'s' * (gpus.count != 1)}"
        return Finding.failed("gpus", message, "Correct gpus, leave it out, or choose another type.")
    # A VM installs no driver on an image that has one, which any image of the user's might.
    if not (branch and gpus.count) or machine.gpus == 0 or (machine.image and has_driver is not False):
        return None
    drivers = _MODELS.get(gpus.model, _Drivers(0))
    if gpus.needs_grid:
        why = "it works only with the cloud's GRID driver"
    elif gpus.nvswitch:
        why = "its GPUs are joined by NVSwitch, which also needs Fabric Manager"
    elif int(branch) < drivers.first:
        why = f"the {gpus.model} needs branch {drivers.first} or later"
    elif int(branch) > drivers.last:
        why = f"the last branch for the {gpus.model} is {drivers.last}"
    else:
        return None
    return Finding.failed("agent.install_gpu_driver", f"driver {branch} cannot run {kind}: {why}", _LEAVE_IT)
