"""The tasks that the SDK's `launch_multi_node` makes: rank 0 clones itself once for each other rank."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from autoscaler.clearml.queues import queues_served_by_others, read_queues
from autoscaler.clearml.session import Server, get_all

PEER_TAG = "multi_node_instance"


@dataclass(frozen=True)
class Peer:
    id: str
    first_rank: str
    queue: str | None
    """The name of the queue in which it waits, if that is one that only this fleet serves."""


def read_peers(
    server: Server, fleet: str, queue_names: Collection[str], queue_ids: Mapping[str, str] | None = None
) -> list[Peer]:
    """Those that wait or run. It takes one call, and gives nothing, unless one waits."""
    fields = ["id", "parent", "status", "execution.queue"]
    rows = get_all(server, "tasks", system_tags=[PEER_TAG], status=["queued", "in_progress"], only_fields=fields)
    waits_in = {row["id"]: row.get("execution", {}).get("queue") for row in rows if row["status"] == "queued"}
    if not waits_in:
        return []
    shared = queues_served_by_others(server, own_prefix=f"{fleet}:")
    queues = read_queues(server, queue_names, 1, queue_ids)
    names = {queue.id: name for name, queue in queues.items() if queue.name not in shared}
    return [Peer(row["id"], row["parent"], names.get(waits_in.get(row["id"], ""))) for row in rows if row.get("parent")]
