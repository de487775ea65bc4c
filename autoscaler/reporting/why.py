"""Explains why a task waits, and for how much longer."""

import dataclasses
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from autoscaler.config import format_duration
from autoscaler.config.models import Config, Pool
from autoscaler.model.actions import Drain, Launch, Plan, Start, Terminate
from autoscaler.model.catalog import Images, takes
from autoscaler.model.launches import PendingLaunch
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission, Vm
from autoscaler.planning.limits import BudgetTracker, limited, open_window
from autoscaler.planning.start_times import is_starting, start_patience, stop_ends_in
from autoscaler.planning.task_images import runs_of_images
from autoscaler.reporting.forecast import Forecast
from autoscaler.reporting.shares import Shares
from autoscaler.reporting.troubles import MOST_NAMED, describe_boot, failed_boots, troubles_of
from autoscaler.text.plurals import counted
from autoscaler_node.clearml.task_images import LOOK_AHEAD

SOON_S = 10
"""A boot that is nearly done, or overdue, is said to need this much longer."""
WINDOWS_AHEAD = 8
"""This many changes of schedule are searched for a higher `max`."""
_REFUSALS = {"capacity": "no capacity", "quota": "no quota left"}
_STAGES = {
    "booting": ("booting", "booting"),
    "launching": ("launching", "being launched"),
    "starting": ("booting", "being started again"),
    "stopping": ("booting", "to be started again once stopped"),
}
"""The code and the words for each stage of a VM that is on its way."""
_SETTING_UP = {"image": "its Docker image is being pulled or prepared", "environment": "it is building its environment"}


@dataclass(frozen=True)
class Answer:
    """The reason for a wait, as a code for programs and as a text for people."""

    code: str
    text: str
    eta_s: int | None = None
    """The seconds until a VM is ready for the task."""
    phase: str | None = None
    """The set-up phase of a task that has started, but whose own code has not."""
    rises: str = ""
    """How and when a schedule raises the `max` of a full pool."""
    failed_boot: str = ""
    """Why the last boot failed, if the task waits for another VM of that kind."""
    quotes: str = ""
    """The end of `text`, if that quotes a cloud or a VM."""


@dataclass
class _Capacity:
    """The free slots of one VM, whether it exists or is yet to be launched."""

    slots: int
    free: int
    stage: str
    """The stage is `free` or one of `_STAGES`."""
    cloud: str
    machine: str
    images: Images
    age_s: float = 0


def why_task_waits(forecast: Forecast, queue: str, position: int) -> Answer:
    """`position` counts from 1."""
    answer = outlook(forecast, queue, position)
    pool = forecast.view.config.pools[pool_of(forecast.view.config, queue)]
    ahead = sum(forecast.demand.get(name, 0) for name in queues_ahead_of(pool, queue))
    behind = f", behind {counted(ahead, 'task')} of higher priority" if ahead else ""
    text = f"{ordinal(position)} in line in {queue}{behind}; {answer.text}{_fair_share(forecast, queue, position)}"
    return _with_troubles(dataclasses.replace(answer, text=text), forecast, queue, [forecast.image_at(queue, position)])


def why_queue_waits(forecast: Forecast, queue: str) -> Answer:
    """The answer's code and estimate are those of the last task in line, or of a new one."""
    return _with_troubles(_about_queue(forecast, queue), forecast, queue, forecast.snapshot.images.get(queue, ()))


def _about_queue(forecast: Forecast, queue: str) -> Answer:
    waiting = forecast.snapshot.demand.get(queue, 0)
    last = outlook(forecast, queue, max(waiting, 1))
    if not waiting:
        return dataclasses.replace(last, text=f"no task waits in {queue}; for a new one: {last.text}")
    if deadlock := next((one for one in forecast.deadlocks if queue in one.queues), None):
        return Answer("deadlock", f"{counted(waiting, 'task')} waiting in {queue}; {deadlock.text}")
    first = outlook(forecast, queue, 1) if waiting > 1 else last
    text = last.text if first.code == last.code else f"for the first: {first.text}; for the last: {last.text}"
    text += _fair_share(forecast, queue)
    return dataclasses.replace(last, text=f"{counted(waiting, 'task')} waiting in {queue}; {text}")


def why_rank_waits(forecast: Forecast, task: str) -> Answer | None:
    """Answer for a rank of a deadlocked multi-node task, whether it runs or is queued."""
    return next((Answer("deadlock", one.text) for one in forecast.deadlocks if task in one.tasks), None)


def what_task_does(forecast: Forecast, task: str, worker: str | None) -> Answer:
    """Answer for a task that ClearML shows as running on `worker`. Another VM may still hold an earlier run."""
    reports = (vm.report for vm in forecast.view.living if vm.report)
    phases = (one.setting_up.get(task) for one in reports if any(taken.worker == worker for taken in one.tasks))
    if phase := next((phase for phase in phases if phase in _SETTING_UP), None):
        answer = Answer("running", f"{_SETTING_UP[phase]} on {worker}", phase=phase)
    else:
        answer = Answer("running", f"it is running on {worker or 'the machine that started it'}")
    own = [vm for vm in forecast.snapshot.vms if vm.report and any(one.worker == worker for one in vm.report.tasks)]
    return _quoting(answer, troubles_of(own, forecast.view))


def _with_troubles(answer: Answer, forecast: Forecast, queue: str, images: Collection[str]) -> Answer:
    view, pool = forecast.view, pool_of(forecast.view.config, queue)
    untold = (one for one in failed_boots(forecast, pool, images) if one.why[: -len("...")] not in answer.text)
    boots = list(dict.fromkeys(map(describe_boot, untold)))[:MOST_NAMED]
    vms = forecast.troubled.get(pool, [])
    return _quoting(answer, [*(f"earlier, {why}" for why in boots), *troubles_of(vms, view, images)])


def _quoting(answer: Answer, quotes: Sequence[str]) -> Answer:
    end = "".join(f"; {quote}" for quote in quotes)
    return dataclasses.replace(answer, text=answer.text + end, quotes=end)


def pool_of(config: Config, queue: str) -> str:
    return next(name for name, pool in config.pools.items() if any(entry.name == queue for entry in pool.queues))


def _fair_share(forecast: Forecast, queue: str, position: int | None = None) -> str:
    name = pool_of(forecast.view.config, queue)
    if not forecast.view.config.pools[name].fair_share:
        return ""
    shares = Shares(forecast.view, name, queue)
    return f"; {shares.explain(position)}" if shares.decide else ""


def outlook(forecast: Forecast, queue: str, position: int) -> Answer:
    """Say what the task at this position waits for."""
    config, snapshot = forecast.view.config, forecast.snapshot
    name = pool_of(config, queue)
    pool = config.pools[name]
    if forecast.is_switched_off(queue):
        return Answer("queue-off", "the queue has the tag force_workers:off, so no worker takes its tasks")
    if snapshot.down:
        return Answer("fleet-down", "the fleet is down until `autoscaler resume`")
    if position > LOOK_AHEAD and queue in snapshot.images:
        return Answer("no-room", f"in a pool with pods, only the first {LOOK_AHEAD} tasks of a queue can start")
    demand, image = forecast.demand, forecast.image_at(queue, position)
    decided = forecast.decided if position <= demand.get(queue, 0) else forecast.plan_for(demand | {queue: position})
    capacities = list(_capacities(forecast, name, decided))
    is_child = position <= snapshot.children.get(queue, 0)
    if is_child:
        demand = dict(snapshot.children)
    elif config.budgets and BudgetTracker(config, snapshot).closing(name):
        free = {key for key, machine in snapshot.catalog.machines(name).items() if machine.price_per_hour == 0}
        capacities = [capacity for capacity in capacities if capacity.machine in free]
    line = {other: demand.get(other, 0) for other in queues_ahead_of(pool, queue)} | {queue: position}
    capacity = _capacity_for(forecast, pool, capacities, line)
    if capacity and capacity.stage == "free":
        head_start = forecast.view.head_starts.get(name, {}).get(queue, 0)
        first = f", unless one of your own workers does in the first {format_duration(head_start)}" * bool(head_start)
        return Answer("free-slot", f"a VM has a free slot and is about to take it{first}", 0)
    if not forecast.controller_runs:
        return Answer("no-controller", "no controller is running, so no VM is launched: start `autoscaler run`")
    failed = sorted(failed_boots(forecast, name, [image]), key=lambda one: not one.image)
    if capacity:
        answer = _coming(forecast, name, capacity, capacities)
        is_in_task_image = bool(image) and capacity.images == (image,)
        failed = [one for one in failed if (one.image if is_in_task_image else one.machine == capacity.machine)]
    else:
        answer = _blocked(forecast, name, queue, image, decided, is_child=is_child)
        failed = failed if answer.code in ("no-offer", "no-capacity", "image") else []
    return dataclasses.replace(answer, failed_boot=describe_boot(failed[0])) if failed else answer


def queues_ahead_of(pool: Pool, queue: str) -> list[str]:
    names = [entry.name for entry in pool.queues]
    return names[: names.index(queue)]


def _capacities(forecast: Forecast, name: str, decided: Plan) -> Iterator[_Capacity]:
    """Yield the pool's capacity, beginning with what is available soonest."""
    snapshot, now, machines = forecast.snapshot, forecast.view.now, forecast.view.catalog.machines(name)
    # A VM that is asked to go if it is idle looks for a task first.
    going = {a.vm.key for a in decided.actions if isinstance(a, Drain | Terminate) and a.code != Reason.IDLE_TIMEOUT}
    own = (vm for vm in snapshot.vms if forecast.view.pools.name_of(vm) == name)
    vms = sorted((vm for vm in own if vm.key not in going), key=lambda vm: vm.created_at)
    catalog = snapshot.catalog

    def of(vm: Vm, free: int, stage: str, age_s: float = 0) -> _Capacity:
        return _Capacity(vm.slots, free, stage, vm.cloud, vm.machine, catalog.images_of(vm, name), age_s)

    for vm in vms:
        at_work = vm.state in (VmState.IDLE, VmState.BUSY, VmState.DRAINING) and not vm.closing
        has_room = at_work and vm.used_slots < vm.slots
        if has_room and not vm.is_quiet(now) and not vm.pause_left(snapshot.server_now):
            yield of(vm, vm.slots - vm.used_slots, "free")
    for vm in sorted(vms, key=lambda vm: not vm.was_started):
        if is_starting(vm) and now - vm.watched_since > start_patience(vm, snapshot):
            continue
        if vm.state in (VmState.STARTING, VmState.BOOTING, VmState.READY) and vm.admission is not Admission.YES:
            stage = "starting" if vm.was_started else "booting"
            yield of(vm, vm.slots, stage, now - vm.created_at)
    for vm in (action.vm for action in decided.actions if isinstance(action, Start) and action.vm.pool == name):
        yield of(vm, vm.slots, "starting")
    for vm in (vm for vm in decided.awaited if vm.pool == name):
        yield of(vm, vm.slots, "stopping", -(stop_ends_in(vm, snapshot, now) or 0))
    launches: list[PendingLaunch | Launch] = [launch for launch in snapshot.pending if not launch.overdue]
    launches += [action for action in decided.actions if isinstance(action, Launch)]
    for launch in launches:
        if launch.offer.pool == name and (machine := machines.get(launch.offer.machine)):
            images = catalog.images_of_new(name, launch.offer.machine, launch.task_image)
            yield from (
                _Capacity(machine.slots, machine.slots, "launching", machine.cloud, launch.offer.machine, images)
                for _ in range(launch.count)
            )


def _capacity_for(
    forecast: Forecast, pool: Pool, capacities: Sequence[_Capacity], line: Mapping[str, int]
) -> _Capacity | None:
    """Return where the last task in `line` would run. `line` counts tasks by queue, in order of priority."""
    widths, last = {queue.name: queue.slots_per_task for queue in pool.queues}, None
    runs = (
        (queue, *run) for queue, count in line.items() for run in runs_of_images(forecast.snapshot, queue, 0, count)
    )
    for queue, image, tasks in runs:
        last, fitting = None, [one for one in capacities if takes(one.images, image)]
        for capacity in fitting:
            placed = min(tasks, capacity.free // widths[queue])
            capacity.free, tasks = capacity.free - placed * widths[queue], tasks - placed
            if not tasks:
                last = capacity
                break
        # A VM that could run a task that is left over holds its slots for it.
        for capacity in fitting if tasks else ():
            capacity.free = 0 if capacity.slots >= widths[queue] else capacity.free
    return last


def _coming(forecast: Forecast, pool: str, capacity: _Capacity, capacities: Sequence[_Capacity]) -> Answer:
    alike = sum(other.stage == capacity.stage for other in capacities)
    (code, words), is_start = _STAGES[capacity.stage], capacity.stage in ("starting", "stopping")
    text = f"{counted(alike, 'VM')} {words}"
    if refusals := _refusals(forecast, pool):
        text = f"{refusals}, trying {capacity.cloud}: {text}"
    measured = (forecast.view.start_s if is_start else forecast.view.boot_s).get(pool, {})
    usual = measured.get(capacity.machine, max(measured.values(), default=None))
    if usual is None:
        return Answer(code, f"{text}; no {'start' if is_start else 'boot'} of this pool has been timed yet")
    if capacity.stage == "stopping" and not capacity.age_s:
        return Answer(code, f"{text}, which then takes about {_about(usual)}")
    eta_s = round(max(usual - capacity.age_s, min(usual, SOON_S)))
    if capacity.age_s > 1.5 * usual + SOON_S:
        return Answer(code, f"{text}, for {_about(capacity.age_s)} now, where {_about(usual)} is usual")
    return Answer(code, f"{text}, ready in about {_about(eta_s)}", eta_s)


def _blocked(forecast: Forecast, pool: str, queue: str, image: str, decided: Plan, *, is_child: bool) -> Answer:
    # Under a spent budget, the children of running tasks have an entry of their own, ahead of the others'.
    entries = decided.waiting if is_child else reversed(decided.waiting)
    waiting = next((entry for entry in entries if (entry.queue, entry.image) == (queue, image)), None)
    if not waiting:
        return Answer("no-room", "the pool's VMs have no room for it yet")
    if deadlock := next((one for one in forecast.deadlocks if queue in one.shut), None):
        return Answer("deadlock", deadlock.text)
    if waiting.code == "no-offer" and (refusals := _refusals(forecast, pool)):
        of_machines = (one for one in forecast.obstacles if one.pool == pool and not one.image)
        others = [one.why for one in of_machines if one.kind not in _REFUSALS]
        others += _too_dear(forecast, pool)
        return Answer("no-capacity", "; ".join([refusals, "the launch is being retried", *dict.fromkeys(others)]))
    spent = waiting.code == "budget" and BudgetTracker(forecast.view.config, forecast.snapshot).closing(pool)
    if spent and spent.lets_children_start and not is_child:
        until = "its price is known" if spent.uncounted else "it is renewed or raised"
        return Answer("budget", f"{waiting.reason}; only the steps and peers of running tasks start until {until}")
    if waiting.code == "at-max":
        rises = _next_rise(forecast, pool)
        return Answer(waiting.code, waiting.reason + f"; that {rises}" * bool(rises), rises=rises)
    return Answer(waiting.code, waiting.reason + " until `autoscaler resume`" * (waiting.code == "paused"))


def _too_dear(forecast: Forecast, pool: str) -> Iterator[str]:
    budgets = BudgetTracker(forecast.view.config, forecast.snapshot)
    for machine in forecast.view.catalog.machines(pool).values():
        if why := budgets.obstacle(pool, machine):
            yield f"{machine.type} on {machine.cloud}: {why}"


def _next_rise(forecast: Forecast, name: str) -> str:
    """Say when a schedule next raises the pool's `max`, if one does."""
    pool, zone = forecast.view.config.pools[name], forecast.view.config.timezone
    present, moment = limited(name, pool, forecast.snapshot).max, forecast.snapshot.server_now
    for _ in range(WINDOWS_AHEAD if pool.highest_max > present else 0):
        window, until = open_window(pool, moment, zone)
        most = pool.max if not window or window.max is None else window.max
        if most > present:
            return f"rises to {most} at {datetime.fromtimestamp(moment, ZoneInfo(zone)):%a %b %d %H:%M %Z}"
        if (moment := until) == math.inf:
            break
    return ""


def _refusals(forecast: Forecast, pool: str) -> str:
    machines = forecast.view.catalog.machines(pool)
    phrases = []
    for kind, words in _REFUSALS.items():
        met = [one for one in forecast.obstacles if one.pool == pool and one.kind == kind and one.machine in machines]
        if met:
            places = dict.fromkeys(one.placement or machines[one.machine].cloud for one in met)
            since = min(one.since or forecast.snapshot.server_now for one in met)
            form = "%H:%M" if forecast.snapshot.server_now - since < 12 * 3600 else "%b %d %H:%M"
            phrases.append(f"{words} in {', '.join(places)} since {time.strftime(form, time.localtime(since))}")
    return " and ".join(phrases)


def _about(seconds: float) -> str:
    if seconds < 115:
        return f"{round(seconds) if seconds < 20 else 5 * round(seconds / 5)} s"
    return f"{round(seconds / 60)} min"


def ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
