"""Turns a view of the fleet into the planner's snapshot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoscaler.clearml.messages import Obstacle
from autoscaler.model.backoff import FIRST_BACKOFF_S
from autoscaler.model.catalog import Offer
from autoscaler.model.clouds import never_listed
from autoscaler.model.launches import Intent, PendingLaunch
from autoscaler.model.snapshot import Snapshot
from autoscaler.model.view import FleetView
from autoscaler.planning.admission import HOUR_S
from autoscaler.text.shortening import shortened
from autoscaler_node.clearml.task_images import NO_IMAGE

LONGEST_WHY = 400
FAILED_BOOT = "boot"
"""The kind of an obstacle that is a failed boot."""


def snapshot_of(view: FleetView) -> Snapshot:
    now, backoff, record = view.recorded_at, view.backoff, view.record
    # An old mailbox of a VM that its cloud has never listed may be from a backup, and must push out no real VM.
    vms = [vm for vm in view.living if not vm.report_in_doubt or vm.confirmed or vm.cloud not in view.clouds]
    in_use = {vm.cloud for vm in vms}
    if out_of_reach := set(filter(view.is_out_of_reach, in_use)):
        # On a cloud that cannot be called, only a VM's reports show that it exists.
        vms = [vm for vm in vms if vm.cloud not in out_of_reach or not vm.is_quiet(now)]
    waiting, unusable = _waiting(view), _unusable_offers(view, now)
    return Snapshot(
        catalog=view.catalog,
        settings=view.settings,
        server_now=view.server_recorded_at,
        demand={name: len(tasks) for name, tasks in waiting.items()},
        images=_images(view, waiting),
        waited={name: now - view.first_in_line.get(q.tasks[0], now) for name, q in view.queues.items() if q.tasks},
        children=view.children,
        renamed_queues=view.renamed_queues,
        vms=vms,
        pending=[_pending(view, one) for one in view.intents if one.cloud in view.clouds],
        pools_before=view.pools.before,
        probes=view.probes,
        boot_s=view.boot_s,
        start_s=view.start_s,
        stop_s=view.stop_s,
        unkept=backoff.unkept(now),
        unstartable=backoff.unstartable(now),
        not_starting=_not_starting(view, now),
        in_backoff=unusable,
        short_of_room={one for one in backoff.short_of_room(now) if unusable.get(one) == backoff.last_refusal(one)},
        failing_images=backoff.failing_images(now),
        refused=backoff.refused(now),
        over_quota=backoff.over_quota(now),
        largest_batches=backoff.largest_batches(now),
        unbootable=backoff.unbootable(now),
        on_trial=backoff.on_trial(),
        booted=view.booted,
        replaced=Counter([pool for at, pool in view.replaced_at if now - at < HOUR_S]),
        uncounted=view.uncounted,
        uncounted_by_pool=view.uncounted_by_pool,
        awaited=view.awaited,
        unlistable={name for name, status in view.clouds.items() if status.error and status.is_stale(now)},
        unread_zones={(name, zone) for name, status in view.clouds.items() for zone in status.unread},
        dropped=() if never_listed(view.clouds) else in_use - view.config.clouds.keys(),
        out_of_reach=out_of_reach,
        down=record.down,
        paused=record.paused,
        end_idle={view.pools.present_name(request.pool) for request in record.end_idle.values()},
        windows=view.windows,
        spent=view.spent,
        over_budget=view.over_budget,
        all_vms=view.vms.values(),
        probe_history=view.probe_history,
        slow_placements=backoff.slow_placements(now),
        scarce=backoff.scarce(now),
        can_store=view.can_store,
        breaker=view.last_plan.breaker.state,
        last_waiting=view.last_plan.waiting,
    )


def obstacles_of(view: FleetView) -> tuple[Obstacle, ...]:
    """Return every offer that cannot be launched now or was recently refused, for the heartbeat and for `why`."""
    backoff, unusable = view.backoff, _unusable_offers(view, view.now)
    recent = backoff.refused(view.now)
    refused = {offer: period.why for offer, period in backoff.refusals.items() if offer in recent}
    # The difference is rounded, so that jitter between the two clocks does not change the heartbeat.
    server_ahead_s = round(view.server_now - view.now, -1)
    unbootable = backoff.unbootable(view.now)
    failed = {key: period for key, period in backoff.failed_boots.items() if key in unbootable and not period.unfit}
    # A failed VM's machine may be unknown, or have left the config.
    offers = view.catalog.offers if failed else ()
    not_booting = {offer: period.why for offer in offers if (period := failed.get((offer.pool, offer.machine)))}
    found = []
    for offer, why in (not_booting | refused | unusable).items():
        obstacle = Obstacle(**vars(offer), why=shortened(why, LONGEST_WHY), resting=offer in unusable)
        if why == refused.get(offer):
            kind, since = backoff.refused_since[offer]
            obstacle = obstacle.model_copy(update={"kind": kind, "since": round(since + server_ahead_s)})
        elif why == not_booting.get(offer):
            obstacle = obstacle.model_copy(update={"kind": FAILED_BOOT})
        found.append(obstacle)
    for (pool, image), resting in backoff.failing_images(view.now).items():
        why = shortened(backoff.failed_images[pool, image].why, LONGEST_WHY)
        about = {"pool": pool, "machine": "", "placement": "", "image": image}
        found.append(Obstacle(**about, why=why, resting=bool(resting), kind=FAILED_BOOT))
    return tuple(found)


def _not_starting(view: FleetView, now: float) -> set[str]:
    """After an unanswered start, a cloud gets the next one once a back-off has passed and it has been listed."""
    failed = ((name, at) for name, at in view.backoff.unanswered_starts.items() if name in view.clouds)
    return {name for name, at in failed if now < at + FIRST_BACKOFF_S or (view.clouds[name].answered_at or 0) < at}


def _pending(view: FleetView, intent: Intent) -> PendingLaunch:
    now, machine = view.recorded_at, view.catalog.machine(intent.offer)
    launch = PendingLaunch(intent.offer, intent.missing, intent.slots, intent.is_overdue(now), intent.cloud)
    if not machine or intent.cloud not in view.catalog.pod_clouds:
        return launch
    task_image = intent.machine["image"] if intent.machine["image"] != machine.image else NO_IMAGE
    return replace(launch, task_image=task_image, age_s=now - intent.created_at if intent.pending else 0)


def _images(view: FleetView, waiting: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    heads = ((name, view.queues[name]) for name in waiting)
    named = {name: dict(zip(head.tasks, head.images, strict=False)) for name, head in heads if head.images is not None}
    return {name: [images[task] for task in waiting[name]] for name, images in named.items()}


def _waiting(view: FleetView) -> dict[str, list[str]]:
    queues = {name: queue for name, queue in view.queues.items() if not queue.switched_off}
    waiting = {name: queue.tasks for name, queue in queues.items()}
    for head_starts in view.head_starts.values():
        for name in head_starts.keys() & queues:
            waiting[name] = queues[name].tasks_older_than(head_starts[name], view.server_recorded_at)
    for name, queue in queues.items():
        if queue.images is not None:
            # Workers look no further, so one that was launched for a later task could stand idle.
            in_sight = set(queue.tasks[: len(queue.images)])
            waiting[name] = [task for task in waiting[name] if task in in_sight]
    return {name: [task for task in tasks if task not in view.just_taken] for name, tasks in waiting.items()}


def _unusable_offers(view: FleetView, now: float) -> dict[Offer, str]:
    by_cloud, offers = {cloud: _why_unusable(view, cloud, now) for cloud in view.config.clouds}, view.catalog.offers
    unread, why_in_backoff = {cloud: view.clouds[cloud].unread for cloud in by_cloud}, view.backoff.why_in_backoff
    unusable = {
        offer: why
        for offer, cloud in offers.items()
        if (why := by_cloud[cloud] or unread[cloud].get(offer.placement) or why_in_backoff(offer, now))
    }
    if lost := _lost_clouds(view):
        unusable = {offer: lost[cloud] for offer, cloud in offers.items() if cloud in lost} | unusable
    return unusable


def _why_unusable(view: FleetView, cloud: str, now: float) -> str | None:
    status = view.clouds[cloud]
    # A VM that cannot be listed cannot be removed, so nothing is launched there.
    if status.is_stale(now):
        return status.error or f"{cloud} has not listed its VMs"
    if view.is_held_by_probe(cloud):
        return f"`autoscaler probe` has {cloud} to itself"
    overdue = (intent for intent in view.intents if intent.cloud == cloud and intent.is_overdue(now))
    if any(intent.offer.placement not in status.unread for intent in overdue):
        return f"{cloud} has not answered an earlier launch"
    return None


def _lost_clouds(view: FleetView) -> Mapping[str, str]:
    """Return the clouds that list none of their VMs, with the reason. A launch there may land in another account."""
    if not view.unseen:
        return {}
    seen = {vm.cloud for vm in view.living if vm.instance_state and vm.missing_since is None}
    lost = {vm.cloud for vm in view.living if vm.unlisted and vm.confirmed} - seen
    return {cloud: view.unseen[cloud] for cloud in lost}
