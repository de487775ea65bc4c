"""Models the queues and the stock agents that ClearML's autoscaler manages, on the simulation's clock and cloud."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from autoscaler.provider import Instance, InstanceState
from autoscaler.simulation.agent import REPORT_EVERY_S
from autoscaler.simulation.cloud import CloudVm, ModelCloud
from autoscaler.simulation.outcome import Job, Outcome, Rental, Run
from autoscaler.simulation.timeline import START, Timeline
from autoscaler.simulation.work import Task
from tests.support.daemon import POLL_S


@dataclass(eq=False)
class Agent:
    """A `clearml-agent daemon` that has a VM to itself."""

    cloud_vm: CloudVm
    queue: str
    registered_at: float | None = None
    task: Task | None = None
    freed_at: float = 0.0

    def last_report_at(self, now: float) -> float:
        """Return when the agent last reported. It reports at a steady pace, and whenever a task ends."""
        assert self.registered_at is not None
        return max(self.freed_at, now - (now - self.registered_at) % REPORT_EVERY_S)


class StockWorld:
    """The jobs, the cloud and the agents of one replay."""

    def __init__(self, jobs: Sequence[Job], boot_s: float) -> None:
        self.timeline = Timeline()
        self.cloud = ModelCloud("i", self.timeline)
        self.waiting: dict[str, deque[Task]] = {job.queue: deque() for job in jobs}
        self.unstarted = len(jobs)
        self._boot_s = boot_s
        self._agents: list[Agent] = []
        first_s = min(job.submit_s for job in jobs)
        self._tasks = [Task(str(n), replace(job, submit_s=job.submit_s - first_s)) for n, job in enumerate(jobs)]
        for task in self._tasks:
            self.timeline.after(task.job.submit_s, partial(self.waiting[task.job.queue].append, task))

    def pass_time(self, seconds: float) -> None:
        self.timeline.run_until(self.timeline.now + seconds)

    def launch(self, queue: str) -> Agent:
        agent = Agent(self.cloud.add(Instance(id="", state=InstanceState.RUNNING, tags={}, type="modelled")), queue)
        self._agents.append(agent)
        self.timeline.after(self._boot_s, partial(self._register, agent))
        return agent

    def outcome(self) -> Outcome:
        runs = [
            Run(
                job=task.job,
                pool=task.job.queue,
                started_s=task.started_at and task.started_at - START,
                completed=task.completed,
                share=1,
            )
            for task in self._tasks
        ]
        rentals = [
            Rental(
                pool=agent.queue,
                price_per_hour=None,
                launched_s=agent.cloud_vm.launched_at - START,
                ended_s=(agent.cloud_vm.ended_at or self.timeline.now) - START,
            )
            for agent in self._agents
        ]
        return Outcome(runs, rentals)

    def _register(self, agent: Agent) -> None:
        agent.registered_at = self.timeline.now
        self._poll(agent)

    def _poll(self, agent: Agent) -> None:
        if agent.cloud_vm.ended_at is not None:
            return
        if self.waiting[agent.queue]:
            task = agent.task = self.waiting[agent.queue].popleft()
            task.started_at = self.timeline.now
            self.unstarted -= 1
            self.timeline.after(task.job.duration_s, partial(self._finish, agent, task))
        else:
            self.timeline.after(POLL_S, partial(self._poll, agent))

    def _finish(self, agent: Agent, task: Task) -> None:
        task.completed = agent.cloud_vm.ended_at is None
        agent.task, agent.freed_at = None, self.timeline.now
        self._poll(agent)
