"""What users do at awkward moments."""

from typing import TYPE_CHECKING

from autoscaler.clearml.messages import DrainRequest
from autoscaler.clearml.session import suppress_refusal
from autoscaler.simulation.server import Json
from autoscaler.simulation.timeline import Priority
from autoscaler.simulation.work import Task
from autoscaler_node.clearml.api import NAME_TAKEN
from autoscaler_node.clearml.mailbox import exactly
from tests.storm.faults import fault
from tests.storm.scenario import make_job
from tests.support.daemon import Daemon

if TYPE_CHECKING:
    from tests.storm.run import Storm

FORCE_LINGERS_S = 60


def _tasks(storm: "Storm", *statuses: str) -> list[Task]:
    return [task for task in storm.world.tasks.values() if storm.world.server.task(task.id).get("status") in statuses]


def _some_queue(storm: "Storm") -> tuple[str, Json | None]:
    """Pick a queue's name from the config, and return it with the queue if that exists."""
    name = storm.rng.choice([queue.name for pool in storm.world.config.pools.values() for queue in pool.queues])
    rows = storm.world.server.call("queues.get_all", name=exactly(storm.world.queue_names.get(name, name)))["queues"]
    return name, rows[0] if rows else None


@fault(2)
def user_stops_some_tasks(storm: "Storm") -> object:
    tasks = _tasks(storm, "queued", "in_progress")
    tasks = storm.rng.sample(tasks, min(len(tasks), storm.rng.randint(1, 3)))
    for task in tasks:
        storm.world.server.call("tasks.stop", task=task.id)
    return [task.id for task in tasks]


@fault(3, "queues.get_next_task", "tasks.started", "tasks.started", "tasks.dequeue", "tasks.enqueue")
def user_stops_the_task_that_has_just_moved(storm: "Storm") -> object:
    """The web UI offers to abort only a task that waits or runs."""
    tasks = _tasks(storm, "queued", "in_progress")
    if task := max(tasks, key=lambda task: max(task.popped_at, task.status_set_at), default=None):
        storm.world.server.call("tasks.stop", task=task.id)
    return task and task.id


@fault(3)
def user_resets_a_task_and_enqueues_it(storm: "Storm") -> object:
    world = storm.world
    tasks = [task for task in _tasks(storm, "in_progress") if task.running and not task.completed]
    tasks = [task for task in tasks if not task.running[0].frozen] * 3 + _tasks(storm, "completed")
    if task := storm.rng.choice(tasks) if tasks else None:
        world.server.call("tasks.reset", task=task.id, force=True)
        world.server.call(
            "tasks.enqueue", task=task.id, queue_name=world.queue_names.get(task.job.queue, task.job.queue)
        )
    return task and task.id


@fault(3, "tasks.completed", "tasks.completed", "ended")
def user_reopens_a_task(storm: "Storm") -> object:
    """The user calls `continue_last_task`, which goes on pinging the task, or a bare `mark_started`."""
    world, now = storm.world, storm.timeline.now
    # The agent's last report comes 50 ms after the end, and nobody's script starts as fast.
    tasks = [task for task in _tasks(storm, "completed") if task.completed and task.status_set_at < now]
    tasks = [task for task in tasks if not task.running]
    if not tasks:
        return None
    task, pings = max(tasks, key=lambda task: task.status_set_at), storm.rng.random() < 0.5
    world.server.call("tasks.started", task=task.id, force=True)
    until = storm.timeline.now + max(storm.scale.fault_s)

    def ping() -> None:
        world.server.call("tasks.ping", task=task.id)
        if storm.timeline.now < until:
            storm.timeline.at(storm.timeline.now + 120, ping, Priority.VM)

    if pings:
        ping()
    return task.id, "and continues it" * pings


@fault(2)
def user_renames_a_queue(storm: "Storm") -> object:
    """Nothing ties a queue to its pool until a controller has read it and written its id in a heartbeat."""
    name, queue = _some_queue(storm)
    if queue and storm.heartbeats > storm.heartbeats_before_queue.get(name, 0) + 1:
        storm.world.queue_names[name] = f"{name}-{storm.timeline.now:.0f}"
        storm.world.server.call("queues.update", queue=queue["id"], name=storm.world.queue_names[name])
    return name


@fault(2)
def user_deletes_a_queue_and_makes_it_again(storm: "Storm") -> object:
    name, queue = _some_queue(storm)
    if queue:
        storm.world.server.call("queues.delete", queue=queue["id"], force=True)
        storm.world.queue_names.pop(name, None)
        with suppress_refusal(NAME_TAKEN):
            storm.world.server.call("queues.create", name=name)
    return name


@fault(3, "drain", "drained")
def task_arrives(storm: "Storm") -> object:
    return storm.world.submit(make_job(storm.world.config, storm.scale, 0, storm.rng)).id


@fault(1)
def user_drains_a_pool(storm: "Storm") -> None:
    storm.project.ask_drain(DrainRequest(pool=storm.rng.choice(list(storm.world.config.pools))))


@fault(1)
def user_takes_the_fleet_down(storm: "Storm") -> object:
    seconds, force = storm.span(), storm.rng.random() < 0.3
    if force:
        storm.checker.forced_until = max(storm.checker.forced_until, storm.timeline.now + seconds + FORCE_LINGERS_S)
    storm.checker.excuse_waits(seconds)
    storm.project.ask_down(force=force)
    storm.later(seconds, storm.resume)
    return f"force={force} for {seconds}"


@fault(1)
def own_machine_joins(storm: "Storm") -> None:
    if queue := _some_queue(storm)[1]:
        Daemon(storm.world, f"office:{storm.timeline.now}", queue["name"])
