"""A snapshot of a user's scale set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoscaler.provider import Instance
from autoscaler_azure.ledger import CREATED_WITHIN_S, Entry
from autoscaler_azure.resources import Member, ScaleSet

# This allows for skew between the clock that dates Azure's answers and the one that dates its VMs.
_SKEW_S = 10
# A new member may be missing from listings for this long.
_SETTLED_S = 30


@dataclass(frozen=True)
class SetSnapshot:
    """A user's scale set, its members and its ledger, as they were read at one time."""

    scale_set: ScaleSet
    members: Sequence[Member]
    ledger: Sequence[Entry]
    proven: frozenset[str] = frozenset()
    """The marks of the members that the open entry is known to have created, including any that are gone."""
    unchanged_for: float = 0
    """For how many seconds the set has been seen at rest, with this capacity and these members."""

    @property
    def open_entry(self) -> Entry | None:
        return next((entry for entry in self.ledger if entry.marks is None), None)

    @property
    def growth_blocker(self) -> str | None:
        """The reason why the capacity cannot be raised now, if there is one.

        Unless the capacity equals the number of members, writing a new one may add or delete other members. A Flexible
        set is the exception. Its capacity may go on counting deleted members, and a write adds only the difference.
        """
        if self.open_entry:
            return "an earlier launch has not ended"
        if self.scale_set.busy or any(member.provisioning in ("creating", "deleting") for member in self.members):
            return "it is being changed"
        capacity, members = self.scale_set.capacity, len(self.members)
        has_drifted = not self.scale_set.uniform and capacity > members and self.unchanged_for >= _SETTLED_S
        if capacity != members and not has_drifted:
            warning = " (do not lower the capacity, which deletes running members)" * (0 < members < capacity)
            return f"its capacity is {capacity} but it has {members} member{'s' * (members != 1)}{warning}"
        if not all(member.id and member.created_at for member in self.members):
            return "Azure does not say when each of its members was created"
        return None

    @property
    def newest_member_at(self) -> float:
        """The creation time of the newest member, allowing for any that the capacity counts but the listing lacks."""
        unlisted = 0 if self.shows_all else self.scale_set.read_at - _SKEW_S
        return max([unlisted, *(member.created_at or 0 for member in self.members)])

    def members_of(self, entry: Entry) -> list[Member]:
        if entry.marks is None:
            return [member for member in self.members if member.mark in self.proven]
        return entry.members_among(self.members)

    def created_since(self, entry: Entry) -> list[Member]:
        """Return the members created since the entry was opened, oldest first."""
        since = max(entry.newest_before, entry.opened_at - _SKEW_S)
        new = [member for member in self.members if member.id and (member.created_at or 0) > since]
        return sorted(new, key=lambda member: (member.created_at, len(member.handle), member.handle))

    def can_close(self, entry: Entry) -> bool:
        """Return whether all of an open entry's members are listed, and have taken their script from the model."""
        members = self.members_of(entry)
        if self.scale_set.busy or any(member.provisioning == "creating" for member in members):
            return False
        return len(members) >= entry.count or self.shows_all or self.is_overdue(entry)

    def is_overdue(self, entry: Entry) -> bool:
        return self.scale_set.read_at > entry.opened_at + CREATED_WITHIN_S

    def closed(self, entry: Entry) -> Entry:
        """Return the entry with its members named, and with the time span in which it may have created others."""
        named = Entry(entry.key, entry.tags, entry.opened_at, sorted(self.proven))
        new, until = self.created_since(entry), entry.opened_at + CREATED_WITHIN_S
        is_short = len(self.proven) < entry.count
        # Azure replaces a member that vanished just as we wrote the capacity, so a write can create extra members.
        may_be_over = len(self.members) - len(new) < entry.capacity - entry.count
        if not (is_short or may_be_over):
            return named
        if is_short and not self.shows_all:
            alone = entry.later_changes(self.scale_set) == 0
            until = self.scale_set.read_at if alone else until
            return replace(named, newest_before=entry.newest_before, until=until, alone=alone)
        others = [member.created_at or 0 for member in new if member.mark not in self.proven]
        if newest := max((moment for moment in others if moment <= until), default=0):
            return replace(named, newest_before=entry.newest_before, until=newest)
        return named

    @property
    def shows_all(self) -> bool:
        return sum(bool(member.id and member.created_at) for member in self.members) >= self.scale_set.capacity

    def instance(self, entry: Entry, member: Member) -> Instance:
        instance = member.instance()
        spot = self.scale_set.spot if self.scale_set.uniform else instance.spot
        return replace(instance, tags=entry.tags, type=instance.type or self.scale_set.size, spot=spot)
