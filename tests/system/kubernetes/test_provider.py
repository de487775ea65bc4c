"""The provider against a real API server and scheduler. Every call is made with the Role that `policy` prints."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from autoscaler.provider import (
    AuthFailed,
    Context,
    InstanceState,
    InvalidRequest,
    Machine,
    NoCapacity,
    Pending,
    QuotaExceeded,
    Rehearsal,
    Unclear,
    Verdict,
)
from autoscaler.provider.testing import Fleet, ProviderContract
from autoscaler_kubernetes import KubernetesOptions, KubernetesProvider, KubernetesSettings
from autoscaler_kubernetes.api import Api
from tests.system.harness.waiting import wait_for
from tests.system.kubernetes.harness.stand_in_node import StandInNode

pytestmark = pytest.mark.system

SCRIPT = b"#!/bin/bash\necho hunter2\n"
NOWHERE = {"node_selector": {"pool": "nowhere"}}
SAFE_INIT_CONTAINER = {
    "name": "wait",
    "image": "wait",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}


class Crash(BaseException):
    pass


def small(**options):
    options = {"cpu": "1", "memory": "1Gi", "node_selector": {"pool": "shared"}} | options
    return Machine(type="Small GPU: 1/7", image="registry.example/train:1", options=KubernetesOptions(**options))


def on(node, **options):
    return small(node_selector={"kubernetes.io/hostname": node.name}, **options)


class Lab:
    """A namespace, and a service account that has the provider's Role there, less the rights on `without`."""

    def __init__(self, cluster, without=()):
        self.cluster, self.namespace, self.kubeconfig = cluster, cluster.new_namespace(), cluster.kubeconfig
        role = self.provider().policy([]).document
        role["rules"] = [rule for rule in role["rules"] if rule["resources"][0] not in without]
        cluster.create(self.namespace, role)
        cluster.create(self.namespace, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}})
        binding = {"apiVersion": role["apiVersion"], "kind": "RoleBinding", "metadata": {"name": "robot"}}
        binding["roleRef"] = {"kind": "Role", "name": role["metadata"]["name"]}
        cluster.create(self.namespace, binding | {"subjects": [{"kind": "ServiceAccount", "name": "robot"}]})
        self.kubeconfig = cluster.kubeconfig_of(self.namespace, "robot")
        wait_for(lambda: Api(self.provider().settings, Path()).may("list", "pods"), "the Role to take effect")

    def provider(self, fleet="acme", **settings):
        settings = {"namespace": self.namespace, "kubeconfig": str(self.kubeconfig)} | settings
        return KubernetesProvider(Context(fleet=fleet, cloud="lab", folder=Path()), KubernetesSettings(**settings))

    def fleet(self, machine=None, **settings):
        return Fleet(lambda name: self.provider(name, **settings), machine or small(), SCRIPT, 15)

    def objects(self, fleet, resource):
        return self.cluster.items(self.namespace, resource, labelSelector=f"autoscaler-fleet={fleet.name}")

    def is_empty(self, fleet):
        return not (self.objects(fleet, "pods") or self.objects(fleet, "secrets"))

    def event(self, pod, reason, message="", kind="Normal", source="cluster-autoscaler"):
        event = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "event-"}, "reason": reason}
        event |= {"involvedObject": {"kind": "Pod", "name": pod, "namespace": self.namespace}, "message": message}
        event |= {"type": kind, "source": {"component": source}, "lastTimestamp": datetime.now(UTC).isoformat()}
        self.cluster.create(self.namespace, event)


@pytest.fixture(scope="module")
def lab(cluster):
    with StandInNode(cluster, {"pool": "shared"}) as node:
        lab = Lab(cluster)
        lab.node = node
        yield lab
        cluster.call("DELETE", f"/api/v1/namespaces/{lab.namespace}/pods", gracePeriodSeconds=0)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves on the time that the provider reads from the API server."""
    real, ahead = Api.now, []
    monkeypatch.setattr(Api, "now", lambda api: real(api) + sum(ahead))
    return ahead.append


@pytest.fixture
def calls(monkeypatch):
    """The calls that were answered. `calls.before` and `calls.after` run around each."""

    class Calls(list):
        before = after = staticmethod(lambda method, path: None)

    real, made = Api._send, Calls()

    def send(api, method, path, *rest):
        made.before(method, path)
        try:
            return real(api, method, path, *rest)
        finally:
            made.append((method, path))
            made.after(method, path)

    monkeypatch.setattr(Api, "_send", send)
    return made


def listed(fleet, condition=lambda vm: True):
    return wait_for(lambda: next(filter(condition, fleet.provider.list()), None), "the pod's listing", 15)


def unschedulable(fleet, request):
    assert isinstance(fleet.provider.launch(request), Pending)
    wait_for(lambda: all(vm.reason for vm in fleet.provider.list()), "the scheduler")


def crash_after(calls, count):
    calls.clear()

    def after(*_):
        if len(calls) == count:
            raise Crash

    calls.after = after


def findings(checks):
    return {name: [*check()] for name, check in checks.items()}


class TestContract(ProviderContract):
    @pytest.fixture
    def make_provider(self, lab):
        return lab.provider

    @pytest.fixture
    def machine(self):
        return small()

    def test_offline_methods_open_no_connection(self, lab, machine, monkeypatch):
        # The test cuts off every thread, so the node's must pause.
        lab.node.die()
        try:
            super().test_offline_methods_open_no_connection(lab.provider, machine, monkeypatch)
        finally:
            lab.node.revive()


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_replay_finishes_a_launch_that_crashed_after_any_call(lab, calls, count):
    # The stand-in would call a pod running even without its Secret, so this one waits for a node.
    fleet = lab.fleet(small(**NOWHERE))
    request = fleet.request()
    crash_after(calls, count)
    with pytest.raises(Crash):
        fleet.provider.launch(request)
    assert isinstance(lab.provider(fleet.name).launch(request), Pending)
    [pod], [secret] = lab.objects(fleet, "pods"), lab.objects(fleet, "secrets")
    assert secret["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"]
    assert "hunter2" not in str(pod)

    fleet.remove()
    wait_for(lambda: lab.is_empty(fleet), "the Secret to be collected")
    assert [vm.state for vm in lab.provider(fleet.name).launch(request)] == [InstanceState.GONE]
    assert lab.is_empty(fleet)


def test_a_replay_creates_nothing_while_its_pod_terminates(lab, node):
    fleet, node.confirms_deletions = lab.fleet(on(node)), False
    vm = fleet.running_vm(request := fleet.request())
    fleet.provider.terminate([vm.id])
    assert [(one.id, one.state) for one in lab.provider(fleet.name).launch(request)] == [(vm.id, "terminating")]


def test_a_lost_answer_about_the_secret_keeps_the_launch_pending(lab, calls):
    def lose(method, path):
        if path.endswith("/secrets"):
            calls.after = lambda *_: None
            raise Unclear("lost")

    fleet, calls.after = lab.fleet(), lose
    assert isinstance(fleet.provider.launch(request := fleet.request()), Pending)
    assert len(fleet.launch(request)) == len(lab.objects(fleet, "secrets")) == 1


def test_tidy_removes_only_the_pods_that_no_replay_will_finish(lab, node, calls, skip_ahead):
    fleet, node.starts_pods = lab.fleet(on(node)), False
    [slow] = fleet.launch(fleet.request())
    assert isinstance(fleet.provider.launch(replace(fleet.request(), machine=small(**NOWHERE))), Pending)
    crash_after(calls, 3)
    with pytest.raises(Crash):
        fleet.provider.launch(fleet.request())
    wait_for(lambda: len(node.pods()) == 2, "the scheduler")

    restarted = lab.provider(fleet.name)
    wait_for(lambda: any(vm.reason for vm in restarted.list()), "the scheduler")
    restarted.tidy()
    assert len(lab.objects(fleet, "pods")) == 3
    skip_ahead(110)
    restarted.list()
    restarted.tidy()
    wait_for(lambda: len(lab.objects(fleet, "pods")) == len(lab.objects(fleet, "secrets")) == 1, "the deletions")
    gone = {vm.reclaimed: vm.reason for vm in restarted.list() if vm.state is InstanceState.GONE}
    assert "no node takes the pod" in gone[True]
    assert "before the pod had its Secret" in gone[False]
    assert [vm.id for vm in restarted.list()] == [slow.id]


@pytest.mark.parametrize("limit", ["pods", "secrets"])
def test_a_full_quota_refuses_a_new_launch_and_not_a_replay(cluster, calls, limit):
    lab = Lab(cluster)
    cluster.set_quota(lab.namespace, {limit: "1", "requests.memory": "64Gi", "limits.cpu": "64"})
    fleet = lab.fleet(small(**NOWHERE))
    request = fleet.request()
    crash_after(calls, 2)
    with pytest.raises(Crash):
        fleet.provider.launch(request)
    for _ in range(2):
        assert isinstance(lab.provider(fleet.name).launch(request), Pending)

    with pytest.raises(QuotaExceeded, match=f"exceeded quota: quota, requested: {limit}=1"):
        fleet.provider.launch(fleet.request())
    assert len(lab.objects(fleet, "pods")) == len(lab.objects(fleet, "secrets")) == 1
    room = {quota.name: (quota.vms, quota.unit) for quota in fleet.provider.quotas(small(memory="16Gi"))}
    assert room == {
        f"quota ({limit})": (1, limit),
        "quota (requests.memory)": (4, "GiB"),
        "quota (limits.cpu)": (64, "CPUs"),
    }
    if limit == "pods":
        [full] = fleet.provider.machine_checks(Rehearsal(machine=small()))["dry-run"]()
        assert (full.verdict, "no further pod fits" in full.message) == (Verdict.NOTE, True)
        with pytest.raises(InvalidRequest, match=r"must specify limits.cpu for: wait.*give every container"):
            fleet.provider.verify(small(pod_spec={"initContainers": [SAFE_INIT_CONTAINER]}))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"volumes": {"/data": {"hostPath": {"path": "/data"}}}}, r"violates PodSecurity.*hostPath.*Take that out"),
        ({"priority_class": "urgent"}, r"no PriorityClass with name urgent.*Correct priority_class"),
        ({"runtime_class": "nvidia"}, r"nvidia.*Correct runtime_class"),
        ({"service_account": "trainer"}, r"trainer.*correct service_account"),
        ({"pod_spec": {"afinity": {}}}, r'unknown field "spec.afinity".*Correct the field'),
        ({"cache_volume": {"persistentVolumeClaim": {"claim": "x"}}}, r"unknown field .*persistentVolumeClaim.claim"),
        ({"pod_spec": {"containers": [{"name": "worker", "env": [{"name": "A", "value": 1}]}]}}, "needs quotes"),
    ],
)
def test_a_refused_pod_says_what_to_change(lab, options, said):
    fleet = lab.fleet(machine := small(**options))
    with pytest.raises(InvalidRequest, match=said):
        fleet.provider.launch(fleet.request())
    with pytest.raises(InvalidRequest, match=said):
        fleet.provider.verify(machine)
    [finding] = fleet.provider.machine_checks(Rehearsal(machine=machine))["dry-run"]()
    assert finding.verdict is Verdict.FAILED
    assert lab.is_empty(fleet)


@pytest.mark.parametrize("resource", ["events", "secrets"])
def test_a_missing_right_is_named_and_leaves_no_pod(cluster, resource):
    lab = Lab(cluster, without=(resource, "pods/log"))
    fleet = lab.fleet(small(**NOWHERE))
    with pytest.raises(AuthFailed, match=f'cannot \\w+ resource "{resource}".*--policy') as refused:
        fleet.provider.launch(fleet.request())
    assert refused.value.signed_in
    assert lab.is_empty(fleet)
    failed, note = findings(fleet.provider.cloud_checks([]))["permissions"]
    assert (failed.verdict, f"create {resource}" in failed.message) == (Verdict.FAILED, True)
    assert (note.verdict, "get pods/log" in note.message) == (Verdict.NOTE, True)


def test_a_secret_that_is_too_large_is_not_quoted_and_leaves_no_pod(lab):
    fleet = lab.fleet(small(**NOWHERE))
    fits = b"x" * fleet.provider.user_data_limit
    with pytest.raises(InvalidRequest, match=r"^the pod's Secret was refused with HTTP 422\.$"):
        fleet.provider.launch(replace(fleet.request(), user_data=fits + b"x"))
    assert lab.is_empty(fleet)
    assert isinstance(fleet.provider.launch(replace(fleet.request(), user_data=fits)), Pending)
    fleet.remove()


def test_a_missing_or_other_namespace_does_not_look_like_an_empty_fleet(lab, cluster):
    admin = {"kubeconfig": str(cluster.kubeconfig)}
    fleet = lab.fleet(namespace="missing", **admin)
    for call in (fleet.provider.list, fleet.provider.account, lambda: fleet.provider.launch(fleet.request())):
        with pytest.raises(InvalidRequest, match="has no namespace missing"):
            call()
    assert lab.provider().account() == lab.provider(**admin).account()
    uid = cluster.call("GET", f"/api/v1/namespaces/{lab.namespace}")["metadata"]["uid"]
    assert uid in lab.provider().account()


def test_a_rotated_token_is_picked_up(lab, cluster):
    provider = lab.provider(kubeconfig=str(path := cluster.write_kubeconfig("rotating", "expired")))
    with pytest.raises(AuthFailed, match="rejects the credentials"):
        provider.list()
    path.write_bytes(lab.kubeconfig.read_bytes())
    assert provider.list() == []


def test_tags_that_no_label_can_hold_come_back_whole(lab):
    fleet = lab.fleet()
    fleet.provider = lab.provider("-" + "f" * 18 + "-")
    tags = {"autoscaler-fleet": fleet.provider.context.fleet, "autoscaler-pool": "p" * 29 + "-"}
    tags["autoscaler-image"] = "registry.example:5000/" + "x" * 80
    [vm] = fleet.launch(replace(fleet.request(), tags=tags))
    assert (listed(fleet).tags, vm.image, vm.type) == (tags, small().image, small().type)
    assert len(vm.id) <= 63
    assert not lab.provider("f" * 18).list()


def test_every_option_passes_the_restricted_level(lab, cluster):
    claim = {"persistentVolumeClaim": {"claimName": "data"}}
    machine = small(
        tolerations=[{"key": "team", "value": "ml"}],
        volumes={"/data": claim | {"readOnly": True}},
        cache_volume=claim | {"subPath": "cache"},
        image_pull_secrets=["registry"],
        service_account="robot",
        labels={"team": "ml"},
        pod_spec={"securityContext": {"runAsGroup": None}, "initContainers": [SAFE_INIT_CONTAINER]},
    )
    fleet = lab.fleet(replace(machine, gpus=2, disk_gb=50))
    unschedulable(fleet, fleet.request())
    assert 'persistentvolumeclaim "data" not found' in listed(fleet).reason
    [spec] = (pod["spec"] for pod in lab.objects(fleet, "pods"))
    assert not any("tolerationSeconds" in toleration for toleration in spec["tolerations"])
    assert not any("projected" in volume for volume in spec["volumes"]), "the pod has a service account token"
    assert "runAsGroup" not in spec["securityContext"]
    fleet.remove()


def test_a_pod_with_no_room_is_deleted_after_its_timeout(lab, skip_ahead, calls):
    fleet = lab.fleet(small(cpu="1000"), schedule_timeout="3m")
    unschedulable(fleet, request := fleet.request())
    skip_ahead(170)
    assert isinstance(fleet.provider.launch(request), Pending)
    skip_ahead(12)

    def lose(method, path):
        if method == "DELETE":
            raise Unclear("lost")

    calls.after = lose
    with pytest.raises(Unclear):
        fleet.provider.launch(request)
    with pytest.raises(NoCapacity, match=r"no node takes the pod: .*Insufficient cpu"):
        fleet.provider.launch(request)
    wait_for(lambda: lab.is_empty(fleet), "the Secret to be collected")


@pytest.mark.parametrize("announcement", ["TriggeredScaleUp", "Nominated"])
def test_pods_wait_longer_only_while_a_node_is_being_added(lab, skip_ahead, announcement):
    fleet = lab.fleet(small(**NOWHERE))
    first, sibling, refused, other = (fleet.request() for _ in range(4))
    other = replace(other, tags={**other.tags, "autoscaler-machine": "other"})
    for request in (first, sibling, refused, other):
        unschedulable(fleet, request)
    names = {vm.tags["autoscaler-launch"]: vm.id for vm in fleet.provider.list()}
    lab.event(names[first.key], announcement)
    lab.event(names[refused.key], "NotTriggerScaleUp")
    for seconds, waiting, given_up in ((62, (first, sibling), (refused, other)), (480, (), (first, sibling))):
        skip_ahead(seconds)
        assert all(isinstance(fleet.provider.launch(request), Pending) for request in waiting)
        for request in given_up:
            with pytest.raises(NoCapacity):
                fleet.provider.launch(request)
        assert sorted(vm.state for vm in fleet.provider.list()) == ["gone"] * 2 + ["pending"] * len(waiting)


def test_a_pod_that_gets_a_node_as_its_time_runs_out_is_kept(lab, node, calls, skip_ahead):
    fleet = lab.fleet(small(**NOWHERE))
    unschedulable(fleet, request := fleet.request())

    def bind(method, path):
        if method == "DELETE":
            binding = {"metadata": {"name": path.rpartition("/")[2]}, "target": {"name": node.name}}
            lab.cluster.call("POST", f"{path}/binding", binding)

    calls.before = bind
    skip_ahead(62)
    assert isinstance(fleet.provider.launch(request), Pending)
    skip_ahead(4)
    assert fleet.running_vm(request).state is InstanceState.RUNNING


def test_waiting_pods_share_their_calls_and_a_listing_has_no_pages(lab, calls, skip_ahead):
    fleet = lab.fleet(small(**NOWHERE))
    requests = [fleet.request() for _ in range(10)]
    assert all(isinstance(fleet.provider.launch(request), Pending) for request in requests)
    assert len(calls) == 4 * len(requests)
    skip_ahead(10)
    calls.clear()
    assert all(isinstance(fleet.provider.launch(request), Pending) for request in requests)
    assert len(fleet.provider.list()) == len(requests)
    fleet.provider.tidy()
    assert len(calls) == 2
    fleet.remove()


def test_an_eviction_and_a_preemption_are_reclaims_and_a_deletion_is_not(lab, cluster):
    high = {"metadata": {"name": lab.namespace}, "value": 1000}
    cluster.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", high)
    with StandInNode(cluster, cpu="1") as node:
        fleet, rival = lab.fleet(on(node)), lab.fleet(on(node, priority_class=lab.namespace))
        for end, reclaimed, said in (
            (lambda vm: cluster.evict(lab.namespace, vm.id), True, f"evicted from node {node.name}"),
            (lambda vm: fleet.provider.terminate([vm.id]), None, "was deleted"),
            (lambda vm: rival.provider.launch(rival.request()), True, "by one of higher priority"),
        ):
            node.confirms_deletions = False
            end(vm := fleet.running_vm())
            ending = listed(fleet, lambda vm: vm.state is InstanceState.TERMINATING)
            assert (ending.reclaimed, said in ending.reason) == (reclaimed, True)
            node.confirms_deletions = True
            fleet.wait_until_gone([vm.id])


def test_a_disruption_budget_keeps_a_pod_from_eviction_and_not_from_the_controller(lab, cluster):
    fleet = lab.fleet()
    vm = fleet.running_vm()
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"autoscaler-fleet": fleet.name}}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": fleet.name}, "spec": spec}
    cluster.create(lab.namespace, budget)
    with pytest.raises(OSError, match="429"):
        cluster.evict(lab.namespace, vm.id)
    assert fleet.provider.list() == [vm]
    fleet.remove()


def test_an_ended_container_is_stopped_with_its_cause(lab, node):
    for ending, said, out_of_memory in (
        ((137, "OOMKilled"), "its limit is 1Gi", True),
        (
            (3, "Error", "booting\nautoscaler: the image has no git\n"),
            "status 3: autoscaler: the image has no git",
            False,
        ),
    ):
        fleet = lab.fleet(on(node))
        node.end_container(fleet.running_vm().id, *ending)
        vm = listed(fleet)
        assert (vm.state, said in vm.reason, vm.out_of_memory, vm.reclaimed) == ("stopped", True, out_of_memory, False)
        fleet.remove()


@pytest.mark.parametrize(
    ("warning", "patience"),
    [
        ('failed to resolve reference "registry.example/train:1": registry.example/train:1: not found', 0),
        ("pull access denied, repository does not exist or may require authorization", 30),
        ("dial tcp: lookup registry.example: no such host", 30),
        ("dial tcp: lookup registry.example: i/o timeout", 600),
    ],
)
def test_a_pull_error_ends_a_pod_only_once_it_has_lasted(lab, node, skip_ahead, warning, patience):
    fleet, node.starts_pods = lab.fleet(on(node)), False
    [vm] = fleet.launch(fleet.request())
    lab.event(vm.id, "Failed", f"Failed to pull image: {warning}", "Warning", "kubelet")
    node.keep_waiting(vm.id, "ImagePullBackOff", "Back-off pulling image")
    # The pull itself took long, which is no reason for less patience.
    skip_ahead(900)
    if patience:
        for seconds in (0, patience - 5):
            skip_ahead(seconds)
            assert listed(fleet).state is InstanceState.PENDING
        skip_ahead(7)
    vm = listed(fleet)
    assert vm.state is InstanceState.STOPPED
    assert vm.reason.startswith(f"the image registry.example/train:1 cannot be pulled: Failed to pull image: {warning}")
    assert fleet.provider.console(vm.id) is None


def test_a_volume_that_does_not_mount_is_named(lab, node, skip_ahead):
    fleet, node.starts_pods = lab.fleet(on(node)), False
    [vm] = fleet.launch(fleet.request())
    node.keep_waiting(vm.id, "ContainerCreating")
    lab.event(vm.id, "FailedMount", 'secret "keys" not found', "Warning", "kubelet")
    skip_ahead(30)
    assert (listed(fleet).state, listed(fleet).reason) == (
        "pending",
        'the pod has not started: secret "keys" not found',
    )


def test_a_pod_on_a_dead_node_is_named_and_never_forced_out(lab, node):
    fleet = lab.fleet(on(node, grace_period="1h"))
    vm = fleet.running_vm()
    node.die()
    node.wait_until_unreachable()
    silent = listed(fleet, lambda vm: vm.reason)
    assert (silent.state, f"node {node.name} does not answer" in silent.reason) == ("running", True)

    deletions = []
    for _ in range(2):
        assert not fleet.provider.terminate([vm.id])
        [pod] = lab.objects(fleet, "pods")
        deletions.append((pod["metadata"]["deletionGracePeriodSeconds"], pod["metadata"]["deletionTimestamp"]))
    assert deletions == [(3600, deletions[0][1])] * 2
    assert (listed(fleet).state, node.name in listed(fleet).reason) == ("terminating", True)
    node.revive()
    fleet.wait_until_gone([vm.id])


def test_an_id_that_is_no_name_deletes_nothing(lab):
    fleet = lab.fleet()
    vm = fleet.running_vm()
    admin = lab.provider(fleet.name, kubeconfig=str(lab.cluster.kubeconfig))
    assert not admin.terminate(["", "?", ".."])
    assert fleet.provider.list() == [vm]


def test_doctor_checks_rights_and_nodes_and_changes_nothing(lab, cluster):
    fleet = lab.fleet()
    checks = {**fleet.provider.cloud_checks([]), **fleet.provider.machine_checks(Rehearsal(machine=small()))}
    verdicts = {name: [one.verdict for one in found] for name, found in findings(checks).items()}
    assert verdicts == {"permissions": ["ok"], "dry-run": ["ok"], "nodes": ["unchecked"]}
    assert lab.is_empty(fleet)

    admin = lab.provider(kubeconfig=str(cluster.kubeconfig))
    with StandInNode(cluster, gpus=2, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]) as node:
        for machine, verdict, said in (
            (replace(on(node), gpus=2), "ok", "fits 1 of"),
            (replace(on(node), gpus=4), "note", "1 with too little nvidia.com/gpu"),
            (on(node), "note", "1 with the taint nvidia.com/gpu"),
            (small(**NOWHERE), "note", "no node has the labels pool=nowhere"),
        ):
            [finding] = admin.machine_checks(Rehearsal(machine=machine))["nodes"]()
            assert (finding.verdict, said in finding.message) == (verdict, True)
        lab.fleet(replace(on(node), gpus=2)).running_vm()
