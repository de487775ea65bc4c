"""A new config for a controller that goes on running."""

import pytest

from autoscaler.controller.leadership.takeover import CloudMoved
from tests.support.configs import AWS, make_config


def reload(world, **settings):
    controller = world.controller
    controller.reconfigure(controller.compile(make_config(world.folder, **settings)))


def during_the_launch_call(world, monkeypatch, work):
    answer, works = world.ec2.answer, [work]

    def answer_afterwards(action, *request):
        if action == "RunInstances" and works:
            works.pop()()
        return answer(action, *request)

    monkeypatch.setattr(world.ec2, "answer", answer_afterwards)


def test_new_limits_and_pools_hold_and_a_removed_pool_finishes_its_task(make_model):
    model = make_model(max=1)
    first = model.busy_vm(seconds=60)
    model.reload(pools={"cpu": {"queues": ["etl"], "max": 2}})
    model.run(4)
    others = model.enqueue(3, queue="etl")
    model.run_until(lambda: model.completed([first, *others]) and len(model.alive()) == 2)
    assert ({cloud_vm.instance.tags["autoscaler-pool"] for cloud_vm in model.alive()}, model.most_vms) == ({"cpu"}, 3)
    assert len(first.executions) == 1


def test_idle_timer_runs_on_and_an_unchanged_vm_is_not_replaced(make_model):
    model = make_model(idle_timeout="60s")
    model.idle_vm()
    for _ in range(5):
        model.run(10)
        model.reload(idle_timeout="60s", max=9)
    assert model.states() == ["idle"]
    model.run_until(lambda: not model.alive(), limit=40)
    assert len(model.cloud_vms) == 1


@pytest.mark.parametrize("lost", [False, True])
def test_launch_in_flight_is_neither_lost_nor_doubled_though_its_cloud_changes(make_world, monkeypatch, lost):
    world = make_world()
    world.ec2.hide_new_instances = True
    if lost:
        world.ec2.lose_next_answer("RunInstances")

    def reload_and_plan():
        reload(world, clouds={"aws": AWS | {"zones": ["eu-west-1b"]}})
        world.controller.tick()

    during_the_launch_call(world, monkeypatch, reload_and_plan)
    world.enqueue(2)
    world.run_until(lambda: len(world.states()) == 2)
    world.run(6)
    assert (len(world.ec2.instances), world.controller.fleet.launches.all()) == (2, [])


def test_launch_that_is_not_yet_sent_is_dropped_if_the_new_max_forbids_it(make_world):
    world = make_world()
    world.run(4)
    tasks = world.enqueue(3, seconds=1)
    world.controller.tick()
    reload(world, max=1)
    world.run_until(lambda: world.completed(tasks))
    assert len(world.ec2.instances) == 1


def test_cost_is_counted_at_the_old_price_until_the_reload_and_none_is_lost(make_model):
    def priced(per_second):
        return {"machines": [{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 3600 * per_second}]}

    def saved():
        model.controller.housekeeping.spend.save()
        return sum(usage.cost for usage in model.controller.store.spend().values())

    model = make_model(**priced(1))
    model.busy_vm()
    before = saved()
    model.run(7)
    model.reload(**priced(10))
    model.run(5)
    assert saved() - before == pytest.approx(7 + 50)


def test_only_a_mended_machine_ends_its_back_off(make_world):
    world = make_world()
    world.ec2.fail_next("RunInstances", "InvalidParameterValue")
    world.enqueue()
    world.run_until(lambda: world.events("launch-failed"))
    reload(world, max=9)
    world.run(10)
    assert not world.alive()
    reload(world, machines=[{"cloud": "aws", "type": "g5.xlarge", "image": "ami-0abc"}])
    world.run_until(world.alive, limit=10)


def test_cloud_with_vms_cannot_be_moved_and_nothing_else_changes_then(make_world):
    world = make_world()
    world.busy_vm()
    with pytest.raises(CloudMoved, match="1 VM in eu-west-1"):
        reload(world, clouds={"aws": AWS | {"region": "eu-west-2"}}, max=3)
    assert world.controller.fleet.config is world.config


@pytest.mark.integration
def test_cloud_is_added_and_the_one_that_left_is_emptied(make_world, gce):
    world = make_world()
    task = world.busy_vm(seconds=20)
    reload(world, clouds={"gcp": gce.cloud}, machines=[{"cloud": "gcp", "type": "g2-standard-8"}])
    world.run_until(lambda: world.events("cloud-emptied"))
    assert (world.completed([task]), world.alive(), len(world.events("cloud-dropped"))) == (True, [], 1)
    world.enqueue()
    world.run_until(lambda: gce.creates)
    assert set(world.store.clouds_in_use()) >= {"gcp"}


def test_launch_that_waits_behind_another_call_is_dropped_too(make_world, monkeypatch):
    pools = {name: {"queues": [name], "min": 1} for name in ("kept", "removed")}
    world = make_world(pools=pools)
    during_the_launch_call(world, monkeypatch, lambda: reload(world, pools={"kept": pools["kept"]}))
    world.run(10)
    assert (len(world.events("launch")), len(world.ec2.instances)) == (2, 1)


def test_spent_budget_is_renewed_when_it_is_raised_by_a_little_or_removed(make_model):
    def budget(**limits):
        return {"machines": [{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 3600}], "budget": limits or None}

    model = make_model(**budget(per_month=100))
    model.busy_vm()
    for settings in (budget(per_month=120), budget()):
        before = len(model.events("budget-spent"))
        model.run_until(lambda before=before: model.events("budget-spent")[before:])
        model.reload(**settings)
        model.run(2)
    told = [
        event.kind.removeprefix("budget-")
        for event in model.controller.store.recent_events(99)
        if event.code == "month"
    ]
    assert (told, model.controller.view().over_budget) == (["low", "spent", "renewed"] * 2, set())
