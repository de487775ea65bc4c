"""Measures the seconds from the start of user data to a ready worker, for us and for ClearML's own autoscaler.

Run `python -m benchmarks.boot_time [ROUNDS]` in the checkout, as root, because it boots guests. ClearML's script is
taken from the installed SDK, and counts as ready once its agent has registered. All packages are served on the guests'
bridge. With `--starts`, it compares a stopped VM's start with its first boot instead, each from the guest's power-on.
"""

import argparse
import dataclasses
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from clearml.automation.cloud_driver import bash_script_template

from autoscaler.provider.runs import LAUNCH_TAG
from benchmarks.targets import Target, conclude
from tests.fakes.ec2 import FakeInstance
from tests.system.harness import host
from tests.system.harness.debian import DEBIAN, IMPORT_DEBIAN, with_debian
from tests.system.harness.fleet import QUEUE, SECRET_KEY, Fleet
from tests.system.harness.guest import Guest
from tests.system.harness.image import Image, cached_image
from tests.system.harness.machine import Machine
from tests.system.harness.network import Network, private_network
from tests.system.harness.units import running_first
from tests.system.harness.waiting import wait_for

ROUNDS = 5
TARGET = 0.5
START_TARGET = 0.3
APT_LINES = re.search(r"apt-get update\n.*python3-pip\n", bash_script_template, re.DOTALL)[0]
LEAN_APT_LINES = "apt-get update\napt-get install -y --no-install-recommends git python3-pip\n"
BARE, PREPARED = Machine(), Machine(files=running_first(LEAN_APT_LINES))
# The guests' image has Docker. Taking it out is no part of a boot, so that time is noted and then subtracted.
PURGE_TIMES = "/root/purge-times"
PURGE_DOCKER = f"""
    [ ! -e {PURGE_TIMES} ] || exit 0
    date +%s.%N >{PURGE_TIMES}
    systemctl stop docker docker.socket
    dpkg --purge docker.io
    date +%s.%N >>{PURGE_TIMES}
"""
LACKS_DOCKER = Machine(docker=True, files=running_first(PURGE_DOCKER))
# Each image is compared with variants of ClearML's script, which differ in their apt lines.
COMPARISONS = {
    "an image with neither git nor pip": (BARE, {"as shipped": APT_LINES, "with no compiler": LEAN_APT_LINES}),
    "an image with both": (PREPARED, {"its pip lines alone": ""}),
}


def with_their_packages(image: Image) -> Image:
    """Return the same image, with an apt repository that also holds what ClearML's script installs."""
    served = host.CACHE / f"boot-time-{image.rootfs.parent.name}"
    if not (served / "wheels").exists():
        (served / "apt/partial").mkdir(parents=True, exist_ok=True)
        options = f"-oDir::State::status={image.rootfs}/var/lib/dpkg/status", f"-oDir::Cache::Archives={served}/apt"
        options += "-oDir::Cache::pkgcache=", "-oAPT::Install-Recommends=true", "--yes", "--download-only"
        with host.apt():
            host.run("apt-get", "install", *options, *APT_LINES.partition("-y")[2].split())
        host.run("env", f"--chdir={served}/apt", "sh", "-c", "dpkg-scanpackages . >Packages")
        (served / "wheels").symlink_to(image.served / "wheels")
    return dataclasses.replace(image, served=served)


@contextmanager
def world(image: Image, machine: Machine, least: int, **agent: object) -> Iterator[tuple[Network, Fleet]]:
    pool = {"agent": agent, "min": least}
    with (
        tempfile.TemporaryDirectory() as folder,
        private_network() as network,
        Fleet(image, network, Path(folder), pool, machine) as fleet,
    ):
        yield network, fleet


def ours(image: Image, machine: Machine) -> float:
    with world(image, machine, 1) as (_, fleet):
        instance = fleet.running_instance()
        return seconds_until(lambda: is_ready(fleet, instance), fleet.guests[instance.id])


def is_ready(fleet: Fleet, instance: FakeInstance) -> bool:
    query = {"name": f"^vm {instance.tags[LAUNCH_TAG]}", "search_hidden": True}
    mailboxes = fleet.sandbox.call("tasks.get_all", query)["tasks"]
    return bool(mailboxes) and fleet.mailbox(instance).get("state", {}).get("phase") in ("ready", "active")


def boot_and_start(image: Image, machine: Machine, agent: dict[str, object]) -> tuple[float, float]:
    with world(image, machine, 1, **agent) as (_, fleet):
        instance = fleet.running_instance()

        def seconds_to_ready() -> float:
            began = time.monotonic()
            wait_for(lambda: is_ready(fleet, instance), "a worker", 600)
            seconds = time.monotonic() - began
            steps = (f"{one['name']} {one['seconds']}" for one in fleet.mailbox(instance)["report"]["steps"])
            print(f"    {seconds:.1f} s: {', '.join(steps)}", flush=True)
            return seconds

        first = seconds_to_ready()
        if machine is LACKS_DOCKER:
            began, ended = map(float, fleet.guests[instance.id].read(PURGE_TIMES).split())
            first -= ended - began
        fleet.stop(instance)
        fleet.start(instance)
        return first, seconds_to_ready()


def compare_starts(rounds: int) -> Iterator[Target]:
    image = with_debian(cached_image())
    in_docker = {"docker": {"image": DEBIAN}, "init_script": IMPORT_DEBIAN}
    pools = {
        "No Docker": (BARE, {}),
        "Docker, already in the image": (Machine(docker=True), in_docker),
        "Docker, installed at the first boot": (LACKS_DOCKER, in_docker),
    }
    print(f"{rounds} rounds on {os.cpu_count()} cores")
    for name, (machine, agent) in pools.items():
        boots, starts = zip(*(boot_and_start(image, machine, agent) for _ in range(rounds)), strict=True)
        figures = f"first boot {summary(boots)}; start {summary(starts)}"
        print(f"{name}, at a load of {os.getloadavg()[0]:.1f}: {figures}", flush=True)
        yield Target(name, statistics.median(starts) / statistics.median(boots), START_TARGET, "x")


def theirs(image: Image, machine: Machine, apt_lines: str) -> float:
    with world(image, machine, 0) as (network, fleet):
        blank = dict.fromkeys(("clearml_conf", "auth_token", "bash_script", "driver_extra", "docker"), "")
        servers = dict.fromkeys(("api_server", "web_server", "files_server"), fleet.url_for_guests)
        worker = {"instance_id_command": "echo vm", "worker_prefix": "stock", "queue": QUEUE}
        script = bash_script_template.format(**blank, **servers, **worker, access_key="vm", secret_key=SECRET_KEY)
        # Without the first variable, Debian 12 and Ubuntu 24.04 refuse its use of the system's pip.
        variables = f"PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_INDEX=1 PIP_FIND_LINKS={fleet.packages_url}/wheels/"
        variables += f" PIP_TRUSTED_HOST={network.address} VIRTUALENV_NO_PERIODIC_UPDATE=1 HOME=/root"
        script = script.replace(APT_LINES, f"export {variables}\n{apt_lines}")
        files = {"etc/apt/sources.list": f"deb [trusted=yes] {fleet.packages_url}/apt ./\n"}
        with Guest(image, network, fleet.folder, user_data=script, machine=machine, files=files) as guest:
            return seconds_until(lambda: fleet.sandbox.call("workers.get_all", {})["workers"], guest)


def seconds_until(is_ready: Callable[[], object], guest: Guest) -> float:
    try:
        wait_for(is_ready, "a worker", 600)
    except TimeoutError:
        sys.exit(guest.console())
    ready = time.time()
    line = re.search(r"(?m)^(\S+ \S+) .*Running command .*/scripts/part-001", guest.read("/var/log/cloud-init.log"))
    return ready - datetime.fromisoformat(line[1]).replace(tzinfo=UTC).timestamp()


def summary(seconds: Sequence[float]) -> str:
    return f"median {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def compare_with_clearml(rounds: int) -> Iterator[Target]:
    image = with_their_packages(cached_image())
    print(f"{rounds} rounds in turn on {os.cpu_count()} cores")
    for name, (machine, variants) in COMPARISONS.items():
        rows = [
            [ours(image, machine), *(theirs(image, machine, lines) for lines in variants.values())]
            for _ in range(rounds)
        ]
        own, *others = zip(*rows, strict=True)
        print(f"On {name}, at a load of {os.getloadavg()[0]:.1f}: {summary(own)}")
        for variant, seconds in zip(variants, others, strict=True):
            print(f"  ClearML's script, {variant}: {summary(seconds)}", flush=True)
            yield Target(f"{name}, {variant}", statistics.median(own) / statistics.median(seconds), TARGET, "x")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rounds", type=int, nargs="?", default=ROUNDS)
    parser.add_argument("--starts", action="store_true")
    given = parser.parse_args()
    if obstacle := host.obstacle():
        sys.exit(obstacle)
    host.install_missing_tools()
    conclude(*(compare_starts if given.starts else compare_with_clearml)(given.rounds))


if __name__ == "__main__":
    main()
