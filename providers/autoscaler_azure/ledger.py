"""The ledger: a record, kept in the tags of a user's scale set, of which members we started.

Members of a Uniform set cannot be tagged, and those of a Flexible set cannot be tagged in the call that creates them.
The set's own tags can be written together with its capacity, under one ETag.
"""

import json
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace

from autoscaler.provider import TAG_PREFIX, InvalidRequest, QuotaExceeded
from autoscaler_azure.resources import Member, ScaleSet, mark

LEDGER_TAG = f"{TAG_PREFIX}ledger-"
_VERSION, _END = "1.", "."
# Azure allows 50, and adds a few of its own when it copies a set's tags to a member.
_MAX_TAGS, _TAG_LENGTH = 46, 256

CREATED_WITHIN_S = 300
"""A member created later than this after we raised the capacity is not ours."""
REPLAYED_WITHIN_S = 3600


@dataclass(frozen=True)
class Entry:
    """The record of one launch. All times are on Azure's clock. The order of the fields is the stored format."""

    key: str
    tags: dict[str, str]
    opened_at: float
    marks: list[str] | None = None
    """The marks of the launch's members.

    While this is None the entry is open, and the fields below limit the candidates.
    """
    count: int = 0
    capacity: int = 0
    """The capacity that the launch wrote."""
    newest_before: float = 0
    """The creation time of the newest member that existed before the launch."""
    etag: str = ""
    """The ETag that the launch's write was conditional on."""
    proven: list[str] = field(default_factory=list)
    """All members of an open entry, recorded while the set still proves that they are ours."""
    until: float = 0
    """A closed entry may also have created members that it does not name, between `newest_before` and this time."""
    alone: bool = False
    """True if nobody else changed the set before `until`, so that any such member is ours."""

    def members_among(self, members: Sequence[Member]) -> list[Member]:
        marks = self.marks or []
        return [member for member in members if member.mark in marks or (self.alone and self._spans(member))]

    def doubted_among(self, members: Sequence[Member]) -> list[Member]:
        marks = self.marks or []
        return [member for member in members if member.mark not in marks and not self.alone and self._spans(member)]

    def later_changes(self, scale_set: ScaleSet) -> int | None:
        """Return how often the set has changed since our write, or None if its ETag is not a counter."""
        before, now = self.etag.strip('"'), (scale_set.etag or "").strip('"')
        return int(now) - int(before) - 1 if before.isdecimal() and now.isdecimal() else None

    def _spans(self, member: Member) -> bool:
        return self.newest_before < (member.created_at or 0) <= self.until


def read_ledger(scale_set: ScaleSet) -> list[Entry]:
    text = "".join(value for key, value in sorted(scale_set.tags.items()) if key.startswith(LEDGER_TAG))
    if not text:
        return []
    try:
        packed = text.removeprefix(_VERSION).partition(_END)[0]
        return [Entry(*fields) for fields in json.loads(zlib.decompress(urlsafe_b64decode(packed)))]
    except (ValueError, TypeError, zlib.error) as error:
        raise InvalidRequest(
            f"the tags {LEDGER_TAG}* of the scale set {scale_set.name} are damaged, or from a newer version: "
            "restore them, or delete them along with the members that the autoscaler started"
        ) from error


def tags_with(scale_set: ScaleSet, ledger: Sequence[Entry]) -> dict[str, str]:
    """Return all of the set's tags with this ledger in them, since a write replaces every tag."""
    packed = zlib.compress(json.dumps([astuple(entry) for entry in ledger], separators=(",", ":")).encode(), 9)
    text = _VERSION + urlsafe_b64encode(packed).decode() + _END
    tags = {key: value for key, value in scale_set.tags.items() if not key.startswith(LEDGER_TAG)}
    for number, start in enumerate(range(0, len(text), _TAG_LENGTH)):
        tags[f"{LEDGER_TAG}{number:02}"] = text[start : start + _TAG_LENGTH]
    return tags


def check_room(scale_set: ScaleSet, ledger: Sequence[Entry], entry: Entry) -> None:
    """Raise `QuotaExceeded` unless the tags will have room for the entry once it names all its members."""
    full = replace(entry, marks=[mark(str(number)) for number in range(entry.count)])
    if len(tags_with(scale_set, [*ledger, full])) > _MAX_TAGS:
        raise QuotaExceeded(
            f"the scale set {scale_set.name} has too few free tags to record a launch of {entry.count} more: "
            "remove some of its tags, or add a second set"
        )


def pruned(ledger: Sequence[Entry], members: Sequence[Member], now: float, *, complete: bool) -> list[Entry]:
    """Drop the members that are gone. An empty entry stays while it can be replayed.

    Unless `members` is known to be complete, a recent entry stays whole, as its members may not be listed yet.
    """
    entries = []
    for entry in ledger:
        is_recent = now - entry.opened_at < REPLAYED_WITHIN_S
        kept = Entry(entry.key, entry.tags, entry.opened_at, [member.mark for member in entry.members_among(members)])
        if entry.doubted_among(members):
            kept = replace(kept, newest_before=entry.newest_before, until=entry.until)
        if kept.marks or kept.until or is_recent:
            entries.append(entry if is_recent and not complete else kept)
    return entries
