"""The service and the commands that steer it, as real processes."""

import json
import signal
import subprocess
import threading
from contextlib import closing

import pytest

from autoscaler.clearml.fleet_project import FleetProject
from autoscaler.clearml.messages import Heartbeat
from autoscaler.config import load_config
from autoscaler.service.wiring import connect
from tests.support.commands import (
    AUTOSCALER,
    autoscaler,
    in_process,
    json_of,
    log_of,
    running,
    wait_for,
    wait_for_heartbeats,
)
from tests.support.configs import write_config
from tests.support.local import local_config, quick_pool, waits_for
from tests.support.relay import serving
from tests.support.tasks import enqueue, hidden_tasks, read_task, status_of

pytestmark = pytest.mark.integration


def status_json(config):
    return json.loads(in_process("status", config, "--json").stdout)


def test_against_moto_max_holds_also_after_kill_9(tmp_path, sandbox, moto):
    config = write_config(tmp_path, url=sandbox.url, max=3, fleet="killed")
    ec2 = moto.client("ec2")

    def instances():
        ours = [{"Name": "tag:autoscaler-fleet", "Values": ["killed"]}]
        return [vm for group in ec2.describe_instances(Filters=ours)["Reservations"] for vm in group["Instances"]]

    for _ in range(5):
        enqueue(sandbox)
    with running(config):
        wait_for(lambda: len(instances()) == 2)
    with running(config):
        wait_for(lambda: any("at its max" in line.get("message", "") for line in log_of(config)))
        wait_for(lambda: len(instances()) == 3)
    with running(config):
        wait_for_heartbeats(sandbox, 2)
    assert len(instances()) == 3
    for instance in instances():
        assert {"Key": "autoscaler-pool", "Value": "gpu"} in instance["Tags"]
    assert [vm["state"] for vm in status_json(config)["vms"]] == ["booting"] * 3


def test_kill_9_in_the_middle_of_a_launch_launches_no_extra_vm(tmp_path, sandbox, ec2, monkeypatch):
    config = write_config(tmp_path, url=sandbox.url)
    ec2.hide_new_instances, answer = True, ec2.answer
    for _ in range(4):
        enqueue(sandbox)
    with running(config) as first:

        def kill_before_answering(action, *request):
            result = answer(action, *request)
            if action == "RunInstances":
                first.kill()
            return result

        monkeypatch.setattr(ec2, "answer", kill_before_answering)
        assert first.wait(60) == -signal.SIGKILL
    with running(config):
        wait_for(lambda: sum(line["event"] == "vm-booting" for line in log_of(config)) == 4)
    original, replay = ec2.calls_to("RunInstances")
    assert (original, original["MaxCount"], len(ec2.instances)) == (replay, "4", 4)


def test_sigterm_does_not_wait_for_a_cloud_that_hangs(tmp_path, sandbox, monkeypatch):
    asked, release = threading.Event(), threading.Event()
    with serving(lambda _: asked.set() or release.wait()) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        config = write_config(tmp_path, url=sandbox.url)
        with running(config) as service:
            assert asked.wait(60)
            assert "in use by another" in autoscaler("run", config, status=2).stderr
            service.terminate()
            assert service.wait(10) == 0
        release.set()


def test_plan_and_status_change_nothing(tmp_path, sandbox, ec2):
    config = write_config(tmp_path, url=sandbox.url, queues=["train", "missing"])
    for _ in range(3):
        enqueue(sandbox)
    assert [(action["action"], action["count"]) for action in json_of("plan", config)["actions"]] == [("launch", 3)]
    assert "train: 3, missing: not created yet" in in_process("status", config).stdout
    assert not sandbox.call("queues.get_all", {"name": "missing"})["queues"]
    assert not sandbox.call("projects.get_all", {"search_hidden": True})["projects"]
    for_prices = {"GetProducts", "DescribeInstanceTypes", "DescribeImages", "GetParameter"}
    assert {action for action, _ in ec2.calls} == {"DescribeInstances", "GetCallerIdentity", *for_prices}
    assert list(tmp_path.iterdir()) == [config]
    ec2.fail_next("DescribeInstances", "AuthFailure")
    assert "cannot list aws" in in_process("plan", config, status=3).stderr


def test_fleet_outlives_sigterm_and_down_removes_it_with_no_controller(tmp_path, sandbox):
    task = enqueue(sandbox, source=waits_for(tmp_path / "go"))
    with local_config(tmp_path, sandbox.url, {"gpu": quick_pool()}) as config:
        with running(config) as service:
            wait_for(lambda: status_of(sandbox, task) == "in_progress")
            service.terminate()
            assert service.wait(10) == 0
        status = status_json(config)
        assert not status["controller"]["running"]
        assert [(vm["state"], vm["tasks"]) for vm in status["vms"]] == [("busy", [task])]
        with subprocess.Popen([*AUTOSCALER, "down", config], stderr=subprocess.PIPE, text=True) as down:
            assert any("vm-draining" in line for line in down.stderr)
            (tmp_path / "go").touch()
            assert down.wait(90) == 0
        status = status_json(config)
    assert (status_of(sandbox, task), status["vms"], status["down"]) == ("completed", [], True)
    assert not hidden_tasks(sandbox, "vm ")


def test_drain_forced_down_and_resume_steer_a_running_controller(tmp_path, sandbox):
    first = enqueue(sandbox, source=waits_for(tmp_path / "go"))
    with local_config(tmp_path, sandbox.url, {"gpu": quick_pool(max=1)}) as config, running(config):
        wait_for(lambda: status_of(sandbox, first) == "in_progress")
        worker = read_task(sandbox, first)["last_worker"]
        assert "did you mean gpu?" in in_process("drain", config, "gpus", status=2).stderr
        autoscaler("drain", config, worker)
        wait_for(lambda: any(line["event"] == "vm-draining" for line in log_of(config)))
        second = enqueue(sandbox, source=waits_for(tmp_path / "never"))
        (tmp_path / "go").touch()
        wait_for(lambda: status_of(sandbox, second) == "in_progress")
        assert status_of(sandbox, first) == "completed"
        assert read_task(sandbox, second)["last_worker"] != worker

        assert "killing 1 running task" in autoscaler("down", config, "--force", input="n\n", status=1).stderr
        assert "--yes" in autoscaler("down", config, "--force", status=2).stderr
        assert not status_json(config)["down"]
        waits = f"waits for task {second} (job, of sandbox user)"
        assert waits in in_process("drain", config, "gpu").stdout
        assert waits in autoscaler("down", config, "--timeout", "1s", status=1).stderr.partition("The time ran out")[2]
        assert status_json(config)["down"] and status_of(sandbox, second) == "in_progress"
        autoscaler("down", config, "--force", "--yes")
        wait_for(lambda: status_of(sandbox, second) == "stopped")

        third = enqueue(sandbox)
        assert json_of("plan", config)["waiting"][0]["reason"] == "the fleet is down"
        autoscaler("resume", config)
        wait_for(lambda: status_of(sandbox, third) == "completed")
    assert "the-secret-key" not in (tmp_path / "run.log").read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_sandbox_serves_until_it_is_stopped(tmp_path, ec2, stop):
    with subprocess.Popen([*AUTOSCALER, "sandbox", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1].partition("=")[2]
            assert json_of("status", write_config(tmp_path, url=url))["vms"] == []
            assert "cannot listen" in autoscaler("sandbox", "--port", url.rpartition(":")[2], status=2).stderr
        finally:
            server.send_signal(stop)
    assert server.returncode == 0


def test_cloud_cannot_be_moved_while_it_has_vms(tmp_path, sandbox, ec2):
    def in_region(region):
        return write_config(tmp_path, url=sandbox.url, clouds={"aws": {"provider": "aws", "region": region}}, min=1)

    with running(in_region("eu-west-1")) as service:
        wait_for(lambda: ec2.instances)
        wait_for(lambda: '"aws":1' in hidden_tasks(sandbox, "fleet")[0]["configuration"]["heartbeat"]["value"])
        service.terminate()
        service.wait()
    for command in ("run", "down"):
        assert "1 VM in eu-west-1" in autoscaler(command, in_region("eu-west-2"), status=2).stderr
    autoscaler("down", in_region("eu-west-1"))
    assert [instance.state for instance in ec2.instances.values()] == ["terminated"]
    assert status_json(in_region("eu-west-2"))["vms"] == []


@pytest.mark.parametrize("command", ["status", "down"])
def test_state_database_that_cannot_be_read_stops_no_command(tmp_path, sandbox, ec2, command):
    (tmp_path / "acme.db").write_text("not a database\n" * 100)
    assert "going on without it" in autoscaler(command, write_config(tmp_path, url=sandbox.url)).stderr


def test_status_says_that_the_mass_silence_breaker_has_tripped(tmp_path, sandbox, ec2):
    config = write_config(tmp_path, url=sandbox.url)
    with closing(connect(load_config(config))) as server:
        FleetProject(server, "acme").write_heartbeat(
            Heartbeat(host="there", version="1", at=server.now(), spared={"gpu": 3})
        )
    assert "3 VMs of pool gpu fell silent at once" in in_process("status", config).stdout
