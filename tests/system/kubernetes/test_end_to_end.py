"""Real tasks in real pods, under one `autoscaler run`, and beside it under the Helm chart's.

The tests run in order, and share the fleet. Early ones ask for the fixtures of later ones, so that the waits overlap.
"""

import sys
from contextlib import ExitStack

import pytest

from tests.node.stand_ins import libcuda, nvidia_smi
from tests.system.harness.fleet import SECRET_KEY, Fleet
from tests.system.harness.image import TASK_REQUIREMENT
from tests.system.harness.machine import Machine
from tests.system.harness.waiting import wait_for
from tests.system.kubernetes.harness import images
from tests.system.kubernetes.harness.helm import Release, controller_image
from tests.system.kubernetes.harness.images import BLUE, GREEN, MISSING, NAME_FILE, NO_GIT, RED
from tests.system.kubernetes.harness.kubelet import LABELS, VOLUME, Kubelet
from tests.system.kubernetes.harness.stand_in_node import StandInNode

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

LIMIT_S = 400
CUDA = f"{images.REGISTRY}/cuda:1"
GPU_KINDS = "a100", "h100"
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}

# A task's comment says where it runs. Its owner can change the comment too.
REPORTS = f"""
import json, os, pathlib, signal, socket, sys, time, urllib.request

def call(endpoint, **body):
    headers = {{"Authorization": "Bearer " + os.environ["CLEARML_AUTH_TOKEN"], "Content-Type": "application/json"}}
    body = json.dumps(dict(body, task=os.environ["CLEARML_TASK_ID"])).encode()
    request = urllib.request.Request(os.environ["CLEARML_API_HOST"] + "/" + endpoint, body, headers)
    return json.load(urllib.request.urlopen(request))["data"]

def comment():
    return call("tasks.get_by_id")["task"].get("comment")

earlier, name = comment(), pathlib.Path("{NAME_FILE}")
image = name.read_text() if name.exists() else "a-vm"
report = lambda: call("tasks.update", comment=image + " " + socket.gethostname())
"""
QUICK = f"{REPORTS}\nreport()"
WAITS = f"{QUICK}\nwhile comment() != 'finish': time.sleep(1)"
CHECKPOINTS = f"""{REPORTS}
if earlier == "epoch 7":
    print("resumed at", earlier)
    report()
else:
    print("began at epoch 0", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: time.sleep(2) or call("tasks.update", comment="epoch 7") and sys.exit(0))
    report()
    time.sleep(900)
"""


def machine(image, cloud="lab", selector=LABELS, **keys):
    options = {"cpu": "100m", "memory": "256Mi", "node_selector": selector}
    return {"cloud": cloud, "type": "pod", "image": image, "options": options} | keys


class PodFleet(Fleet):
    """Each pool has a queue of its name. The cloud `lab` has room, and `small` a quota of two pods."""

    def __init__(self, cluster, image, folder):
        super().__init__(image, cluster.network, folder, {"agent": {}}, Machine())
        self._kubeconfig = str(cluster.kubeconfig)
        self.namespaces = {cloud: cluster.new_namespace() for cloud in ("lab", "small")}
        cluster.set_quota(self.namespaces["small"], {"pods": "2"})

    def why(self, task):
        return " ".join(self.command("why", task).split())

    def _config(self, pool):
        config = super()._config(pool)
        ec2, self.usual_pool = config["clouds"]["ec2"], config["pools"].pop("cpu")
        for cloud, namespace in self.namespaces.items():
            config["clouds"][cloud] = {"provider": "kubernetes", "kubeconfig": self._kubeconfig, "namespace": namespace}
            config["clouds"][cloud]["clearml"] = ec2["clearml"]
        machines = {
            "blue": [machine(BLUE)],
            "green": [machine(GREEN, "small"), *self.usual_pool["machines"]],
            "broken": [machine(NO_GIT)],
            **{kind: [machine(CUDA, selector={"gpu": kind}, gpus=1)] for kind in GPU_KINDS},
        }
        for name, choices in machines.items():
            config["pools"][name] = self.usual_pool | {"queues": [name], "max": 6, "machines": choices}
        return config


@pytest.fixture(scope="module")
def fleet(image, layers, cluster, tmp_path_factory):
    with PodFleet(cluster, image, tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def kubelet(image, layers, cluster, fleet, tmp_path_factory):
    with Kubelet(cluster, image, layers, tmp_path_factory.mktemp("kubelet")) as kubelet:
        base, config = images.standard_images(layers)[BLUE]
        driver = {"usr/bin/nvidia-smi": f"#!/bin/sh\n{nvidia_smi(1)}\n".encode(), "usr/lib/libcuda.so.1": libcuda()}
        kubelet.load_images({CUDA: ([*base, images.tar_of(driver | {NAME_FILE[1:]: CUDA.encode()})], config)})
        yield kubelet


@pytest.fixture(scope="module")
def gpu_nodes(cluster):
    with ExitStack() as nodes:
        yield {
            kind: nodes.enter_context(StandInNode(cluster, {"gpu": kind}, gpus=4, taints=[GPU_TAINT]))
            for kind in GPU_KINDS
        }


@pytest.fixture(scope="module")
def tasks(fleet, kubelet, gpu_nodes):
    tasks = {
        "missing": fleet.enqueue(QUICK, queue="blue", container={"image": MISSING}),
        "evicted": fleet.enqueue(CHECKPOINTS, queue="blue"),
        "red": fleet.enqueue(f"import iniconfig\n{QUICK}", TASK_REQUIREMENT, queue="blue", container={"image": RED}),
        "green": [fleet.enqueue(WAITS, queue="green") for _ in range(3)],
        "broken": fleet.enqueue(QUICK, queue="broken"),
        **{kind: fleet.enqueue(WAITS, queue=kind) for kind in GPU_KINDS},
    }
    fleet.running_instance()
    return tasks


@pytest.fixture(scope="module")
def pod_on_a100(cluster, fleet, tasks, gpu_nodes):
    """The pod on the a100 node. A stand-in runs nothing, so a copy with the same Secret runs on the real node."""
    [pod] = wait_for(gpu_nodes["a100"].pods, "a pod on the a100 node", LIMIT_S)
    name, spec = pod["metadata"]["name"], pod["spec"]
    [worker] = spec["containers"]
    worker["env"] = [{"name": each["name"], "value": each.get("value", name)} for each in worker["env"]]
    del worker["resources"], spec["nodeName"]
    copy = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}, "spec": spec | {"nodeSelector": LABELS}}
    cluster.create(fleet.namespaces["lab"], copy)
    return name


@pytest.fixture(scope="module")
def release(cluster, fleet, kubelet, image, layers, tmp_path_factory):
    if not (image.rootfs / "usr/bin/python{}.{}".format(*sys.version_info)).exists():
        pytest.skip("the controller's image has the system's Python, which cannot load this environment's packages")
    kubelet.load_images(controller_image(layers))
    kubelet.add_volume()
    keys = {f"CLEARML_{server}_HOST": fleet.url_for_guests for server in ("API", "WEB", "FILES")}
    keys |= {"CLEARML_API_ACCESS_KEY": "chart", "CLEARML_API_SECRET_KEY": SECRET_KEY, "LISTEN_TOKEN": "x" * 16}
    return Release(cluster, tmp_path_factory.mktemp("helm"), keys)


@pytest.fixture(scope="module")
def evicted(fleet, cluster, tasks):
    """The image and the pod of the task's first attempt."""
    image, pod = place_of(fleet, tasks["evicted"])
    cluster.evict(fleet.namespaces["lab"], pod)
    return image, pod


@pytest.fixture(scope="module")
def killed(fleet, cluster, kubelet, tasks, gpu_nodes, pod_on_a100):
    """The task whose pod is killed for memory. The real node enforces no limit, so the stand-in reports that."""
    task, namespace = tasks["a100"], fleet.namespaces["lab"]
    assert place_of(fleet, task)[0] == CUDA
    kubelet.kill(namespace, "copy")
    gpu_nodes["a100"].end_container(pod_on_a100, 137, "OOMKilled")
    cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/copy", gracePeriodSeconds=0)
    return task


def place_of(fleet, task):
    """The image and the host name, once the task has said them."""
    return wait_for(lambda: fleet.task(task).get("comment"), "the task to start", LIMIT_S).split()


def final_status(fleet, task):
    return fleet.final_status(task, LIMIT_S)


def names(objects):
    return [each["metadata"]["name"] for each in objects]


@pytest.mark.usefixtures("pod_on_a100")
def test_chart_runs_a_controller_that_reloads_a_changed_config(fleet, tasks, release):
    def install(queue):
        pool = fleet.usual_pool | {"queues": [queue], "machines": [machine(BLUE)]}
        release.install({queue: pool}, nodeSelector=LABELS)

    install("before")
    pod = wait_for(release.ready_pod, "the controller to be ready", LIMIT_S)
    install("after")
    wait_for(lambda: release.has_logged(pod, "reloaded"), "the reload", LIMIT_S)
    tasks["chart"] = fleet.enqueue(WAITS, queue="after")
    assert release.ready_pod() == pod


def test_each_queues_pods_land_on_its_own_kind_of_gpu(fleet, tasks, gpu_nodes):
    for kind, node in gpu_nodes.items():
        [pod] = wait_for(node.pods, f"a pod on the {kind} node", LIMIT_S)
        assert pod["metadata"]["labels"]["autoscaler-pool"] == kind
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


@pytest.mark.usefixtures("evicted", "killed")
def test_with_a_quota_of_two_pods_the_third_task_goes_to_a_vm(fleet, cluster, tasks):
    places = [place_of(fleet, task) for task in tasks["green"]]
    assert sorted(image for image, _ in places) == ["a-vm", GREEN, GREEN]
    assert {host for image, host in places if image == GREEN} == {
        *names(cluster.items(fleet.namespaces["small"], "pods"))
    }
    assert len(fleet.ec2.instances) == 1

    for task in tasks["green"]:
        fleet.sandbox.call("tasks.update", {"task": task, "comment": "finish"})
    assert [final_status(fleet, task) for task in tasks["green"]] == ["completed"] * 3


def test_task_that_names_an_image_runs_in_it(fleet, tasks):
    assert final_status(fleet, tasks["red"]) == "completed"
    assert place_of(fleet, tasks["red"])[0] == RED
    assert [event for event in fleet.events("drift") if RED in event["message"]] == []


def test_evicted_task_checkpoints_and_completes_once(fleet, tasks, evicted):
    task, (first_image, first_pod) = tasks["evicted"], evicted
    assert final_status(fleet, task) == "completed"
    second_image, second_pod = place_of(fleet, task)
    assert (first_image, second_image) == (BLUE, BLUE)
    assert second_pod != first_pod
    wait_for(lambda: "resumed at" in fleet.task_log(task), "the task's last lines")
    lines = fleet.task_log(task).splitlines()
    assert [line for line in lines if line.startswith(("began", "resumed"))] == [
        "began at epoch 0",
        "resumed at epoch 7",
    ]
    assert any(line.startswith("autoscaler: ") and "evicted" in line for line in lines)


def test_out_of_memory_kill_is_named(fleet, killed):
    assert final_status(fleet, killed) == "failed"
    wait_for(lambda: "ran out of memory" in fleet.task_log(killed), "the cause in the console")
    assert "its limit is 256Mi" in fleet.task_log(killed)
    assert "ran out of memory" in fleet.why(killed)


@pytest.mark.parametrize(("name", "cause"), [("missing", f"{MISSING} cannot be pulled"), ("broken", "it lacks: git")])
def test_bad_image_is_named_and_its_task_waits(fleet, tasks, name, cause):
    task = tasks[name]
    wait_for(lambda: cause in fleet.task_log(task), "the cause in the console", LIMIT_S)
    wait_for(lambda: cause in fleet.why(task), "the cause in `why`", LIMIT_S)
    assert (fleet.task(task)["status"], fleet.task(task).get("comment", "")) == ("queued", "")


def test_chart_serves_a_task_across_a_restart_and_takes_its_fleet_down(fleet, cluster, kubelet, tasks, release):
    task = tasks["chart"]
    assert place_of(fleet, task)[0] == BLUE
    cluster.call("DELETE", f"/api/v1/namespaces/{release.home}/pods/{release.ready_pod()}")
    pod = wait_for(release.ready_pod, "another controller to be ready", LIMIT_S)
    wait_for(lambda: release.has_logged(pod, "started"), "that controller to lead", LIMIT_S)
    fleet.sandbox.call("tasks.update", {"task": task, "comment": "finish"})
    assert final_status(fleet, task) == "completed"
    assert len(cluster.items(release.workers, "pods")) == 1
    assert "state.db" in kubelet.guest.run("ls", VOLUME).split()

    kubelet.execute(release.home, pod, "autoscaler", "down", "/etc/autoscaler/config.yaml")
    assert_is_emptied(cluster, release.workers)


def test_nothing_is_left_after_down(fleet, cluster, tasks):
    assert all(cluster.items(namespace, "secrets") for namespace in fleet.namespaces.values())
    fleet.command("down")
    for namespace in fleet.namespaces.values():
        assert_is_emptied(cluster, namespace)
    assert {instance.state for instance in fleet.ec2.instances.values()} <= {"shutting-down", "terminated"}


def assert_is_emptied(cluster, namespace):
    assert names(cluster.items(namespace, "pods")) == []
    wait_for(lambda: not cluster.items(namespace, "secrets"), "Kubernetes to collect the pods' Secrets")
    assert names(cluster.items(namespace, "configmaps")) == ["kube-root-ca.crt"]
