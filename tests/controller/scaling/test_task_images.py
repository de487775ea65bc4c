"""A pool with pods runs each task in the image that it names, and never in another."""

import random

import pytest

from autoscaler.controller.act.cloud_worker import CloudWorker
from autoscaler.plan_diff.saved_snapshot import SavedSnapshot, restore, save
from autoscaler.planning.inputs import snapshot_of
from autoscaler.planning.planner import plan
from autoscaler.provider import Instance, InstanceState, InvalidRequest, NoCapacity, Pending
from autoscaler.simulation.cloud import ZONES, ModelProvider
from autoscaler.simulation.outcome import Job
from tests.support.configs import AWS, make_config
from tests.support.model import Model

OWN = "acme/train:1"
CLOUDS = {"lab": {"provider": "kubernetes", "namespace": "ml"}, "aws": AWS}
POD = {"cloud": "lab", "type": "a100", "image": OWN, "options": {"cpu": 4, "memory": "16Gi"}}
VM = {"cloud": "aws", "type": "g5.xlarge"}
DOCKER_VM = VM | {"agent": {"docker": {"image": "python:3.12"}}}


@pytest.fixture(autouse=True)
def cluster_has_no_zones(monkeypatch):
    monkeypatch.setattr(ModelProvider, "placements", lambda self, _: ZONES[: 1 if self.context.cloud == "lab" else 2])


class Cluster(Model):
    """Checks at each start of a task that its worker has the right image. No pod starts in a `broken` image."""

    def __init__(self, folder, machines=(POD,), **pool):
        self.ran_on, self.broken = {}, set()
        super().__init__(folder, clouds=CLOUDS, machines=list(machines), **pool)
        # The checker does not know that a task may wait for its image.
        self.checker.excuse_waits(float("inf"))

    def add_node(self, cloud_vm):
        if cloud_vm.instance.image in self.broken:
            self.timeline.after(20, lambda: cloud_vm.become(InstanceState.STOPPED))
        else:
            super().add_node(cloud_vm)

    def execute(self, task, network, worker, on_exit, *, stock):
        node = self.nodes[worker.split(":")[2]]
        self.ran_on[task] = node.cloud_vm.instance
        if node.cloud_vm.cloud == "lab":
            is_right = node.cloud_vm.instance.image == (task.job.image or OWN)
        else:
            is_right = node.settings.agent.docker_image or not task.job.image
        if not is_right:
            # The supervisor would catch an AssertionError.
            pytest.fail(f"a task that names {task.job.image!r} runs on {node.cloud_vm.instance}")
        return super().execute(task, network, worker, on_exit, stock=stock)

    def name(self, *images, seconds=20):
        return [self.submit(Job(0, seconds, "train", image=image)) for image in images]

    def fill_nodes(self, schedule_timeout_s):
        """From now on, a new pod is listed as pending until its launch gives it up."""
        cloud, pods = self.clouds["lab"], {}

        def launch(request):
            if request.key not in pods:
                about = {"tags": request.tags, "type": request.machine.type, "image": request.machine.image}
                pods[request.key] = cloud.add(Instance(id="", state=InstanceState.PENDING, **about), request.user_data)
            pod = pods[request.key]
            if pod.ended_at is not None:
                return [pod.instance]
            if self.now - pod.launched_at < schedule_timeout_s:
                return Pending(10)
            cloud.end(pod)
            raise NoCapacity("no node takes the pod")

        cloud.launch, cloud.on_end, cloud.on_terminate = launch, lambda _: None, lambda _: None

    def launched(self):
        return [cloud_vm.instance.image for cloud_vm in self.cloud_vms]


def test_each_image_gets_a_pod_and_the_pools_own_is_shared(tmp_path):
    world = Cluster(tmp_path)
    tasks = world.name("", "torch:2", "jax:1")
    world.run_until(lambda: world.completed(tasks))
    again = world.name(OWN, "jax:1")
    world.run_until(lambda: world.completed(again))
    assert sorted(world.launched()) == [OWN, "jax:1", "torch:2"]


def test_task_overtakes_one_whose_pod_is_still_booting(tmp_path):
    world = Cluster(tmp_path, boot_s=200)
    world.idle_vm()
    first, second = world.name("torch:2", "")
    assert world.run_until(lambda: second.running) < 10
    assert not first.executions
    world.run_until(lambda: world.completed([first, second]))
    assert world.launched() == [OWN, "torch:2"]
    assert not world.endings()


@pytest.mark.parametrize("limit", ["max", "machine", "quota"])
def test_idle_pod_of_another_image_gives_up_its_place_at_once(tmp_path, limit):
    machine = POD | ({"max": 2} if limit == "machine" else {})
    world = Cluster(tmp_path, [machine], max=2 if limit == "max" else 5, min=2, idle_timeout="1h")
    world.clouds["lab"].quota = 2 if limit == "quota" else 9
    world.run_until(lambda: world.states() == ["idle", "idle"])
    [task] = world.name("torch:2")
    assert world.run_until(lambda: task.running) < 75
    assert world.launched() == [OWN, OWN, "torch:2"]


def test_stream_of_other_tasks_does_not_starve_an_image(tmp_path):
    world = Cluster(tmp_path, max=2)
    long, short = *world.name("", seconds=5000), *world.name("", seconds=100)
    world.run_until(lambda: long.running and short.running)
    [task], later = world.name("torch:2"), world.name(*[""] * 20, seconds=100)
    world.run_until(lambda: task.running)
    assert not any(one.executions for one in later)
    world.run_until(lambda: world.completed([task, *later]), 3000)


def test_plain_vm_takes_only_the_tasks_that_name_no_image(tmp_path):
    world = Cluster(tmp_path, [POD, VM])
    world.clouds["lab"].quota = 0
    named, plain = world.name("torch:2", "")
    world.run_until(lambda: plain.completed)
    world.run(1200)
    assert (world.statuses([named]), world.launched()) == (["queued"], [None])
    world.clouds["lab"].quota = 1
    world.run_until(lambda: named.completed, 1200)


def test_docker_vm_takes_any_task_when_the_cluster_is_full(tmp_path):
    world = Cluster(tmp_path, [POD, DOCKER_VM])
    world.clouds["lab"].quota = 1
    tasks = world.name("torch:2", "jax:1", "", seconds=600)
    world.run_until(lambda: all(task.running for task in tasks))
    assert sorted(world.ran_on[task].type for task in tasks) == ["a100", "g5.xlarge", "g5.xlarge"]


@pytest.mark.parametrize(("kinds", "wait_s", "boot_timeout"), [(1, 60, "20m"), (3, 60, "20m"), (1, 300, "2m")])
def test_full_cluster_costs_one_wait_for_each_of_its_machines(tmp_path, kinds, wait_s, boot_timeout):
    machines = [*(POD | {"type": f"gpu{number}"} for number in range(kinds)), VM]
    world = Cluster(tmp_path, machines, boot_timeout=boot_timeout)
    world.fill_nodes(wait_s)
    tasks = world.name("", "", seconds=600)
    world.run_until(lambda: all(task.running for task in tasks), kinds * (wait_s + 15) + 45)


def test_vms_do_not_give_way_again_and_again_to_a_full_cluster(tmp_path):
    world = Cluster(tmp_path, [POD, VM], max=1, idle_timeout="1h")
    world.clouds["lab"].quota = 0
    [task], others = world.name("torch:2"), world.name(*[""] * 30, seconds=100)
    world.run(1200)
    assert len(world.cloud_vms) == 1
    world.clouds["lab"].quota = 1
    world.run_until(lambda: task.completed, 1200)
    assert not others[-1].executions


def test_stream_of_other_tasks_does_not_starve_an_image_of_an_hourly_budget(tmp_path):
    world = Cluster(tmp_path, [POD | {"price_per_hour": 1}], budget={"per_hour": 1.5})
    [first] = world.name("", seconds=100)
    world.run_until(lambda: first.running)
    [task], later = world.name("torch:2"), world.name(*[""] * 3, seconds=100)
    world.run_until(lambda: task.running)
    assert not any(one.executions for one in later)


def test_bad_image_holds_up_only_its_own_tasks(tmp_path):
    world = Cluster(tmp_path, max=3)
    world.broken.add("typo")
    bad = world.name(*["typo"] * 10)
    good = world.name("", "torch:2")
    assert world.run_until(lambda: world.completed(good)) < 120
    world.run(3600)
    assert set(world.statuses(bad)) == {"queued"}
    assert world.launched().count("typo") <= 3 + 7
    assert any("the image typo does not start" in event.message for event in world.events("waiting"))
    world.broken.clear()
    world.run_until(lambda: world.completed(bad), 2400)


def test_image_that_the_cluster_refuses_holds_up_only_its_own_tasks(tmp_path, monkeypatch):
    world = Cluster(tmp_path)
    launch = world.clouds["lab"].launch

    def admit(request):
        if request.machine.image == "untrusted":
            raise InvalidRequest("a policy allows only our registry")
        return launch(request)

    monkeypatch.setattr(world.clouds["lab"], "launch", admit)
    world.name("untrusted")
    world.run(300)
    good = world.name("")
    assert world.run_until(lambda: world.completed(good)) < 60
    assert any("allows only our registry" in event.message for event in world.events("waiting"))


def test_pod_in_a_tasks_image_does_not_count_towards_min(tmp_path):
    world = Cluster(tmp_path, min=1, idle_timeout="1m")
    tasks = world.name("torch:2")
    world.run_until(lambda: world.completed(tasks))
    world.run(200)
    assert [cloud_vm.instance.image for cloud_vm in world.alive()] == [OWN]


@pytest.mark.parametrize("lose_store", [False, True])
def test_pod_keeps_to_its_image_under_a_controller_that_cannot_list_it(tmp_path, lose_store):
    world = Cluster(tmp_path, idle_timeout="1h")
    tasks = world.name("torch:2")
    world.run_until(lambda: world.completed(tasks))
    world.clouds["lab"].faults["denied"] = 1
    world.restart(lose_store=lose_store)
    world.run(60)
    plain, named = world.name("", "torch:2")
    world.run_until(lambda: named.completed)
    assert not plain.executions


def test_pod_keeps_to_its_image_when_its_cloud_leaves_the_config(tmp_path, monkeypatch):
    world = Cluster(tmp_path, idle_timeout="1h")
    tasks = world.name("torch:2")
    world.run_until(lambda: world.completed(tasks))
    # The pod is told to drain only once the other clouds have answered.
    monkeypatch.setattr(CloudWorker, "step", lambda _: None)
    world.reconfigure(clouds={"aws": AWS}, machines=[VM], idle_timeout="1h")
    [plain] = world.name("")
    world.run(60)
    assert world.statuses([plain]) == ["queued"]


def test_saved_status_keeps_the_images_of_waiting_tasks(tmp_path):
    world = Cluster(tmp_path, boot_s=200)
    world.name("torch:2")
    world.run(30)
    config, view = make_config(tmp_path, clouds=CLOUDS, machines=[POD]), world.controller.fleet.view()
    saved = SavedSnapshot.model_validate(save(world.config, snapshot_of(view), view.now))
    assert not plan(config, restore(saved, config), saved.now).actions


def test_image_name_cannot_flood_or_control_a_message(tmp_path):
    world = Cluster(tmp_path, max=1)
    world.name("\x1b[2J" + "x" * 100_000)
    world.run(10)
    [event] = world.events("launch")
    assert event.message.isprintable()
    assert len(event.message) < 1000


def test_task_that_is_edited_while_it_waits_runs_in_its_new_image(tmp_path):
    world = Cluster(tmp_path, max=1)
    world.name("torch:2", seconds=100)
    [task] = world.name("torch:2")
    world.run(60)
    world.server.call("tasks.edit", task=task.id, container={"image": "jax:1"}, force=True)
    task.job = Job(0, 20, "train", image="jax:1")
    world.run_until(lambda: task.completed, 1500)
    assert world.ran_on[task].image == "jax:1"


@pytest.mark.parametrize("seed", range(6))
def test_random_tasks_all_run_once_with_few_launches(tmp_path, seed):
    rng = random.Random(seed)
    machines = rng.choice([[POD], [POD, VM], [POD | {"max": 2}, DOCKER_VM | {"slots": 2}]])
    world = Cluster(tmp_path, machines, max=rng.randint(1, 4), min=rng.randint(0, 1), idle_timeout="3m")
    world.clouds["lab"].quota = rng.randint(1, 4)
    tasks = []
    for _ in range(8):
        images = rng.choices(["", OWN, "torch:2", "jax:1"], k=rng.randint(1, 3))
        tasks += world.name(*images, seconds=rng.randint(5, 90))
        world.run(rng.randint(0, 100))
    world.run_until(lambda: all(task.completed for task in tasks), 3000)
    assert {len(task.executions) for task in tasks} == {1}
    assert len(world.cloud_vms) <= len(tasks) + 4
