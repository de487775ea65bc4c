"""The real user data as process 1 of private namespaces, with the real controller and agent."""

import contextlib
import json
import os

import pytest

from autoscaler.model.states import Reason
from autoscaler_node.environments.agent_pip import REUSED
from tests.support.commands import in_process
from tests.support.local import LocalFleet, local_config
from tests.support.tasks import our_lines, read_task, status_of
from tests.system.container.pods import IMAGE, SMALL_PACKAGE, Pods
from tests.system.harness import host

pytestmark = pytest.mark.system

POOL = {"poll_interval": "300ms", "max": 1, "probe": {"samples": 3}, "min_free_disk_gb": 1}
CONTAINER = {
    "image": IMAGE,
    "arguments": "-e FROM_ARGUMENT='a b' --ipc=host -v /planted:/data",
    "setup_shell_script": 'export FROM_SCRIPT="$FROM_ARGUMENT c"\necho set up',
}
TRAINING = """
import getpass, os, pathlib, signal, subprocess, sys, time
import torch, wcwidth
assert torch.__file__.startswith("/opt/venv/"), torch.__file__
assert (os.environ["OF_THE_IMAGE"], os.environ["FROM_SCRIPT"], os.getuid()) == ("kept", "a b c", 54321)
assert "/opt/code" in sys.path and "/venvs/" in wcwidth.__file__, (sys.path, wcwidth.__file__)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
assert getpass.getuser() and os.access(pathlib.Path.home(), os.W_OK)
diary = pathlib.Path("/cache/diary")
is_first = not diary.exists()

def note(word):
    with diary.open("a") as file:
        print(word, file=file)

signal.signal(signal.SIGTERM, lambda *_: (note("checkpoint"), sys.exit(0)))
# The first orphan ends at once, and the second hides from a search by variables.
subprocess.run(["sh", "-c", "cat /dev/null & /usr/bin/sleep 600 &"], env={"PATH": "/tools"})
note("start")
while is_first:
    time.sleep(0.1)
note("finish")
"""


@pytest.fixture
def pods(tmp_path, monkeypatch):
    if obstacle := host.obstacle():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(obstacle)
    return Pods(tmp_path, monkeypatch)


@contextlib.contextmanager
def running(tmp_path, sandbox, **pool):
    machines = [{"cloud": "here", "type": "local", "image": IMAGE}]
    with local_config(tmp_path, sandbox.url, {"gpu": POOL | {"machines": machines} | pool}) as path:
        try:
            yield LocalFleet(path)
        finally:
            for log in tmp_path.glob(".autoscaler/*/local-*/**/*.log"):
                print(log, log.read_text()[-6000:], sep="\n")


def named(pods, vm, word):
    return [one for one in pods.processes(vm.id) if one.status() != "zombie" and word in " ".join(one.cmdline())]


def test_a_task_sees_the_image_outlives_its_supervisor_checkpoints_and_ends_in_the_next_pod(tmp_path, sandbox, pods):
    script = {"entry_point": "job.py", "working_dir": ".", "diff": TRAINING}
    script["requirements"] = {"pip": f"torch==2.5.0\n{SMALL_PACKAGE}"}
    task = sandbox.call("tasks.create", {"name": "job", "type": "training", "script": script, "container": CONTAINER})
    task, diary = task["id"], pods.cache / "diary"
    sandbox.call("tasks.enqueue", {"task": task, "queue_name": "train"})
    with running(tmp_path, sandbox) as fleet:

        def goes_on():
            assert status_of(sandbox, task) != "failed"
            assert not [one.returncode for one in pods.started.values() if one.poll()]

        fleet.run_until(lambda: goes_on() or diary.exists())
        [first] = fleet.vms()
        [supervisor] = named(pods, first, "autoscaler_node.service")
        supervisor.kill()
        log = fleet.folder_of(first) / "home/supervisor.log"
        fleet.run_until(lambda: log.read_text().count("has started") == 2)
        assert "zombie" not in [one.status() for one in pods.processes(first.id)]

        assert pods.stop(first.id) == 0
        fleet.run_until(lambda: fleet.controller.fleet.vms.all()[0].report.preempted)
        fleet.run_until(lambda: goes_on() or status_of(sandbox, task) == "completed")
        [second] = fleet.vms()
        fleet.run_until(lambda: not named(pods, second, "sleep"))
        assert pods.stop(second.id) == 0

    assert diary.read_text().split() == ["start", "checkpoint", "start", "finish"]
    assert read_task(sandbox, task)["container"] == CONTAINER
    said = "\n".join(our_lines(sandbox, task))
    assert "ignored, because the pool defines the pod: --ipc, --volume" in said
    assert "without Docker" not in said
    assert "pip installs" not in said
    assert said.count(REUSED.removeprefix("autoscaler: ")) == 1


def test_a_probe_runs_its_task_with_pip_alone(tmp_path, sandbox, pods):
    with running(tmp_path, sandbox, agent={"installer": "pip"}) as fleet:
        [trial] = json.loads(in_process("probe", fleet.config.path, "--task", "--json").stdout)["trials"]
    assert trial["failed_step"] is None, trial["log"]
    assert "run-task" in [step["name"] for step in trial["steps"]]


def test_a_pod_stops_if_it_is_told_to_while_python_starts(tmp_path, sandbox, pods):
    (python := pods.image / "opt/venv/bin/python3").unlink()
    python.write_text('#!/bin/sh\n[ "$1" = -m ] || exit 0\n: >/cache/starting\nexec /usr/bin/sleep 60\n')
    python.chmod(0o755)
    with running(tmp_path, sandbox, min=1) as fleet:
        fleet.run_until((pods.cache / "starting").exists)
        assert pods.stop(*pods.started) == 0


def test_a_failed_boot_names_its_step_and_is_kept_until_it_is_stopped(tmp_path, sandbox, pods):
    with running(tmp_path, sandbox, min=1, keep_failed="1h", agent={"version": "3.0.99"}) as fleet:
        fleet.run_until(lambda: fleet.vms() and fleet.vm().reason is Reason.BOOT_FAILED)
        vm = fleet.vm()
        assert vm.report.step == "install-agent"
        assert "the image has no pip" in vm.report.error
        assert pods.started[vm.id].poll() is None
        assert pods.stop(vm.id) == 1
