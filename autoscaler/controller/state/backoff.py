"""Starts, lengthens and clears back-offs. `model.backoff` has the queries."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile

from autoscaler.controller.state.context import Context
from autoscaler.model.backoff import FIRST_BACKOFF_S, SCARCE_FOR_S, SHORTAGES, Backoff, BackoffPeriod
from autoscaler.model.catalog import MachineId, Offer
from autoscaler.model.vm import Vm
from autoscaler.provider import NoCapacity

FIRST_LONG_BACKOFF_S = 150
"""The first back-off is longer after a fault that only a person can mend."""
FIRST_AFTER_RECLAIM_S = 120
"""A boot takes long to be reclaimed, so a shorter back-off would end before the pool's other choices had been tried."""
LONGEST_AFTER_REFUSAL_S = 600
LONGEST_AFTER_BOOT_FAILURE_S = 1800
SLOW_ZONE_LAST_FOR_S = 3600
UNKEPT_FOR_S = 4 * 3600


class BackoffTable:
    """The writer of the fleet's `Backoff`. Its callers hold the lock."""

    def __init__(self, context: Context, stored: Mapping[MachineId, BackoffPeriod]) -> None:
        self._context = context
        now = context.clock()
        self.current = Backoff(
            failed_boots={
                # The clock may have been set back since, and other settings deserve a fresh start.
                key: replace(period, until=min(period.until, now + period.seconds))
                for key, period in stored.items()
                if period.settings == context.settings.get(key)
            }
        )

    def keep_only(self, is_unchanged: Callable[[MachineId], bool], is_same_cloud: Callable[[Offer], bool]) -> None:
        """After a reload, give changed machines a fresh start, and forget the refusals of changed clouds."""
        before = self.current
        self.current = replace(
            before,
            failed_boots={key: period for key, period in before.failed_boots.items() if is_unchanged(key)},
            failed_images={},
            unkept_until={},
            failed_starts={},
            refusals={
                offer: period
                for offer, period in before.refusals.items()
                if is_unchanged((offer.pool, offer.machine)) and is_same_cloud(offer)
            },
        )

    def after_refusal(self, offer: Offer, why: str, now: float, *, long: bool, kind: str = "unclear") -> None:
        known, _ = self.current.refused_since.get(offer, (kind, now))
        first = FIRST_LONG_BACKOFF_S if long else FIRST_BACKOFF_S
        # A shortage shows that the fault before it, with its longer back-off, has been mended.
        last = self.current.refusals.get(offer) if long or known in SHORTAGES else None
        self._refuse(offer, _doubled(last, why, now, first, LONGEST_AFTER_REFUSAL_S), kind, now)

    def after_quota(self, offer: Offer, count: int, now: float) -> None:
        """Halve the machine's next launch. A quota holds for a region, so this holds for all of its zones."""
        limit = max(1, count // 2), now + SCARCE_FOR_S
        limits = {**self.current.batch_limits, (offer.pool, offer.machine): limit}
        self.current = replace(self.current, batch_limits=limits)

    def after_wait_for_node(self, offer: Offer, now: float) -> None:
        """Renew the back-off of the full pod machines that the pool prefers to this one.

        A wait for a node outlasts their back-off, so they would take turns, and the next machine would not be tried.
        """
        before, catalog, renewed = self.current, self._context.catalog, {}
        scarce = before.scarce(now)
        for one in takewhile(lambda one: one != offer, catalog.offers):
            is_full = (one.pool, one.machine) in scarce and before.refused_since.get(one, ("", 0))[0] in SHORTAGES
            if is_full and one.pool == offer.pool and catalog.offers[one] in catalog.pod_clouds:
                last = before.refusals.get(one) or BackoffPeriod(now, FIRST_BACKOFF_S, "it has lately had no room")
                renewed[one] = replace(last, until=max(last.until, now + FIRST_BACKOFF_S))
        self.current = replace(before, refusals={**before.refusals, **renewed})

    def after_reclaim(self, offer: Offer) -> None:
        """The cloud has taken a VM back before its boot ended, which shows a shortage in its zone."""
        now, catalog = self._context.clock(), self._context.catalog
        has_others = any(other.pool == offer.pool and other != offer for other in catalog.offers)
        last = self.current.refusals[offer] if offer in self.current.refused(now) else None
        first, why = FIRST_AFTER_RECLAIM_S if has_others else FIRST_BACKOFF_S, "the cloud took back a booting VM"
        self._refuse(offer, _doubled(last, why, now, first, LONGEST_AFTER_REFUSAL_S), NoCapacity.kind, now)
        self.current = replace(self.current, reclaiming=self.current.reclaiming | {offer})

    def after_launch(self, offer: Offer) -> None:
        if offer in self.current.refusals and offer not in self.current.reclaiming:
            self._clear_refusal(offer)
        if (key := (offer.pool, offer.machine)) in self.current.batch_limits:
            others = {other: limit for other, limit in self.current.batch_limits.items() if other != key}
            self.current = replace(self.current, batch_limits=others)

    def after_boot_failure(self, vm: Vm, why: str, *, unfit: bool = False) -> None:
        if vm.task_image:
            self.after_image_failure((vm.pool, vm.task_image), why, vm.watched_since, unfit=unfit)
            return
        key, now = (vm.pool, vm.machine), self._context.clock()
        last = self.current.failed_boots.get(key)
        is_straggler = last and vm.watched_since < last.until - last.seconds
        # A batch of VMs that fail one after another counts once.
        if self._has_current_settings(vm) and not is_straggler:
            period = _doubled(last, why, now, FIRST_BACKOFF_S, LONGEST_AFTER_BOOT_FAILURE_S)
            unfit |= bool(last and last.unfit)
            period = replace(period, settings=self._context.settings.get(key, ""), unfit=unfit)
            self.current = replace(self.current, failed_boots={**self.current.failed_boots, key: period})

    def after_image_failure(self, key: tuple[str, str], why: str, launched_at: float, *, unfit: bool = False) -> None:
        now, last = self._context.clock(), self.current.failed_images.get(key)
        if not (last and launched_at < last.until - last.seconds):
            period = replace(_doubled(last, why, now, FIRST_BACKOFF_S, LONGEST_AFTER_BOOT_FAILURE_S), unfit=unfit)
            recent = {one: self.current.failed_images[one] for one in self.current.failing_images(now)}
            self.current = replace(self.current, failed_images=recent | {key: period})

    def after_pod_left(self, cloud: str) -> None:
        """A cluster's room is fixed, so the place of one of our pods is likely to be there for the next."""
        offers = self._context.catalog.offers
        for offer in self.current.short_of_room(self._context.clock()) - self.current.reclaiming:
            if offers.get(offer) == cloud:
                self._clear_refusal(offer)

    def after_boot(self, vm: Vm) -> None:
        period = self._failed_boot_of(vm)
        if period and not period.unfit:
            self._clear_failed_boots(vm)
        offer = self._context.catalog.offer_of(vm) if self.current.reclaiming else None
        period = self.current.refusals.get(offer) if offer in self.current.reclaiming else None
        # A VM from before the reclaim was only luckier than its peers.
        if offer and period and vm.created_at >= period.until - period.seconds:
            self._clear_refusal(offer)

    def after_task(self, vm: Vm) -> None:
        """The VM's agent has run a task. A VM from before the fault proves nothing about new ones."""
        period = self._failed_boot_of(vm)
        if period and period.unfit and vm.created_at >= period.until - period.seconds:
            self._clear_failed_boots(vm)

    def after_unkept(self, vm: Vm) -> None:
        """Otherwise `min_stopped` would launch one VM after another, and lose each."""
        until = {(vm.pool, vm.machine): self._context.clock() + UNKEPT_FOR_S}
        self.current = replace(self.current, unkept_until={**self.current.unkept_until, **until})

    def after_start(self, vm: Vm, *, has_booted: bool) -> None:
        key, starts = (vm.pool, vm.machine), self.current.failed_starts
        count = 0 if has_booted else starts.get(key, (0, 0))[0] + 1
        until = self._context.clock() + UNKEPT_FOR_S
        self.current = replace(self.current, failed_starts={**starts, key: (count, until)})

    def after_unanswered_start(self, cloud: str) -> None:
        starts = {**self.current.unanswered_starts, cloud: self._context.clock()}
        self.current = replace(self.current, unanswered_starts=starts)

    def try_last(self, placement: tuple[str, str, str]) -> None:
        until = self._context.clock() + SLOW_ZONE_LAST_FOR_S
        self.current = replace(self.current, slow_until={**self.current.slow_until, placement: until})

    def _refuse(self, offer: Offer, period: BackoffPeriod, kind: str, now: float) -> None:
        before = self.current
        known, since = before.refused_since.get(offer, (kind, now))
        continues = known == kind and offer in before.refused(now)
        self.current = replace(
            before,
            refusals={**before.refusals, offer: period},
            refused_since={**before.refused_since, offer: (kind, since if continues else now)},
            scarce_until={**before.scarce_until, (offer.pool, offer.machine): now + SCARCE_FOR_S},
        )

    def _clear_refusal(self, offer: Offer) -> None:
        others = {other: period for other, period in self.current.refusals.items() if other != offer}
        self.current = replace(self.current, refusals=others, reclaiming=self.current.reclaiming - {offer})

    def _failed_boot_of(self, vm: Vm) -> BackoffPeriod | None:
        if vm.task_image:
            return self.current.failed_images.get((vm.pool, vm.task_image))
        return self.current.failed_boots.get((vm.pool, vm.machine))

    def _clear_failed_boots(self, vm: Vm) -> None:
        if vm.task_image:
            rest = {key: one for key, one in self.current.failed_images.items() if key != (vm.pool, vm.task_image)}
            self.current = replace(self.current, failed_images=rest)
        elif self._has_current_settings(vm):
            others = {key: one for key, one in self.current.failed_boots.items() if key != (vm.pool, vm.machine)}
            self.current = replace(self.current, failed_boots=others)

    def _has_current_settings(self, vm: Vm) -> bool:
        return vm.settings in (None, self._context.settings.get((vm.pool, vm.machine)))


def _doubled(last: BackoffPeriod | None, why: str, now: float, first: float, longest: float) -> BackoffPeriod:
    if last and now < last.until:
        # A failure during a back-off belongs to the batch that began it.
        return last
    seconds = min(max(2 * last.seconds, first), longest) if last else first
    return BackoffPeriod(now + seconds, seconds, why)
