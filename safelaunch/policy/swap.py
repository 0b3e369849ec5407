"""How much swap a job gets, and how to tell when it lives there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from safelaunch.policy.swap_usage import SwapUsage
from safelaunch.protocol import Phase
from safelaunch.sizes import GIB, MIB

# Memory that a job holds briefly, or touches once. Training touches all of its own at every step.
SPIKE_PHASES = frozenset(
    {Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.RESUME, Phase.EVALUATE, Phase.SAVE, Phase.FINAL}
)
# A page that has been read back keeps its slot for a while, and estimates are off by about 20%.
_SLACK = 1.25
_GRAIN_BYTES = 64 * MIB
# The kernel swaps nothing in or out without some RAM that is not pinned.
_MOST_PINNED_SHARE = 0.9
NEARLY_ALL = 0.9  # of a size that has slack in it; a header and other processes take a little
PAGING_WINDOW_S = 20
_PAGING_PAGES_PER_S = 100  # a hard disk that seeks for each manages little more
_PAGING_SHARE_OF_SAMPLES = 0.8
_LEAST_SWAPPED_BYTES = 16 * MIB


@dataclass(frozen=True)
class SwapSupply:
    total_bytes: int = 0
    free_bytes: int = 0
    allowed_bytes: int | None = None  # what is left under the tightest cgroup's limit on swap
    limit_file: str = ""  # which holds that limit

    @property
    def room_bytes(self) -> int:
        return self.within_limits(self.free_bytes)

    def within_limits(self, size_bytes: int) -> int:
        return size_bytes if self.allowed_bytes is None else min(size_bytes, self.allowed_bytes)


@dataclass(frozen=True)
class Spike:
    """A phase that needs more RAM than the job has."""

    phase: str
    excess_bytes: int
    limit_bytes: int
    pinned_bytes: int = 0
    is_guess: bool = False

    @property
    def is_too_pinned(self) -> bool:
        return self.pinned_bytes > self.limit_bytes * _MOST_PINNED_SHARE

    @property
    def swap_bytes(self) -> int:
        """What would carry the job over it. Zero if no swap would."""
        if self.phase not in SPIKE_PHASES or self.is_too_pinned:
            return 0
        return swap_for(self.excess_bytes)


@dataclass(frozen=True)
class PagingSample:
    time_s: float
    swapped_bytes: int
    pages_read_back: int


def swap_for(excess_bytes: float) -> int:
    """Rounded up to a figure that reads well in a command."""
    grain_bytes = GIB if excess_bytes >= GIB else _GRAIN_BYTES
    return math.ceil(excess_bytes * _SLACK / grain_bytes) * grain_bytes


def spike_of_kill(
    phase: str, shortfall_bytes: int, usage: SwapUsage, foreseen: Spike | None
) -> Spike:
    """A kill shows that RAM and the swap allowed were not enough, and not by how much."""
    least_bytes = usage.allowed_bytes + shortfall_bytes
    if foreseen and foreseen.phase == phase and foreseen.excess_bytes > least_bytes:
        return foreseen
    guessed_bytes = usage.allowed_bytes + (usage.limit_bytes + usage.allowed_bytes) // 2
    pinned_bytes = foreseen.pinned_bytes if foreseen else 0
    excess_bytes = max(least_bytes, guessed_bytes)
    return Spike(phase, excess_bytes, usage.limit_bytes, pinned_bytes, is_guess=True)


def allowance_bytes(setting: str | int, *, is_capped: bool, granted_bytes: int) -> int | None:
    """The limit on the job's swap. None leaves it as it would be without us."""
    if setting == "auto":
        return granted_bytes if is_capped else None
    return setting if isinstance(setting, int) else 0


def starting_swap_bytes(limit_bytes: int) -> int:
    """About a quarter of the RAM, for when nothing says how large the spikes are."""
    return swap_for(max(1, limit_bytes // 5))


def lives_in_swap(samples: Sequence[PagingSample]) -> bool:
    """Whether the job has kept reading itself back from swap over all of these, oldest first."""
    if not samples or samples[-1].time_s - samples[0].time_s < PAGING_WINDOW_S:
        return False
    paging = [
        now.swapped_bytes >= _LEAST_SWAPPED_BYTES
        and now.pages_read_back - then.pages_read_back
        >= _PAGING_PAGES_PER_S * (now.time_s - then.time_s)
        for then, now in pairwise(samples)
    ]
    return sum(paging) >= len(paging) * _PAGING_SHARE_OF_SAMPLES
