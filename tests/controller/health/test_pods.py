"""What becomes of a task when its pod fails, and who is told what."""

import dataclasses

import pytest

from autoscaler.cli.why import _last_loss_in, _last_loss_of
from autoscaler.model.backoff import Backoff, BackoffPeriod
from autoscaler.planning.inputs import obstacles_of
from autoscaler.provider import InstanceState
from autoscaler.reporting.status import describe_fleet
from autoscaler.reporting.why import what_task_does, why_queue_waits, why_task_waits
from autoscaler.service.down import TimedOut, _Progress
from autoscaler.web.viewer import tasks_for_viewer
from tests.controller.forecasts import forecast, own_forecast
from tests.controller.scaling.test_task_images import OWN, POD, VM, Cluster
from tests.controller.tasks.test_wait_lines import writing
from tests.support.tasks import our_lines

NO_GIT = "the container exited with status 1: the image lacks git"
OUT_OF_MEMORY = "the pod ran out of memory; its limit is 16Gi"
EVICTED = "the pod was evicted from node n1"
DEAD_NODE = "node n1 does not answer"


def listed_as(cloud_vm, state, reason, **facts):
    cloud_vm.instance = dataclasses.replace(cloud_vm.instance, state=state, reason=reason, **facts)


class Pods(Cluster):
    def add_node(self, cloud_vm):
        if cloud_vm.instance.image in self.broken:
            self.timeline.after(25, lambda: listed_as(cloud_vm, InstanceState.STOPPED, NO_GIT, reclaimed=False))
        else:
            super().add_node(cloud_vm)

    def lines(self, task, words):
        return [line for line in our_lines(self, task.id) if words in line]

    def call(self, endpoint, body):
        return self.server.call_as("", endpoint, **body)

    def whys(self, task):
        """Return the answers for the queue and for the running task."""
        seen = own_forecast(self)
        worker = self.server.task(task.id)["last_worker"]
        return why_queue_waits(seen, "train").text, what_task_does(seen, task.id, worker).text


@pytest.mark.parametrize("image", [OWN, "torch:2"])
def test_image_that_cannot_boot_is_named_through_the_retries_and_told_once(tmp_path, image):
    world = Pods(tmp_path)
    world.broken.add(image)
    run, [task] = writing(world), world.name(image)
    run(60)
    codes = set()
    for _ in range(24):
        run(10)
        for seen in (forecast(world), own_forecast(world)):
            answer = why_task_waits(seen, "train", 1)
            codes.add(answer.code)
            assert answer.text.count(NO_GIT) == why_queue_waits(seen, "train").text.count(NO_GIT) == 1
            assert NO_GIT not in str(tasks_for_viewer({"tasks": [{"why": vars(answer)}]}))
    assert codes >= {"booting", "no-offer" if image == OWN else "image"}
    assert len(world.cloud_vms) <= 4
    [line] = world.lines(task, NO_GIT)
    assert line.startswith("this task waits because") and (image == OWN or image in line)
    assert {(one.code, one.message) for one in world.events("vm-terminating")} == {
        ("boot-failed", f"it did not start: {NO_GIT}")
    }
    world.broken.clear()
    world.run_until(lambda: task.completed)
    assert NO_GIT not in why_queue_waits(forecast(world), "train").text


def test_pull_that_is_still_being_retried_is_named_to_the_tasks_of_that_image(tmp_path):
    world, retried = Pods(tmp_path, boot_s=200), "the image late:1 cannot be pulled: i/o timeout"
    world.name("late:1", "slow:1")
    world.run(40)
    [late] = [cloud_vm for cloud_vm in world.cloud_vms if cloud_vm.instance.image == "late:1"]
    listed_as(late, InstanceState.PENDING, retried)
    world.run(60)
    assert [retried in why_task_waits(own_forecast(world), "train", at).text for at in (1, 2)] == [True, False]


def test_pod_that_works_outlives_the_pull_error_which_its_cut_off_kubelet_last_reported(tmp_path):
    world, stale = Pods(tmp_path), "the image cannot be pulled: i/o timeout"
    [task] = world.enqueue(seconds=400)
    world.run_until(lambda: world.cloud_vms)
    [pod] = world.cloud_vms
    pod.become = lambda *_, **__: None
    listed_as(pod, InstanceState.PENDING, stale)
    world.run_until(lambda: task.running)
    listed_as(pod, InstanceState.STOPPED, stale, reclaimed=False)
    world.run_until(lambda: task.completed)
    assert len(world.cloud_vms) == 1


def test_each_task_is_told_what_holds_up_its_own_image(tmp_path):
    world = Pods(tmp_path, boot_s=200)
    world.idle_vm()
    world.broken.add("bad:1")
    run, (bad, slow) = writing(world), world.name("bad:1", "slow:1")
    run(90)
    seen = own_forecast(world)
    assert [why_task_waits(seen, "train", at).code for at in (2, 3)] == ["booting", "free-slot"]
    assert NO_GIT not in why_task_waits(seen, "train", 2).text
    assert world.lines(bad, NO_GIT) and world.lines(slow, "a VM is starting") and not world.lines(slow, NO_GIT)


@pytest.mark.parametrize(("machine", "restarts"), [(POD, False), (POD, True), (VM, False)])
def test_kill_for_memory_fails_the_task_and_says_so(tmp_path, machine, restarts):
    world = Pods(tmp_path, [machine])
    task, node = world.busy_vm(), world.node()
    world.clouds[machine["cloud"]].behaviour.shutdown_s = 30
    node.lose_power()
    listed_as(node.cloud_vm, InstanceState.STOPPED, OUT_OF_MEMORY, out_of_memory=True)
    world.run_until(lambda: node.cloud_vm.ended_at)
    assert all(OUT_OF_MEMORY in text for text in world.whys(task))
    listed_as(node.cloud_vm, InstanceState.TERMINATING, "it was deleted", out_of_memory=False)
    if restarts:
        world.restart()
    world.run(300)
    assert world.statuses([task]) == ["failed"] and len(world.cloud_vms) == 1
    assert "ran out of memory" in world.server.task(task.id)["status_reason"]
    [line] = world.lines(task, "ran out of memory. Use less memory, or a larger machine.")
    assert restarts or OUT_OF_MEMORY in line
    assert world.endings() == ["out-of-memory"]
    assert "ran out of memory" in _last_loss_in(world.controller.store, "gpu", world.now)


def test_evicted_task_gets_its_whole_grace_period_and_is_then_requeued(tmp_path):
    world = Pods(tmp_path, max=1)
    task, node = world.busy_vm(), world.node()
    world.clouds["lab"].on_terminate = lambda cloud_vm: pytest.fail("the eviction was cut short")
    node.terminate_script = lambda claim: None
    listed_as(node.cloud_vm, InstanceState.TERMINATING, EVICTED, reclaimed=True)
    node.give_notice(600)
    world.run(400)
    assert task.running and not world.events("task-requeued") and not world.events("vm-stuck")
    assert all(EVICTED in text for text in world.whys(task))
    assert describe_fleet(world.controller.view(metered=True), {}, {})["vms"][0]["cloud_reason"] == EVICTED

    world.run_until(lambda: world.events("task-requeued"))
    assert not task.running
    [line] = world.lines(task, f"was evicted. Its cloud says: {EVICTED}.")
    assert _last_loss_of(world.controller.server, world.server.task(task.id) | {"id": task.id}) == line
    assert EVICTED in _last_loss_in(world.controller.store, "gpu", world.now)
    world.clouds["lab"].on_terminate = lambda cloud_vm: None
    world.clouds["lab"].end(node.cloud_vm)
    world.run_until(lambda: task.completed, 1200)
    assert len(task.executions) == 2


def test_task_on_a_dead_node_is_told_once_and_requeued_only_when_the_pod_is_gone(tmp_path, hasty_watchdog):
    limits = {"busy_silence_timeout": "5m", "mass_silence_timeout": "5m"}
    world = Pods(tmp_path, max=1, **limits)
    task, node, lab = world.busy_vm(), world.node(), world.clouds["lab"]
    # The deletion of a pod waits for its node.
    lab.terminate = lambda ids: node.cloud_vm.become(InstanceState.TERMINATING) or {}
    node.lose_power()
    listed_as(node.cloud_vm, InstanceState.RUNNING, DEAD_NODE)
    world.run(120)
    assert all(DEAD_NODE in text and "delete the node" in text for text in world.whys(task))
    assert len(world.events("vm-stuck")) == 1
    world.run(30)
    assert DEAD_NODE in why_queue_waits(forecast(world), "train").text

    world.run(900)
    world.restart(lose_store=True)
    world.run(900)
    world.without_controller()
    world.run(3 * 24 * 3600)
    world.restart()
    world.project.ask_down(force=False)
    world.run(900)
    assert world.states() == ["terminating"] and not world.events("task-requeued")
    assert not world.queues()["train"] and len(world.lines(task, DEAD_NODE)) == 1
    heartbeat = world.project.read_record().heartbeat
    assert not heartbeat.emptied_for
    with pytest.raises(TimedOut, match=f"{DEAD_NODE}.*delete the node"):
        _Progress(world.config, world.controller.server, 0).check(1, heartbeat.stuck)

    lab.end(node.cloud_vm)
    world.run_until(lambda: world.statuses([task]) == ["queued"])
    assert world.lines(task, f"Its cloud says: {DEAD_NODE}.")


def test_failed_boot_of_a_machine_that_is_not_in_the_config_is_no_obstacle(tmp_path):
    view = Pods(tmp_path).controller.view()
    backoff = Backoff(failed_boots={("gpu", ""): BackoffPeriod(view.now + 30, 30, NO_GIT)})
    assert not obstacles_of(dataclasses.replace(view, backoff=backoff))
