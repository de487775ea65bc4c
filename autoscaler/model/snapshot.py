"""The planner's input."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from autoscaler.clearml.messages import Down, PoolNote, ProbeClaim
from autoscaler.config.models.limits import Schedule
from autoscaler.model.actions import BreakerState, Waiting
from autoscaler.model.admission import ProbeHistory
from autoscaler.model.budgets import Spent
from autoscaler.model.catalog import Catalog, MachineId, Offer
from autoscaler.model.launches import PendingLaunch
from autoscaler.model.vm import Vm


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """All that a plan depends on, apart from the config and the time."""

    catalog: Catalog = field(default_factory=Catalog)
    settings: Mapping[MachineId, str] = field(default_factory=dict)
    """The settings tag that a new VM of each machine would get."""
    server_now: float = 0.0

    # Demand

    demand: Mapping[str, int] = field(default_factory=dict)
    """The number of waiting tasks, by queue."""
    images: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each queue of a pool with pods, the images that its first waiting tasks name, in order."""
    waited: Mapping[str, float] = field(default_factory=dict)
    """By queue, the seconds for which its first task has been the first."""
    children: Mapping[str, int] = field(default_factory=dict)
    """By queue, the waiting tasks that a running task waits for. This is filled in only under a spent budget."""
    renamed_queues: Collection[str] = ()
    """The config's names of the queues that have another name on the server."""

    # Supply

    vms: Collection[Vm] = ()
    """The VMs that count against the pools."""
    pending: Collection[PendingLaunch] = ()
    pools_before: Mapping[str, PoolNote] = field(default_factory=dict)
    """See `KnownPools`."""
    probes: Mapping[str, ProbeClaim] = field(default_factory=dict)
    """The runs of `autoscaler probe` that are alive, by id."""
    boot_s: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    start_s: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    stop_s: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """How long a launch, a start and a stop have lately taken, by pool and machine key."""

    # Failures

    unkept: Collection[MachineId] = ()
    """The machines whose VMs recently had to be deleted where they should have been stopped."""
    unstartable: Collection[MachineId] = ()
    """The machines whose VMs are not stopped for now, because their starts keep failing."""
    not_starting: Collection[str] = ()
    """The clouds that have left a start unanswered. Each further start would lose another stopped VM."""
    in_backoff: Mapping[Offer, str] = field(default_factory=dict)
    """The offers that must not be launched now, with the reason."""
    refused: Collection[Offer] = ()
    """The offers whose last launch was recently refused."""
    over_quota: Collection[Offer] = ()
    """The offers that were recently refused for a quota."""
    short_of_room: Collection[Offer] = ()
    """The offers that are in back-off only for lack of capacity or quota."""
    failing_images: Mapping[tuple[str, str], str | None] = field(default_factory=dict)
    """By pool, the tasks' images in which a boot has failed. Each has the reason for as long as it is in back-off."""
    largest_batches: Mapping[MachineId, int] = field(default_factory=dict)
    """After a refusal for quota, how many VMs of a machine may be asked for until the cloud has answered again."""
    unbootable: Collection[MachineId] = ()
    """The machines whose last boot recently failed."""
    on_trial: Collection[MachineId] = ()
    """The machines that have failed to boot repeatedly. They get one VM at a time."""
    booted: Mapping[MachineId, tuple[str, float]] = field(default_factory=dict)
    """The settings tag and the time of each machine's last good boot under this controller."""
    replaced: Mapping[str, int] = field(default_factory=dict)
    """By pool, the number of VMs that were replaced within the hour for failing tasks."""

    # Clouds

    uncounted: Mapping[str, str] = field(default_factory=dict)
    """The clouds that may hold VMs that we do not know of, with the reason."""
    uncounted_by_pool: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The uncounted clouds on which each pool has had VMs."""
    awaited: Collection[str] = ()
    """The clouds whose first listing is under way. Less preferred machines wait for it too."""
    unlistable: Collection[str] = ()
    """The clouds whose listings have failed for so long that nothing is launched there."""
    unread_zones: Collection[tuple[str, str | None]] = ()
    """The zones, each with its cloud, that the last listing could not read."""
    dropped: Collection[str] = ()
    """The clouds that have left the config, once it is known that no other entry lists their VMs."""
    out_of_reach: Collection[str] = ()
    """The clouds that have left the config and cannot be called. Their VMs can only be drained."""

    # Limits

    down: Down | None = None
    paused: Collection[str] = ()
    end_idle: Collection[str] = ()
    """The pools whose idle VMs the user wants ended now, without waiting for `idle_timeout`."""
    windows: Mapping[str, Schedule] = field(default_factory=dict)
    """By pool, the schedule that holds now."""
    spent: Spent = field(default_factory=Spent)
    over_budget: Collection[MachineId] = ()
    """The machines whose budget for the day or the month was spent at the last plan."""

    # The admission check and the mass-silence breaker. A dry run leaves `all_vms` empty, and so skips both.

    all_vms: Collection[Vm] = ()
    """Every VM that the controller knows of, including doubtful and recently gone ones."""
    probe_history: ProbeHistory = field(default_factory=ProbeHistory)
    slow_placements: Collection[tuple[str, str, str]] = ()
    """The placements whose VMs were recently slow or short-lived, each with its pool and cloud."""
    scarce: Collection[MachineId] = ()
    """The machines that a cloud has recently refused in any zone."""
    can_store: bool = True
    breaker: BreakerState = field(default_factory=BreakerState)
    last_waiting: Sequence[Waiting] = ()
    """What the last plan left waiting."""
