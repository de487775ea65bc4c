"""Takes over from the last controller. Nothing is launched until it is sure that every one of its VMs is known."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autoscaler.clearml.messages import Heartbeat, Recount
from autoscaler.controller.leadership.lease import HEARTBEAT_EVERY_S
from autoscaler.controller.state.fleet import FleetState
from autoscaler.controller.state.listings import NEW_VM_LAGS
from autoscaler.model.clouds import wrong_account
from autoscaler.model.launches import Intent
from autoscaler.model.view import FleetView
from autoscaler.provider import Provider, ProviderError
from autoscaler.text.plurals import counted

FIRST_LISTING_WAIT_S = 10

Providers = Mapping[str, Provider[Any, Any]]


class CloudMoved(Exception):
    """A cloud that has VMs now points to another region or account, where every VM would seem to be gone."""


def check_not_moved(last: Heartbeat | None, providers: Providers, configured: Iterable[str]) -> None:
    """This may call the clouds. One that has left the config may be in any account, since it is only being emptied."""
    if last:
        _check_scopes(last.scopes, last.expected or last.clouds, providers)
        _check_accounts(last.accounts, last.expected or last.clouds, {name: providers[name] for name in configured})


class Takeover:
    """Compares the last controller's heartbeat with the state database, and waits for listings where they differ."""

    def __init__(self, fleet: FleetState, providers: Providers) -> None:
        self._fleet = fleet
        self._providers = providers
        self.has_begun = False
        self._expected: Mapping[str, int] | None = None
        """The most VMs that the last controller can have had in each cloud, if it has said."""
        self._expected_from: dict[str, float] = {}
        """By cloud, from when a listing that shows all the expected VMs is enough."""

    def begin(self, last: Heartbeat | None, server_now: float) -> None:
        """Call this after the first read of the fleet record, before this controller has written to it."""
        fleet, now, self.has_begun = self._fleet, self._fleet.clock(), True
        if last:
            for name in last.accounts.keys() & fleet.clouds.statuses.keys():
                fleet.clouds.note_account(name, last.accounts[name])
            fleet.inherit_measurements(last)
        self._expected = last.expected if last else None
        # The heartbeat may be from a backup, and lack the last launches, even if its controller had signed off.
        self._expected_from = {name: now + one.listing_lag for name, one in self._providers.items()}
        counted_from = self._counted_from(last, server_now) if last and last.store != fleet.store.id else {}
        fleet.publish(
            counted_from=counted_from,
            former_pool_clouds=last.pool_clouds if last else {},
            first_listings_until=now + FIRST_LISTING_WAIT_S,
        )
        if last and (last.seeking_stranded or counted_from):
            fleet.requeues.seek_stranded()
        in_use = {vm.cloud for vm in fleet.vms.living()} | {intent.cloud for intent in fleet.launches.all()}
        in_use |= {name for name, vms in (last.clouds if last else {}).items() if vms}
        fleet.launches.review_inherited(fleet.clouds.statuses, abandon_all=bool(counted_from))
        self._report_dropped(in_use)

    def check_counts(self) -> None:
        """Stop waiting for the clouds whose listings can no longer miss a VM."""
        if waiting := self._fleet.published.counted_from:
            view = self._fleet.view()
            left = {cloud: at for cloud, at in waiting.items() if not self._is_counted(view, cloud, at)}
            self._fleet.publish(counted_from=left)

    def check_scopes(self, providers: Providers) -> None:
        """Raise `CloudMoved` if a new config points a cloud that has VMs elsewhere."""
        if self.has_begun:
            _check_scopes(self._scopes(), self._most_vms(self._fleet.view()), providers)

    def check_accounts(self, providers: Providers) -> None:
        """Raise `CloudMoved` if a new config's credentials reach another account. This calls the clouds."""
        if self.has_begun:
            view = self._fleet.view()
            _check_accounts(_accounts(view), self._most_vms(view), providers)

    def reconfigure(self, providers: Providers, clouds_before: Collection[str]) -> None:
        """Call this once the fleet has its new config."""
        self._providers = providers
        if self.has_begun:
            self._fleet.launches.review_after_reload()
            self._report_dropped({vm.cloud for vm in self._fleet.vms.living() if vm.cloud in clouds_before})

    def recount(self) -> Recount | None:
        """Return what is left of the wait for listings, so that a restart does not begin it anew."""
        fleet = self._fleet
        left_s = {name: max(0, at - fleet.clock()) for name, at in fleet.published.counted_from.items()}
        return Recount(store=fleet.store.id, left_s=left_s) if left_s else None

    def heartbeat_fields(self, view: FleetView, about_to_launch: Collection[Intent]) -> dict[str, object]:
        """Return what the next controller's takeover needs."""
        is_counting = bool(view.counted_from)
        return {
            # If the database were named too soon, a crash and a restart would skip the wait.
            "store": None if is_counting else self._fleet.store.id,
            "pool_clouds": _clouds_by_pool(view, about_to_launch),
            "clouds": _known_vms(view),
            "expected": None if is_counting and self._expected is None else self._most_vms(view, about_to_launch),
            "scopes": self._scopes(),
            "accounts": _accounts(view),
        }

    def _counted_from(self, last: Heartbeat, server_now: float) -> dict[str, float]:
        now = self._fleet.clock()
        if last.recount and last.recount.store == self._fleet.store.id:
            return {name: now + last.recount.left_s[name] for name in self._providers if name in last.recount.left_s}
        last_launch_by = now - max(0, server_now - last.at) + HEARTBEAT_EVERY_S
        lags = {name: provider.listing_lag for name, provider in self._providers.items()}
        return {
            name: last_launch_by + lag if last.expected is None and lag else now + NEW_VM_LAGS * lag
            for name, lag in lags.items()
        }

    def _is_counted(self, view: FleetView, cloud: str, counted_from: float) -> bool:
        if view.is_out_of_reach(cloud):
            return True
        if (answered_at := view.clouds[cloud].answered_at) is None:
            return False
        found = sum(vm.cloud == cloud and vm.instance_state is not None and not vm.probe for vm in view.living)
        has_all = self._expected is not None and found >= self._expected.get(cloud, 0)
        is_complete = (listed_at := view.clouds[cloud].listed_at) is not None and listed_at >= counted_from
        return is_complete or (has_all and answered_at >= self._expected_from[cloud])

    def _scopes(self) -> dict[str, str]:
        return {name: provider.scope for name, provider in self._providers.items()}

    def _most_vms(self, view: FleetView, about_to_launch: Iterable[Intent] = ()) -> dict[str, int]:
        most = _known_vms(view)
        for intent in (*view.intents, *about_to_launch):
            most[intent.cloud] += intent.missing
        for name in view.counted_from if self._expected else ():
            most[name] = max(most.get(name, 0), (self._expected or {}).get(name, 0))
        return most

    def _report_dropped(self, in_use: set[str]) -> None:
        fleet = self._fleet
        for cloud in sorted(in_use - fleet.config.clouds.keys()):
            fate = (
                "they are drained and removed"
                if cloud in fleet.clouds.statuses
                else "they are drained and told to power off, but cannot be removed until you put it back"
            )
            message = f"cloud {cloud} had VMs and has left the config: {fate}"
            fleet.events.emit("cloud-dropped", message, cloud=cloud, warn=True)


def _known_vms(view: FleetView) -> dict[str, int]:
    return dict.fromkeys(view.clouds, 0) | Counter([vm.cloud for vm in view.living])


def _accounts(view: FleetView) -> dict[str, str]:
    return {name: status.account for name, status in view.clouds.items() if status.account}


def _clouds_by_pool(view: FleetView, about_to_launch: Iterable[Intent]) -> dict[str, tuple[str, ...]]:
    clouds: dict[str, set[str]] = defaultdict(set, view.uncounted_by_pool)
    launches = {(intent.offer.pool, intent.cloud) for intent in (*view.intents, *about_to_launch)}
    for pool, cloud in launches | {(vm.pool, vm.cloud) for vm in view.living}:
        clouds[view.pools.present_name(pool)].add(cloud)
    return {pool: tuple(sorted(clouds[pool])) for pool in sorted(clouds) if clouds[pool]}


def _check_scopes(scopes: Mapping[str, str], vms: Mapping[str, int], providers: Providers) -> None:
    for cloud, before in scopes.items():
        if vms.get(cloud) and cloud in providers and (scope := providers[cloud].scope) != before:
            raise CloudMoved(
                f"cloud {cloud} has {counted(vms[cloud], 'VM')} in {before}, but the config says {scope}. "
                "Change it back, and add the new place as another cloud; or run `autoscaler down` before you move."
            )


def _check_accounts(accounts: Mapping[str, str], vms: Mapping[str, int], providers: Providers) -> None:
    for cloud, before in accounts.items():
        with contextlib.suppress(ProviderError):
            if vms.get(cloud) and cloud in providers and (account := providers[cloud].account()) not in (None, before):
                raise CloudMoved(wrong_account(cloud, vms[cloud], before, account))
