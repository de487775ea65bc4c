import time

import pytest

from autoscaler.clock import steady_clock
from autoscaler.controller.leadership.identity import ControllerIdentity


def start_second(model):
    host = model.add_host("second")
    host.start(model.config)
    return host, host.process.controller


@pytest.mark.parametrize("same_machine", [False, True])
def test_second_controller_is_refused_and_the_first_carries_on(make_model, same_machine):
    model = make_model()
    second = model.add_host("first" if same_machine else "second")
    second.start(model.elsewhere())
    controller = second.process.controller
    tasks = model.enqueue(3)
    assert model.run_until(lambda: controller.fleet.leadership.lost) <= 12
    assert "already has a controller, on first" in str(controller.fleet.leadership.lost)
    model.run_until(lambda: all(task.completed for task in tasks))
    assert len(model.cloud_vms) == 3


def test_copy_of_the_database_on_another_machine_is_refused_too(make_model):
    model = make_model()
    second = model.add_host("second")
    model.host.database.backup(second.database)
    second.start(model.config)
    controller = second.process.controller
    assert model.run_until(lambda: controller.fleet.leadership.lost) <= 12


def test_server_clock_that_jumps_ahead_lets_no_second_controller_in(make_model):
    model = make_model()
    model.server.skew += 3600
    _, second = start_second(model)
    model.run_until(lambda: second.fleet.leadership.lost, 20)
    assert model.host.process


@pytest.mark.parametrize(("lose_store", "most"), [(False, 5), (True, 35)])
def test_restart_after_a_crash_launches_at_once_or_with_no_store_after_one_listing_lag(make_model, lose_store, most):
    model = make_model()
    model.host.lose_store() if lose_store else model.host.kill()
    model.host.start(model.config)
    model.enqueue()
    assert model.run_until(lambda: model.cloud_vms) <= most


@pytest.mark.parametrize(("how", "least", "most"), [("kill", 65, 80), ("stop", 30, 36)])
def test_another_machine_launches_once_the_first_is_known_to_be_gone_and_listings_have_caught_up(
    make_model, how, least, most
):
    model = make_model()
    getattr(model.host, how)()
    start_second(model)
    model.enqueue()
    assert least <= model.run_until(lambda: model.cloud_vms) <= most


def test_of_two_that_start_together_one_gives_way_before_either_launches(make_model):
    model = make_model(max=2)
    model.host.stop()
    model.enqueue(2)
    model.host.start(model.config)
    second, _ = start_second(model)
    controllers = [host.process.controller for host in (model.host, second)]
    assert all(controller.take_over() for controller in controllers)
    model.run(30)
    assert (sum(bool(controller.fleet.leadership.lost) for controller in controllers), len(model.cloud_vms)) == (1, 2)


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_controller_that_was_replaced_while_away_exits_and_does_nothing(make_model, fault):
    model = make_model(max=2)
    first = model.host.process
    if fault == "frozen":
        first.frozen_until = model.timeline.now + 120
    else:
        model.host.to_server.cuts = 1
    second, _ = start_second(model)
    tasks = model.enqueue(4, seconds=100)
    model.run(120)
    model.host.to_server.cuts = 0
    model.run_until(lambda: all(task.completed for task in tasks))
    assert "on second has taken over" in str(first.controller.fleet.leadership.lost)
    assert (len(model.cloud_vms), bool(second.process)) == (2, True)


def test_successor_with_no_store_looks_for_as_many_vms_as_were_ordered(make_model):
    model = make_model(max=3, boot_s=150)
    model.clouds["aws"].faults["empty-lists"] = 1
    model.enqueue(9)
    model.run_until(lambda: model.cloud_vms)
    model.host.lose_store()
    model.host.start(model.config)
    model.run(100)
    model.clouds["aws"].faults.clear()
    model.run(40)
    assert len(model.cloud_vms) == 3


def test_enqueue_that_outlives_its_controller_runs_the_task_once(make_model):
    model = make_model(min=2)
    [task] = model.busy_vms(1, seconds=200)
    link, answer = model.host.process.controller.server, model.server.answer

    def die_sending(endpoint, body, refusal):
        if endpoint != "tasks.enqueue":
            return answer(endpoint, body, refusal)
        model.server.answer = answer
        model.timeline.after(15, lambda: answer(endpoint, body, refusal))
        model.host.start(model.config)
        return link.call(endpoint, **body)

    model.server.answer = die_sending
    model.clouds["aws"].end(next(node.cloud_vm for node in model.nodes.values() if node.running))
    model.run_until(lambda: task.completed)
    assert (len(task.executions), task.enqueued) == (2, 2)


def test_setting_the_machines_clock_does_not_move_the_controllers(monkeypatch):
    clock, now = steady_clock(), time.time()
    monkeypatch.setattr(time, "time", lambda: now - 3600)
    assert clock() == pytest.approx(now, abs=5)


def test_folder_made_anew_under_the_same_name_has_another_identity(tmp_path):
    state = tmp_path / "work" / "acme.db"
    state.parent.mkdir()
    identity = ControllerIdentity.here(state)
    state.touch()
    assert ControllerIdentity.here(state) == identity
    state.parent.rename(tmp_path / "the other container's")
    state.parent.mkdir()
    assert ControllerIdentity.here(state) != identity
