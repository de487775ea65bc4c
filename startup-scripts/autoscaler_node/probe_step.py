"""The boot step `probe`: measure, tell the console and the mailbox, and fail a VM whose tasks could not work."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

from autoscaler_node import conf_rules
from autoscaler_node.agent import Agent
from autoscaler_node.api import Api
from autoscaler_node.home import Home
from autoscaler_node.network.checkup import check_up
from autoscaler_node.probe.report import add_sdk_times
from autoscaler_node.steps import at_best

SDK_INSTALL_S = 300


def run_probe(home: Home, api: Api, *, with_sdk: bool) -> None:
    report = at_best(lambda: check_up(home))
    if not report:
        return
    if with_sdk:
        _time_sdk(home, api, report)
    home.write("report.json", {"probe": report})
    for one in report["findings"]:
        print(f"autoscaler: finding {one['code']}: {one['evidence']}", flush=True)
    # That the VM itself gets through is proved by its writing this report.
    [*_, api_target] = (one for one in report["targets"] if one["name"] == "api")
    faults = [one for one in report["findings"] if (one["place"], one["severity"]) == ("container", "failed")]
    why = "; ".join(f"{one['code']}: {one['evidence']}" for one in faults if one["target"] == api_target["url"])
    if why and not api_target["reached"] and not _has_own_way_out(home):
        advice = "If tasks set up a way of their own, put the code in probe.ignore"
        raise RuntimeError(f"a task's container cannot reach ClearML: {why}. {advice}")


def _has_own_way_out(home: Home) -> bool:
    """The probe's container runs none of the pool's set-up scripts, which may name a proxy."""
    settings = (home.bundle / "clearml.conf").read_text(encoding="utf-8") + "\n" + json.dumps(Agent(home).settings)
    return conf_rules.mentions(settings, "env-file|docker_shell_script|bash_script")


def _time_sdk(home: Home, api: Api, report: dict[str, Any]) -> None:
    env, python = Agent(home).login(api.token), sys.executable
    if not home.parameters["local"]:
        folder = home.path / "sdk"
        python = str(folder / "bin/python")
        try:
            for command in [sys.executable, "-m", "venv", str(folder)], [python, "-m", "pip", "install", "clearml"]:
                with (home.path / "sdk.log").open("ab") as log:
                    subprocess.run(command, env=env, stdout=log, stderr=log, timeout=SDK_INSTALL_S, check=True)
        except subprocess.SubprocessError as error:
            report.update(verdict="failed", error=f"cannot install the ClearML SDK: {error}")
            return
    add_sdk_times(report, python, env)
