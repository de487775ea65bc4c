"""The modelled agent does to a task what clearml-agent's `commands/worker.py` does."""

import pytest

from autoscaler.simulation.outcome import Job
from autoscaler.simulation.world import World
from tests.support.configs import make_config
from tests.support.daemon import Daemon


@pytest.fixture
def world(tmp_path):
    return World(make_config(tmp_path), boot_s=0, skip=False)


def run(world, seconds):
    world.timeline.run_until(world.timeline.now + seconds)


def started_task(world, after_s, seconds=100_000):
    task = world.submit(Job(0, seconds, "default"))
    Daemon(world, "office:0", "default")
    run(world, after_s)
    return task, task.running[0]


@pytest.mark.parametrize(
    ("call", "within_s", "status"),
    [("stop", 5, "stopped"), ("stopped", 5, "stopped"), ("failed", 5, "failed"), ("reset", 25, "created")],
)
def test_it_kills_a_task_whose_status_says_so(world, call, within_s, status):
    task, execution = started_task(world, after_s=21)
    world.server.call(f"tasks.{call}", task=task.id)
    run(world, within_s - 1)
    assert execution.alive
    run(world, 1)
    assert (execution.alive, world.server.task(task.id)["status"]) == (False, status)


def test_a_stock_agent_wipes_out_an_abort_as_it_starts(world):
    task, _ = started_task(world, after_s=2, seconds=60)
    world.server.call("tasks.stop", task=task.id)
    run(world, 60)
    assert task.completed


def test_its_reports_bring_its_name_back_into_a_task_that_was_reset(world):
    task, _ = started_task(world, after_s=30)
    world.server.call("tasks.reset", task=task.id)
    assert "last_worker" not in world.server.task(task.id)
    run(world, 5)
    assert world.server.task(task.id)["last_worker"] == "office:0"


def test_it_obeys_the_watchdog_once_it_can_reach_the_server_again(world):
    task, execution = started_task(world, after_s=30)
    execution.network.cuts = 1
    run(world, 2.5 * 3600)
    assert world.server.task(task.id)["status_reason"] == "Forced stop (non-responsive)"
    run(world, 60)
    assert execution.alive
    execution.network.cuts = 0
    run(world, 5)
    assert not execution.alive


def test_it_kills_a_task_that_a_restored_server_does_not_know(world):
    backup = world.server.backup()
    task, execution = started_task(world, after_s=30)
    world.server.restore(backup)
    run(world, 5)
    assert (execution.alive, world.server.task(task.id)) == (False, {})
