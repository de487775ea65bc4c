"""The agent's Python, its environment variables and its configuration file."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoscaler_node.access import registries, ssh
from autoscaler_node.agent import conf_rules
from autoscaler_node.home import Home
from autoscaler_node.host import Host
from autoscaler_node.host.tools import ToolError, ask
from autoscaler_node.install import trust
from autoscaler_node.network import keepalive
from autoscaler_node.settings import Settings

# These variables are dropped, because they would point the agent at another server or account than the fleet's.
INHERITED_LOGIN = (
    "TRAINS_",
    "CLEARML_API_HOST",
    "CLEARML_API_ACCESS_KEY",
    "CLEARML_API_SECRET_KEY",
    "CLEARML_WEB_HOST",
    "CLEARML_FILES_HOST",
    "CLEARML_AUTH_TOKEN",
    "CLEARML_TASK_ID",
    "CLEARML_PROC_MASTER_ID",
)
# Each names a CA bundle. In order, they are read by requests, pip and conda; by OpenSSL and uv; by curl; by git.
CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
CONF_KEY = re.compile(r"""([\w-]+)"?[ \t]*\+?[:=]""")
ANSWER_S = 60


class Agent:
    """Knows how to run clearml-agent on this VM."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.ca_bundle = home.path / "ca-bundle.pem"
        self.settings = Settings.load(home).agent
        self._host = host = Host(home)
        self.is_our_own = host.may_install or host.is_container
        """Whether the boot installs the agent. A local VM uses the one beside the controller."""
        self.python = home.path / "agent/bin/python" if self.is_our_own else Path(sys.executable)

    def write_ca_bundle(self) -> None:
        """Write a CA bundle with the team's authorities.

        A bundle replaces the default trust store, so the public authorities and the image's go into it too.
        """
        known = []
        with contextlib.suppress(ToolError):
            known.append(ask([str(self.python), "-m", "certifi", "--contents"], os.environ, ANSWER_S))
        # Up to Ubuntu 22.04 and Debian 11, OpenSSL knows only a folder of certificates, and no file.
        if of_the_image := ssl.get_default_verify_paths().cafile or trust.system_bundle():
            known.append(Path(of_the_image).read_text(encoding="utf-8", errors="replace"))
        self.ca_bundle.write_text("\n".join([*known, self._home.parameters["ca_pem"]]), encoding="utf-8")

    def environment(self) -> dict[str, str]:
        """Return the environment of boot commands, the agent and its tasks. It holds no ClearML login."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED_LOGIN)}
        env.setdefault("HOME", str(Path.home()))
        env.setdefault("LANG", "C.UTF-8")
        # The agent builds each task's environment with the `virtualenv` of the Python that it finds first.
        # In a container that must be the image's, which has the packages: see `environments.image_python`.
        if not (self._host.is_container and self.settings.package_manager == "pip"):
            env["PATH"] = f"{self.python.parent}{os.pathsep}{env.get('PATH', os.defpath)}"
        if self.ca_bundle.exists():
            # On a cloud VM, curl and git use the system's store, to which init_script may add more.
            names = CA_VARIABLES[:2] if self._host.may_install else CA_VARIABLES
            env.update(dict.fromkeys(names, str(self.ca_bundle)))
        env.update(ssh.environment(self._home))
        env.update(self._home.parameters["env"])
        env.update(registries.environment(self._home, env["PATH"]))
        if options := self._home.read("network.json", {}).get("resolver_options"):
            # A DHCP renewal can reset resolv.conf for a few seconds. The user's own options come last, and so win.
            env["RES_OPTIONS"] = " ".join([*options, *env.get("RES_OPTIONS", "").split()])
        return {**env, **keepalive.environment(self._home, env)}

    def login(self, token: str, slot: int = 0, conf: Mapping[str, Any] | None = None) -> dict[str, str]:
        """Write the slot's clearml.conf, and return an environment in which ClearML's programs act as this VM.

        The pool's own `conf` is written after the keys given here.
        """
        parameters = self._home.parameters
        ours = {
            "CLEARML_CONFIG_FILE": str(self._write_conf(slot, conf or {})),
            "CLEARML_API_HOST": parameters["api_server"],
            "CLEARML_WEB_HOST": parameters["web_server"],
            "CLEARML_FILES_HOST": parameters["files_server"],
            "CLEARML_AUTH_TOKEN": token,
            "CLEARML_CUDA_VERSION": self.settings.cuda,
            "CLEARML_AGENT_GIT_USER": parameters["git"].get("user"),
            "CLEARML_AGENT_GIT_PASS": parameters["git"].get("password"),
        }
        return {**self.environment(), **{name: value for name, value in ours.items() if value}}

    def folder(self, slot: int) -> Path:
        folder = self._home.path / f"slot-{slot}"
        folder.mkdir(exist_ok=True)
        return folder

    def _write_conf(self, slot: int, more: Mapping[str, Any]) -> Path:
        folder, theirs = self.folder(slot), (self._home.bundle / "clearml.conf").read_bytes()
        names = list(self._home.parameters["env"])
        secret_keys = _set_from(names, theirs.decode())
        defaults = {
            "api.api_server": self._home.parameters["api_server"],
            "api.verify_certificate": self._home.parameters["verify_certificate"],
            "agent.disable_agent_update_check": True,
            "agent.package_manager.type": self.settings.package_manager,
            # Agents that start together would race for one folder.
            "agent.venvs_dir": str(folder / "venvs"),
            **conf_rules.masking(names, secret_keys),
            **ssh.conf(self._home),
            **more,
        }
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in defaults.items()]
        (folder / conf_rules.OWN_KEYS).write_text(json.dumps(defaults))
        conf = folder / "clearml.conf"
        conf.write_bytes("".join(lines).encode() + theirs)
        return conf


def _set_from(names: list[str], conf: str) -> list[str]:
    """Return the keys of `conf` that take their values from these variables.

    They must be masked, because the agent prints its configuration in each task's log.
    """
    keys = []
    for reference in re.finditer(r"\$\{?\??(\w+)", conf):
        if reference[1] in names:
            before = conf[: reference.start()]
            # In a list, the key may stand on an earlier line.
            keys += CONF_KEY.findall(before.rpartition("\n")[2]) or CONF_KEY.findall(before)[-1:]
    return sorted(set(keys))
