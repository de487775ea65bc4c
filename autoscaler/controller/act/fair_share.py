"""Reorders the queues of pools with `fair_share`, because a VM can pop only the first task of a queue.

Each task is moved forward by a number of places. The server does that in one update, from the place that the task has
by then, so a pop in between neither loses an entry nor changes which tasks it passes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from autoscaler.clearml.session import Refused, Server
from autoscaler.config.models import Pool
from autoscaler.controller.observe.lines import Lines
from autoscaler.controller.state.fleet import FleetState
from autoscaler.model.view import FleetView
from autoscaler.planning.fair_share import Turns, Waiter, moves_to
from autoscaler_node.supervisor.tasks import NOT_IN_QUEUE

MOST_SLOTS = 200
"""The order is kept ready for at most this many slots that come free at once."""
MOVING_S = 3
AFTER_REFUSAL_S = 60
REMOVED_DURING_MOVE = 704
REPORTED_S = 6
"""A task that has left the front of a queue counts as running for this long, or until a VM reports it."""


class _Holding(NamedTuple):
    """The slots that one task holds, or would hold."""

    user: str
    slots: int


@dataclass
class _PoolMemory:
    """What one pool's order depends on, beyond the view."""

    front: dict[str, _Holding] = field(default_factory=dict)
    """The tasks that were last at the front."""
    taken: dict[str, tuple[_Holding, float]] = field(default_factory=dict)
    """Those that have left it and that no VM has reported, with when they left."""
    running: set[str] = field(default_factory=set)
    served_at: dict[str, float] = field(default_factory=dict)
    """By user, when a task last started, on the server's clock."""
    settled_for: object = None
    """The waiting tasks and the held slots at the last reordering."""
    retry_at: float = 0


class FairShare:
    """Reorders a pool's queues once for each change of its tasks, so that it never fights another who orders them."""

    def __init__(self, fleet: FleetState, server: Server, lines: Lines) -> None:
        self._fleet = fleet
        self._server = server
        self._lines = lines
        self._pools: dict[str, _PoolMemory] = defaultdict(_PoolMemory)

    def reorder(self, but: Collection[str]) -> None:
        """Reorder the queues of all pools that share fairly, except for the pools in `but`."""
        fleet = self._fleet
        shared = {name: pool for name, pool in fleet.config.pools.items() if pool.fair_share and name not in but}
        for name in self._pools.keys() - shared.keys():
            del self._pools[name]
            fleet.events.clear_fault(_subject(name))
        for name, pool in shared.items():
            if fleet.clock() < self._pools[name].retry_at:
                continue
            try:
                self._reorder(name, pool)
            except Refused as error:
                self._pools[name].retry_at = fleet.clock() + AFTER_REFUSAL_S
                message = f"{_subject(name)} cannot reorder its queues, so tasks start in their present order: {error}"
                fleet.events.report_fault(_subject(name), "housekeeping-failed", message)
            else:
                fleet.events.clear_fault(_subject(name))

    def _reorder(self, name: str, pool: Pool) -> None:
        memory = self._pools[name]
        moves, facts = self._plan(name, pool)
        if moves and facts != memory.settled_for:
            # A move counts places, so it needs the queue as it is now.
            fresh = list(moves)
            self._lines.read_again(fresh)
            moves, facts = self._plan(name, pool)
            if not all(queue in fresh and self._move(queue, moves[queue]) for queue in moves):
                return
        memory.settled_for = facts

    def _plan(self, name: str, pool: Pool) -> tuple[dict[str, list[tuple[str, int]]], object]:
        """Return the moves by queue, and the facts that call for them."""
        view, memory = self._fleet.view(), self._pools[name]
        served = [one for one in pool.queues if one.name in view.queues and not view.queues[one.name].switched_off]
        lines = {queue.name: self._waiters(queue.name) for queue in served}
        waiting = {task.id: task for line in lines.values() for task in line}
        held, slots = self._held(view, name, waiting), _slots_of(view, name)
        turns = Turns(held, memory.served_at, free=max(slots - held.total(), 0), slots=min(slots + 1, MOST_SLOTS))
        memory.front, moves = {}, {}
        for queue in served:
            front = turns.front_of(lines[queue.name], queue.slots_per_task)
            memory.front |= {task: _Holding(waiting[task].user, queue.slots_per_task) for task in front}
            if needed := moves_to(front, self._lines.of(queue.name)):
                moves[queue.name] = needed
        return moves, (set(waiting), held, slots)

    def _waiters(self, queue: str) -> list[Waiter]:
        """Return a queue's tasks up to the first whose owner is not known yet, which must not be passed by its own."""
        labels, tasks = self._lines.owners.labels, self._lines.owners.tasks
        return [
            Waiter(key, labels[key].owner.user, task.changed_at, task.is_peer, task.is_requeued, task.failed_to_start)
            for key in takewhile(labels.__contains__, self._lines.of(queue))
            if (task := tasks.get(key))
        ]

    def _held(self, view: FleetView, name: str, waiting: Collection[str]) -> Counter[str]:
        memory, labels = self._pools[name], self._lines.owners.labels
        reports = (vm.report for vm in view.living if vm.report and view.pools.name_of(vm) == name)
        running = {
            task.id: _Holding(labels[task.id].owner.user, task.slots)
            for report in reports
            for task in report.tasks
            if task.id in labels and task.id not in waiting
        }
        left = {task: one for task, one in memory.front.items() if task not in waiting}
        started = [*left.values(), *(one for task, one in running.items() if task not in memory.running)]
        memory.served_at |= {one.user: view.server_now for one in started}
        memory.running = set(running)
        taken = memory.taken | {task: (one, view.now) for task, one in left.items()}
        memory.taken = {
            task: (one, at) for task, (one, at) in taken.items() if task not in running and view.now < at + REPORTED_S
        }
        held: Counter[str] = Counter()
        for one in (*running.values(), *(one for one, _ in memory.taken.values())):
            held[one.user] += one.slots
        return held

    def _move(self, queue: str, moves: list[tuple[str, int]]) -> bool:
        """Return whether all moves were made. Each one leaves every user's own order whole."""
        fleet, until, queue_id = self._fleet, self._fleet.clock() + MOVING_S, self._lines.id_of(queue)
        for task, places in moves:
            if fleet.clock() > until or not fleet.is_leader:
                return False
            try:
                self._server.call("queues.move_task_forward", queue=queue_id, task=task, count=places)
            except Refused as refusal:
                if refusal.subcode not in (NOT_IN_QUEUE, REMOVED_DURING_MOVE):
                    raise
                # The task has just been taken, or withdrawn.
                return False
            self._lines.note_move(queue, task, places)
        return True


def _subject(pool: str) -> str:
    return f"fair share in pool {pool}"


def _slots_of(view: FleetView, name: str) -> int:
    """Count the slots that the pool has, with those that are booting or being launched."""
    own = (vm for vm in view.living if view.pools.name_of(vm) == name)
    launched = sum(intent.missing * intent.slots for intent in view.intents if intent.offer.pool == name)
    return launched + sum(vm.used_slots if vm.closing else vm.slots for vm in own)
