"""The four promises, checked against what happens in the world, never against what the controller believes."""

import json
import math
from collections import Counter

from autoscaler.config.models import Config, MachineEntry, Pool
from autoscaler.controller.tags import POOL_TAG
from autoscaler.simulation.cloud import Box
from autoscaler.simulation.node import Node
from autoscaler.simulation.server import ControllerLink, Json, VmLink
from autoscaler.simulation.work import Execution, Task
from autoscaler.simulation.world import World

IN_FLIGHT_S = 45
"""From a decision to its effect, on a slow and lossy way."""
PATIENCE_S = 240
"""With no VM on its way, before a task's wait breaks the fourth promise."""
LOOK_EVERY_S = 10


class Broken(BaseException):
    """Not an `Exception`, which the code under test would catch."""

    def __init__(self, promise: int, how: str) -> None:
        super().__init__(f"promise {promise} is broken: {how}")
        self.promise = promise


class Referee:
    def __init__(self, world: World) -> None:
        self._world, self._timeline = world, world.timeline
        self._limits = next(iter(world.config.pools.values()))
        self._configs: list[tuple[float, Config]] = []
        """Earlier ones, with when each was replaced."""
        self._heard: dict[Node, tuple[float, str]] = {}
        self._overdue_until: dict[Node, float] = {}
        self._waiting: dict[str, tuple[str, float]] = {}
        self._excused_until = -math.inf
        self.strangers: list[Box] = []
        self.out_of_reach: set[str] = set()
        """Clouds that left the config and whose settings were lost with the store."""
        self.forced_until = -math.inf
        """VMs launched until then may have been forced down."""
        self.disk_victims: dict[Task, Node] = {}
        self.may_fail: set[Task] = set()
        """Their agent died, or their user stopped them."""
        world.on_launch, world.on_start = self._launched, self._started
        world.on_heard, world.on_killed = self._was_heard, self._killed
        world.server.listeners.append(self._called)
        for cloud in world.clouds.values():
            cloud.on_terminate = self._terminated
        self._look_at_queues()

    def excuse_waits(self, seconds: float) -> None:
        """For so long, the controller is away, or a cloud cannot give a VM, or is being left to recover."""
        self._excused_until = max(self._excused_until, self._timeline.now + seconds)

    def note_config_change(self) -> None:
        self._configs.append((self._timeline.now, self._world.config))

    def ours(self, pool: str | None = None) -> list[Box]:
        boxes = (box for cloud in self._world.clouds.values() for box in cloud.boxes.values())
        return [box for box in boxes if box not in self.strangers and pool in (None, box.instance.tags[POOL_TAG])]

    def unfinished(self) -> Broken | None:
        """What has yet to come right once nothing goes wrong any more."""
        world = self._world
        served = {queue.name for pool in world.config.pools.values() for queue in pool.queues}
        in_line = {task for tasks in self._queues().values() for task in tasks}
        for task in world.tasks.values():
            seen = world.server.task(task.id)
            if task.id in in_line and task.job.queue in served:
                return Broken(4, f"task {task.id} is still in its queue")
            if seen["status"] == "in_progress" or (seen["status"] == "queued" and task.id not in in_line):
                return Broken(2, f"task {task.id} is left {seen}")
            if seen["status"] in ("failed", "stopped") and not self._may_end_so(task, seen):
                return Broken(2, f"task {task.id} was not requeued: {seen}")
        for name, count in Counter(box.instance.tags[POOL_TAG] for box in self.ours()).items():
            pool = world.config.pools.get(name)
            if count > (max(pool.min, pool.spare_slots) if pool else 0):
                return Broken(3, f"pool {name} is left with {[box.instance.id for box in self.ours(name)]}")
        return None

    def _may_end_so(self, task: Task, seen: Json) -> bool:
        if task in self.may_fail or (self.forced_until > 0 and "--force" in seen["status_reason"]):
            return True
        if task in self.disk_victims and "worker execution exit code" in seen["status_reason"]:
            # The agent's word stands if the VM was lost before its supervisor could hand the task back.
            last = json.loads(self._heard[self.disk_victims[task]][1])
            return bool(last["phase"] != "drained" or last["preempted"])
        limit, _, allowed = seen["status_reason"].partition("max_requeues is ")
        return seen["status"] == "failed" and bool(limit and allowed) and task.enqueued > int(allowed)

    def _was_heard(self, node: Node, state: str) -> None:
        if self._is_silent_past_limit(node):
            self._overdue_until[node] = self._timeline.now + IN_FLIGHT_S
        self._heard[node] = self._timeline.now, state

    def _is_silent_past_limit(self, node: Node) -> bool:
        if node not in self._heard:
            return False
        at, state = self._heard[node]
        busy = json.loads(state).get("tasks")
        limit = self._limits.busy_silence_timeout if busy else self._limits.silence_timeout
        return self._timeline.now - at > limit.total_seconds()

    def _terminated(self, box: Box) -> None:
        if box in self.strangers:
            raise Broken(3, f"{box.instance.id} is not ours, and was terminated")
        node = self._world.nodes.get(box.instance.id)
        if not node or not node.running or box.launched_at <= self.forced_until or self._is_silent_past_limit(node):
            return
        if self._timeline.now > self._overdue_until.get(node, -math.inf):
            self._killed(node, node.running[0], "a call to its cloud")

    def _killed(self, node: Node, execution: Execution, by: str) -> None:
        raise Broken(1, f"task {execution.task.id} on {node.box.instance.id} was ended by {by}")

    def _started(self, task: Task) -> None:
        if task.running or task.completed:
            raise Broken(2, f"task {task.id} was started while it {'ran' if task.running else 'had completed'}")

    def _called(self, endpoint: str, body: Json) -> None:
        task = self._world.tasks.get(body.get("task", ""))
        if task and endpoint == "tasks.enqueue":
            task.enqueued += 1
        ours = isinstance(self._world.server.caller, ControllerLink | VmLink)
        if (
            ours
            and task
            and task.running
            and endpoint in ("tasks.stopped", "tasks.failed", "tasks.dequeue", "tasks.enqueue")
        ):
            raise Broken(2 if endpoint == "tasks.enqueue" else 1, f"{endpoint} was called on {task.id}, which runs")

    def _launched(self, box: Box) -> None:
        name = box.instance.tags[POOL_TAG]
        lately = [config for until, config in self._configs if self._timeline.now - until <= IN_FLIGHT_S]
        pools = [config.pools[name] for config in (self._world.config, *lately) if name in config.pools]
        boxes = [one for one in self.ours(name) if one is not box and one.cloud not in self.out_of_reach]
        if not any(_has_room(pool, m, boxes) for pool in pools for m in pool.machines if m.cloud == box.cloud):
            raise Broken(3, f"{box.instance.id} was launched over a max, beside {[b.instance.id for b in boxes]}")

    def _queues(self) -> dict[str, list[str]]:
        rows = self._world.server.call("queues.get_all", only_fields=["name", "entries"])["queues"]
        return {row["name"]: [entry["task"] for entry in row["entries"]] for row in rows}

    def _look_at_queues(self) -> None:
        world, now, before = self._world, self._timeline.now, self._waiting
        self._timeline.after(LOOK_EVERY_S, self._look_at_queues)
        self._waiting, queues = {}, self._queues() if now > self._excused_until else {}
        for name, pool in world.config.pools.items():
            boxes = self.ours(name)
            coming = any(node.pool == name and not node.booted and node.box in boxes for node in world.nodes.values())
            for queue in (queue for queue in pool.queues if queues.get(queue.name) and not coming):
                if any(m.slots >= queue.slots_per_task and _has_room(pool, m, boxes) for m in pool.machines):
                    first, (was_first, since) = queues[queue.name][0], before.get(queue.name, ("", now))
                    self._waiting[queue.name] = first, since if first == was_first else now
                    if first == was_first and now - since > PATIENCE_S:
                        raise Broken(4, f"task {first} has waited {PATIENCE_S} s, and no VM comes")


def _has_room(pool: Pool, machine: MachineEntry, boxes: list[Box]) -> bool:
    alike = sum(box.cloud == machine.cloud for box in boxes)
    return len(boxes) < pool.max and (machine.max is None or alike < machine.max)
