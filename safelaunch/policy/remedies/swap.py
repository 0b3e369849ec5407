"""The remedy table's rows for swap."""

import math

from safelaunch.policy.remedies.row import WORTH_AN_ATTEMPT_BYTES, Remedy, Usage
from safelaunch.policy.swap import SPIKE_PHASES, swap_for
from safelaunch.sizes import MIB, format_size

SWAP = "swap"


def _more_swap(usage: Usage) -> int | None:
    swap = usage.swap
    # A kill shows only the least that was missing. Doubling gets there in few attempts.
    more_bytes = max(swap_for(usage.shortfall_bytes), swap.limit_bytes, swap.allowed_bytes)
    next_bytes = min(swap.allowed_bytes + more_bytes, swap.reachable_bytes)
    return next_bytes if next_bytes >= swap.allowed_bytes + WORTH_AN_ATTEMPT_BYTES else None


SWAP_REMEDIES = (
    Remedy(
        name=SWAP,
        phases=SPIKE_PHASES,
        saves="the part of a spike that is over the limit",
        costs="a slower spike, and writes to the swap disk",
        next_value=_more_swap,
        describe=lambda size_bytes: f"letting the job use {format_size(size_bytes)} of swap",
        higher_goes_further=True,
        by_hand=lambda size_bytes: f"--swap {math.ceil(size_bytes / MIB)}M",
    ),
)
