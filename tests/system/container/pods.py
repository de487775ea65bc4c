"""The local provider, changed to run a container's user data as process 1, without root, in a read-only image."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from autoscaler.config import DEFAULT_AGENT_VERSION
from autoscaler.provider import UserDataFormat
from autoscaler_local import provider
from autoscaler_local.processes import VM_VARIABLE
from autoscaler_local.provider import RECORD, LocalProvider
from autoscaler_node.install import uv
from tests.node.real_agent import ON_LOOPBACK
from tests.support.local import NO_WAY_OUT
from tests.system.harness import host
from tests.system.harness.package_sources import cached

IMAGE = "acme/train"
PYTHON = "/usr/bin/python3"
TOOLS = ("bash", "git", "sh", "cat", "cp", "mkdir", "sed", "basename", "uname")
SMALL_PACKAGE = "wcwidth==0.2.13"
WHEELS = (f"clearml-agent=={DEFAULT_AGENT_VERSION}", f"uv=={uv.VERSION}", "pip<22.3", "six", SMALL_PACKAGE)
FOLDERS = ("usr", "dev", "tmp", "proc", "wheels", "cache", "pod", "etc", "tools")


def make_image(root, torch="2.5.0"):
    """Its Python is a virtual environment that has `torch`, and its PATH has only the tools that a worker may need."""
    for name in FOLDERS:
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in TOOLS:
        (root / "tools" / name).symlink_to(shutil.which(name, path="/usr/bin"))
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", root / "opt/venv"], check=True)
    [packages] = root.glob("opt/venv/lib/*/site-packages")
    (packages / "torch.py").write_text(f"__version__ = {torch!r}\n")
    (record := packages / f"torch-{torch}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n")
    # The image prints a banner in each bash, and has a module on its PYTHONPATH that the agent cannot work with.
    (root / "opt/bashrc").write_text("echo Welcome\n")
    (root / "opt/code").mkdir()
    (root / "opt/code/psutil.py").write_text("raise ImportError('built for another Python')\n")
    return root


def _download(folder):
    version = host.run(PYTHON, "-c", "import platform; print(platform.python_version())").strip()
    options = ("--only-binary=:all:", f"--python-version={version}", f"--dest={folder}")
    host.run(sys.executable, "-m", "pip", "download", *options, *WHEELS)


class Pods:
    def __init__(self, folder, monkeypatch):
        self.image, self.cache = make_image(folder / "image"), folder / "cache"
        self.cache.mkdir()
        self.cache.chmod(0o777)
        self.started = {}
        self._wheels = cached("pod-wheels", WHEELS, _download)
        monkeypatch.setattr(LocalProvider, "user_data_format", UserDataFormat.CONTAINER)
        monkeypatch.setattr(LocalProvider, "check_machine", lambda *_: {})
        monkeypatch.setattr(provider, "Instance", functools.partial(provider.Instance, image=IMAGE))
        monkeypatch.setattr(LocalProvider, "vm_id_script", lambda _: 'echo "$POD"')
        monkeypatch.setattr(LocalProvider, "spot_notice_script", lambda _: None)
        monkeypatch.setattr(LocalProvider, "_power_on", lambda _, folder, record: self._start(folder, record))

    def stop(self, name):
        """Signals the container as a kubelet does, and returns its exit status."""
        [init] = psutil.Process(self.started[name].pid).children()
        init.send_signal(signal.SIGTERM)
        return self.started[name].wait(20)

    def processes(self, name):
        return psutil.Process(self.started[name].pid).children(recursive=True)

    def _start(self, folder, record):
        (folder / "parameters.json").rename(folder / "user-data")
        (folder / "home").mkdir()
        for path in folder, folder / "home":
            path.chmod(0o777)
        own = {VM_VARIABLE: str(folder)}
        env = NO_WAY_OUT | ON_LOOPBACK | own | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "POD": folder.name}
        env |= {"PATH": "/opt/venv/bin:/tools", "HOME": "/", "OF_THE_IMAGE": "kept"}
        env |= {"BASH_ENV": "/opt/bashrc", "PYTHONPATH": "/opt/code", "PIP_USER": "true"}
        env |= {"AUTOSCALER_HOME": "/pod/home", "AUTOSCALER_GRACE_S": "60", "AUTOSCALER_CACHE": "/cache"}
        enter = ["bash", Path(__file__).with_name("enter.sh"), self.image, folder, self.cache, self._wheels]
        with (folder / "console.log").open("wb") as console:
            self.started[folder.name] = child = subprocess.Popen(
                ["unshare", "--pid", "--mount", "--kill-child", *enter, *map("=".join, env.items())],
                env={"PATH": os.environ["PATH"], **own},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        (folder / RECORD).write_text(json.dumps({**record, "pid": child.pid}))
