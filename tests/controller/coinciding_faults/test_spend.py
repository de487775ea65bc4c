"""The count of what VMs have cost, under several faults at once."""

import pytest

from autoscaler.provider import Unclear
from tests.controller.prices import PRICED, counted
from tests.controller.staging import (
    node_of,
    on,
)

pytestmark = pytest.mark.integration


def test_vm_that_works_on_after_a_failed_terminate_is_still_counted(make_model):
    machines = [{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 36}]
    model = make_model(machines=machines, busy_silence_timeout="3m")
    [task] = model.busy_vms(1)
    node, model.clouds["aws"].faults["stuck-terminates"] = node_of(model, task), 1
    node.network.cuts = 1
    model.run(220)
    node.network.cuts = 0
    model.run(600)
    assert counted(model) == pytest.approx((model.timeline.now - node.cloud_vm.launched_at) / 100, abs=0.2)


@pytest.mark.parametrize("is_silent_again", [False, True])
def test_vm_that_outlives_its_terminate_is_counted_across_a_restart_while_it_is_unlisted(make_model, is_silent_again):
    machines = [{"cloud": cloud, "type": "g5.xlarge", "price_per_hour": 36, "max": 1} for cloud in ("aws", "other")]
    model = make_model(**on("aws", "other") | {"machines": machines}, busy_silence_timeout="10m")
    [node] = [node for task in model.busy_vms(2) if (node := node_of(model, task)).cloud_vm.cloud == "aws"]
    node.network.cuts = model.host.to_clouds["aws"].cuts = 1
    model.run(700)
    node.network.cuts = 0
    model.run(150)
    node.network.cuts = int(is_silent_again)
    model.run(300)
    model.host.start(model.config)
    node.network.cuts = model.host.to_clouds["aws"].cuts = 0
    model.run(60)
    assert node.running
    billed = sum(model.timeline.now - cloud_vm.launched_at for cloud_vm in model.cloud_vms) / 100
    assert counted(model) == pytest.approx(billed, abs=0.7)


def test_vms_are_counted_across_a_lost_store_and_a_restart_while_one_cloud_cannot_be_listed(make_model):
    machines = [{"cloud": cloud, "type": "g5.xlarge", "price_per_hour": 36, "max": 1} for cloud in ("aws", "other")]
    model = make_model(**on("aws", "other") | {"machines": machines})
    model.busy_vms(2)
    model.host.to_clouds["aws"].cuts = 1
    model.host.lose_store()
    for _ in range(2):
        model.host.start(model.config)
        model.run(400)
    model.host.to_clouds["aws"].cuts = 0
    model.run(20)
    billed = sum(model.timeline.now - cloud_vm.launched_at for cloud_vm in model.cloud_vms) / 100
    assert counted(model) == pytest.approx(billed, abs=0.7)


def test_mailbox_that_a_restore_brings_back_is_not_counted_again(make_model):
    model = make_model(machines=[{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 36}], idle_timeout="0s")
    model.busy_vms(1, seconds=300)
    model.run(30)
    model.host.start(model.config)
    model.run(200)
    backup = model.server.backup()
    model.run(300)
    before = counted(model)
    model.server.restore(backup)
    model.run(60)
    assert counted(model) == before


def test_vm_is_not_counted_up_to_a_terminate_that_came_after_its_end(make_model):
    model = make_model(machines=[{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 36}], idle_timeout="1h")
    node = model.idle_vm()
    model.host.to_server.cuts = 1
    node.give_notice(10)
    model.run(10)
    model.clouds["aws"].end(node.cloud_vm)
    model.run(600)
    model.host.to_server.cuts = 0
    model.run(200)
    assert counted(model) == pytest.approx((node.cloud_vm.ended_at - node.cloud_vm.launched_at) / 100, abs=0.2)


@pytest.mark.parametrize("lose_store", [False, True])
def test_vm_whose_launch_got_no_answer_is_counted_from_its_start_after_restarts(make_model, lose_store):
    model = make_model(**PRICED)
    model.busy_vms(1)
    cloud, network = model.clouds["aws"], model.host.to_clouds["aws"]

    def lose_answer(*_):
        network.cuts = 1
        raise Unclear("timed out")

    cloud.on_answer, answered = lose_answer, cloud.on_answer
    model.enqueue()
    for _ in range(2):
        model.run(200)
        if lose_store:
            model.host.lose_store()
        model.host.start(model.config)
    cloud.on_answer, network.cuts = answered, 0
    model.run(40)
    billed = sum(model.timeline.now - cloud_vm.launched_at for cloud_vm in model.cloud_vms) / 100
    assert (len(model.cloud_vms), counted(model)) == (2, pytest.approx(billed, abs=0.3))


def test_restarts_lose_no_spend_once_the_store_has_been_lost(make_model):
    model = make_model(**PRICED)
    model.busy_vms(1)
    model.run(100)
    model.host.lose_store()
    for _ in range(6):
        model.host.start(model.config)
        model.run(55)
        model.host.process.controller.housekeeping.spend.save()
        model.host.stop()
    model.host.start(model.config)
    model.run(10)
    assert counted(model) == pytest.approx((model.timeline.now - model.cloud_vms[0].launched_at) / 100, abs=0.1)


def test_vm_that_its_user_has_stopped_is_not_counted_while_its_deletion_fails(make_model):
    model = make_model(machines=[{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 36}], max=1)
    cloud_vm, cloud = model.idle_vm().cloud_vm, model.clouds["aws"]
    cloud.faults["stuck-terminates"], cloud.behaviour.shutdown_s = 1, 30
    model.checker.as_user(lambda: cloud.stop(cloud_vm.instance.id, {}))
    model.run(2000)
    cloud.faults["stuck-terminates"] = 0
    model.run_until(lambda: not model.states())
    assert counted(model) == pytest.approx((cloud_vm.stopped_at - cloud_vm.launched_at) / 100, abs=0.7)
