"""Back-off after failures, so that the next choice gets its turn and a broken machine burns no money."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from autoscaler.model.catalog import MachineId, Offer
from autoscaler.provider import NoCapacity, QuotaExceeded

SHORTAGES = (NoCapacity.kind, QuotaExceeded.kind)
FIRST_BACKOFF_S = 30
FAILED_STARTS = 3
"""After this many failed starts in a row, a machine's idle VMs are deleted, since each start only delays a launch."""
SCARCE_FOR_S = 1800
"""A refusal is remembered for this long after its back-off has ended."""
UNBOOTABLE_FOR_S = 3600
"""A failed boot is remembered for this long after its back-off. A pool that needs the machine has retried by then."""


@dataclass(frozen=True)
class BackoffPeriod:
    """One back-off. The next one after it is twice as long."""

    until: float
    seconds: float
    why: str
    settings: str = ""
    """After a failed boot, this is the settings tag that failed."""
    unfit: bool = False
    """The machine's VMs boot but can run nothing, so only a task that runs clears the back-off."""


@dataclass(frozen=True)
class Backoff:
    """Every back-off of the fleet. A refusal is about one zone, and a failed boot is about a machine in any zone."""

    refusals: Mapping[Offer, BackoffPeriod] = field(default_factory=dict)
    refused_since: Mapping[Offer, tuple[str, float]] = field(default_factory=dict)
    """The kind of each offer's last refusal, and since when it has been refused for that."""
    reclaiming: frozenset[Offer] = frozenset()
    """The offers that accept launches and then take the VMs back. Only a finished boot clears their refusal."""
    failed_boots: Mapping[MachineId, BackoffPeriod] = field(default_factory=dict)
    failed_images: Mapping[tuple[str, str], BackoffPeriod] = field(default_factory=dict)
    """By pool and image, the failed boots of pods in a task's image. They say nothing about the machine."""
    scarce_until: Mapping[MachineId, float] = field(default_factory=dict)
    slow_until: Mapping[tuple[str, str, str], float] = field(default_factory=dict)
    """By pool, cloud and placement, until when the placement is tried last for slow or short-lived VMs."""
    unkept_until: Mapping[MachineId, float] = field(default_factory=dict)
    """Until when a machine is not launched for `min_stopped`, because one of its VMs could not be stopped."""
    failed_starts: Mapping[MachineId, tuple[int, float]] = field(default_factory=dict)
    """How many of a machine's started VMs in a row have failed to boot, and until when that counts."""
    unanswered_starts: Mapping[str, float] = field(default_factory=dict)
    """By cloud, when a start last got no answer."""
    batch_limits: Mapping[MachineId, tuple[int, float]] = field(default_factory=dict)
    """After a refusal for quota, how many VMs the machine's next launch may ask for, and until when that holds."""

    def why_in_backoff(self, offer: Offer, now: float) -> str | None:
        periods = (self.refusals.get(offer), self.failed_boots.get((offer.pool, offer.machine)))
        return next((period.why for period in periods if period and now < period.until), None)

    def last_refusal(self, offer: Offer) -> str | None:
        """Return why the offer was last refused, however long ago, unless a launch has succeeded there since."""
        return self.refusals[offer].why if offer in self.refusals else None

    def refused(self, now: float) -> set[Offer]:
        return {offer for offer, period in self.refusals.items() if now < period.until + SCARCE_FOR_S}

    def over_quota(self, now: float) -> set[Offer]:
        return {offer for offer in self.refused(now) if self.refused_since[offer][0] == QuotaExceeded.kind}

    def short_of_room(self, now: float) -> set[Offer]:
        refused = (offer for offer, period in self.refusals.items() if now < period.until)
        return {offer for offer in refused if self.refused_since[offer][0] in SHORTAGES}

    def failing_images(self, now: float) -> dict[tuple[str, str], str | None]:
        recent = ((key, period) for key, period in self.failed_images.items() if now < period.until + UNBOOTABLE_FOR_S)
        return {key: period.why if now < period.until else None for key, period in recent}

    def unbootable(self, now: float) -> set[MachineId]:
        return {key for key, period in self.failed_boots.items() if now < period.until + UNBOOTABLE_FOR_S}

    def on_trial(self) -> set[MachineId]:
        """Return the machines that have failed to boot more than once, since one failure may be bad luck."""
        return {key for key, period in self.failed_boots.items() if period.seconds > FIRST_BACKOFF_S}

    def scarce(self, now: float) -> set[MachineId]:
        return {key for key, until in self.scarce_until.items() if now < until}

    def unkept(self, now: float) -> set[MachineId]:
        return {key for key, until in self.unkept_until.items() if now < until}

    def unstartable(self, now: float) -> set[MachineId]:
        return {key for key, (count, until) in self.failed_starts.items() if count >= FAILED_STARTS and now < until}

    def largest_batches(self, now: float) -> dict[MachineId, int]:
        return {key: count for key, (count, until) in self.batch_limits.items() if now < until}

    def slow_placements(self, now: float) -> set[tuple[str, str, str]]:
        return {key for key, until in self.slow_until.items() if now < until}
