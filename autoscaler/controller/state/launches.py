"""The life of a launch intent, from the plan to the cloud's final answer."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from autoscaler.controller.state.backoff import BackoffTable
from autoscaler.controller.state.context import Context
from autoscaler.controller.state.events import EventLog
from autoscaler.controller.state.intent_table import IntentTable
from autoscaler.controller.state.listings import NEW_VM_LAGS, Listing, Listings
from autoscaler.controller.state.vm_table import VmTable
from autoscaler.controller.tags import IMAGE_TAG
from autoscaler.model.catalog import Offer
from autoscaler.model.launches import REPLAY_FOR_S, Intent
from autoscaler.model.states import Reason, VmState
from autoscaler.model.vm import Admission
from autoscaler.provider import (
    AuthFailed,
    Instance,
    InvalidRequest,
    NoCapacity,
    Pending,
    ProviderError,
    QuotaExceeded,
    Throttled,
)

LONGEST_REPLAY_PAUSE_S = 60
_Refusal = NoCapacity | QuotaExceeded | AuthFailed | InvalidRequest


class Launches:
    """Records what happens to intents. Only an intent's own cloud worker settles it, so the key stays valid."""

    def __init__(
        self,
        context: Context,
        intents: IntentTable,
        vms: VmTable,
        listings: Listings,
        backoff: BackoffTable,
        events: EventLog,
    ) -> None:
        self._context = context
        self._lock = context.lock
        self._intents = intents
        self._vms = vms
        self._listings = listings
        self._backoff = backoff
        self._events = events

    def all(self) -> list[Intent]:
        with self._lock:
            return list(self._intents.by_key.values())

    def exist(self) -> bool:
        return bool(self._intents.by_key)

    def on(self, cloud: str) -> list[Intent]:
        with self._lock:
            return [intent for intent in self._intents.by_key.values() if intent.cloud == cloud]

    def get(self, key: str) -> Intent | None:
        with self._lock:
            return self._intents.by_key.get(key)

    def add(self, intents: Iterable[tuple[Intent, str]]) -> None:
        """Hand new intents, each with its reason, to their clouds' workers."""
        with self._lock:
            for intent, reason in intents:
                self._intents.add(intent)
                message = f"{intent.count} x {intent.machine['type']}: {reason}"
                self._events.emit("launch", message, pool=intent.offer.pool, cloud=intent.cloud)

    def note_held_back(self, key: str) -> Intent:
        """The intent waits for ClearML or the database, so no cloud owes it an answer and it is not overdue."""
        return self._set(key, answered_at=self._context.clock())

    def note_stored(self, intent: Intent) -> None:
        self._set(intent.key, resolved=intent.resolved, user_data=intent.user_data, user_data_for=None)

    def retry_in(self, key: str, seconds: float) -> None:
        self._set(key, retry_at=self._context.clock() + seconds)

    def note_pending(self, key: str, answer: Pending) -> None:
        now = self._context.clock()
        times = {"attempted_at": now, "answered_at": now} if answer.sent else {}
        self._set(key, pending=answer.sent, failures=0, retry_at=now + answer.ask_again_in, **times)
        with self._lock:
            # A pod's boot begins once it has a node. A timeout before that would end it with no back-off.
            for vm in self._vms.find((key, vm_id) for vm_id in self._intents.by_key[key].found):
                if vm.is_pod and not vm.report:
                    self._vms.update(vm, watched_since=now)

    def note_launched(self, key: str, instances: Sequence[Instance]) -> bool:
        """Settle an intent with its VMs. Return whether the cloud had listed others that it could not start."""
        with self._lock:
            intent = self._intents.by_key[key]
            has_unborn = self._end_unborn(intent, {instance.id for instance in instances})
            for instance in instances:
                # The answer to a create call need not carry the tags.
                self._listings.note_launched(intent.cloud, replace(instance, tags=intent.tags))
            self._backoff.after_launch(intent.offer)
            self._events.clear_fault(_subject(intent))
            self._intents.settle(key, "launched")
            return has_unborn

    def note_refused(self, key: str, error: _Refusal) -> bool:
        """Give up an intent, and back off or ask for fewer.

        Return whether the cloud had listed VMs that it could not start.
        """
        needs_a_person = isinstance(error, AuthFailed | InvalidRequest)
        with self._lock:
            intent = self._intents.by_key[key]
            now, is_over_quota = self._context.clock(), isinstance(error, QuotaExceeded)
            if is_over_quota:
                self._backoff.after_quota(intent.offer, intent.count, now)
            if is_over_quota and intent.count > 1:
                message = f"{intent.count} x {intent.machine['type']} do not fit, so fewer are asked for: {error}"
                self._events.emit("launch-reduced", message, pool=intent.offer.pool, cloud=intent.cloud)
            elif isinstance(error, InvalidRequest) and intent.tags.get(IMAGE_TAG) == "task":
                # An admission policy may refuse a task's image, which must not hold up the tasks of other images.
                self._report_failure(intent, error)
                why = f"its pod was refused: {error}"
                self._backoff.after_image_failure((intent.offer.pool, intent.machine["image"]), why, intent.created_at)
            else:
                if not needs_a_person or self._events.open_fault(_subject(intent), error.kind):
                    self._report_failure(intent, error)
                self._backoff.after_refusal(intent.offer, str(error), now, long=needs_a_person, kind=error.kind)
                if intent.pending and intent.cloud in self._context.catalog.pod_clouds:
                    self._backoff.after_wait_for_node(intent.offer, now)
            has_unborn = not intent.unclear and self._end_unborn(intent, set())
            # A refused replay says nothing sure about the call before it. Nor do credentials that fail mid-launch.
            in_doubt = intent.unclear or (intent.pending and isinstance(error, AuthFailed))
            self._give_up(intent, error.kind, may_have_launched=in_doubt)
            return has_unborn

    def note_no_answer(self, key: str, error: ProviderError) -> None:
        """The call was throttled or its outcome is unclear, so the intent is replayed after a pause."""
        with self._lock:
            intent, now = self._intents.by_key[key], self._context.clock()
            if not intent.failures:
                self._report_failure(intent, error)
            if intent.resolved is not None:
                may_have_launched = not intent.pending and not isinstance(error, Throttled)
                self._set(key, attempted_at=now, unclear=intent.unclear or may_have_launched)
            failures = intent.failures + 1
            self._set(key, failures=failures, retry_at=now + min(2**failures, LONGEST_REPLAY_PAUSE_S))

    def withdraw(self, key: str, *, zone_is_down: bool) -> None:
        """Give up an intent that is no longer needed, or that is too old to be replayed."""
        with self._lock:
            intent, now = self._intents.by_key[key], self._context.clock()
            if intent.is_overdue(now):
                # An unclear launch outlasts a back-off, so trying zone after zone would never reach the next machine.
                offer, placements = intent.offer, self._context.catalog.placements
                others = placements.get((offer.pool, offer.machine), ()) if intent.unclear and not zone_is_down else ()
                for placement in dict.fromkeys([offer.placement, *others]):
                    unanswered = replace(offer, placement=placement)
                    self._backoff.after_refusal(unanswered, "a launch got no answer in time", now, long=True)
            may_have_launched = intent.unclear or intent.pending or bool(intent.found)
            self._give_up(intent, "withdrawn", may_have_launched=may_have_launched)

    def forget_pending(self, cloud: str) -> None:
        """The cloud has a new provider, which cannot know what the old one was waiting for. It is like a restart."""
        with self._lock:
            for intent in self.on(cloud):
                if intent.pending:
                    self._set(intent.key, pending=False, unclear=True)

    def review_inherited(self, clouds: Collection[str], *, abandon_all: bool) -> None:
        """Give up the stored intents that may no longer fit: another controller may have used the room since."""
        with self._lock:
            for intent in self.all():
                if intent.cloud not in clouds:
                    self._intents.settle(intent.key, "abandoned")
                elif abandon_all or not self._is_within_limits(intent.offer):
                    self._set(intent.key, abandoned=True)

    def review_after_reload(self) -> None:
        with self._lock:
            for intent in self.all():
                # A launch that the cloud is working on cannot be called back.
                if not (intent.pending or self._is_within_limits(intent.offer)):
                    self._set(intent.key, abandoned=True)

    def settle_abandoned(self, listing: Listing) -> None:
        """Settle the abandoned intents whose VMs, if there are any, this listing must have shown."""
        with self._lock:
            for intent in self.on(listing.cloud):
                is_covered = intent.offer.placement not in listing.unread
                if intent.abandoned and is_covered and listing.began_at >= self._listed_by(intent, listing.lag):
                    self._intents.settle(intent.key, "launched" if intent.found else "abandoned")

    def _listed_by(self, intent: Intent, lag: float) -> float:
        """A launch of which no VM is known has as long to be listed as it would have with no state database."""
        if intent.found or self._context.probe:
            return intent.attempted_at + lag
        # A restart counts as an attempt, though none is made after `REPLAY_FOR_S`.
        sent_by = min(intent.attempted_at, intent.created_at + REPLAY_FOR_S)
        return max(intent.attempted_at + lag, sent_by + NEW_VM_LAGS * lag)

    def _end_unborn(self, intent: Intent, born: set[str]) -> bool:
        """A cloud lists a VM while it still looks for a host for it, and may then find none."""
        ended = False
        for vm in self._vms.find((intent.key, vm_id) for vm_id in sorted(intent.found - born)):
            if vm.admission is Admission.NO and not vm.report:
                vm = self._vms.update(vm, unborn=True)
                if vm.state is VmState.BOOTING:
                    self._vms.move(vm, VmState.TERMINATING, Reason.LAUNCH_FAILED, "the cloud could not start it")
                    ended = True
        return ended

    def _give_up(self, intent: Intent, outcome: str, *, may_have_launched: bool) -> None:
        if may_have_launched:
            self._set(intent.key, abandoned=True)
        else:
            self._intents.settle(intent.key, outcome)

    def _is_within_limits(self, offer: Offer) -> bool:
        context = self._context
        if not (machine := context.catalog.machine(offer)):
            return False
        counts = Counter(vm.machine for vm in self._vms.living() if context.pools.name_of(vm) == offer.pool)
        for intent in self._intents.by_key.values():
            if intent.offer.pool == offer.pool:
                counts[intent.offer.machine] += intent.count - len(intent.found)
        fits_machine = machine.max is None or counts[offer.machine] <= machine.max
        return fits_machine and counts.total() <= context.config.pools[offer.pool].highest_max

    def _report_failure(self, intent: Intent, error: ProviderError) -> None:
        message = " in ".join(filter(None, (intent.machine["type"], intent.offer.placement))) + f": {error}"
        self._events.emit(
            "launch-failed", message, pool=intent.offer.pool, cloud=intent.cloud, code=error.kind, warn=True
        )

    def _set(self, key: str, **changes: Any) -> Intent:
        with self._lock:
            return self._intents.update(key, **changes)


def _subject(intent: Intent) -> str:
    return f"launching {intent.machine['type']}{' (spot)' * intent.machine['spot']} on {intent.cloud}"
