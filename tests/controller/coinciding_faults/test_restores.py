"""A restore of ClearML from a backup, under several faults at once."""

import pytest

from tests.controller.prices import HOUR
from tests.controller.staging import (
    TWO_SLOTS,
    node_of,
    on,
    preempt,
    reset_and_enqueue,
    status,
)
from tests.support.daemon import Daemon

pytestmark = pytest.mark.integration


def run_again_after_a_backup(model, notice_s=0):
    """The backup has the task on a VM that has since been preempted."""
    [task] = model.busy_vms(1, seconds=900)
    model.run(40)
    first = node_of(model, task)
    if notice_s:
        first.give_notice(notice_s)
        model.run(0.25)
    backup = model.server.backup()
    preempt(model, first)
    return task, backup


def test_run_that_obeys_an_earlier_runs_notice_from_a_backup_is_requeued(make_model, any_server):
    model = make_model(max=1)
    task, backup = run_again_after_a_backup(model, notice_s=120)
    model.run_until(lambda: task.running)
    model.run(20.5)
    node, run = node_of(model, task), task.running[0]
    model.without_controller()
    node.link.blocked.add("tasks.get_all")
    model.server.restore(backup)
    model.run_until(lambda: not run.alive, 10)
    node.link.blocked.clear()
    model.host.start(model.config)
    model.run_until(lambda: task.completed, 1500)


def test_earlier_run_from_a_backup_does_not_supersede_one_with_a_lower_stamp(make_model):
    model = make_model(max=1)
    task, backup = run_again_after_a_backup(model)
    model.server.skew = -HOUR
    model.run_until(lambda: task.running)
    model.server.restore(backup)
    model.run_until(lambda: task.completed, 1000)
    assert len(task.executions) == 2


@pytest.mark.parametrize("jump", [0, -80])
def test_run_on_a_silent_vm_outlasts_a_restore_and_then_a_lost_store(make_model, any_server, jump):
    model = make_model(max=2)
    task, backup = run_again_after_a_backup(model)
    model.server.skew = jump
    model.run_until(lambda: task.running)
    model.run(60)
    node_of(model, task).network.cuts = 1
    model.server.restore(backup)
    model.run(30)
    model.host.lose_store()
    model.host.start(model.config)
    model.run(600)
    assert model.server.task(task.id)["last_worker"].endswith(node_of(model, task).cloud_vm.instance.id)
    assert len(task.executions) == 2


def test_task_that_a_backup_shows_on_a_vm_of_a_dropped_cloud_is_requeued(make_model):
    model = make_model(**on("aws", "other", max=1))
    task, backup = run_again_after_a_backup(model)
    model.project.pause("gpu", ("train",))
    model.run(200)
    model.reconfigure(**on("other", max=1))
    model.run(20)
    model.server.restore(backup)
    model.run(20)
    model.project.resume("gpu")
    model.run_until(lambda: task.completed, 1500)


@pytest.mark.parametrize("sign", ["the VM's mailbox", "none"])
def test_task_that_a_backup_shows_on_a_vm_that_then_drains_is_run_again(make_model, sign):
    model = make_model(idle_timeout="1m")
    [task] = model.busy_vms(1, seconds=40)
    model.run(25)
    backup, worker = model.server.backup(), model.server.task(task.id)["last_worker"]
    model.run_until(lambda: task.completed)
    model.run(5)
    if sign == "none":
        tasks, *rest = model.server.backup()
        tasks.remove(tasks.get(task.id))
        tasks.add(backup[0].get(task.id))
        backup = tasks, *rest
    model.server.restore(backup)
    assert model.server.task(task.id)["last_worker"] == worker
    model.run_until(lambda: task.completed, 2400 if sign == "none" else 600)
    assert len(task.executions) == 2


def test_restarted_supervisor_still_notices_a_restore(make_model):
    model = make_model(max=1, idle_timeout="1h")
    node = model.idle_vm()
    model.run(300)
    backup = model.server.backup()
    node.sim_process.dead = True
    [task] = model.busy_vms(1, seconds=100)
    model.server.restore(backup)
    model.run(40)
    [later] = model.enqueue()
    assert model.run_until(lambda: later.running) < 40
    assert all(vm.report.lost_pops for vm in model.host.process.controller.view().living)
    assert len(task.executions) == 1


def test_popped_task_that_a_restore_puts_back_in_its_queue_is_left_there(make_model):
    model = make_model(idle_timeout="1h", poll_interval="1s", machines=TWO_SLOTS)
    node = model.idle_vm()
    node.link.blocked.add("queues.get_next_task")
    [task] = model.enqueue(seconds=200)
    backup = model.server.backup()
    node.link.blocked = {"workers.status_report"}
    model.run_until(lambda: task.pops)
    model.server.restore(backup)
    model.run(3)
    node.link.blocked.clear()
    model.run_until(lambda: task.running)
    assert model.queues()["train"] == []


def test_task_that_a_backup_shows_on_a_lost_vm_is_left_to_the_users_worker_that_runs_it(make_model):
    model = make_model(max=1)
    [task] = model.busy_vms(1, seconds=900)
    node = node_of(model, task)
    model.host.to_server.cuts = 1
    node.cut_power(5)
    model.run(40)
    model.host.to_server.cuts = 0
    backup = model.server.backup()
    model.project.pause("gpu", ("train",))
    Daemon(model, "office", "train")
    model.run_until(lambda: task.running)
    model.run(125)
    model.server.restore(backup)
    model.run(100)
    assert (len(model.events("task-requeued")), len(task.running)) == (1, 1)


def test_run_that_task_init_has_hidden_a_restore_from_keeps_its_worker(make_model):
    model = make_model(max=1, silence_timeout="3m", busy_silence_timeout="3m")
    [task] = model.enqueue(seconds=300)
    backup = model.server.backup()
    model.run_until(lambda: task.running)
    model.run(60)
    node_of(model, task).freeze()
    model.server.restore(backup)
    model.server.call("tasks.started", task=task.id)
    model.run_until(lambda: task.completed, 1200)


def test_supervisor_that_restarts_after_a_restore_waits_before_it_pops(make_model):
    model = make_model(idle_timeout="1h")
    [first] = model.enqueue()
    model.run_until(lambda: first.running)
    [waiting] = model.enqueue()
    model.project.pause("gpu", ("train",))
    backup = model.server.backup()
    model.run_until(lambda: waiting.completed)
    model.run(5)
    model.checker.node_of(first.executions[0]).sim_process.dead = True
    model.server.restore(backup)
    model.run(25)
    assert len(waiting.executions) == 1


def test_task_whose_end_a_restore_undoes_before_it_is_settled_runs_again(make_model):
    model = make_model()
    [task] = model.busy_vms(1, seconds=100)
    backup, node = model.server.backup(), node_of(model, task)
    model.run(90)
    node.link.blocked.add("tasks.get_all")
    model.run_until(lambda: task.completed)
    model.server.restore(backup)
    node.link.blocked.clear()
    model.run_until(lambda: task.completed)
    assert len(task.executions) == 2


@pytest.mark.parametrize("backup_after", ["queues.get_all", "queues.get_next_task"])
def test_start_and_then_an_abort_stand_though_a_restore_came_just_before_the_start(make_model, backup_after):
    model = make_model(max=1, idle_timeout="1h")
    node, backups = model.idle_vm(), []
    carry = node.link.call

    def call(endpoint, **body):
        if endpoint == "tasks.started":
            del node.link.call
            model.server.restore(backups[-1])
        answer = carry(endpoint, **body)
        if endpoint == backup_after:
            backups.append(model.server.backup())
        return answer

    node.link.call = call
    [task] = model.enqueue(seconds=300)
    model.run(100)
    model.server.call("tasks.stop", task=task.id)
    model.run(100)
    assert (status(model, task), len(task.executions)) == ("stopped", 1)


def test_second_run_of_a_task_that_a_backup_has_as_completed_is_requeued_when_its_vm_is_lost(make_model):
    model = make_model(max=1)
    [task] = model.busy_vms(1, seconds=200)
    model.run_until(lambda: task.completed)
    backup = model.server.backup()
    reset_and_enqueue(model, task)
    model.run_until(lambda: task.running)
    model.run(40)
    model.server.restore(backup)
    model.run(60)
    preempt(model, node_of(model, task))
    model.run_until(lambda: len(task.executions) == 3)


def test_vm_that_waits_for_a_silent_rival_does_not_take_a_restore_for_its_end(make_model):
    model = make_model(min=2, max=2)
    model.run(60)
    [task] = model.enqueue(seconds=600)
    backup = model.server.backup()
    model.run_until(lambda: task.running)
    model.run(10)
    node_of(model, task).network.cuts = 1
    reset_and_enqueue(model, task)
    model.run(45)
    model.server.restore(backup)
    model.run(20)
    assert len(task.executions) == 1


def test_down_that_was_resumed_within_one_turn_does_not_come_back_with_a_restore(make_model):
    model = make_model()
    model.project.ask_down(force=False)
    backup = model.server.backup()
    model.project.resume_fleet()
    model.run(20)
    model.server.restore(backup)
    [task] = model.enqueue()
    model.run_until(lambda: task.running, 100)


@pytest.mark.parametrize("restart_after_s", [10, 45])
def test_silent_vm_that_a_backup_has_as_new_keeps_its_task_across_a_restart(make_model, restart_after_s):
    model = make_model(silence_timeout="2m", busy_silence_timeout="1h", max=1)
    [task] = model.enqueue(seconds=600)
    model.run_until(lambda: model.nodes)
    model.without_controller()
    model.run(30)
    backup = model.server.backup()
    model.host.start(model.config)
    model.run_until(lambda: task.running)
    model.run(4)
    node_of(model, task).network.cuts = 1
    model.run(restart_after_s - 8)
    model.server.restore(backup)
    model.run(8)
    model.host.start(model.config)
    model.run(400)
    assert task.running


def test_task_that_only_a_backup_has_as_running_goes_back_to_its_queue_that_was_made_again(make_model):
    model = make_model(idle_timeout="1h")
    [task] = model.busy_vms(1, seconds=100)
    model.server.call("queues.delete", queue=model.server.task(task.id, "execution")["execution"]["queue"], force=True)
    model.run(20)
    backup = model.server.backup()
    model.run(120)
    model.server.restore(backup)
    model.run(40)
    model.reconfigure(queues=["other"])
    model.run(500)
    assert model.queues()["train"] == [task.id]


def test_silent_vms_task_is_remembered_through_restores_of_two_backups(make_model):
    model = make_model(min=2, max=2)
    backups = []
    for _ in range(2):
        model.run(60)
        backups.append(model.server.backup())
    [task] = model.busy_vms(1, seconds=3000)
    node_of(model, task).freeze()
    for backup in backups:
        model.run(70)
        model.server.restore(backup)
    model.run(20)
    assert [vm.live_runs for vm in model.host.process.controller.view().living if vm.live_runs] == [[task.id]]


@pytest.mark.parametrize("lose_store", [False, True])
def test_silence_that_a_backup_remembers_and_that_has_ended_since_does_not_shorten_the_limit(make_model, lose_store):
    model = make_model(busy_silence_timeout="10m", max=1)
    [task] = model.busy_vms(1)
    node = node_of(model, task)
    node.network.cuts = 1
    model.run(480)
    backup = model.server.backup()
    node.network.cuts = 0
    model.run(200)
    node.network.cuts = 1
    model.without_controller()
    model.server.restore(backup)
    model.restart(lose_store=lose_store)
    model.run(500)
    assert task.running


def test_task_with_an_abort_callback_is_requeued_if_the_watchdog_stops_it_for_a_backups_age(make_model, hasty_watchdog):
    model = make_model(max=1)
    [task] = model.busy_vms(1, seconds=7 * 24 * HOUR)
    task.has_abort_callback = True
    model.run(40)
    node, backup = node_of(model, task), model.server.backup()
    model.run(1300)
    model.without_controller()
    node.network.cuts = 1
    model.server.restore(backup)
    model.run_until(lambda: status(model, task) == "stopped", 1000)
    node.link.blocked.add("tasks.get_all")
    node.network.cuts = 0
    model.run_until(lambda: not task.running, 10)
    node.link.blocked.clear()
    model.host.start(model.config)
    model.run_until(lambda: task.running, 400)


def test_abort_just_after_a_restore_stands_though_only_the_agent_sees_it(make_model, any_server):
    model = make_model(max=1)
    [task] = model.busy_vms(1, seconds=900)
    model.run(40)
    preempt(model, node_of(model, task))
    model.run_until(lambda: status(model, task) == "queued")
    backup = model.server.backup()
    model.run_until(lambda: task.running)
    model.run(41)
    node = node_of(model, task)
    node.network.cuts = 1
    model.server.restore(backup)
    model.run_until(lambda: model.events("task-reclaimed"), 20)
    model.server.call("tasks.stop", task=task.id)
    node.link.blocked.add("tasks.get_all")
    node.network.cuts = 0
    model.run_until(lambda: not task.running, 10)
    node.link.blocked.clear()
    model.run(400)
    assert (status(model, task), len(task.executions)) == ("stopped", 2)


def test_gone_vm_whose_mailbox_a_restore_brings_back_costs_nothing_more_after_a_lost_store(make_model):
    model = make_model(idle_timeout="20s", machines=[{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 36}])
    [task] = model.busy_vms(1, seconds=60)
    model.run_until(lambda: task.completed)
    model.run(10)
    backup = model.server.backup()
    model.run(400)
    spent = counted(model)
    model.server.restore(backup)
    model.run(10)
    # The controller writes the queue's new name in the mailbox, which renews the mailbox's time.
    [queue] = model.server.call("queues.get_all", name="^train$")["queues"]
    model.server.call("queues.update", queue=queue["id"], name="renamed")
    model.run(20)
    model.host.lose_store()
    model.host.start(model.config)
    model.run(300)
    assert counted(model) == pytest.approx(spent, abs=0.5)


def counted(model):
    totals = model.project.read_record().heartbeat.tally.totals
    return sum(sum(by_pool.values()) for period, by_pool in totals.items() if period.count("-") == 1)


def test_task_that_the_watchdog_stops_in_an_old_backup_is_requeued_though_its_vm_lives(make_model, hasty_watchdog):
    model = make_model(min=1)
    [task] = model.busy_vms(1, seconds=100)
    backup = model.server.backup()
    model.run(2600 - model.now + model.cloud_vms[0].launched_at)
    model.server.restore(backup)
    model.run_until(lambda: task.id in model.server.forced_stops, 200)
    model.run_until(lambda: model.statuses([task]) == ["completed"], 1000)


def test_report_that_a_restore_erases_before_it_can_be_read_does_not_shorten_the_silence_timeout(make_model):
    model = make_model(silence_timeout="2m", busy_silence_timeout="4m")
    [task] = model.busy_vms(1, seconds=3000)
    model.run(40)
    node, reports = node_of(model, task), []
    model.on_heard = lambda node, state: reports.append(model.now)
    model.run_until(lambda: reports, 40)
    model.run(25)
    backup = model.server.backup()
    model.host.to_server.cuts = 1
    model.run(10)
    assert len(reports) == 2
    node.network.cuts = 1
    model.server.restore(backup)
    model.host.to_server.cuts = 0
    model.run_until(lambda: not task.running, 400)
    assert 240 < model.now - reports[-1] < 300


def test_older_report_that_overwrites_an_unread_one_does_not_shorten_the_silence_timeout(make_model):
    model = make_model(silence_timeout="2m", busy_silence_timeout="4m")
    [task] = model.busy_vms(1, seconds=3000)
    states, reports = [], []
    model.on_heard = lambda node, state: states.append(state)
    model.run(80)

    def overwrite(node, state):
        model.on_heard, node.network.cuts = lambda node, state: None, 1
        reports.append(model.now)
        write = {"task": node.mailbox_id, "configuration": [{"name": "state", "value": states[0]}]}
        model.timeline.at(model.now, lambda: model.server.call("tasks.edit_configuration", **write))

    model.on_heard = overwrite
    model.run_until(lambda: not task.running, 400)
    assert 240 < model.now - reports[0] < 300
