"""Models a stock `clearml-agent daemon` on a machine outside the fleet."""

from typing import Any

from autoscaler.clearml.session import Refused
from autoscaler.simulation.links import FaultyLink
from autoscaler.simulation.server import Json
from autoscaler.simulation.timeline import Priority
from autoscaler.simulation.work import Task
from autoscaler.simulation.world import World

POLL_S = 5


class Daemon:
    """Polls one queue, and runs its tasks one at a time."""

    def __init__(self, world: World, name: str, queue: str) -> None:
        self._world = world
        self._name = name
        self._queue = world.server.call("queues.get_all", name=f"^{queue}$")["queues"][0]["id"]
        self.taken: list[Task] = []
        self._poll()

    def _report(self, **doing: str) -> None:
        self._call("workers.status_report", worker=self._name, timestamp=0, queues=[self._queue], **doing)

    def _call(self, endpoint: str, **body: Any) -> Json:
        return self._world.server.answer_to(self, endpoint, body, Refused)

    def _poll(self) -> None:
        world = self._world
        try:
            entry = self._call("queues.get_next_task", queue=self._queue).get("entry")
        except Refused:
            # A daemon whose queue has been deleted never takes a task again.
            return
        if not entry:
            self._report()
            world.timeline.at(world.timeline.now + POLL_S, self._poll, Priority.VM)
            return
        self.taken.append(world.tasks[entry["task"]])
        self._call("tasks.started", task=entry["task"], status_message="pulled by agent", force=True)
        self._report(task=entry["task"])
        world.execute(self.taken[-1], FaultyLink(world.timeline, world.rng), self._name, self._poll, stock=True)
