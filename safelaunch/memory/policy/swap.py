"""How much swap a job gets, how to tell when it lives there, and what to advise."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec import Struct

from safelaunch.remedies.row import SwapUsage
from safelaunch.remedies.tuning import SPIKE_PHASES, swap_for
from safelaunch.sizes import MIB, format_size, size_word

# The kernel swaps nothing in or out without some RAM that is not pinned.
_MOST_PINNED_SHARE = 0.9
NEARLY_ALL = 0.9  # of a size that has slack in it; a header and other processes take a little
PAGING_WINDOW_S = 20
_PAGING_PAGES_PER_S = 100  # a hard disk that seeks for each manages little more
_PAGING_SHARE_OF_SAMPLES = 0.8
_LEAST_SWAPPED_BYTES = 16 * MIB

SWAPPINESS_COMMAND = "sudo sysctl vm.swappiness=10"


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


class Spike(Struct, frozen=True):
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


class PagingSample(Struct, frozen=True):
    time_s: float
    swapped_bytes: int
    pages_read_back: int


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


@dataclass(frozen=True)
class SwapSituation:
    supply: SwapSupply
    setting: str | int = "auto"
    swaps_at_its_limit: bool = True  # false under a swappiness of 0
    new_file: str | None = None  # where one of the needed size could go
    is_root: bool = False
    has_swap_file: bool = False  # by --swap-file


def commands_to_add(size_bytes: int, path: str, *, is_root: bool) -> str:
    file, sudo = shlex.quote(path), "" if is_root else "sudo "
    steps = (f"fallocate -l {size_word(size_bytes)}", "chmod 600", "mkswap", "swapon")
    return " && ".join(f"{sudo}{step} {file}" for step in steps)


def command_to_allow(supply: SwapSupply) -> str:
    no_limit = "max" if supply.limit_file.endswith("swap.max") else "-1"
    return f"echo {no_limit} | sudo tee {shlex.quote(supply.limit_file)}"


def _steps_to_get(size_bytes: int, situation: SwapSituation) -> list[str]:
    supply, setting = situation.supply, situation.setting
    steps = []
    if supply.free_bytes < size_bytes * NEARLY_ALL and not situation.has_swap_file:
        if situation.new_file is None:
            return ["but no local disk here has room for that"]
        commands = commands_to_add(size_bytes, situation.new_file, is_root=situation.is_root)
        steps.append(f"add it with: {commands}")
        if situation.is_root:
            flags = f"--swap-file {shlex.quote(situation.new_file)} --swap {size_word(size_bytes)}"
            steps.append(f"or for one run, with {flags}")
    if supply.within_limits(size_bytes) < size_bytes * NEARLY_ALL:
        steps.append(
            f"a cgroup above the job allows {format_size(supply.within_limits(size_bytes))} of"
            f" swap; on the host, lift that with: {command_to_allow(supply)}"
        )
    if not situation.swaps_at_its_limit:
        steps.append(f"swappiness is 0, so a full cgroup does not swap: {SWAPPINESS_COMMAND}")
    if setting == "off" or (isinstance(setting, int) and setting < size_bytes):
        steps.append(f"allow it with --swap {size_word(size_bytes)}")
    return steps


def hint_lines(spike: Spike, situation: SwapSituation | None) -> list[str]:
    """Without a situation, as when planning for another machine, there are no commands."""
    if spike.is_too_pinned:
        return [
            f"swap would not help: about {format_size(spike.pinned_bytes)} is pinned, and cannot"
            " be swapped out; setting pin_memory to false frees some of that"
        ]
    if spike.phase not in SPIKE_PHASES:
        return ["swap is no cure: steady training would live in it, and be many times slower"]
    size = format_size(spike.swap_bytes)
    first = f"about {size} of swap would carry the job over its {spike.phase} phase"
    first += " (a guess)" if spike.is_guess else ""
    if spike.pinned_bytes:
        first += f", while the {format_size(spike.pinned_bytes)} that is pinned stays in RAM"
    if situation is None:
        return [first]
    steps = _steps_to_get(spike.swap_bytes, situation)
    return [first, *steps] if steps else [f"{first}, and that much is to be had"]
