"""The controller's clock."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoscaler.store.store import Store

SAME_OFFSET_S = 30
"""Clocks that differ by less agree: the server's is known only from its answers, to the second."""


def steady_clock() -> Callable[[], float]:
    """Seconds since the epoch. Setting the machine's clock does not move it, so it trips no timeout and stalls none."""
    offset = time.time() - _since_boot()
    return lambda: offset + _since_boot()


def corrected(clock: Callable[[], float], server_now: float, store: "Store | None" = None) -> Callable[[], float]:
    """`clock`, set once by the server's, unless the store shows that it is the server's clock that has jumped."""
    now = clock()
    ahead_s = now - server_now
    if abs(ahead_s) < SAME_OFFSET_S:
        return clock
    if store and (copy := store.record_copy()):
        jumped_before = abs(ahead_s - copy.clock_offset) < 2 * SAME_OFFSET_S and abs(copy.clock_offset) >= SAME_OFFSET_S
        went_back_since = server_now + copy.clock_offset + SAME_OFFSET_S < (store.metered_until() or 0) <= now
        if jumped_before or went_back_since:
            return clock
    return lambda: clock() - ahead_s


def _since_boot() -> float:
    # Time spent suspended must count, or a lease would outlast it. On Linux the monotonic clock leaves it out.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
