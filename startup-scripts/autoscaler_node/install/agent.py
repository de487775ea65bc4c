"""Installs one version of clearml-agent in its own virtual environment, and the system packages that tasks need."""

from __future__ import annotations

import sys
from pathlib import Path

from autoscaler_node.host.background import Background
from autoscaler_node.host.shell import Failed, Shell, retrying
from autoscaler_node.install import distribution, trust, uv
from autoscaler_node.install.pip_settings import PipSettings

OF_THE_IMAGE = ("PYTHONPATH", "PIP_CONSTRAINT", "PIP_USER", "PIP_TARGET", "PIP_PREFIX")
PIP_INSTALL = ("-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--progress-bar=off")


def install(shell: Shell, python: Path, version: str, default_index: str, *, with_venv_module: bool) -> None:
    """Install the agent and git.

    `with_venv_module` is for scripts that call `python3 -m venv`. Tasks do not need it, as the agent brings virtualenv.
    """
    # uv needs no system package, so the two installations run side by side.
    system = Background(lambda: _install_missing(shell, with_venv_module))
    if not _is_installed(shell, python, version):
        requirement = f"clearml-agent=={version}"
        shell.run(sys.executable, "-I", "-m", "venv", "--clear", "--without-pip", python.parents[1])
        try:
            _with_uv(shell, python, requirement, PipSettings(shell.env, default_index))
        except Failed as error:
            print(f"autoscaler: installing the agent with pip, because {error}", flush=True)
            system.result()
            _install_missing(shell, with_venv_module=True)
            _with_pip(shell, python, requirement)
    system.result()


def install_alone(shell: Shell, python: Path, version: str, default_index: str) -> None:
    """Install the agent where no system package can be installed. This needs pip only if uv is not available."""
    requirement, pip = f"clearml-agent=={version}", PipSettings(shell.env, default_index)
    # An image's constraints and install locations are meant for its own packages.
    shell = Shell({name: value for name, value in shell.env.items() if name not in OF_THE_IMAGE})
    shell.run(sys.executable, "-I", "-m", "venv", "--clear", "--without-pip", python.parents[1])
    packages = next(python.parents[1].glob("lib/*/site-packages"))
    # Tasks need the image's PYTHONPATH, but its modules must not hide the agent's.
    (packages / "_autoscaler_first.pth").write_text(f"import sys; sys.path.insert(0, {str(packages)!a})\n")
    try:
        _with_uv(shell, python, requirement, pip)
    except Failed as error:
        if shell.ask(sys.executable, "-Ic", "from ensurepip import bootstrap") is not None:
            print(f"autoscaler: installing the agent with pip, because {error}", flush=True)
            _with_pip(shell, python, requirement)
        # Ubuntu's Python often has pip without ensurepip. NVIDIA's images also name a dead index, which stops uv.
        elif shell.ask(sys.executable, "-m", "pip", "--version"):
            print(f"autoscaler: installing the agent with the image's pip, because {error}", flush=True)
            retrying(lambda: shell.run(sys.executable, *PIP_INSTALL, f"--target={packages}", requirement, "pip"))
        elif not (pip.cert or trust.has_authorities()) and any(index.startswith("https:") for index in pip.indexes):
            advice = "Add the package ca-certificates to the image, or set agent.ca_file"
            raise Failed(
                f"the image has no certificate authorities, so it cannot download the agent. {advice}"
            ) from None
        else:
            advice = "Check that the pod can reach the package index, or set agent.package_index"
            raise Failed(f"the agent cannot be installed, because {error} and the image has no pip. {advice}") from None


def _install_missing(shell: Shell, with_venv_module: bool) -> None:
    missing = [] if shell.has("git") else ["git"]
    # Before Python 3.10 a task's pip needs distutils, which Debian installs along with the module.
    wanted = with_venv_module or sys.version_info < (3, 10)
    if wanted and distribution.uses_apt() and shell.ask(sys.executable, "-Ic", "import ensurepip") is None:
        missing.append("python3-venv")
    if missing:
        distribution.install(shell, *missing)


def _is_installed(shell: Shell, python: Path, version: str) -> bool:
    """Whether this version is already installed, as on a disk image made from a worker."""
    said = shell.ask(python, "-m", "clearml_agent", "--version")
    return version in (said or "").split()


def _with_uv(shell: Shell, python: Path, requirement: str, pip: PipSettings) -> None:
    tool = python.with_name("uv")
    uv.fetch(shell, pip, tool)
    # The user's UV_ variables are meant for tasks. By default, uv also ignores the system's certificate authorities.
    env = {name: value for name, value in shell.env.items() if not name.startswith("UV_")}
    if bundle := trust.system_bundle():
        env["SSL_CERT_FILE"] = str(bundle)
    options = ["--no-config", "--no-cache", f"--python={python}", *["--no-index"] * pip.no_index]
    # With its temporary files on the same disk, uv can link them into place instead of copying them.
    Shell({**env, **pip.for_uv()}).run(tool, "pip", "install", *options, requirement, "pip", TMPDIR=str(python.parent))


def _with_pip(shell: Shell, python: Path, requirement: str) -> None:
    shell.run(sys.executable, "-I", "-m", "venv", python.parents[1])
    retrying(lambda: shell.run(python, *PIP_INSTALL, requirement))
