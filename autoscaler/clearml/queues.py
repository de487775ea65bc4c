"""Reads and creates ClearML queues."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from autoscaler.clearml.session import Server, get_all, suppress_refusal
from autoscaler.config.checks.queue_names import is_queue_id, likely_typo
from autoscaler_node.clearml.api import NAME_TAKEN
from autoscaler_node.clearml.mailbox import exactly
from autoscaler_node.supervisor.tasks import QUEUE_OFF_TAG

WORKER_ALIVE_S = 120
"""Agents report every 30 s, and a dead one stays on the server's list for ten minutes."""


@dataclass(frozen=True)
class QueueHead:
    """A queue and the first tasks in it."""

    id: str
    name: str
    """The queue's present name on the server."""
    tasks: list[str]
    """The ids of the first tasks, up to the cap of the read."""
    added: list[str]
    switched_off: bool
    shadows: bool = False
    """The queue was renamed, and is served in place of another queue that now has its old name."""
    is_whole: bool = field(default=False, compare=False)
    """The read has reached the end of the queue."""
    images: Sequence[str] | None = field(default=None, compare=False)
    """In a pool with pods, the image that each of the first tasks names."""

    def continued_by(self, line: Sequence[str]) -> list[str]:
        """Return these tasks, and then those that came after them in an earlier and longer read."""
        if self.is_whole or not self.tasks:
            return self.tasks
        last, own = self.tasks[-1], set(self.tasks)
        return self.tasks + [task for task in line[line.index(last) if last in line else 0 :] if task not in own]

    def tasks_older_than(self, seconds: float, server_now: float) -> list[str]:
        """Return the tasks that have waited this long.

        A stamp in the future means that the server's clock was set back. Such a task must not wait for it to catch up.
        """
        ages = (server_now - datetime.fromisoformat(added).timestamp() for added in self.added)
        return [task for task, age in zip(self.tasks, ages, strict=True) if abs(age) >= seconds]


def read_queues(
    server: Server, names: Collection[str], cap: int, known_ids: Mapping[str, str] | None = None
) -> dict[str, QueueHead]:
    """Return the queues by their names in the config, and leave out those that do not exist.

    `known_ids` holds the queue that each name last stood for, which is followed through a rename. Once another queue
    has the name, the renamed one is followed only until it is empty. `cap` limits the tasks that are read, because one
    long queue takes seconds to read whole.
    """
    found = {queue.name: queue for queue in _read(server, cap, name=exactly(*names))}
    ids = {name: name if is_queue_id(name) else (known_ids or {}).get(name) for name in names}
    # A queue that the config names directly is not also served under an earlier name.
    named = {queue.id for queue in found.values()}
    sought = {queue_id: name for name, queue_id in ids.items() if queue_id and queue_id not in named}
    for queue in _read(server, cap, id=list(sought)) if sought else ():
        name = sought[queue.id]
        if name not in found or queue.tasks or name == queue.id:
            found[name] = replace(queue, shadows=name in found)
    return found


def _read(server: Server, cap: int, **query: object) -> list[QueueHead]:
    # The server reads 0 as no cap.
    rows = get_all(
        server, "queues", only_fields=["id", "name", "tags", "entries"], max_task_entries=max(cap, 1), **query
    )
    return [
        QueueHead(
            id=row["id"],
            name=row["name"],
            tasks=[entry["task"] for entry in row.get("entries", [])],
            added=[entry["added"] for entry in row.get("entries", [])],
            switched_off=QUEUE_OFF_TAG in row.get("tags", []),
            is_whole=len(row.get("entries", [])) < max(cap, 1),
        )
        for row in rows
    ]


def read_entries(server: Server, queue_id: str, cap: int) -> list[str]:
    """Return the first tasks of one queue, or none if the queue is gone."""
    return [task for queue in _read(server, cap, id=[queue_id]) for task in queue.tasks]


def queues_served_by_others(server: Server, own_prefix: str) -> set[str]:
    others = _other_workers(server, own_prefix)
    return {queue["name"] for worker in others for queue in worker.get("queues") or () if queue.get("name")}


def tasks_run_by_others(server: Server, own_prefix: str) -> set[str]:
    return {worker["task"]["id"] for worker in _other_workers(server, own_prefix) if worker.get("task")}


def _other_workers(server: Server, own_prefix: str) -> list[dict[str, Any]]:
    workers = server.call("workers.get_all", last_seen=WORKER_ALIVE_S)["workers"]
    return [worker for worker in workers if not worker["id"].startswith(own_prefix)]


def queue_length(server: Server, queue: QueueHead) -> int:
    return int(server.call("queues.get_num_entries", queue=queue.id)["num"])


def why_not_create(name: str, *, known: bool) -> str | None:
    """Return why a missing queue must not be created, or None. `known` says whether the server once had it."""
    if is_queue_id(name):
        return f"the server has no queue with the id {name}: check the id, or write the queue's name"
    if not known and (why := likely_typo(name)):
        return f"the queue `{name}` {why}. If that is its name, create it on the server first."
    return None


def queue_mistakes(server: Server, names: Collection[str], known_ids: Mapping[str, str]) -> dict[str, str]:
    """Return the mistakes in the config's queue names, by name.

    A queue that was served and has since been deleted is no mistake, as that must not keep `run` from starting.
    """
    suspects = [name for name in names if name not in known_ids and (is_queue_id(name) or likely_typo(name))]
    found = read_queues(server, names, 1, known_ids) if suspects or any(map(is_queue_id, names)) else {}
    mistakes = {name: why for name in suspects if name not in found and (why := why_not_create(name, known=False))}
    for queue_id in filter(is_queue_id, names):
        for name, queue in found.items():
            if queue.id == queue_id != name:
                mistakes[queue_id] = (
                    f"{queue_id} is the id of the queue {name}, which is listed too: remove one of them"
                )
    return mistakes


def create_queue(server: Server, name: str) -> bool:
    """Return False if somebody else has just created the queue."""
    with suppress_refusal(NAME_TAKEN):
        server.call("queues.create", name=name)
        return True
    return False
