"""A launch or a boot, under several faults at once."""

import pytest

from autoscaler.provider import Throttled, Unclear
from tests.controller.staging import (
    on,
    restart_every,
)

pytestmark = pytest.mark.integration


def test_launch_that_waits_only_for_the_store_starts_no_backoff(make_model):
    model = make_model()
    model.host.disk_faults = 1
    [task] = model.enqueue()
    model.run(1500)
    model.host.disk_faults = 0
    assert model.run_until(lambda: task.running) < 45


def test_abandoned_launch_counts_while_its_cloud_lists_nothing(make_model):
    model = make_model(max=1, boot_s=100)
    model.clouds["aws"].behaviour.answers_after_s = 5
    model.clouds["aws"].faults["empty-lists"] = 1
    model.enqueue()
    model.run_until(lambda: model.nodes)
    model.reconfigure(max=1, machines=[{"cloud": "aws", "type": "g6.xlarge"}])
    model.run(90)
    assert len(model.cloud_vms) == 1


def lose_store_during_a_launch(model):
    model.clouds["aws"].behaviour.lag_s = 30
    model.enqueue()
    model.run_until(lambda: model.nodes)
    model.host.lose_store()


def test_pool_that_has_moved_to_another_cloud_waits_for_the_recount_of_the_first(make_model):
    model = make_model(boot_s=100, **on("aws", "other", max=1))
    lose_store_during_a_launch(model)
    model.reconfigure(**on("aws", "other", max=1) | {"machines": [{"cloud": "other", "type": "g5.xlarge"}]})
    model.run(25)
    assert len(model.cloud_vms) == 1


@pytest.mark.parametrize("had_signed_off", [False, True])
def test_launch_that_a_restore_and_a_lost_store_have_both_wiped_out_is_waited_for(make_model, had_signed_off):
    model = make_model(max=1, boot_s=100)
    model.run(20)
    if had_signed_off:
        model.host.stop()
    backup = model.server.backup()
    if had_signed_off:
        model.host.start(model.config)
    lose_store_during_a_launch(model)
    model.server.restore(backup)
    model.enqueue()
    model.host.start(model.config)
    model.run(60)
    assert len(model.cloud_vms) == 1


def test_restarts_do_not_begin_the_recount_anew(make_model):
    model = make_model(max=1, boot_s=100)
    lose_store_during_a_launch(model)
    model.clouds["aws"].end(model.cloud_vms[0])
    for _ in range(4):
        model.host.start(model.config)
        model.run(40)
    assert len(model.cloud_vms) == 2


@pytest.mark.parametrize(("error", "within_s"), [(Throttled, 200), (Unclear, 800)])
def test_full_pool_turns_from_a_cloud_whose_launches_get_no_answer(make_model, monkeypatch, error, within_s):
    def refuse(request):
        raise error("no")

    model = make_model(**on("aws", "other", max=1))
    model.checker.excuse_waits(within_s)
    monkeypatch.setattr(model.clouds["aws"], "launch", refuse)
    model.enqueue()
    model.run_until(lambda: model.nodes, within_s)


def test_vm_that_ended_before_its_launch_was_answered_is_not_waited_for(make_model):
    model = make_model(boot_s=100)
    model.clouds["aws"].behaviour.answers_after_s = 5
    model.enqueue()
    model.run_until(lambda: model.nodes)
    model.host.to_clouds["aws"].cuts = 1
    model.clouds["aws"].end(model.cloud_vms[0])
    model.run(200)
    model.host.to_clouds["aws"].cuts = 0
    assert model.run_until(lambda: model.nodes) < 110


def test_booting_vm_that_was_lost_while_no_controller_ran_is_not_waited_for(make_model):
    model = make_model(boot_s=100)
    model.enqueue()
    model.run(20)
    model.without_controller()
    model.clouds["aws"].end(model.cloud_vms[0])
    model.run(400)
    model.host.start(model.config)
    assert model.run_until(lambda: model.nodes) < 90


def test_shortage_after_a_repaired_login_gets_a_short_backoff(make_model):
    model = make_model()
    faults = model.clouds["aws"].faults
    faults.update(["denied", "full-a", "full-b"])
    model.enqueue()
    model.run(20)
    faults["denied"] = 0
    model.run(150)
    faults.clear()
    assert model.run_until(lambda: model.nodes) < 60


def test_booting_vm_that_is_silent_in_a_cloud_that_cannot_be_listed_is_not_waited_for(make_model):
    model = make_model(boot_s=100, **on("east", "west"))
    [task] = model.enqueue()
    model.run(20)
    model.host.to_clouds["east"].cuts = 1
    model.clouds["east"].end(model.cloud_vms[0])
    assert model.run_until(lambda: task.running) < 240


def test_controller_with_a_slow_first_read_gives_way_to_one_that_has_started_meanwhile(make_model):
    model = make_model(max=2)
    model.host.stop()
    model.enqueue(4, seconds=300)
    model.host.start(model.config)
    project, other = model.host.process.controller.project, model.add_host("other")

    def read_slowly(**how):
        del project.read
        answer = project.read(**how)
        other.start(model.elsewhere())
        model.run(8)
        return answer

    project.read = read_slowly
    model.run(120)
    assert (model.host.process, len(model.cloud_vms)) == (None, 2)


def test_pool_launches_again_once_a_removed_cloud_that_it_was_waiting_for_is_given_up(make_model):
    model = make_model(**on("aws", "other", max=2))
    model.busy_vms(1, seconds=100)
    model.run(15)
    model.clouds["aws"].faults["denied"] = 1
    model.host.lose_store()
    model.host.start(model.config)
    model.run(60)
    model.reconfigure(**on("other", max=2))
    model.run(1000)
    [task] = model.enqueue()
    model.run_until(lambda: task.running, 100)


def test_vm_that_was_ending_before_a_restart_is_not_waited_for_like_a_new_one(make_model):
    model = make_model(max=1)
    model.clouds["aws"].behaviour.shutdown_s = 40
    model.enqueue(2, seconds=10_000)
    model.run(200)
    model.clouds["aws"].end(model.cloud_vms[0])
    model.run_until(lambda: [vm for vm in model.controller.view().living if vm.state == "terminating"])
    model.host.stop()
    model.run(60)
    model.host.start(model.config)
    # It counts as gone after 95 s of silence, whereas a new VM has 120 s to be listed.
    assert model.run_until(lambda: model.nodes) < 110


def test_working_vm_that_has_gone_is_not_waited_for_like_a_new_one_after_each_restart(make_model):
    model = make_model(max=1)
    model.enqueue(2, seconds=10_000)
    model.run(200)
    model.host.stop()
    model.clouds["aws"].end(model.cloud_vms[0])
    model.run(60)
    assert restart_every(model, 110, until=lambda: model.nodes, limit=600) < 200
