"""What can go wrong. Each fault says for how long it is an excuse for a task's wait."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from autoscaler.clearml.messages import DrainRequest
from autoscaler.controller.tags import LAUNCH_TAG
from autoscaler.provider import FLEET_TAG
from autoscaler.simulation.cloud import ZONES
from autoscaler.simulation.daemon import Daemon
from autoscaler.simulation.node import Node
from autoscaler.simulation.storm.scenario import changed, make_job
from autoscaler.simulation.ways import Way

if TYPE_CHECKING:
    from autoscaler.simulation.storm.run import Storm

TAKEOVER_S = 180
"""A successor watches the old heartbeat, and then looks for the old controller's VMs."""
RECOVERY_S = 60
BACK_OFF_S = 120
"""A machine that has failed rests for about this long, or for as long again as its cloud was out."""

Fault = Callable[["Storm"], object]
FAULTS: list[Fault] = []
CUES = ("launch", "booted", "queues.get_next_task", "drain", "drained", "ended", "tasks.dequeue", "tasks.enqueue")
WORST_MOMENTS: dict[Fault, tuple[str, ...]] = {}


def fault(weight: int, *worst_moments: str) -> Callable[[Fault], Fault]:
    def register(function: Fault) -> Fault:
        WORST_MOMENTS[function] = worst_moments or CUES
        FAULTS.extend([function] * weight)
        return function

    return register


def _span(storm: "Storm") -> int:
    return storm.rng.choice((3, 10, 30, 70, 150, 300))


def _spoil(storm: "Storm", ways: list[Way], seconds: float | None, how: str | None = None) -> str:
    how = how or storm.rng.choice(("cuts", "lossy", "lossy", "slow"))

    def add(number: int) -> None:
        for way in ways:
            setattr(way, how, getattr(way, how) + number)

    add(1)
    if seconds:
        storm.later(seconds, lambda: add(-1))
    return f"{how} for {seconds or 'ever'}"


# The controller and its machine


@fault(6)
def controller_crashes(storm: "Storm") -> object:
    host, rng = storm.rng.choice(storm.busy_hosts()), storm.rng
    away_s, moments = rng.choice((1, 1, 1, 10, 60, 400)), rng.randint(0, 16)
    storm.after_exit(host, away_s=away_s, lose_store=rng.random() < 0.35, elsewhere=rng.random() < 0.15)
    if host.process:
        host.process.life.moments_left = moments
    storm.referee.excuse_waits(away_s + TAKEOVER_S + RECOVERY_S)
    return f"after {moments} moments"


@fault(3, "launch", "launch", "drain", "tasks.dequeue")
def controllers_machine_is_replaced(storm: "Storm") -> None:
    storm.replace_machine()
    storm.referee.excuse_waits(TAKEOVER_S)


@fault(2)
def controller_freezes(storm: "Storm") -> object:
    process, seconds, timeline = storm.rng.choice(storm.busy_hosts()).process, _span(storm), storm.timeline

    def freeze() -> None:
        if process and storm.rng.random() < 0.3:
            process.life.on_answer, process.frozen_until = None, timeline.now + seconds
            timeline.run_until(process.frozen_until)

    if process:
        process.life.on_answer = freeze
    if storm.rng.random() < 0.5:
        storm.later(storm.rng.uniform(0, seconds), storm.start_another)
    storm.referee.excuse_waits(seconds + TAKEOVER_S)
    return seconds


@fault(1)
def second_controller_starts(storm: "Storm") -> None:
    storm.start_another()
    storm.referee.excuse_waits(TAKEOVER_S)


@fault(1)
def store_cannot_be_written(storm: "Storm") -> object:
    host, seconds = storm.rng.choice(storm.busy_hosts()), _span(storm)
    host.disk_faults += 1
    storm.later(seconds, lambda: setattr(host, "disk_faults", host.disk_faults - 1))
    storm.referee.excuse_waits(seconds + BACK_OFF_S)
    return seconds


@fault(2)
def clock_jumps(storm: "Storm") -> object:
    seconds = storm.rng.choice((-1, 1)) * storm.rng.choice((40, 600, 3600))
    owner = storm.rng.choice((storm.world.server, *storm.hosts))
    owner.skew += seconds  # type: ignore[attr-defined]
    return type(owner).__name__, seconds


@fault(3)
def config_changes(storm: "Storm") -> object:
    change, config = changed(storm.world.config, storm.rng)
    storm.restart_with(config)
    storm.referee.excuse_waits(TAKEOVER_S)
    return change


# ClearML


@fault(4)
def controllers_way_to_clearml_fails(storm: "Storm") -> object:
    seconds = _span(storm)
    if storm.rng.random() < 0.3:
        storm.later(storm.rng.uniform(0, seconds), storm.start_another)
    storm.referee.excuse_waits(seconds + TAKEOVER_S)
    return _spoil(storm, [storm.rng.choice(storm.busy_hosts()).to_server], seconds)


@fault(3, "queues.get_next_task")
def clearml_fails_for_all(storm: "Storm") -> object:
    seconds = _span(storm)
    storm.referee.excuse_waits(seconds + BACK_OFF_S)
    how = _spoil(storm, [host.to_server for host in storm.hosts], seconds, storm.rng.choice(("cuts", None)))
    for node in storm.world.nodes.values():
        _spoil(storm, [node.way], seconds + storm.rng.choice((0, 10, 40)), how.split()[0])
    return how


@fault(1)
def mailbox_is_deleted(storm: "Storm") -> object:
    node = storm.some_node()
    if node and node.mailbox_id:
        storm.board.delete(node.mailbox_id)
    return node


# The clouds


@fault(4, "launch", "tasks.enqueue", "drained")
def way_to_cloud_fails(storm: "Storm") -> object:
    cloud, seconds = storm.some_cloud(), _span(storm)
    storm.referee.excuse_waits(2 * seconds + RECOVERY_S)
    return cloud.name, _spoil(storm, [host.to_clouds[cloud.name] for host in storm.hosts], seconds)


@fault(6)
def cloud_misbehaves(storm: "Storm") -> object:
    cloud, seconds, zones = storm.some_cloud(), _span(storm), [f"full-{zone}" for zone in ZONES]
    hows = storm.rng.choice(
        (["throttled"], ["denied"], ["empty-lists"], ["stuck-terminates"], ["short"], zones[:1], zones)
    )
    if hows == ["empty-lists"]:
        if cloud.faults["empty-lists"]:
            return "nothing"
        # With no store, a listing that stays empty for longer is believed.
        seconds = min(seconds, 90)
    if hows[0] in ("throttled", "denied") or hows == zones:
        storm.referee.excuse_waits(2 * seconds + BACK_OFF_S)
    cloud.faults.update(hows)
    storm.later(seconds, lambda: cloud.faults.subtract(hows))
    return cloud.name, hows, seconds


@fault(1)
def stranger_appears(storm: "Storm") -> object:
    """Somebody has copied one of our VMs, with its boot script and some of its tags."""
    if not (node := storm.some_node()):
        return None
    cloud, tags = storm.world.clouds[node.box.cloud], dict(node.box.instance.tags)
    if storm.rng.random() < 0.5:
        tags[FLEET_TAG] = "other"
    else:
        del tags[LAUNCH_TAG]
    box = cloud.add(replace(node.box.instance, tags=tags), node.box.user_data)
    storm.referee.strangers.append(box)
    storm.world.add_node(box)
    return box.instance.id


# The VMs


@fault(5)
def vm_is_preempted(storm: "Storm") -> object:
    if node := storm.some_node():
        notice_s = storm.rng.choice((0, 0, 10, 120))
        if notice_s and node.supervisor:
            node.give_notice(notice_s)
        storm.later(notice_s, lambda: storm.world.clouds[node.box.cloud].end(node.box))
    return node


@fault(5)
def vms_way_to_clearml_fails(storm: "Storm") -> object:
    node = storm.some_node()
    return node, node and _spoil(storm, [node.way], _span(storm))


@fault(2, "queues.get_next_task")
def zone_is_out(storm: "Storm") -> object:
    """A VM is cut off past its limit, and its cloud cannot end it until after it is back."""
    if node := storm.some_node():
        faults, seconds = storm.world.clouds[node.box.cloud].faults, storm.rng.choice((150, 270))
        _spoil(storm, [node.way], seconds, "cuts")
        faults["stuck-terminates"] += 1
        storm.later(seconds + storm.rng.choice((5, 60)), lambda: faults.subtract(["stuck-terminates"]))
    return node


@fault(2)
def vm_is_cut_off_for_good(storm: "Storm") -> object:
    node = storm.some_node()
    return node, node and _spoil(storm, [node.way], None, "cuts")


@fault(1)
def all_vms_are_cut_off(storm: "Storm") -> object:
    storm.referee.excuse_waits(BACK_OFF_S)
    return _spoil(storm, [node.way for node in storm.world.nodes.values()], storm.rng.choice((150, 400, None)), "cuts")


@fault(3)
def supervisor_crashes(storm: "Storm") -> object:
    if node := storm.some_node():
        node.life.moments_left = storm.rng.randint(0, 20)
    return node


@fault(2)
def supervisor_hangs(storm: "Storm") -> object:
    if node := storm.some_node():
        node.hung = True
    return node


@fault(2)
def vm_cannot_take_tasks(storm: "Storm") -> object:
    if node := storm.some_node():
        node.link.blocked.add(storm.rng.choice(("queues.get_all", "queues.get_next_task")))
    return node


@fault(2)
def disk_fills(storm: "Storm") -> object:
    if node := storm.some_node():
        node.disk_full = True
        for execution in node.running:
            storm.later(storm.rng.uniform(0, 30), lambda one=execution: one.finish("failed"))  # type: ignore[misc]
            storm.referee.disk_victims[execution.task] = node
    return node


@fault(1)
def agent_dies(storm: "Storm") -> object:
    if (node := storm.some_node()) and node.running:
        storm.referee.may_fail.add(node.running[0].task)
        node.running[0].die()
    return node


@fault(2)
def next_boot_goes_wrong(storm: "Storm") -> None:
    def fail(node: Node) -> None:
        if storm.rng.random() < 0.5:
            storm.later(15, lambda: node.tell(state={"phase": "failed", "step": "init-script", "error": "exit 1"}))

    storm.bad_boots.append(fail)


# People


@fault(2)
def user_stops_a_task(storm: "Storm") -> object:
    world = storm.world
    tasks = [task for task in world.tasks.values() if world.server.task(task.id)["status"] in ("queued", "in_progress")]
    for task in storm.rng.sample(tasks, min(len(tasks), storm.rng.randint(1, 3))):
        storm.referee.may_fail.add(task)
        world.server.call("tasks.stop", task=task.id)
    return None


@fault(3, "drain", "drained")
def task_arrives(storm: "Storm") -> object:
    return storm.world.submit(make_job(storm.world.config, 0, storm.rng)).id


@fault(1)
def user_drains_a_pool(storm: "Storm") -> None:
    storm.board.ask_drain(DrainRequest(pool=storm.rng.choice(list(storm.world.config.pools))))


@fault(1)
def user_takes_the_fleet_down(storm: "Storm") -> object:
    seconds, force = _span(storm), storm.rng.random() < 0.3
    if force:
        storm.referee.forced_until = max(storm.referee.forced_until, storm.timeline.now + seconds + RECOVERY_S)
    storm.referee.excuse_waits(seconds + RECOVERY_S)
    storm.board.ask_down(force=force)
    storm.later(seconds, lambda: storm.board.withdraw("down"))
    return f"force={force} for {seconds}"


@fault(1)
def own_machine_joins(storm: "Storm") -> None:
    pool = storm.rng.choice(list(storm.world.config.pools.values()))
    if storm.world.server.call("queues.get_all", name=f"^{pool.queues[0].name}$")["queues"]:
        Daemon(storm.world, f"office:{storm.timeline.now}", pool.queues[0].name)
