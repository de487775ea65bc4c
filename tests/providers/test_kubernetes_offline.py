"""The Kubernetes provider's settings, the pod that it builds and its reading of a pod's status."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from autoscaler.config import ConfigError, load_config
from autoscaler.controller.dropped_clouds import providers_of, remember_clouds
from autoscaler.provider import Context, Machine
from autoscaler_kubernetes import KubernetesOptions, KubernetesProvider, KubernetesSettings
from autoscaler_kubernetes.capacity import quotas_on
from autoscaler_kubernetes.instances import as_instance
from autoscaler_kubernetes.listings import Listings
from autoscaler_kubernetes.manifests import pod_manifest
from autoscaler_kubernetes.policy import RIGHTS
from tests.config.samples import SMALLEST

MANUAL = (Path(__file__).parents[2] / "docs" / "kubernetes.md").read_text()
EXAMPLE, *OPTIONS = map(textwrap.dedent, re.findall(r"(?s)```yaml\n(.*?)```", MANUAL))
NOON = "2026-01-01T12:00:00Z"
NOW = 1767268800


def provider(**settings):
    context = Context(fleet="acme", cloud="lab", folder=Path())
    return KubernetesProvider(context, KubernetesSettings(namespace="ml", **settings))


def machine(gpus=None, disk_gb=None, **options):
    options = KubernetesOptions(cpu="8", memory="32Gi", **options)
    return Machine(type="a100", image="train:1", gpus=gpus, disk_gb=disk_gb, options=options)


def pod(**keys):
    return pod_manifest("acme-1", machine(**keys), {"autoscaler-fleet": "acme"})


def worker(**keys):
    return pod(**keys)["spec"]["containers"][0]


def on_worker(**fields):
    return {"containers": [{"name": "worker", **fields}]}


def variables(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


def load(text, folder):
    (folder / "config.yaml").write_text(text)
    return load_config(folder / "config.yaml", offline=True, environ={})


def test_offline_methods_do_not_import_the_sdk():
    program = """
import sys
from pathlib import Path
from autoscaler.provider import Context, Machine
from autoscaler_kubernetes import *
provider = KubernetesProvider(Context(fleet="a", cloud="lab", folder=Path()), KubernetesSettings(namespace="ml"))
machine = Machine(type="small", options=KubernetesOptions())
provider.check_machine(machine), provider.vm_settings(machine), provider.vm_id_script(), provider.policy([machine])
print([name for name in sys.modules if name.startswith("lightkube")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("options", OPTIONS)
def test_the_manuals_samples_load(tmp_path, options):
    text = re.sub(r"(?m)^( +)options:.*\n", lambda found: textwrap.indent(options, found[1]), EXAMPLE)
    assert load(EXAMPLE, tmp_path).pools["a100"].machines[0].spec.options.node_selector == {"gpu": "a100"}
    assert "persistentVolumeClaim" in str(pod_manifest("a", load(text, tmp_path).pools["a100"].machines[0].spec, {}))


def test_the_manual_has_the_roles_rights():
    rows = re.findall(r"(?m)^\| ([a-z/]+) \| ([a-z, ]+) \|", MANUAL)
    assert {resource: tuple(verbs.split(", ")) for resource, verbs in rows} == RIGHTS


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("image: registry.acme.example/train:cuda12.4", "", "needs a container image"),
        ("gpus: 1", "spot: true", "cannot be spot"),
        ("cpu: 8, memory: 32Gi, ", "", "needs cpu and memory"),
        ("32Gi", "32", "a size with its unit"),
        ("32Gi", "32m", "a size with its unit"),
        ("cpu: 8", "cpu: 0", "above 0"),
        ("namespace: ml", "namespace: ML", "a namespace's name"),
        ("namespace: ml", "namespace: ml, schedule_timeout: 10m", "from 1s to 9m"),
        ("namespace: ml", "namespace: ml, schedule_timeout: 60", "needs a unit"),
        ("namespace: ml", "namespace: ml, grace_period: 0s", "at least 1s"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, old, new, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(EXAMPLE.replace(old, new), tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"labels": {"autoscaler-fleet": "other"}}, "reserved prefix"),
        ({"annotations": {"autoscaler-launch": "a"}}, "reserved prefix"),
        ({"node_selector": {"gpu": "a100, h100"}}, "up to 63"),
        ({"tolerations": [{"key": "a", "tolerationSeconds": 300}]}, "tolerationSeconds"),
        ({"volumes": {"data": {"emptyDir": {}}}}, "the path to mount at"),
        ({"volumes": {"/autoscaler/home": {"emptyDir": {}}}}, "the worker's own files"),
        ({"volumes": {"/data": {"claimName": "data"}}}, "one source"),
        ({"pod_spec": {"restartPolicy": "Always"}}, "restartPolicy is not allowed"),
        ({"pod_spec": {"activeDeadlineSeconds": 9}}, "in the middle of a task"),
        ({"pod_spec": {"spec": {}}}, "only the fields under"),
        ({"pod_spec": {"containers": None}}, "must be a list"),
        ({"pod_spec": {"containers": [{"name": "main"}]}}, "name it worker"),
        ({"pod_spec": {"volumes": [{"name": "autoscaler-0"}]}}, "reserved prefix"),
        ({"pod_spec": on_worker(command=["sh"])}, "containers.command is not allowed"),
        ({"pod_spec": on_worker(lifecycle={"preStop": {}})}, "a task checkpoints"),
        ({"pod_spec": on_worker(env={"A": "b"})}, "containers.env must be a list"),
        ({"pod_spec": on_worker(env=[{"name": "AUTOSCALER_HOME"}])}, "reserved prefix"),
        ({"pod_spec": on_worker(resources=None)}, "must be a mapping"),
        ({"pod_spec": on_worker(resources={"limits": {"nvidia.com/gpu": 1}})}, "the machine's gpus"),
    ],
)
def test_an_option_that_would_break_the_pod_is_refused(options, complaint):
    with pytest.raises(ValidationError, match=complaint):
        KubernetesOptions(**options)


def test_a_machines_options_are_laid_over_the_clouds_and_survive_storage():
    cloud = provider(
        labels={"team": "ml", "tier": "low"},
        image_pull_secrets=["shared"],
        grace_period="10m",
        pod_spec=on_worker(env=[{"name": "A", "value": "cloud"}, {"name": "B", "value": "cloud"}]),
    )
    own = machine(labels={"tier": "high"}, image_pull_secrets=[], pod_spec=on_worker(env=[{"name": "B", "value": "b"}]))
    options = KubernetesOptions.model_validate(cloud.vm_settings(own))
    assert (options.labels, options.image_pull_secrets) == ({"team": "ml", "tier": "high"}, [])
    spec = pod_manifest("a", Machine(type="a", options=options), {})["spec"]
    assert variables(spec["containers"][0]).items() >= {"A": "cloud", "B": "b", "AUTOSCALER_GRACE_S": "600"}.items()
    assert spec["terminationGracePeriodSeconds"] == 600


def test_a_cloud_that_has_left_the_config_can_still_be_reached(tmp_path):
    text = EXAMPLE.replace("namespace: ml", "namespace: ml, schedule_timeout: 5m, grace_period: 90s")
    config, known = load(text, tmp_path), {}
    store = SimpleNamespace(remember_clouds=known.update, clouds_in_use=lambda: known)
    remember_clouds(config, store)
    assert providers_of(load(SMALLEST, tmp_path), store)["lab"].settings == config.clouds["lab"].settings


def test_only_what_shapes_a_pod_replaces_running_ones():
    assert provider(context="a", schedule_timeout="5s").vm_settings(machine()) == {"cpu": "8", "memory": "32Gi"}


def test_a_pod_sees_only_the_gpus_that_it_asks_for():
    assert (
        variables(worker())["NVIDIA_VISIBLE_DEVICES"] == variables(worker(gpus=0))["NVIDIA_VISIBLE_DEVICES"] == "void"
    )
    for resource in ("nvidia.com/gpu", "nvidia.com/mig-1g.10gb"):
        container = worker(gpus=2, gpu_resource=resource)
        # The pod's variable would override the one from the device plugin.
        assert "NVIDIA_VISIBLE_DEVICES" not in variables(container)
        assert container["resources"]["limits"] == {"cpu": "8", "memory": "32Gi", resource: "2"}
    described = provider().describe(machine(gpus=2))
    assert (described.cpus, described.memory_gb, described.gpus.count) == (8, 32, 2)


def test_nothing_of_ours_evicts_a_task():
    manifest = pod(disk_gb=200)
    notes, resources = manifest["metadata"]["annotations"], manifest["spec"]["containers"][0]["resources"]
    assert notes["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert notes["karpenter.sh/do-not-disrupt"] == "true"
    assert resources["requests"] == resources["limits"] | {"ephemeral-storage": "200Gi"}


def test_a_claim_that_is_mounted_twice_is_one_volume():
    claim = {"persistentVolumeClaim": {"claimName": "shared"}}
    spec = pod(volumes={"/data": claim | {"readOnly": True}, "/tmp": claim}, cache_volume=claim | {"subPath": "c"})[
        "spec"
    ]
    [name] = (volume["name"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume)
    [container] = spec["containers"]
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"] if mount["name"] == name}
    assert mounts.keys() == {"/data", "/tmp", cache := variables(container)["AUTOSCALER_CACHE"]}
    assert (mounts["/data"]["readOnly"], mounts[cache]["subPath"]) == (True, "c")


def test_the_id_script_prints_the_pods_name():
    [name] = (entry["name"] for entry in worker()["env"] if "metadata.name" in str(entry))
    assert subprocess.check_output(["bash", "-c", provider().vm_id_script()], env={name: "acme-1"}) == b"acme-1\n"


@pytest.mark.parametrize(
    ("scope", "counts"),
    [
        ({"scopes": ["NotTerminating"]}, True),
        ({"scopes": ["BestEffort"]}, False),
        ({"operator": "In", "values": ["low"]}, True),
        ({"operator": "NotIn", "values": ["low"]}, False),
        ({"operator": "In", "values": ["high"]}, False),
        ({"operator": "DoesNotExist"}, False),
    ],
)
def test_a_quota_counts_only_the_pods_in_its_scope(scope, counts):
    if "operator" in scope:
        scope = {"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", **scope}]}}
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"requests.nvidia.com/gpu": "8", "services": "0"}, **scope}}
    assert [one.vms for one in quotas_on(pod(gpus=2, priority_class="low")["spec"], [quota])] == [4] * counts


def ended(exit_code, reason, message="", phase="Failed", **status):
    state = {"terminated": {"exitCode": exit_code, "reason": reason, "message": message}}
    return {"phase": phase, "containerStatuses": [{"name": "worker", "state": state}], **status}


def conditions(**statuses):
    return {"phase": "Running", "conditions": [{"type": kind, **fields} for kind, fields in statuses.items()]}


def on_node(status, **metadata):
    manifest = pod()
    manifest["metadata"] |= {"creationTimestamp": NOON, **metadata}
    manifest["spec"]["nodeName"] = "n1"
    return manifest | {"status": status}


def read(status, now=NOW, **metadata):
    return as_instance(on_node(status, **metadata), now)


PRESSURE = conditions(DisruptionTarget={"status": "True", "reason": "TerminationByKubelet", "message": "low on memory"})
OWN_LIMIT = 'Usage of EmptyDir volume "a" exceeds the limit "1Gi". '


@pytest.mark.parametrize(
    ("status", "said", "reclaimed"),
    [
        (ended(128, "StartError", 'exec: "bash": executable file not found in $PATH'), "train:1 has no bash", False),
        (ended(255, "Error", "exec /usr/bin/bash: exec format error\n"), "another CPU architecture", False),
        (ended(1, "Error", "exec format error\n\x1blast\n", phase="Running"), "exited with status 1: last", False),
        (ended(0, "OOMKilled", phase="Succeeded"), "exited with status 0", False),
        (PRESSURE | ended(137, "OOMKilled"), "evicted from node n1: low on memory", True),
        (PRESSURE | {"phase": "Failed", "reason": "Evicted", "message": OWN_LIMIT}, "its own limit", False),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "node n1 ended or refused the pod", True),
        (ended(255, "Unknown"), "node n1 lost the pod's container", True),
    ],
)
def test_an_ended_pod_says_why(status, said, reclaimed):
    vm = read(status)
    assert said in vm.reason
    assert (vm.state, vm.reclaimed, vm.out_of_memory) == ("stopped", reclaimed, False)


@pytest.mark.parametrize(
    "status",
    [
        conditions(Ready={"status": "False"}, ContainersReady={"status": "False"}),
        conditions(Ready={"status": "False", "reason": "ReadinessGatesNotReady"}, ContainersReady={"status": "True"}),
        conditions(DisruptionTarget={"status": "True", "reason": "EvictionByEvictionAPI"}),
    ],
)
def test_a_pod_that_is_merely_unready_or_marked_has_no_fault(status):
    vm = read(status)
    assert (vm.state, vm.reason, vm.reclaimed) == ("running", None, None)


def test_a_deletion_that_outlasts_its_grace_period_names_the_node():
    assert read({"phase": "Running"}, deletionTimestamp=NOON).reason == "the pod was deleted"
    assert "node n1 has not confirmed" in read({"phase": "Running"}, NOW + 60, deletionTimestamp=NOON).reason


@pytest.mark.parametrize(("state", "listed"), [("running", "running"), ("waiting", "stopped")])
def test_a_sidecar_that_cannot_start_ends_no_running_worker(state, listed):
    sidecar = {"name": "proxy", "image": "proxy:1", "state": {"waiting": {"reason": "InvalidImageName"}}}
    status = {"phase": "Pending", "containerStatuses": [sidecar, {"name": "worker", "state": {state: {}}}]}
    api = SimpleNamespace(items=lambda *_, **__: [on_node(status)], now=lambda: NOW)
    assert [vm.state for vm in Listings(api, "acme").read()] == [listed]
