"""All that is known about one VM, as an immutable value. Only `controller/state` makes changed copies that count.

The field names are the keys of a saved `status --json`, so they keep their spelling.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from autoscaler.clearml.boot_items import Fingerprint
from autoscaler.clearml.messages import Control, DrainOrder, NodeStatus, PauseOrder, Run
from autoscaler.clearml.report import ProbeReport
from autoscaler.model.probe_vms import split_pool
from autoscaler.model.states import KEPT, Reason, VmState
from autoscaler.provider import InstanceState
from autoscaler_node.launch_keys import starts_before

VmKey = tuple[str, str]
"""A VM's key is its launch key and its cloud's id, because a cloud can use an id again."""

QUIET_AFTER_S = 95
"""A VM is quiet once it has missed three heartbeats. The manual calls that silent."""
MISSED_BEAT_S = 35
STUCK_AFTER_S = 300


class Admission(StrEnum):
    """Whether a controller has allowed a VM to take tasks."""

    NO = "no"
    """The VM was certainly never admitted, so it holds no task."""
    UNKNOWN = "unknown"
    YES = "yes"


@dataclass(frozen=True, kw_only=True)
class Console:
    """What a VM's serial console shows."""

    cut_off: bool
    """The console's latest line on the subject says that the VM cannot reach ClearML."""
    findings: list[dict[str, Any]]
    tail: str
    text: str


@dataclass(frozen=True, kw_only=True)
class _Identity:
    """The names of a VM, which never change."""

    launch: str
    id: str
    pool: str


@dataclass(frozen=True, kw_only=True)
class _CloudFacts:
    """What the VM's cloud has said of it."""

    cloud: str
    created_at: float
    """When this run of the VM was launched or started."""
    first_created_at: float | None = None
    """When a VM that has been started again was first launched."""
    machine: str = ""
    """The machine's key in the `Catalog`."""
    type: str = ""
    spot: bool = False
    slots: int = 1
    zone: str | None = None
    subnet: str | None = None
    placement: str | None = None
    """Only the controller that launched the VM knows its placement."""
    image: str | None = None
    images: tuple[str, ...] = ()
    """A pod takes the tasks that name one of these images, where "" stands for none."""
    price_per_hour: float | None = None
    """The last known price, which outlasts the machine's entry in the config."""
    settings: str | None = None
    """The settings tag that the VM was launched with. A probe's VM has none."""
    deadline: float | None = None
    """When a probe's VM must end, on the server's clock."""
    instance_state: InstanceState | None = None
    """This is None until the cloud has listed the VM as ours. A mailbox alone is no reason to terminate an instance."""
    listed_running_at: float = -math.inf
    was_deallocated: bool = False
    """Before any deletion began, the last listing showed that only its disks were billed."""
    missing_since: float | None = None
    unlisted: bool = False
    """The VM has reported since its cloud stopped listing it."""
    reclaimed: bool | None = None
    """See `Instance.reclaimed`."""
    cloud_reason: str | None = None
    """See `Instance.reason`. It may quote what the VM has printed."""
    out_of_memory: bool = False
    unborn: bool = False
    """The cloud listed the VM, and then found no host for it."""
    console: Console | None = None
    console_read_at: float | None = None


@dataclass(frozen=True, kw_only=True)
class _NodeFacts:
    """What the VM has written in its mailbox."""

    mailbox: str | None = None
    mail_changed_at: float | None = None
    """This time is on the server's clock, so it is only for display."""
    report: NodeStatus | None = None
    reported_at: float = 0.0
    """This time is on the server's clock. The ages in the report count back from it."""
    report_in_doubt: bool = False
    """The report was already old when it was read, so it may come from a backup of the server."""
    older_report: NodeStatus | None = None
    """A status that came after `report` but looks older. It is from a backup, unless the VM continues from it."""
    inherited_runs: tuple[str, ...] = ()
    """The tasks that the last controller knew it to run. They count until the VM reports, as its mailbox may be old."""
    timings_seen: int = 0
    """The highest number among the timings in its reports."""
    delivered: Control | None = None
    """The control message that the mailbox holds."""
    probed: ProbeReport | None = None
    fingerprint: Fingerprint | None = None
    """This is None until it has been read, and empty for a VM that has none."""


@dataclass(frozen=True, kw_only=True)
class _Decisions:
    """What the controller has decided about the VM."""

    state: VmState = VmState.BOOTING
    reason: Reason = Reason.ADOPTED
    moved_at: float = 0.0
    """When `state` last changed."""
    admission: Admission = Admission.UNKNOWN
    judged: bool = False
    """The admission check is done with this VM."""
    too_slow: str | None = None
    """Why the admission check wants the VM replaced."""
    held_at: float | None = None
    """Since when the VM is kept for inspection after a failed boot."""
    drain: DrainOrder | None = None
    pause: PauseOrder | None = None
    drain_asked: bool = False
    """The user has asked for a drain."""
    spared: bool = False
    """The mass-silence breaker keeps the VM from being removed."""
    stopped_at: float | None = None
    """When a controller decided to stop the VM. A tag says so too, and so proves that this run has drained."""
    startable_from: float = 0.0
    """A stop call that got no answer may arrive until then, and would end the next run."""
    start_accepted_at: float = 0.0
    terminate_sent_at: float | None = None
    tasks_settled: bool = False
    taken_back: tuple[str, ...] = ()
    """The tasks that the VM has handed back and the controller has settled."""


@dataclass(frozen=True, kw_only=True)
class _Timers:
    """The starts of the VM's timeouts. They move forward over any time in which ClearML could not be read."""

    watched_since: float = 0.0
    heard_at: float = 0.0
    may_have_unread_report: bool = False
    """A restore or a late write may have erased its next report before that could be read."""
    idle_since: float = 0.0
    """When a slot last came free."""
    unneeded_since: float | None = None
    """Since when no task has waited for this booting VM."""
    claimed_at: float = 0.0
    """When the VM's probe was last known to be alive."""
    closed_at: float | None = None
    """Since when the mailbox has said that the VM takes no more tasks."""
    cut_off_at: float | None = None
    """When a console showed that the VM cannot reach ClearML."""


@dataclass(frozen=True, kw_only=True)
class Vm(_Timers, _Decisions, _NodeFacts, _CloudFacts, _Identity):
    """One VM. The state database keeps a few fields; the cloud and the mailbox supply the rest after a restart."""

    def replace(self, **changes: Any) -> "Vm":
        """Return a changed copy. `dataclasses.replace` takes twenty times as long, and every heartbeat makes one."""
        fields = self.__dict__ | changes
        assert len(fields) == len(self.__dict__), f"Vm lacks one of the fields {', '.join(changes)}"
        copy = object.__new__(Vm)
        object.__setattr__(copy, "__dict__", fields)
        return copy

    @property
    def key(self) -> VmKey:
        return self.launch, self.id

    @property
    def probe(self) -> str | None:
        """The id of the `autoscaler probe` that started the VM. A worker has none."""
        return split_pool(self.pool)[0]

    @property
    def confirmed(self) -> bool:
        """The cloud has described the VM as ours. A VM that somebody made from our boot script has a mailbox too."""
        return bool(self.type)

    @property
    def is_pod(self) -> bool:
        return bool(self.images)

    @property
    def task_image(self) -> str:
        """The image of a pod that was launched for tasks that name it, in place of its machine's."""
        return self.images[0] if self.images else ""

    @property
    def machine_text(self) -> str:
        return self.type + " (spot)" * self.spot + (f" in {self.zone}" if self.zone else "")

    @property
    def was_started(self) -> bool:
        """This run began with the start of a stopped VM, and not with a launch."""
        return starts_before(self.launch) > 0

    @property
    def born_at(self) -> float:
        return self.created_at if self.first_created_at is None else self.first_created_at

    @property
    def is_kept(self) -> bool:
        return self.state in KEPT

    @property
    def is_restartable(self) -> bool:
        """This run is over, and another may begin on the same instance. Its id then no longer names this run."""
        return self.stopped_at is not None or self.is_kept or bool(self.report and self.report.restartable)

    @property
    def costs_only_disks(self) -> bool:
        return self.stopped_at is not None and self.instance_state not in (InstanceState.PENDING, InstanceState.RUNNING)

    @property
    def used_slots(self) -> int:
        return sum(task.slots for task in self.report.tasks) if self.report else 0

    @property
    def runs(self) -> Mapping[str, Run]:
        """The runs in the last report, by task."""
        return (self.report and self.report.runs) or {}

    @property
    def live_runs(self) -> list[str]:
        """The tasks that the VM has started and has not yet seen end."""
        runs, tasks = self.runs, self.report.tasks if self.report else ()
        return [task.id for task in tasks if task.id in runs and runs[task.id].started]

    @property
    def known_idle(self) -> bool:
        """A VM reports a task before it starts it, so an idle report is reliable unless a later one was lost."""
        return bool(self.report and not self.report.tasks and self.mailbox and not self.report_in_doubt)

    @property
    def closing(self) -> bool:
        """The VM takes no more tasks once it has read its mailbox."""
        return bool((self.drain and self.drain.mode == "after_tasks") or (self.report and self.report.closing))

    @property
    def draining(self) -> bool:
        return self.closing or bool(self.drain and self.drain.number > (self.report.declined if self.report else 0))

    @property
    def has_drained(self) -> bool:
        return self.stopped_at is not None or (self.report is not None and self.report.phase == "drained")

    @property
    def may_have_left_tasks(self) -> bool:
        """This is true only once the cloud or the supervisor has said that the tasks' processes are dead."""
        if self.tasks_settled or self.admission is Admission.NO or self.is_restartable:
            return False
        if self.report and self.report.phase == "drained":
            # A run whose container could not be removed is dead only once the VM is gone.
            return self.report.preempted or bool(self.report.handed_back or (self.runs and self.state is VmState.GONE))
        return self.state is VmState.GONE

    @property
    def ran_out_of_memory(self) -> bool:
        """The cloud killed the VM for memory. The drain order in its mailbox says so too, and outlasts a restart."""
        return self.out_of_memory or bool(self.drain and self.drain.reason == Reason.OUT_OF_MEMORY)

    @property
    def stuck_text(self) -> str:
        """What to tell a user if the VM `is_stuck`."""
        sentences = [f"VM {self.id} is silent, and its cloud has not confirmed its end: {self.cloud_reason}."]
        if self.report and self.report.tasks:
            sentences.append("Its task is not requeued until then, so that it cannot run twice.")
        if self.is_pod:
            sentences.append("If the node is off for good, an operator can delete the node, which ends the pod.")
        return " ".join(sentences)

    def is_stuck(self, now: float) -> bool:
        """The VM is silent, and its cloud knows of a fault. Unlike a VM's, a pod's deletion waits for its node."""
        is_terminating = self.instance_state is InstanceState.TERMINATING
        may_run = self.instance_state is InstanceState.RUNNING or (is_terminating and self.is_pod)
        if not (self.cloud_reason and may_run) or self.state is VmState.GONE:
            return False
        # A VM that is still booting, or has failed to, is silent anyway.
        has_worked = self.admission is Admission.YES
        return self.is_quiet(now) and (has_worked or self.leaving_for(now) > STUCK_AFTER_S)

    def leaving_for(self, now: float) -> float:
        """Return the seconds for which the VM has been on its way out: 0 if a plan has only just decided so."""
        return now - self.moved_at if self.state in (VmState.DRAINING, VmState.TERMINATING) else 0

    def pause_ends_at(self) -> float:
        """Return until when the VM must take no task, on the server's clock."""
        report, pause = self.report, self.pause
        if not (report and pause and report.failures_in_a_row and report.outcomes) or pause.failures != report.failures:
            return float("-inf")
        return self.reported_at - report.outcomes[-1].ended_s + pause.seconds

    def pause_left(self, server_now: float) -> float:
        return max(0, self.pause_ends_at() - server_now)

    def is_quiet(self, now: float) -> bool:
        return now - self.heard_at > QUIET_AFTER_S

    def surely_silent_for(self, now: float) -> float:
        return now - self.heard_at - (MISSED_BEAT_S if self.may_have_unread_report else 0)

    def has_gone_quiet(self, read_at: float | None) -> bool:
        """`read_at` is when ClearML was last read. It is None during an outage, when silence means nothing."""
        return read_at is not None and (not self.report or self.is_quiet(read_at))
