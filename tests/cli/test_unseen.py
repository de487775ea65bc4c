"""Commands where the config, the credentials, the record or the clock are not as they seem."""

import json
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from autoscaler.clearml.fleet_project import FleetProject
from autoscaler.clearml.fleet_record import written_at
from autoscaler.clearml.messages import Heartbeat
from autoscaler.config import load_config
from autoscaler.service.wiring import connect, look
from autoscaler.store.store import Store
from tests.support.commands import autoscaler, in_process
from tests.support.configs import write_config
from tests.support.tasks import hidden_tasks

LOCAL = {"local": {"provider": "local"}}


@pytest.mark.integration
@pytest.mark.parametrize("name", ["run", "plan", "doctor"])
@pytest.mark.parametrize(("entry", "words"), [("train, urgent", "several queues"), ("f" * 32, "no queue with the id")])
def test_queue_that_cannot_be_meant_is_refused_and_not_created(tmp_path, sandbox, name, entry, words):
    config = write_config(tmp_path, url=sandbox.url, clouds=LOCAL, queues=[entry])
    if name == "run":
        said = autoscaler("run", config, status=2).stderr
    else:
        done = in_process(name, config, *["--json"] * (name == "doctor"), status=1 if name == "doctor" else 2)
        said = done.stdout + done.stderr
    assert words in said
    assert "pools.gpu.queues" in said
    assert [queue["name"] for queue in sandbox.call("queues.get_all", {})["queues"]] == ["default"]


def test_odd_name_and_id_are_served_if_the_server_has_them_but_not_one_queue_twice(tmp_path, sandbox):
    odd, plain = (sandbox.call("queues.create", {"name": name})["id"] for name in ("train, urgent", "plain"))
    config = write_config(tmp_path, url=sandbox.url, clouds=LOCAL, queues=["train, urgent", plain])
    in_process("plan", config)
    [pool] = json.loads(in_process("status", config, "--json").stdout)["pools"]
    assert [queue["waiting"] for queue in pool["queues"]] == [0, 0]
    config = write_config(tmp_path, url=sandbox.url, clouds=LOCAL, queues=["train, urgent", odd])
    assert "listed too" in in_process("plan", config, status=2).stderr


def test_commands_follow_a_renamed_queue(tmp_path, sandbox):
    config = write_config(tmp_path, url=sandbox.url, clouds=LOCAL)
    queue = sandbox.call("queues.create", {"name": "training"})["id"]
    task = sandbox.call("tasks.create", {"name": "job", "type": "training"})["id"]
    sandbox.call("tasks.enqueue", {"task": task, "queue": queue})
    beat(config, queues={"train": queue}, stopped=True)
    assert json.loads(in_process("plan", config, "--json").stdout)["actions"][0]["action"] == "launch"
    assert json.loads(in_process("why", config, task, "--json").stdout)["pool"] == "gpu"


def beat(config, **fields):
    with closing(connect(load_config(config))) as server:
        FleetProject(server, "acme").write_heartbeat(Heartbeat(host="there", version="1", at=server.now(), **fields))


@pytest.mark.parametrize("running", [False, True])
def test_down_fails_for_vms_in_another_account(tmp_path, sandbox, ec2, running):
    config = write_config(tmp_path, url=sandbox.url)
    unseen = {"aws": "cloud aws has 2 VMs in account 111111111111"} if running else {}
    beat(config, clouds={"aws": 2}, accounts={"aws": "111111111111"}, unseen=unseen, stopped=not running)
    done = in_process("down", config, status=2)
    assert "2 VMs in account 111111111111" in done.stderr
    assert not done.stdout


def test_forced_down_is_kept_fresh_for_as_long_as_the_command_waits(tmp_path, sandbox, monkeypatch):
    config, ages = write_config(tmp_path, url=sandbox.url, clouds=LOCAL), []
    server = connect(load_config(config))
    project = FleetProject(server, "acme")

    def wait(_):
        record = project.read_record()
        ages.append(server.now() - written_at(record.orders["down"]))
        project.put_back("down", json.dumps(record.down.model_dump() | {"at": server.now() - 600}))
        beat(config, emptied_for=record.down.id if len(ages) == 2 else None)

    beat(config)
    monkeypatch.setattr("autoscaler.service.down.time", SimpleNamespace(sleep=wait))
    with closing(server):
        in_process("down", config, "--force", "--yes")
    assert [age < 60 for age in ages] == [True, True]


def test_down_with_no_controller_outlasts_the_record_until_resumed(tmp_path, sandbox):
    config = write_config(tmp_path, url=sandbox.url, clouds=LOCAL, min=1)
    Store.open(load_config(config).state, "acme").close()
    in_process("down", config)
    sandbox.call("tasks.delete", {"task": hidden_tasks(sandbox, "fleet")[0]["id"], "force": True})
    assert json.loads(in_process("status", config, "--json").stdout)["down"]
    in_process("resume", config)
    assert not json.loads(in_process("status", config, "--json").stdout)["down"]


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_commands_go_by_the_servers_clock(tmp_path, sandbox, monkeypatch, skew):
    config = load_config(write_config(tmp_path, url=sandbox.url, clouds=LOCAL))
    monkeypatch.setattr("autoscaler.service.wiring.steady_clock", lambda: lambda: time.time() + skew)
    controller, _ = look(config)
    assert controller.fleet.clock() == pytest.approx(time.time(), abs=30)
