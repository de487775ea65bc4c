"""The credentials of a cloud come to reach another account."""

import pytest

from autoscaler.controller.leadership.takeover import CloudMoved
from tests.support.configs import AWS, make_config

pytestmark = pytest.mark.integration

OTHER = "210987654321"


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def move(world, ec2):
    """The VMs run on, out of sight. Returns the way back."""

    def to_another_account():
        account, instances, alive = ec2.account, dict(ec2.instances), world.alive()
        ec2.account, world.alive = OTHER, lambda: alive
        ec2.instances.clear()

        def back():
            ec2.account = account
            ec2.instances.update(instances)
            del world.alive

        return back

    return to_another_account


def heartbeat(world):
    return world.project.read_record().heartbeat


@pytest.mark.parametrize("lose_store", [False, True])
def test_start_in_another_account_is_refused(world, ec2, move, lose_store):
    world.busy_vm()
    first = ec2.account
    move()
    world.start_controller(lose_store=lose_store)
    with pytest.raises(CloudMoved, match=f"1 VM.* in account {first}, but .* account {OTHER}"):
        world.controller.read()


def test_reload_into_another_account_is_refused(world, ec2):
    world.busy_vm()
    world.run(12)
    role = AWS | {"role_arn": f"arn:aws:iam::{OTHER}:role/autoscaler"}
    with pytest.raises(CloudMoved, match=OTHER):
        world.controller.compile(make_config(world.folder, clouds={"aws": role}))


def test_running_controller_refuses_the_cloud_until_the_credentials_are_back(world, ec2, move):
    world.busy_vm()
    world.node().link.cut = True
    back = move()
    world.run(15)
    world.enqueue()
    world.run(200)
    assert (world.states(), ec2.instances) == (["busy"], {})
    assert OTHER in heartbeat(world).unseen["aws"]
    back()
    world.run_until(lambda: len(world.alive()) == 2, limit=100)
    assert not heartbeat(world).unseen


def test_account_may_change_while_there_are_no_vms(world, ec2):
    world.run(20)
    ec2.account = OTHER
    world.busy_vm()
    world.start_controller()
    world.run(20)
    assert (world.states(), heartbeat(world).accounts) == (["busy"], {"aws": OTHER})


def test_vms_that_report_are_not_gone_where_the_account_cannot_be_asked_for(world, ec2, move):
    for _ in range(20):
        ec2.fail_next("GetCallerIdentity", "AccessDenied", status=403)
    world.idle_vm()
    move()
    request = world.project.ask_down(force=False)
    world.run(300)
    assert heartbeat(world).emptied_for != request.id
    assert "whose reports still arrive" in heartbeat(world).unseen["aws"]


def test_wrong_account_is_not_taken_for_right_after_a_release_that_named_none(world, ec2, move):
    world.busy_vm()
    world.stop_controller()
    world.project.write_heartbeat(heartbeat(world).model_copy(update={"accounts": {}}))
    first, back = ec2.account, move()
    world.start_controller()
    world.run(300)
    world.enqueue()
    world.run(20)
    assert not ec2.instances
    back()
    world.start_controller()
    world.run(30)
    assert heartbeat(world).accounts == {"aws": first}
