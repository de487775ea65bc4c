"""`keep_stopped` and `min_stopped`, in the modelled world and under its checks of the promises."""

import dataclasses
import functools

import pytest

from autoscaler.clearml.messages import DrainRequest
from autoscaler.config import ConfigError
from autoscaler.controller.leadership.heartbeat import emptied_for
from autoscaler.provider import InstanceState, QuotaExceeded, Unclear
from autoscaler.provider.runs import LAUNCH_TAG
from autoscaler.reporting.cost import total
from autoscaler.reporting.forecast import forecast_of
from autoscaler.reporting.why import why_task_waits
from autoscaler.simulation import node as simulated_node
from autoscaler.simulation.world import START_S
from autoscaler_node.launch_keys import is_later_run, next_launch, starts_before
from tests.support.configs import make_config

WARM = {"idle_timeout": "20s", "keep_stopped": "1h", "boot_s": 180}
MACHINE = {"cloud": "aws", "type": "g5.xlarge"}
NARROW_AND_WIDE = {
    "queues": ["train", {"name": "wide", "slots_per_task": 4}],
    "machines": [MACHINE, MACHINE | {"type": "g5.12xlarge", "slots": 4}],
}


@pytest.fixture
def warm(make_model):
    def make(vms=1, **settings):
        model = make_model(**WARM | settings)
        model.enqueue(vms)
        model.run_until(lambda: model.states() == ["stopped"] * vms)
        return model

    return make


def ids(model):
    return sorted({cloud_vm.instance.id for cloud_vm in model.cloud_vms})


def seconds_to_start(model, **task):
    [task] = model.enqueue(**task)
    return model.run_until(lambda: task.running)


def test_each_run_has_its_own_key_which_both_sides_can_work_out():
    first = "3f0c1d2e4b5a46978899aabbccddeeff"
    second, other = next_launch(first, "i-1"), next_launch(first, "i-2")
    third = next_launch(second, "i-1")
    assert (second, third) == ("4f7c02ca3f5b00000000000000000001", "4f7c02ca3f5b00000000000000000002")
    assert [*map(starts_before, (first, second, third, f"{7:032x}"))] == [0, 1, 2, 0]
    assert is_later_run(third, first, "i-1")
    assert not (is_later_run(second, third, "i-1") or is_later_run(other, first, "i-1"))


def test_idle_vm_is_stopped_started_for_each_task_and_deleted_in_the_end(warm):
    model = warm()
    for _ in range(2):
        assert seconds_to_start(model) <= START_S + 10
        model.run_until(lambda: model.states() == ["stopped"])
    assert len(ids(model)) == 1
    assert 3500 < model.run_until(lambda: not model.alive(), 3700) <= 3600
    assert model.endings() == ["keep-over"]
    model.run(120)
    assert not model.hidden_tasks("vm ")


def test_newest_stopped_vms_go_first_and_the_rest_of_the_demand_is_launched(warm):
    model = warm(2)
    tasks = model.enqueue(3, seconds=500)
    model.run(START_S + 10)
    assert (sum(bool(task.running) for task in tasks), len(ids(model))) == (2, 3)


@pytest.mark.parametrize("settings", [{"machines": [MACHINE | {"spot": True}]}, {"keep_stopped": "0s"}])
def test_spot_vms_and_other_pools_are_deleted_as_before(make_model, settings):
    model = make_model(**WARM | settings)
    model.idle_vm()
    model.run_until(lambda: not model.alive(), 60)
    assert model.endings() == ["drained"]


@pytest.mark.parametrize("fault", ["full-a", "no-starts", "unanswered"])
def test_start_that_fails_falls_back_to_a_launch_within_five_seconds(warm, fault, monkeypatch):
    model = warm()
    cloud = model.clouds["aws"]
    if fault == "unanswered":
        monkeypatch.setattr(cloud, "start", lambda *_: (_ for _ in ()).throw(Unclear("no answer")))
    cloud.faults[fault] += 1
    model.enqueue()
    model.run_until(lambda: model.events("vm-starting"))
    assert model.run_until(lambda: len(ids(model)) == 2) <= 5
    assert model.endings() == ["start-failed"]


def test_zone_that_refuses_one_start_keeps_its_other_stopped_vms(warm):
    model = warm(3)
    model.clouds["aws"].faults["full-a"] += 1
    seconds_to_start(model)
    assert model.states().count("stopped") == 2


@pytest.mark.parametrize("most", [3, 10])
def test_cloud_that_is_out_of_reach_for_a_while_loses_only_one_stopped_vm(warm, most):
    model = warm(3, max=most)
    model.host.to_clouds["aws"].cuts = 1
    [task] = model.enqueue()
    model.run(80)
    model.host.to_clouds["aws"].cuts = 0
    model.run_until(lambda: task.running)
    assert model.endings() == ["start-failed"]


def test_unanswered_start_is_followed_by_a_launch_and_not_by_another_start(warm, monkeypatch):
    model = warm(3)
    with monkeypatch.context() as patch:
        patch.setattr(model.clouds["aws"], "start", lambda *_: (_ for _ in ()).throw(Unclear("no answer")))
        seconds_to_start(model, seconds=1000)
    assert model.endings() == ["start-failed"]
    assert seconds_to_start(model) <= START_S + 10


def test_slow_start_is_not_waited_for(warm):
    model = warm()
    seconds_to_start(model)
    model.run_until(lambda: model.states() == ["stopped"])
    boot = model.boot
    model.boot = lambda node: None if node.cloud_vm.previous else boot(node)
    model.enqueue()
    assert model.run_until(lambda: len(ids(model)) == 2) <= 2 * START_S + 15


def test_at_max_a_stopped_vm_that_cannot_serve_gives_up_its_place(warm):
    model = warm(max=1, **NARROW_AND_WIDE)
    assert seconds_to_start(model, queue="wide") <= 200
    assert (model.endings(), model.most_vms) == (["place-needed"], 1)


def test_at_max_a_task_waits_for_the_vm_that_is_still_stopping(make_model):
    model = make_model(**WARM, max=1)
    model.enqueue()
    model.run_until(lambda: model.states() == ["stopping"])
    assert seconds_to_start(model) <= 70 + START_S + 10
    assert len(ids(model)) == 1


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"machines": [MACHINE | {"disk_gb": 200}]}, "outdated"),
        ({"queues": ["train", "more"]}, "queues-changed"),
        ({"keep_stopped": "0s"}, "keep-over"),
        ({"max": 0}, "over-max"),
        ({"pools": {"other": {"queues": ["else"]}}}, "pool-removed"),
    ],
)
def test_stopped_vm_that_no_longer_fits_the_config_is_deleted(warm, change, code):
    model = warm()
    model.reload(**{"idle_timeout": "20s", "keep_stopped": "1h"} | change)
    model.run_until(lambda: not model.alive(), 20)
    assert model.endings() == [code]


def test_lifetime_counts_from_the_first_launch_even_with_no_store(warm):
    model = warm(max_lifetime="15m")
    seconds_to_start(model)
    model.restart(lose_store=True)
    model.run_until(lambda: not model.alive(), 900)
    assert model.now - model.cloud_vms[0].launched_at < 930
    assert model.endings() == ["max-lifetime"]


@pytest.mark.parametrize("order", ["down", "drain", "idle"])
def test_users_orders_remove_stopped_vms(warm, order):
    model = warm()
    {
        "down": lambda: model.project.ask_down(force=False),
        "drain": lambda: model.project.ask_drain(DrainRequest(pool="gpu")),
        "idle": lambda: model.project.ask_end_idle("gpu"),
    }[order]()
    model.run_until(lambda: not model.alive(), 30)
    model.run(60)
    assert bool(emptied_for(model.controller.view())) == (order == "down")


@pytest.mark.parametrize("keeps_mailbox", [True, False])
def test_stopped_vm_is_found_by_its_tags_when_the_store_is_lost(warm, keeps_mailbox):
    model = warm()
    model.run(1000)
    for mailbox in () if keeps_mailbox else model.hidden_tasks("vm "):
        model.project.delete(mailbox["id"])
    model.restart(lose_store=True)
    model.run(130)
    assert model.states() == ["stopped"]
    assert seconds_to_start(model) <= START_S + 10
    assert len(ids(model)) == 1


def test_vm_that_somebody_else_has_stopped_is_deleted_and_its_task_runs_again(warm):
    model = warm()
    task = model.busy_vm(300)
    model.checker.as_user(lambda: model.clouds["aws"].stop(ids(model)[0], {}))
    model.run_until(lambda: task.completed, 900)
    assert model.endings() == ["powered-off"]


def test_vm_that_somebody_else_has_started_takes_no_task(warm):
    model = warm()
    model.checker.as_user(lambda: model.clouds["aws"].start(ids(model)[0], {}))
    node = model.node()
    model.run_until(lambda: not model.alive(), 200)
    assert not node.admitted


@pytest.mark.parametrize("lose_store", [False, True])
@pytest.mark.parametrize("stale_listing", [False, True])
def test_old_drained_message_never_ends_a_new_run(warm, lose_store, stale_listing):
    model = warm()
    [task] = model.enqueue(seconds=400)
    backup = model.server.backup()
    model.run_until(lambda: task.running)
    model.run(4)
    model.server.restore(backup)
    model.cloud_vms[-1].listed_from = model.now + 25 * stale_listing
    model.restart(lose_store=lose_store)
    model.run(300)
    assert task.running


def test_listing_that_lags_the_start_does_not_end_the_new_run(warm):
    model = warm()
    model.clouds["aws"].behaviour.lag_s = 30
    assert seconds_to_start(model) <= START_S + 10
    assert (len(ids(model)), model.endings()) == (1, [])


def test_vm_is_not_started_while_a_stop_call_may_still_arrive(make_model, monkeypatch):
    model = make_model(**WARM, max=1)
    cloud, late = model.clouds["aws"], []
    cloud.behaviour.stop_s, stop = 1, cloud.stop

    def first_call_is_late(*arguments):
        if late:
            return stop(*arguments)
        late.append(model.timeline.after(55, lambda: stop(*arguments)))
        raise Unclear("no answer")

    monkeypatch.setattr(cloud, "stop", first_call_is_late)
    model.enqueue()
    model.run_until(lambda: model.states() == ["stopped"])
    [task] = model.enqueue(seconds=100)
    model.run_until(lambda: task.completed)
    assert (len(ids(model)), model.endings()) == (1, [])


@pytest.mark.parametrize("moments", range(0, 12, 2))
def test_crash_around_a_start_leaves_one_vm_that_works(warm, moments):
    model = warm()
    [task] = model.enqueue()
    model.host.process.sim_process.crash_points_left = moments
    model.run(12)
    model.restart()
    model.run_until(lambda: task.completed, 150)
    [cloud_vm] = model.alive()
    assert (len(ids(model)), starts_before(cloud_vm.instance.tags[LAUNCH_TAG])) == (1, 1)


def test_min_stopped_is_filled_refilled_and_renewed(make_model):
    model = make_model(**WARM | {"idle_timeout": "10m"}, min_stopped=2)
    assert model.run_until(lambda: model.states() == ["stopped"] * 2) < 180 + 90
    assert seconds_to_start(model, seconds=3000) <= START_S + 10
    model.run_until(lambda: model.states() == ["busy", "stopped", "stopped"], 300)
    assert len(ids(model)) == 3
    model.run(4500)
    assert model.states() == ["stopped"] * 2


def test_min_stopped_keeps_apart_from_min(make_model):
    model = make_model(**WARM, min=1, min_stopped=1)
    model.run(900)
    assert (model.states(), len(ids(model))) == (["idle", "stopped"], 2)


@pytest.mark.parametrize("fault", ["no-stops", "stuck-stops"])
def test_vms_that_cannot_be_stopped_are_deleted_and_not_launched_over_and_over(make_model, fault):
    model = make_model(**WARM, min_stopped=1)
    model.clouds["aws"].faults[fault] += 1
    model.run(2400)
    assert (model.alive(), model.endings()) == ([], ["stop-failed"])


def test_disks_are_counted_apart_from_running_time(warm):
    model = warm(machines=[MACHINE | {"price_per_hour": 36, "stopped_price_per_hour": 3.6}])
    model.run(1000)
    seconds_to_start(model)
    model.run(200)
    model.controller.housekeeping.spend.save()
    counted, runs = total(model.controller.store.spend()), model.cloud_vms
    running_s = sum(run.stopped_at - run.launched_at for run in runs)
    stopped_s = sum((run.ended_at or model.now) - run.stopped_at for run in runs)
    assert counted["vm_hours"] * 3600 == pytest.approx(running_s, abs=25)
    assert counted["stopped_hours"] * 3600 == pytest.approx(stopped_s, abs=25)
    assert counted["cost"] == pytest.approx(running_s / 100 + stopped_s / 1000, abs=0.25)


def test_start_that_never_reached_the_cloud_is_not_counted_as_running_time(warm):
    model = warm(machines=[MACHINE | {"price_per_hour": 36}], max=1)
    model.checker.excuse_waits(float("inf"))
    model.clouds["aws"].behaviour.shutdown_s = 30
    model.host.to_clouds["aws"].cuts = 1
    [task] = model.enqueue()
    model.run(2000)
    model.host.to_clouds["aws"].cuts = 0
    model.run_until(lambda: task.completed)
    model.controller.housekeeping.spend.save()
    assert "start-failed" in model.endings()
    running_s = sum((run.stopped_at or model.now) - run.launched_at for run in model.cloud_vms)
    assert total(model.controller.store.spend())["vm_hours"] * 3600 == pytest.approx(running_s, abs=25)


def test_hourly_budget_that_fits_one_running_vm_starts_it_again(warm):
    model = warm(machines=[MACHINE | {"price_per_hour": 1}], budget={"per_hour": 1})
    assert seconds_to_start(model) <= START_S + 10


def test_disks_give_way_to_another_pool_under_an_hourly_budget(make_model):
    machines = [MACHINE | {"price_per_hour": 1}]
    pools = {"gpu": {"idle_timeout": "20s", "keep_stopped": "1h"}, "cpu": {"queues": ["small"]}}
    pools = {name: pool | {"machines": machines} for name, pool in pools.items()}
    model = make_model(pools=pools, top={"budget": {"per_hour": 1}})
    model.enqueue()
    model.run_until(lambda: model.states() == ["stopped"])
    assert seconds_to_start(model, queue="small") <= 45


def test_spent_budget_deletes_the_disks(warm):
    model = warm(machines=[MACHINE | {"price_per_hour": 1, "stopped_price_per_hour": 36}], budget={"per_day": 3})
    model.run_until(lambda: not model.alive(), 330)
    assert model.endings() == ["over-budget"]


def test_fleet_with_only_stopped_vms_is_quiet(warm):
    model = warm()
    model.run(120)
    assert model.controller.view().is_quiet


def test_listing_that_still_says_stopped_does_not_end_a_started_vm(warm):
    model = warm()
    task = model.busy_vm(300)
    cloud_vm = model.cloud_vms[-1]
    running, cloud_vm.instance = cloud_vm.instance, dataclasses.replace(cloud_vm.instance, state=InstanceState.STOPPED)
    model.restart()
    model.run(25)
    cloud_vm.instance = running
    model.run_until(lambda: task.completed)
    assert not model.endings()


@pytest.mark.parametrize(
    ("pool", "said"),
    [({"min_stopped": 1}, "needs a keep_stopped"), ({"min_stopped": 11, "keep_stopped": "1h"}, "above max")],
)
def test_min_stopped_that_cannot_be_kept_is_refused(tmp_path, pool, said):
    with pytest.raises(ConfigError, match=said):
        make_config(tmp_path, **pool)


def test_keep_stopped_with_only_spot_machines_is_warned_of(tmp_path):
    [warning] = make_config(tmp_path, keep_stopped="1h", machines=[MACHINE | {"spot": True}]).warnings
    assert "none of the pool's machines can be stopped" in warning


def test_why_goes_by_measured_start_times(warm):
    model = warm()
    seconds_to_start(model)
    model.run_until(lambda: model.states() == ["stopped"])
    model.enqueue()
    model.run(10)
    answer = why_task_waits(forecast_of(model.controller.view(), {"train": 1}), "train", 1)
    assert (answer.code, answer.eta_s) == ("booting", pytest.approx(START_S - 7, abs=5))
    assert "1 VM being started again" in answer.text


def test_nothing_is_started_while_the_pool_is_over_a_lowered_max(warm):
    model = warm(2)
    model.clouds["aws"].faults["stuck-terminates"] += 1
    model.reload(idle_timeout="20s", keep_stopped="1h", max=1)
    [task] = model.enqueue()
    model.run(60)
    assert len(model.cloud_vms) == 2
    model.clouds["aws"].faults.clear()
    model.run_until(lambda: task.running, 100)


def test_lagging_listing_does_not_end_a_started_vm_while_the_cloud_cannot_be_listed(warm, monkeypatch):
    model = warm()
    provider, [task] = model.controller.workers[0]._provider, model.enqueue(seconds=300)
    model.run_until(lambda: model.states() == ["booting"])
    answers = [[dataclasses.replace(model.cloud_vms[-1].instance, state=InstanceState.STOPPED)]]

    def lags_and_then_fails():
        if answers:
            return answers.pop()
        raise Unclear("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(provider, "list", lags_and_then_fails)
        model.run(200)
    assert (bool(task.running), model.endings()) == (True, [])


def test_vm_that_would_lose_its_scripts_work_is_deleted_and_not_launched_over_and_over(make_model, monkeypatch):
    refusing = functools.partial(simulated_node.Supervisor, lost_at_stop=lambda: "a start would lack /data")
    monkeypatch.setattr(simulated_node, "Supervisor", refusing)
    model = make_model(**WARM, min_stopped=1)
    model.run(900)
    assert (model.alive(), model.endings(), model.events("vm-stopping")) == ([], ["stop-failed"], [])
    assert model.events("vm-terminating")[0].message == "it is not kept, because a start would lack /data"


def test_machine_whose_starts_keep_failing_is_no_longer_stopped(warm):
    model = warm()
    boot, failed = model.boot, {"phase": "failed", "step": "pull-images", "error": "lost"}
    model.boot = lambda node: node.tell(state=failed) if node.cloud_vm.previous else boot(node)
    for states in (["stopped"], ["stopped"], []):
        seconds_to_start(model)
        model.run(240)
        assert model.states() == states
    assert model.endings() == ["boot-failed"] * 3 + ["drained"]


@pytest.mark.parametrize(("most", "tasks", "vms"), [(2, 1, 2), (1, 1, 1), (2, 4, 1)])
def test_wide_vm_is_not_started_for_a_narrow_task_that_can_get_a_narrow_one(make_model, most, tasks, vms):
    model = make_model(**WARM | NARROW_AND_WIDE, max=most)
    model.enqueue(queue="wide")
    model.run_until(lambda: model.states() == ["stopped"])
    waiting = model.enqueue(tasks)
    model.run_until(lambda: all(task.running for task in waiting))
    assert (len(ids(model)), model.endings()) == (vms, [])


def test_preferred_machine_is_started_before_a_newer_fallback(make_model):
    model = make_model(**WARM, machines=[MACHINE | {"max": 1}, MACHINE | {"type": "p5.4xlarge"}])
    model.busy_vm(300)
    model.enqueue(seconds=200)
    model.run_until(lambda: model.states() == ["stopped"] * 2)
    seconds_to_start(model)
    assert model.cloud_vms[-1].instance.type == MACHINE["type"]


def test_stopped_vm_keeps_its_place_if_the_budget_would_allow_no_launch_there(warm):
    model = warm(2, max=2, machines=[MACHINE | {"price_per_hour": 1}])
    model.reload(
        idle_timeout="20s",
        keep_stopped="1h",
        max=2,
        machines=[MACHINE | {"price_per_hour": 1}],
        budget={"per_hour": 1.5},
    )
    model.enqueue(2, seconds=200)
    model.run(100)
    assert (model.states(), model.endings()) == (["busy", "stopped"], [])


@pytest.mark.parametrize("limit", ["budget", "quota"])
def test_min_stopped_does_not_take_back_what_was_freed_for_another_pools_task(make_model, monkeypatch, limit):
    kept = {"keep_stopped": "1h", "min_stopped": 1, "machines": [MACHINE | {"price_per_hour": 0.5}]}
    pools = {"gpu": kept, "other": {"queues": ["else"], "machines": [MACHINE | {"price_per_hour": 1}]}}
    model = make_model(pools=pools, boot_s=180, top={"budget": {"per_hour": 1}} if limit == "budget" else {})
    model.run_until(lambda: model.states() == ["stopped"])
    if limit == "quota":
        cloud = model.clouds["aws"]
        launch = cloud.launch

        def launch_within_quota(request):
            if model.alive():
                raise QuotaExceeded("no vCPUs are left")
            return launch(request)

        monkeypatch.setattr(cloud, "launch", launch_within_quota)
        monkeypatch.setattr(model.controller.fleet.config.clouds["aws"].provider_class, "stopped_vms_hold_quota", True)
    assert seconds_to_start(model, queue="else") <= 180 + 90
    assert len(ids(model)) == 2


def test_stopped_vm_that_is_known_only_by_its_tags_still_has_a_lifetime(warm):
    model = warm(max_lifetime="15m")
    for mailbox in model.hidden_tasks("vm "):
        model.project.delete(mailbox["id"])
    model.restart(lose_store=True)
    model.run_until(lambda: not model.alive(), 900)
    assert model.endings() == ["max-lifetime"]
