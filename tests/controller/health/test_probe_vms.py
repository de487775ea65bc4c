"""`autoscaler probe` on the virtual clock, alone and beside a controller."""

import pytest

from autoscaler.clearml.session import ClearMLError
from autoscaler.controller.housekeeping import TIDY_EVERY_S
from autoscaler.controller.leadership.heartbeat import emptied_for
from autoscaler.model.probe_vms import new_probe_id, probe_pool, split_pool
from autoscaler.planning.inputs import snapshot_of
from autoscaler.service.probe import NoVms, TakenDown
from tests.support.configs import AWS
from tests.support.reports import CUT_OFF, report
from tests.support.tasks import hidden_tasks

pytestmark = pytest.mark.integration

NEVER = 10_000
ZONES = {"aws": AWS | {"zones": ["eu-west-1a", "eu-west-1b"]}}


@pytest.fixture
def alone(make_world):
    def world(**settings):
        made = make_world(**settings)
        made.stop_controller()
        return made

    return world


def finish(world, prober):
    world.run_until(lambda: prober.over)
    return prober.run.reports()


def traces(world):
    return [*hidden_tasks(world.clearml, "(vm|probe-)"), *world.project.read_record().probes]


def booting_probe(world, **options):
    before, world.boot_s = len(world.nodes), NEVER
    prober = world.start_probe(**options)
    world.run_until(lambda: len(world.nodes) > before)
    world.boot_s = 1
    return prober, [*world.nodes.values()][-1]


def test_no_config_can_name_a_probes_pool_and_every_cloud_takes_it_as_a_tag():
    probe = new_probe_id()
    assert (len(probe_pool(probe, "a")) > 30, len(probe_pool(probe, "a" * 30)) <= 63) == (True, True)
    assert (split_pool(probe_pool(probe, "a-b")), split_pool("probe-gpu")) == ((probe, "a-b"), (None, "probe-gpu"))


def test_alone_it_falls_back_reports_and_leaves_nothing(alone, ec2):
    machines = [{"cloud": "aws", "type": "g5.xlarge", "image": "ami-0abc", "max": 1}]
    world = alone(clouds=ZONES, pools={"gpu": {"max": 1, "machines": machines}, "cpu": {"queues": ["cpu"]}})
    ec2.capacity["eu-west-1a"] = 1
    reports = finish(world, world.start_probe(count=2))
    assert [(one["vm"], one["pool"], one["cloud"], one["verdict"]) for one in reports] == [
        (vm, "gpu", "aws", "ok") for vm in ec2.instances
    ]
    assert [[one["environment"][key] for key in ("zone", "type", "image", "mtu")] for one in reports] == [
        [zone, "g5.xlarge", "ami-0abc", 1500] for zone in ("eu-west-1a", "eu-west-1b")
    ]
    assert (world.alive(), traces(world), world.project.read_record().heartbeat) == ([], [], None)
    assert not world.clearml.call("queues.get_all", {"name": "train|cpu"})["queues"]


def test_a_controller_does_not_use_count_or_learn_from_them(make_world):
    world = make_world(max=1)
    prober, node = booting_probe(world)
    node.report = report(5.0, "packet-loss")
    world.run(100)
    task = world.enqueue(seconds=1000)
    world.run_until(lambda: world.statuses(task) == ["in_progress"], 15)
    node.ready_at = world.now
    assert [one["verdict"] for one in finish(world, prober)] == ["slow"]
    world.run_until(lambda: world.states() == ["busy"])
    assert "queues.get_next_task" not in node.link.calls
    assert (len(world.store.recent_reports(20, replaced_since=0)), world.events("probe-finding")) == (1, [])
    assert snapshot_of(world.controller.view()).in_backoff == {}


def test_it_touches_no_worker_nor_another_probes_vm(make_world):
    world = make_world()
    world.busy_vm()
    world.stop_controller()
    other, _ = booting_probe(world)
    before = world.alive()
    assert len(finish(world, world.start_probe())) == 1
    assert (world.alive(), other.stopping, len(traces(world))) == (before, False, 3)


@pytest.mark.parametrize("lose_store", [False, True])
def test_a_controller_leaves_them_while_the_probe_lives_and_removes_them_when_it_is_killed(make_world, lose_store):
    world = make_world()
    prober, node = booting_probe(world)
    world.run(20)
    world.start_controller(lose_store=lose_store)
    world.run(100)
    assert world.alive()
    world.probers.remove(prober)
    node.ready_at = world.now
    assert 45 <= world.run_until(lambda: not world.alive()) <= 65
    assert world.endings() == ["probe-over"]
    world.run(15)
    world.now += TIDY_EVERY_S + 1
    world.run(3)
    assert traces(world) == []


def test_a_probe_that_lives_but_hangs_loses_them_at_the_deadline(make_world):
    world = make_world(boot_timeout="1m")
    prober, node = booting_probe(world)
    world.probers.remove(prober)
    world.now = int(node.instance.tags["autoscaler-deadline"]) - 10
    world.project.write_claim(
        prober.run.id, world.project.read_record().probes[prober.run.id].model_copy(update={"at": world.now})
    )
    assert 10 <= world.run_until(lambda: not world.alive()) <= 15


def test_an_outage_of_clearml_does_not_pass_for_a_dead_probe(make_world):
    world = make_world()
    prober, node = booting_probe(world)
    world.run(15)
    world.link.cut = prober.link.cut = True
    world.run(55)
    world.link.cut = False
    world.run(4)
    prober.link.cut, node.ready_at = False, world.now + 40
    assert [one["verdict"] for one in finish(world, prober)] == ["ok"]


def test_the_hourly_tidy_spares_its_bundle(make_world):
    world = make_world()
    world.now += TIDY_EVERY_S - 5
    world.project.store_bundle(b"old", "0" * 64)
    booting_probe(world)
    world.run(10)
    assert (len(hidden_tasks(world.clearml, "bundle")), len(hidden_tasks(world.clearml, "probe-"))) == (0, 1)


@pytest.mark.parametrize("powered_off", [False, True])
def test_the_next_probe_sweeps_up_after_a_killed_one(alone, powered_off):
    world = alone()
    killed, node = booting_probe(world)
    world.probers.remove(killed)
    node.ready_at = world.now
    world.run(70)
    if powered_off:
        node.instance.state, world.now = "terminated", world.now + 3600
    assert len(finish(world, world.start_probe())) == 1
    assert (world.alive(), traces(world)) == ([], [])


def test_down_ends_a_probe_but_one_may_be_made_of_a_fleet_that_is_down(make_world):
    world = make_world()
    prober, _ = booting_probe(world)
    world.run(15)
    request = world.project.ask_down(force=False)
    world.run_until(lambda: emptied_for(world.controller.view()) == request.id and prober.over, 30)
    assert (type(prober.error), world.alive()) == (TakenDown, [])
    world.boot_s = 30
    assert [one["verdict"] for one in finish(world, world.start_probe())] == ["ok"]


def test_each_way_of_failing_gives_a_report_that_says_so(alone, ec2):
    world = alone(boot_timeout="3m")
    prober, _ = booting_probe(world, count=6)
    cut_off, failed, unprobed, lost, silent, garbled = world.nodes.values()
    cut_off.instance.console = CUT_OFF
    failed.mailbox.write(state={"phase": "failed", "step": "init-script", "error": "no such bucket"})
    state = {"phase": "failed", "step": "probe", "error": "out of reach"}
    unprobed.mailbox.write(state=state, report={"probe": report(1.0, "mtu-blackhole")})
    lost.instance.state = "terminated"
    silent.instance.console = "no python3"
    garbled.report, garbled.ready_at = {"verdict": 7}, 0
    reports = finish(world, prober)
    assert {(one["verdict"], len(one["targets"])) for one in reports} == {("failed", 0)}
    assert [([finding["code"] for finding in one["findings"]], one["error"]) for one in reports] == [
        (["dns-resolver-dead"], "it cannot reach ClearML (dns-resolver-dead)"),
        ([], "boot step init-script failed: no such bucket"),
        (["mtu-blackhole"], "boot step probe failed: out of reach"),
        ([], "its cloud took it away before it had reported"),
        ([], "not ready in 3m; it never reached ClearML"),
        ([], "its report cannot be read"),
    ]
    assert (world.alive(), traces(world), len(ec2.instances)) == ([], [], 6)


@pytest.mark.parametrize(
    ("action", "code", "seconds"),
    [
        ("RunInstances", "InsufficientInstanceCapacity", 6),
        ("RunInstances", "UnauthorizedOperation", 6),
        ("DescribeInstances", "AuthFailure", 4),
        ("DescribeInstances", "InternalError", 35),
        ("RunInstances", "InternalError", 110),
    ],
)
def test_a_cloud_that_gives_no_vm_ends_it(alone, ec2, action, code, seconds):
    world = alone(clouds=ZONES)
    ec2.fail_next(action, code, times=100)
    prober = world.start_probe()
    world.run_until(lambda: prober.over, seconds)
    assert (type(prober.error), prober.run.left(own=True), traces(world)) == (NoVms, [], [])


def test_too_few_vms_end_it_and_are_removed(alone, ec2):
    world = alone()
    ec2.capacity["eu-west-1a"] = 1
    prober = world.start_probe(count=2)
    finish(world, prober)
    assert "InsufficientInstanceCapacity" in str(prober.error)
    assert (len(ec2.instances), world.alive()) == (1, [])


def test_stopped_after_a_lost_answer_it_waits_for_the_vm_to_show(alone, ec2):
    world = alone()
    ec2.hide_new_instances, world.boot_s = True, NEVER
    ec2.lose_next_answer("RunInstances")
    prober = world.start_probe()
    world.run_until(world.alive)
    prober.stopping = True
    world.run(20)
    ec2.reveal()
    finish(world, prober)
    assert (world.alive(), len(ec2.calls_to("RunInstances"))) == ([], 1)


def test_with_clearml_gone_it_gives_up_and_still_removes_them(alone):
    world = alone()
    prober, _ = booting_probe(world)
    prober.link.cut = True
    world.run_until(lambda: prober.over, 70)
    assert (type(prober.error), world.alive()) == (ClearMLError, [])


def test_it_waits_for_a_slow_shutdown_and_names_a_vm_that_it_cannot_remove(alone, ec2):
    world = alone()
    ec2.state_after_terminate = "shutting-down"
    prober = world.start_probe(count=2)
    world.run_until(world.alive)
    slow, protected = world.alive()
    world.run(200)
    assert not prober.over
    slow.state, protected.state, protected.protected = "terminated", "running", True
    finish(world, prober)
    [line] = prober.run.left(own=True)
    assert protected.id in line
    assert "disableApiTermination" in line


def test_a_controller_soon_stops_counting_the_vms_that_a_probe_has_removed(make_world, ec2):
    world = make_world()
    prober, node = booting_probe(world)
    world.run(30)
    node.ready_at = world.now
    finish(world, prober)
    ec2.instances.clear()
    world.run_until(lambda: not world.states(), 60)
