"""What is said and done about Azure VMs that the controller cannot, or no longer does, look after."""

import pytest
from structlog.testing import capture_logs

from autoscaler.controller.leadership.heartbeat import emptied_for
from autoscaler.reporting.service_state import ServiceState
from autoscaler.service.billing import warn_of_billing
from tests.fakes.azure_model import SIZE
from tests.support.commands import events, running, wait_for
from tests.support.configs import AWS, write_config

pytestmark = pytest.mark.integration

MACHINES = [{"cloud": "azure", "type": SIZE}]


@pytest.fixture
def on_azure(make_world, azure):
    def make(mode=None, **pool):
        cloud = azure.adopted_cloud(mode, members=1) if mode else azure.cloud
        world = make_world(other_fakes=[azure], clouds={"azure": cloud}, machines=MACHINES, **pool)
        azure.clock = lambda: world.now
        return world

    return make


def said_at_stop(world):
    with capture_logs() as lines:
        warn_of_billing(ServiceState(world.controller.fleet.config, world.controller))
    return [line["message"] for line in lines]


@pytest.mark.parametrize("mode", [None, "Uniform", "Flexible"])
def test_a_controller_that_returns_deletes_a_deallocated_vm(on_azure, azure, mode):
    world = on_azure(mode, idle_timeout="1h")
    tasks = world.enqueue(seconds=1)
    world.run_until(lambda: world.completed(tasks))
    world.stop_controller()
    [vm] = [vm for vm in azure.living() if not vm.foreign]
    vm.state = "deallocated"
    world.start_controller(lose_store=True)
    world.run_until(lambda: vm.deleted)
    assert len(azure.living()) == bool(mode)


def test_only_vms_that_have_not_shown_the_grant_are_said_to_be_billed(on_azure):
    world, answers = on_azure(), [{"deallocates": "yes"}, {"deallocates": "no"}, {"os": "of an older release"}]
    world.fingerprint_of = lambda node: answers.pop()
    assert not said_at_stop(world)
    world.enqueue(3, seconds=1000)
    world.run_until(lambda: world.states() == ["busy"] * 3)
    world.start_controller(lose_store=True)
    world.run(30)
    [message] = said_at_stop(world)
    assert message.startswith(f"2 VMs on azure (2 {SIZE}) will go on being billed")


def test_nothing_is_said_of_a_cloud_that_bills_no_stopped_vm(make_world):
    world = make_world(clouds={"aws": AWS})
    world.idle_vm()
    assert not said_at_stop(world)


def test_run_says_it_as_it_stops(tmp_path, sandbox, azure):
    config = write_config(tmp_path, url=sandbox.url, clouds={"azure": azure.cloud}, machines=MACHINES, min=1)
    with running(config) as process:
        wait_for(lambda: "vm-booting" in (tmp_path / "run.log").read_text())
        process.terminate()
        assert process.wait(30) == 0
    [line] = events(config, "still-billed")
    assert f"(1 {SIZE})" in line["message"]


def test_members_in_doubt_are_told_of_once_and_outlast_a_forced_down(on_azure, azure):
    world = on_azure("Uniform", max=1)
    azure.lose_next_answer("launch")
    world.enqueue(seconds=10)
    world.run_until(lambda: len(azure.living()) == 2)
    world.stop_controller()
    azure.living()[-1].state = "terminated"
    [theirs] = azure.add_foreign_members(1)
    world.start_controller()
    world.run(120)
    world.project.ask_down(force=True)
    world.run_until(lambda: emptied_for(world.controller.view()))
    [event] = world.events("vm-in-doubt")
    assert theirs.name in event.message
    assert [vm.foreign for vm in azure.living()] == [True, True]
