"""A task's start, abort or requeue, under several faults at once."""

import pytest

from autoscaler.simulation.node import AgentFault
from autoscaler_node.clearml.api import ApiError
from tests.controller.prices import HOUR
from tests.controller.staging import (
    delay_next,
    lose_vm_under,
    node_of,
    preempt,
    reopen_before_it_is_settled,
    reset_and_enqueue,
    status,
)
from tests.support.daemon import Daemon

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("aborted", [False, True])
def test_start_that_arrives_late_revives_no_task(make_model, aborted):
    model = make_model(idle_timeout="1h", poll_interval="1s")
    delay_next(model, model.idle_vm(), "tasks.started", 14)
    [task] = model.enqueue(seconds=8)
    model.run(2)
    if aborted:
        model.server.call("tasks.stop", task=task.id)
    model.run(60)
    assert (status(model, task), len(task.executions)) == (("stopped", 0) if aborted else ("completed", 1))


def test_task_that_never_began_uses_up_no_requeue_though_the_watchdog_has_stopped_it(make_model, hasty_watchdog):
    model = make_model(max_requeues=0, idle_timeout="1h")
    model.idle_vm().agent_fault = AgentFault.DIES
    model.without_controller()
    [task] = model.enqueue()
    model.run_until(lambda: status(model, task) == "stopped", HOUR)
    model.host.start(model.config)
    model.run_until(lambda: task.completed, 900)


def test_vms_that_are_preempted_while_their_cloud_cannot_be_listed_do_not_fail_their_task(make_model):
    model = make_model(max=1, busy_silence_timeout="3m")
    [task] = model.busy_vms(1, seconds=600)
    for runs in (2, 3):
        model.host.to_clouds["aws"].cuts = 1
        preempt(model, node_of(model, task))
        model.run(300)
        model.host.to_clouds["aws"].cuts = 0
        model.run_until(lambda runs=runs: len(task.executions) == runs)
        model.run(10)
    assert task.running


def test_task_is_requeued_though_the_servers_clock_was_set_back_under_it(make_model):
    model = make_model()
    [task] = model.busy_vms(1, seconds=600)
    model.run(40)
    model.server.call("tasks.started", task=task.id)
    model.server.skew = -HOUR
    model.run(100)
    preempt(model, node_of(model, task))
    model.run_until(lambda: task.completed, 900)


def test_reopened_task_is_left_alone_though_the_servers_clock_was_set_back(make_model):
    model = make_model()
    [task] = model.busy_vms(1, seconds=60)
    model.server.skew = -600
    reopen_before_it_is_settled(model, task)
    model.run(120)
    assert (status(model, task), len(task.executions)) == ("in_progress", 1)


@pytest.mark.parametrize("remade", [False, True])
def test_task_of_a_dropped_pool_goes_back_to_its_queue(make_model, remade):
    model = make_model(queues=["train", "other"])
    [task] = model.busy_vms(1)
    node = node_of(model, task)
    if remade:
        [queue] = model.server.call("queues.get_all", name="^train$")["queues"]
        model.server.call("queues.delete", queue=queue["id"])
        model.server.call("queues.create", name="train")
    model.reconfigure(queues=["other"])
    preempt(model, node)
    model.run(200)
    assert model.queues()["train"] == [task.id]


def test_lost_pop_is_put_back_after_its_queue_has_left_the_config_and_a_restart(make_model):
    model = make_model(queues=["train", "other"], idle_timeout="1h")
    delay_next(model, model.idle_vm(), "queues.get_next_task", 1)
    [task] = model.enqueue()
    model.run(20)
    for _ in range(2):
        model.reconfigure(queues=["other"])
        model.run(200)
    model.run(200)
    assert model.queues()["train"] == [task.id]


@pytest.mark.parametrize("restart", [False, True])
def test_task_that_is_reset_waits_for_a_silent_vm_whose_mailbox_is_gone(make_model, restart):
    model = make_model(min=2)
    [task] = model.busy_vms(1, seconds=2000)
    node = node_of(model, task)
    node.network.cuts = 1
    model.run(60)
    model.project.delete(node.mailbox_id)
    if restart:
        model.host.start(model.config)
    reset_and_enqueue(model, task)
    model.run(900)
    assert len(task.executions) == 1
    node.network.cuts = 0
    model.run_until(lambda: len(task.executions) == 2, 900)


@pytest.mark.parametrize("after_s", range(0, 30, 6))
def test_abort_of_a_requeued_task_stands_though_its_vms_mailbox_was_deleted(make_model, any_server, after_s):
    model = make_model(max=1)
    [task] = model.busy_vms(1, seconds=900)
    lose_vm_under(model, task)
    model.run(31 + after_s)
    model.project.delete(node_of(model, task).mailbox_id)
    model.server.call("tasks.stop", task=task.id)
    model.run(200)
    assert (status(model, task), len(task.executions)) == ("stopped", 2)


def test_reopened_task_that_the_watchdog_has_stopped_does_not_go_with_its_old_vm(
    make_model, any_server, hasty_watchdog
):
    model = make_model(max=1)
    [task], [other] = model.enqueue(seconds=60), model.enqueue(seconds=20_000)
    model.run_until(lambda: task.completed)
    model.run(120)
    model.server.call("tasks.started", task=task.id, force=True)
    model.run_until(lambda: status(model, task) == "stopped", 3000)
    model.without_controller()
    model.run(40)
    preempt(model, node_of(model, other))
    model.run(120)
    model.host.start(model.config)
    model.run_until(lambda: len(other.executions) == 2)
    model.run(400)
    assert (status(model, task), len(task.executions)) == ("stopped", 1)


def test_task_that_fills_the_disk_as_it_is_set_up_uses_up_a_requeue(make_model):
    model = make_model(max_requeues=0, idle_timeout="1h")
    node = model.idle_vm()
    node.agent_fault = AgentFault.CANNOT_SET_UP
    [task] = model.enqueue()
    model.run_until(lambda: task.running)
    node.disk_full = True
    model.run(120)
    assert (status(model, task), len(task.executions)) == ("failed", 1)


def test_task_that_another_worker_has_popped_from_a_dropped_queue_is_left_alone(make_model):
    model = make_model(queues=["train", "other"], min=1)
    model.reconfigure(queues=["train"], min=1)
    model.run(400)
    [task] = model.enqueue(queue="other")
    [queue] = model.server.call("queues.get_all", name="^other$")["queues"]
    model.server.call("queues.get_next_task", queue=queue["id"])
    model.run(2400)
    assert (status(model, task), model.queues()["other"]) == ("queued", [])


def test_task_that_was_handed_back_after_it_failed_outlasts_the_watchdog(make_model, any_server, hasty_watchdog):
    model = make_model()
    [task] = model.busy_vms(1, seconds=100)
    model.without_controller()
    node_of(model, task).disk_full = True
    task.running[0].finish("failed")
    model.run(5)
    model.run_until(lambda: status(model, task) == "stopped", HOUR)
    model.host.start(model.config)
    model.run_until(lambda: task.completed)


def test_task_that_is_reset_and_aborted_stays_so_though_its_vms_mailbox_was_deleted(make_model):
    model = make_model(max=1)
    [task] = model.busy_vms(1)
    model.project.delete(node_of(model, task).mailbox_id)
    reset_and_enqueue(model, task)
    model.server.call("tasks.stop", task=task.id)
    model.run(200)
    assert (status(model, task), len(task.executions)) == ("stopped", 1)


def test_abort_on_a_lost_vm_stands_though_the_task_is_still_in_its_queue(make_model):
    model = make_model(max=1)
    [task] = model.busy_vms(1)
    node = node_of(model, task)
    node.freeze()
    queue = model.server.task(task.id, "execution")["execution"]["queue"]
    model.server.call("queues.add_task", queue=queue, task=task.id)
    model.server.call("tasks.stop", task=task.id)
    preempt(model, node)
    model.run(400)
    assert (status(model, task), len(task.executions)) == ("stopped", 1)


@pytest.mark.parametrize("withdrawal", ["tasks.dequeue", "tasks.reset"])
def test_start_that_arrives_late_does_not_run_a_task_that_was_made_a_draft(make_model, withdrawal):
    model = make_model(idle_timeout="1h", poll_interval="1s")
    delay_next(model, model.idle_vm(), "tasks.started", 14)
    [task] = model.enqueue(seconds=8)
    model.run(2)
    model.server.call(withdrawal, task=task.id)
    model.run(60)
    assert (status(model, task), len(task.executions)) == ("stopped", 0)


@pytest.mark.parametrize(("days", "runs"), [(1, 1), (30, 0)])
def test_sweep_puts_back_only_recent_tasks(make_model, monkeypatch, days, runs):
    monkeypatch.setattr("autoscaler.controller.tasks.stranded.SWEEP_EVERY_S", 30)
    model = make_model(idle_timeout="1h")
    model.server.skew = -days * 24 * HOUR
    [task] = model.enqueue()
    model.server.skew = 0
    model.server.call("queues.get_next_task", queue=model.server.task(task.id, "execution")["execution"]["queue"])
    model.idle_vm()
    model.run(400)
    assert len(task.executions) == runs


@pytest.mark.parametrize("vm_is_lost", [False, True])
def test_abort_in_the_middle_of_a_hand_back_stops_the_task(make_model, vm_is_lost):
    model = make_model(max=1)
    [task] = model.busy_vms(1)
    node = node_of(model, task)
    carry, node.disk_full = node.link.call, True

    def call(endpoint, **body):
        if endpoint != "tasks.started":
            return carry(endpoint, **body)
        del node.link.call
        # The clock stands still within a step, and the start must be later than the report before it.
        model.server.skew += 1
        carry(endpoint, **body)
        node.network.cuts = 1
        raise ApiError("timed out")

    node.link.call = call
    task.running[0].finish("failed")
    model.run_until(lambda: node.network.cuts)
    model.server.call("tasks.stop", task=task.id)
    if vm_is_lost:
        preempt(model, node)
    node.network.cuts = 0
    model.run(120)
    assert (status(model, task), len(task.executions)) == ("stopped", 1)


def test_task_goes_back_to_a_queue_that_was_made_again_renamed_and_dropped_from_the_config(make_model):
    model = make_model(queues=["train", "other"])
    [task] = model.busy_vms(1)
    model.server.call("queues.delete", queue=model.controller.view().queue_ids["train"], force=True)
    model.run(20)
    model.server.call("queues.update", queue=model.controller.view().queue_ids["train"], name="renamed")
    model.run(20)
    for _ in range(2):
        model.reconfigure(queues=["other"])
        model.run(40)
    preempt(model, node_of(model, task))
    model.run(200)
    assert model.queues()["renamed"] == [task.id]


def test_reset_task_stays_with_the_users_worker_though_its_old_agent_reported_last(make_model, any_server):
    model = make_model(max=1, busy_silence_timeout="3m")
    [task] = model.busy_vms(1, seconds=900)
    node, worker = node_of(model, task), model.server.task(task.id)["last_worker"]
    node.freeze()
    reset_and_enqueue(model, task)
    Daemon(model, "desk", "train")
    model.run_until(lambda: not model.alive())
    for _ in range(20):
        model.server.call("workers.status_report", worker=worker, task=task.id, timestamp=0)
        model.run(1)
    model.run_until(lambda: task.completed, 1000)
    assert len(task.executions) == 2
