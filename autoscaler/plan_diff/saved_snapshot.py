"""Saves and restores the `snapshot` of `status --json`: the planner's input, in a form that serves any config."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, SecretStr

from autoscaler.clearml.messages import Down, PoolNote, ProbeClaim
from autoscaler.clearml.prices import FetchedPrice
from autoscaler.config import Config, ConfigError
from autoscaler.config.errors import Key
from autoscaler.config.parsing.variables import holds_secret
from autoscaler.model.budgets import Spent
from autoscaler.model.catalog import Catalog
from autoscaler.model.launches import PendingLaunch
from autoscaler.model.pools import KnownPools
from autoscaler.model.prices import price_keys
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.vm import Vm
from autoscaler.plan_diff import revision
from autoscaler.plan_diff.replacement import Tags, tags_of
from autoscaler.planning.limits import open_windows
from autoscaler.planning.settings_tag import FORM, PARTS, UNKNOWN, tags_without_secrets

VERSION = 2
WITH_SECRETS = 1
"""In this version the tags are the controller's own, so a guess of a secret can be checked against them."""
OUTDATED = "outdated"
"""This stands in for a VM's digest that fits no machine of the config."""


class SavedMachine(BaseModel):
    """One machine's settings tags and back-off."""

    pool: str
    key: str
    settings: str
    """See `tags_without_secrets`."""
    as_written: str | None = None
    """The settings tag with the variables unset. It shows a change even where the secrets are not at hand."""
    resting: str | None = None
    unbootable: bool = False
    on_trial: bool = False


class SavedSnapshot(BaseModel):
    """The saved form. Users keep these files, so its keys never change."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: int
    now: float
    server_now: float = Field(ge=0, lt=1e11)
    """The bounds make sure that schedules can turn this into a date."""
    demand: dict[str, NonNegativeInt] = {}
    images: dict[str, list[str]] = {}
    waited: dict[str, float] = {}
    vms: list[Vm] = []
    machines: list[SavedMachine] = []
    ordered: list[PendingLaunch] = []
    replaced: dict[str, int] = {}
    scopes: dict[str, str] = {}
    out_of_reach: list[str] = []
    down: Down | None = None
    probes: dict[str, ProbeClaim] = {}
    paused: list[str] = []
    spent: Spent = Spent()
    pools: dict[str, PoolNote] = {}
    children: dict[str, NonNegativeInt] = {}
    prices: dict[str, FetchedPrice] = {}


def save(config: Config, snapshot: Snapshot, now: float) -> dict[str, Any]:
    """The snapshot must be that of a controller that has just started, which knows of no refusal in one zone."""
    written = _as_written(config)
    tags, written_tags = tags_without_secrets(config, written), _tags_as_written(config, written, VERSION)
    resting = {(offer.pool, offer.machine): why for offer, why in snapshot.in_backoff.items()}
    fetched = snapshot.catalog.fetched
    saved = SavedSnapshot(
        version=VERSION,
        now=now,
        server_now=snapshot.server_now,
        demand=dict(snapshot.demand),
        images={queue: list(images) for queue, images in snapshot.images.items()},
        waited=dict(snapshot.waited),
        # The fields that are left out are large, and the planner does not read them.
        vms=[
            dataclasses.replace(
                vm, probed=None, fingerprint=None, delivered=None, settings=_saved_tag(vm, snapshot.settings, tags)
            )
            for vm in snapshot.vms
        ],
        machines=[
            SavedMachine(
                pool=machine[0],
                key=machine[1],
                settings=tag,
                as_written=written_tags.get(machine),
                resting=resting.get(machine),
                unbootable=machine in snapshot.unbootable,
                on_trial=machine in snapshot.on_trial,
            )
            for machine, tag in tags.items()
        ],
        ordered=list(snapshot.pending),
        replaced=dict(snapshot.replaced),
        scopes={name: config.provider(name).scope for name in config.clouds},
        out_of_reach=sorted(snapshot.out_of_reach),
        down=snapshot.down,
        probes=dict(snapshot.probes),
        paused=sorted(snapshot.paused),
        spent=snapshot.spent,
        pools=KnownPools(config, snapshot.pools_before).notes,
        children=dict(snapshot.children),
        prices={key: fetched[one] for one, key in price_keys(config).items() if fetched[one].per_hour is not None},
    )
    unneeded = {"vms": {"__all__": {"console": True, "timings_seen": True, "report": {"packages", "timings"}}}}
    return saved.model_dump(mode="json", exclude_defaults=True, exclude=unneeded)  # type: ignore[arg-type]


def restore(saved: SavedSnapshot, config: Config) -> Snapshot:
    """Return the snapshot that a controller would have had if it had started with this config."""
    catalog = Catalog.of(config, {name: config.provider(name) for name in config.clouds})
    machines = {(machine.pool, machine.key): machine for machine in saved.machines}
    tags = _tags(config, machines, saved.version)
    # Other settings deserve a fresh start.
    unchanged = {key: machine for key, machine in machines.items() if machine.settings == tags.get(key)}
    pools = KnownPools(config, saved.pools)
    return Snapshot(
        catalog=catalog,
        demand=saved.demand,
        images=saved.images,
        waited=saved.waited,
        vms=saved.vms,
        settings=tags,
        pending=saved.ordered,
        in_backoff={offer: m.resting for key, m in unchanged.items() if m.resting for offer in catalog.offers_of(*key)},
        unbootable={key for key, machine in unchanged.items() if machine.unbootable},
        on_trial={key for key, machine in unchanged.items() if machine.on_trial},
        replaced=saved.replaced,
        dropped={vm.cloud for vm in saved.vms} - config.clouds.keys(),
        out_of_reach=set(saved.out_of_reach) - config.clouds.keys(),
        down=saved.down,
        probes=saved.probes,
        paused={pools.renamed.get(name, name) for name in saved.paused},
        windows=open_windows(config, saved.server_now)[0] if saved.server_now else {},
        spent=Spent(pools.under_present_names(saved.spent.today), pools.under_present_names(saved.spent.this_month)),
        children=saved.children,
        pools_before=saved.pools,
        server_now=saved.server_now,
    )


def _saved_tag(vm: Vm, own: Mapping[tuple[str, str], str], saved: Tags) -> str | None:
    """Return a tag that agrees with the `saved` tags just where the VM's tag agrees with `own`."""
    if not (digests := _digests(vm.settings)):
        return vm.settings and UNKNOWN
    keys = sorted((key for key in own if key[0] == vm.pool), key=lambda key: key[1] != vm.machine)
    _, _, network, addresses = PARTS
    for part, digest in digests.items():
        alike = (_digests(saved[key])[part] for key in keys if _digests(own[key])[part] == digest)
        digests[part] = next(alike, digest if part in (network, addresses) else OUTDATED)
    return "-".join([FORM, *digests.values()])


def _tags(config: Config, saved: dict[tuple[str, str], SavedMachine], version: int) -> Tags:
    """A variable that is not set here is taken to have the value that it had, or every VM would look outdated."""
    document, written = revision.read(config.path), _as_written(config)
    tags = tags_of(config) if version == WITH_SECRETS else tags_without_secrets(config, written)
    unset = [key for key in (document.unset if document else ()) if key[0] != "clearml" or not holds_secret(key)]
    if not config.clearml:
        unset.append(("clearml", "api_server"))
    written_tags = _tags_as_written(config, written, version) if unset else {}
    for name, machines in Catalog.of(config).pools.items():
        for index, (key, machine) in enumerate(machines.items()):
            if was := saved.get((name, key)):
                digests, real = _digests(tags[name, key]), _digests(was.settings)
                then, now = _digests(was.as_written), _digests(written_tags.get((name, key)))
                doubted = _parts_with(unset, name, index, machine.cloud)
                for part in real:
                    if part in doubted or UNKNOWN in (digests[part], real[part]):
                        digests[part] = now[part] if then and now and then[part] != now[part] else real[part]
                tags[name, key] = "-".join([FORM, *digests.values()])
    return tags


def _as_written(config: Config) -> Config | None:
    """Return the config with its variables unset, or None if it cannot be read again, as from a pipe."""
    try:
        document = revision.read(config.path) if config.path.is_file() else None
        return revision.as_written(document) if document else None
    except ConfigError:
        return None


def _tags_as_written(config: Config, written: Config | None, version: int) -> Tags:
    if not written:
        return {}
    tags = tags_of(written) if version == WITH_SECRETS else tags_without_secrets(written, written)
    # A machine's key can itself depend on a variable.
    keys = [machine for machine, _ in Catalog.of(config).entries()]
    return dict(zip(keys, tags.values(), strict=False))


def pools_with_written_secrets(config: Config) -> list[str]:
    """Return the pools with a secret whose value stands in the config itself, and not in a variable or a store."""
    return [
        name
        for name, pool in (_as_written(config) or config).pools.items()
        if any(
            isinstance(secret, SecretStr) and "${" not in secret.get_secret_value()
            for machine in pool.machines
            for secret in pool.agent_for(machine).secrets().values()
        )
    ]


def _digests(tag: str | None) -> dict[str, str]:
    """Return a tag's digests by part. There are none for a tag that this release cannot read."""
    form, *digests = (tag or "").split("-")
    return dict(zip(PARTS, digests, strict=True)) if form == FORM and len(digests) == len(PARTS) else {}


def _parts_with(keys: Iterable[Key], pool: str, index: int, cloud: str) -> set[str]:
    """Return the parts of one machine's tag that these keys can go into."""
    hardware, agent, network, addresses = PARTS
    narrowest_first: dict[Key, str] = {
        ("pools", pool, "machines", index, "agent"): agent,
        ("pools", pool, "machines", index): hardware,
        ("pools", pool, "agent"): agent,
        ("pools", pool, "network"): network,
        ("clouds", cloud, "clearml"): addresses,
        ("clouds", cloud): hardware,
        ("clearml",): addresses,
    }
    parts = (next((part for top, part in narrowest_first.items() if key[: len(top)] == top), None) for key in keys)
    return {part for part in parts if part}
