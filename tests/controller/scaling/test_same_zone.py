import dataclasses
import re

import pytest

from autoscaler.config import load_config
from autoscaler.model.backoff import Backoff
from autoscaler.reporting.why import why_task_waits
from tests import ROOT
from tests.alerts.watched import Watched, notify
from tests.controller.forecasts import forecast, own_forecast
from tests.support.configs import AWS, make_config

MACHINE = {"cloud": "aws", "type": "g5.xlarge"}
TWO_CLOUDS = {"clouds": {"aws": AWS, "spare": AWS}, "machines": [MACHINE, MACHINE | {"cloud": "spare"}]}
AZURE = {
    "provider": "azure",
    "subscription": "11111111-2222-3333-4444-555555555555",
    "resource_group": "ml",
    "scale_set": "workers",
    "overwrite_custom_data": True,
}


def places(model):
    return [(cloud_vm.cloud, cloud_vm.instance.zone) for cloud_vm in model.cloud_vms if cloud_vm.ended_at is None]


def test_an_empty_pool_falls_back_and_then_stays_there_until_it_is_empty_again(make_model):
    model = make_model(same_zone=True, idle_timeout="10s", **TWO_CLOUDS)
    model.clouds["aws"].faults.update(["full-a", "full-b"])
    model.clouds["spare"].faults["full-a"] = 1
    model.busy_vms(1, seconds=150)
    model.clouds["aws"].faults.clear()
    model.clouds["spare"].faults.clear()
    model.run(40)
    model.busy_vms(2, seconds=60)
    assert places(model) == [("spare", "b")] * 3
    model.run_until(lambda: not places(model))
    model.busy_vms(1)
    assert places(model) == [("aws", "a")]


def test_one_plan_buys_several_machines_in_one_place_only(make_model):
    machines = [MACHINE | {"max": 1}, MACHINE | {"cloud": "spare"}, MACHINE | {"type": "g5.2xlarge", "max": 1}]
    model = make_model(same_zone=True, **TWO_CLOUDS | {"machines": machines})
    # The invariant checker takes a machine's max for that of its cloud.
    model.on_launch = lambda _: None
    model.enqueue(3, seconds=1000)
    model.run(30)
    assert places(model) == [("aws", "a")] * 2
    [waiting] = model.host.process.controller.view().last_plan.waiting
    assert (waiting.code, waiting.reason) == (
        "same-zone",
        "same_zone keeps the pool in a on aws while it has VMs: g5.xlarge on aws: at its max of 1; "
        "g5.xlarge on spare: it cannot be launched there; g5.2xlarge on aws: at its max of 1",
    )


@pytest.mark.parametrize("mishap", ["none", "restart", "lost store"])
def test_the_rest_of_a_partial_launch_waits_for_its_zone_and_why_says_so(make_model, mishap):
    model = make_model(same_zone=True, top=notify(), **TWO_CLOUDS)
    cloud = model.clouds["aws"]
    cloud.faults["short"], cloud.behaviour.lag_s = 1, 20
    tasks = model.enqueue(3, seconds=1000)
    launched = cloud.on_launch
    cloud.on_launch = lambda cloud_vm: (launched(cloud_vm), cloud.faults.update(["full-a"]))
    model.run_until(lambda: model.cloud_vms)
    if mishap == "lost store":
        model.host.lose_store()
    if mishap != "none":
        model.host.start(model.config)
    watched = Watched(model)
    assert watched.next_message().title == "[acme] No capacity in pool gpu"
    model.run_until(lambda: why_task_waits(forecast(model), "train", 1).code == "same-zone")
    for seen in (forecast(model), own_forecast(model)):
        assert "keeps the pool in a on aws while it has VMs: g5.xlarge on aws: zone a has no" in (
            why_task_waits(seen, "train", 1).text
        )
    assert places(model) == [("aws", "a")]
    cloud.on_launch = launched
    cloud.faults.clear()
    model.checker.excuse_waits(300)
    model.run_until(lambda: all(task.running for task in tasks))
    assert places(model) == [("aws", "a")] * 3


def test_a_launch_with_no_answer_holds_the_pool_to_its_place(make_model):
    model = make_model(same_zone=True, boot_s=200, **TWO_CLOUDS)
    cloud, network = model.clouds["aws"], model.host.to_clouds["aws"]
    launched, cloud.behaviour.answers_after_s = cloud.on_launch, 5
    cloud.on_launch = lambda cloud_vm: (launched(cloud_vm), setattr(network, "cuts", 1))
    tasks = model.enqueue(seconds=1000)
    model.run(20)
    tasks += model.enqueue(seconds=1000)
    model.run(130)
    assert places(model) == [("aws", "a")]
    cloud.on_launch, network.cuts = launched, 0
    model.run_until(lambda: len(model.cloud_vms) == 2)
    assert places(model) == [("aws", "a")] * 2


def test_turned_on_over_a_spread_pool_it_gathers_the_pool_and_kills_nothing(make_model):
    model = make_model(min=3)
    model.run_until(lambda: len(model.nodes) == 3)
    model.busy_vms(3)
    model.clouds["aws"].faults["full-a"] = 1
    [stray] = model.busy_vms(1, seconds=150)
    model.clouds["aws"].faults.clear()
    assert sorted(places(model)) == [("aws", "a")] * 3 + [("aws", "b")]
    controller = model.host.process.controller
    pools = {"gpu": model.config.pools["gpu"].model_copy(update={"same_zone": True})}
    controller.reconfigure(controller.compile(dataclasses.replace(model.config, pools=pools)))
    controller.fleet._backoff.current = Backoff()
    model.run(10)
    [drain] = model.events("vm-draining")
    assert (drain.code, drain.message) == ("outdated", "same_zone keeps the pool in a on aws")
    model.enqueue(seconds=1000)
    model.run_until(lambda: stray.completed and ("aws", "b") not in places(model))
    assert places(model) == [("aws", "a")] * 4


def test_on_aws_a_subnet_is_known_again_after_the_store_is_lost(make_world):
    world = make_world(same_zone=True, clouds={"aws": AWS | {"subnets": ["subnet-0000000a", "subnet-0000000b"]}})
    world.ec2.capacity["subnet-0000000a"] = 0
    world.busy_vm()
    world.ec2.capacity.clear()
    world.start_controller(lose_store=True)
    world.enqueue(seconds=1000)
    world.run_until(lambda: world.states() == ["busy", "busy"])
    assert [vm.subnet for vm in world.alive()] == ["subnet-0000000b"] * 2


@pytest.mark.parametrize(
    ("cloud", "kind", "warns"),
    [
        (AWS, "g5.xlarge", True),
        (AWS | {"zones": ["eu-west-1a"]}, "g5.xlarge", False),
        (AZURE, "Standard_NC4as_T4_v3", True),
        ({"provider": "local"}, "local", False),
    ],
)
def test_a_machine_whose_zone_is_left_to_the_cloud_gets_a_warning(tmp_path, cloud, kind, warns):
    settings = {"clouds": {"one": cloud}, "machines": [{"cloud": "one", "type": kind}]}
    assert not make_config(tmp_path, **settings).warnings
    warnings = make_config(tmp_path, same_zone=True, **settings).warnings
    assert ["same_zone keeps only to one cloud" in warning for warning in warnings] == [True] * warns


def test_the_sample_of_the_docs_holds_its_zone(tmp_path):
    samples = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/workloads.md").read_text())
    [sample] = [text for text in samples if "same_zone" in text]
    (tmp_path / "config.yaml").write_text(sample)
    config = load_config(tmp_path / "config.yaml", offline=True, environ={})
    assert config.pools["cluster"].same_zone and not config.warnings


def test_zones_that_are_listed_later_count_for_vms_whose_zone_the_cloud_chose(make_world):
    world = make_world(same_zone=True, min=3)
    world.run_until(lambda: world.states() == ["idle"] * 3)
    for instance in world.alive()[:2]:
        instance.zone = "eu-west-1b"
    # A controller reads a VM's zone only once.
    world.start_controller()
    world.run(12)
    controller = world.controller
    clouds = {"aws": AWS | {"zones": ["eu-west-1a", "eu-west-1b"]}}
    controller.reconfigure(controller.compile(make_config(world.folder, same_zone=True, min=3, clouds=clouds)))
    world.run_until(lambda: [vm.zone for vm in world.alive()] == ["eu-west-1b"] * 3, limit=120)


def test_one_plan_starts_the_stopped_vms_of_one_place_only(make_model):
    warm = {"idle_timeout": "20s", "keep_stopped": "1h"}
    model = make_model(**warm)
    model.busy_vms(1, seconds=200)
    model.clouds["aws"].faults["full-a"] = 1
    model.busy_vms(1, seconds=20)
    model.clouds["aws"].faults.clear()
    model.run_until(lambda: model.states() == ["stopped"] * 2)
    assert sorted(places(model)) == [("aws", "a"), ("aws", "b")]
    model.reload(same_zone=True, **warm)
    model.enqueue(2, seconds=1000)
    model.run(10)
    later = [(one.instance.zone, bool(one.previous)) for one in model.cloud_vms[2:]]
    assert sorted(later) == [("a", False), ("a", True)]
