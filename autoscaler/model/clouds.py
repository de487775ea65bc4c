"""What is known of each cloud's health."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from autoscaler.model.vm import Vm
from autoscaler.text.plurals import counted

LISTING_STALE_S = 90
OUT_OF_REACH_S = 900
UNREACHABLE_FOR_GOOD_S = 12 * 3600


@dataclass(frozen=True)
class CloudStatus:
    """How the last calls to one cloud went."""

    watched_since: float
    """When this controller started."""
    listed_at: float | None = None
    """When the last complete listing began."""
    answered_at: float | None = None
    """When the last listing began that was complete, or lacked only the `unread` placements."""
    unread: Mapping[str, str] = field(default_factory=dict)
    """See `PartlyListed`."""
    error: str | None = None
    """Why the last listing failed, if it did."""
    needs_a_person: bool = False
    """The listing's error will not go away by itself."""
    terminate_error: str | None = None
    account: str | None = None
    """The account that has the cloud's VMs."""
    moved: str | None = None
    """Why the cloud is not used, while its credentials reach another account."""
    doubt: str | None = None
    """See `Provider.doubt`."""

    def is_stale(self, now: float) -> bool:
        return self.answered_at is None or now - self.answered_at > LISTING_STALE_S


def is_out_of_reach(cloud: str, statuses: Mapping[str, CloudStatus], configured: Container[str], now: float) -> bool:
    """Return whether the cloud has left the config, and its settings, its credentials or its API are gone too."""
    status = statuses.get(cloud)
    if not status or cloud in configured or not status.error:
        return not status
    limit = OUT_OF_REACH_S if status.needs_a_person else UNREACHABLE_FOR_GOOD_S
    return now - (status.answered_at or status.watched_since) > limit


def never_listed(statuses: Mapping[str, CloudStatus]) -> list[str]:
    """Return the clouds whose first listing has neither arrived nor failed."""
    return [name for name, status in statuses.items() if status.listed_at is None and not status.error]


def wrong_account(cloud: str, vms: int, before: str, account: str | None) -> str:
    return (
        f"cloud {cloud} has {counted(vms, 'VM')} in account {before}, "
        f"but its credentials now reach account {account}. "
        "Change them back, and add the new account as another cloud; or run `autoscaler down` before you move."
    )


def why_unseen(statuses: Mapping[str, CloudStatus], living: Iterable[Vm]) -> dict[str, str]:
    """Return, by cloud, why some of its VMs cannot be seen there."""
    unlisted: dict[str, list[str]] = {}
    for vm in living:
        if vm.unlisted:
            unlisted.setdefault(vm.cloud, []).append(vm.id)
    return {
        cloud: f"{cloud} does not list {counted(len(ids), 'VM')} whose reports still arrive, such as {min(ids)}. "
        "Have its credentials moved to another account? Then change them back."
        for cloud, ids in unlisted.items()
    } | {name: status.moved for name, status in statuses.items() if status.moved}
