"""`budget`, for the fleet or for a pool."""

from typing import Self

from pydantic import model_validator

from autoscaler.config.fields import Price
from autoscaler.provider import Settings


class Budget(Settings):
    per_hour: Price | None = None
    """The most that the VMs may cost an hour together."""
    per_day: Price | None = None
    per_month: Price | None = None
    drain: bool | None = None
    """Which tasks VMs take once a day's or a month's is spent: none if true, and any if false.

    Unless it is set, they take only those that running tasks wait for.
    """

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.per_hour is None and self.per_day is None and self.per_month is None:
            raise ValueError("must set at least one of per_hour, per_day and per_month")
        return self
