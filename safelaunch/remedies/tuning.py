"""The remedy table's rows for swap, the allocator, saves, GPU memory and collectives."""

import math
from dataclasses import replace

from safelaunch.causes import Cause
from safelaunch.protocol import Phase
from safelaunch.remedies.row import AFTER_LOADING, ALL_PHASES, WORTH_AN_ATTEMPT_BYTES, Remedy, Usage
from safelaunch.sizes import GIB, KIB, MIB, format_size

# Memory that a job holds briefly, or touches once. Training touches all of its own at every step.
SPIKE_PHASES = frozenset(
    {Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.RESUME, Phase.EVALUATE, Phase.SAVE, Phase.FINAL}
)
# A page that has been read back keeps its slot for a while, and estimates are off by about 20%.
_SLACK = 1.25
_GRAIN_BYTES = 64 * MIB
SWAP = "swap"

ALLOCATOR = "allocator"

_MMAP_THRESHOLD_KIB = 128  # glibc's own start, from which it otherwise climbs to 32 MiB
_SMALLEST_SHARD_BYTES = 32 * MIB
_LONGEST_TIMEOUT_S = 4 * 3600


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


def swap_for(excess_bytes: float) -> int:
    """Rounded up to a figure that reads well in a command."""
    grain_bytes = GIB if excess_bytes >= GIB else _GRAIN_BYTES
    return math.ceil(excess_bytes * _SLACK / grain_bytes) * grain_bytes


def _smaller_shards_mib(usage: Usage) -> int | None:
    if usage.shard_bytes < _SMALLEST_SHARD_BYTES + WORTH_AN_ATTEMPT_BYTES:
        return None
    size_bytes = min(usage.shard_bytes // 4, usage.shard_bytes - usage.shortfall_bytes)
    return max(_SMALLEST_SHARD_BYTES, size_bytes) // MIB


def _shards(name: str, phase: str, what: str) -> Remedy:
    return Remedy(
        name=name,
        phases=frozenset({phase}),
        saves="the host copy of one large file of weights",
        costs=f"{what} in several files, with an index",
        next_value=_smaller_shards_mib,
        describe=lambda mib: f"saving {what} in files of {format_size(mib * MIB)}",
        gain_bytes=lambda usage, mib: usage.shard_bytes - mib * MIB,
    )


def _next_divisor(usage: Usage) -> int | None:
    divisors = range(2 * max(1, usage.micro_batch_divisor), usage.micro_batch + 1)
    return next((each for each in divisors if usage.micro_batch % each == 0), None)


def _longer_timeout_s(usage: Usage) -> int | None:
    timeout_s = usage.collective_timeout_s
    return (
        min(max(4 * timeout_s, 600), _LONGEST_TIMEOUT_S)
        if 0 < timeout_s < _LONGEST_TIMEOUT_S
        else None
    )


TUNING_REMEDIES = (
    _shards("save_shards", Phase.SAVE, "checkpoints"),
    replace(
        _shards("final_shards", Phase.FINAL, "the final model"),
        by_hand=lambda mib: f"max_shard_size={mib * MIB}",
    ),
    Remedy(
        name=ALLOCATOR,
        phases=AFTER_LOADING - {Phase.SETUP},
        saves="what glibc keeps of the memory that the ranks have freed",
        costs="slower large allocations on the host",
        next_value=lambda usage: (
            _MMAP_THRESHOLD_KIB if usage.allocator_slack_bytes >= WORTH_AN_ATTEMPT_BYTES else None
        ),
        describe=lambda kib: (
            f"giving freed blocks of {kib} KiB or more straight back to the kernel"
        ),
        gain_bytes=lambda usage, _: usage.allocator_slack_bytes,
        by_hand=lambda kib: f"MALLOC_MMAP_THRESHOLD_={kib * KIB}",
    ),
    Remedy(
        name="eval_accumulation",
        phases=frozenset({Phase.EVALUATE, Phase.FINAL}),
        causes=frozenset({Cause.GPU_OUT_OF_MEMORY}),
        saves="the predictions that an evaluation gathers on the GPU",
        costs="slower evaluation, and host RAM for the predictions",
        next_value=lambda usage: 1 if usage.gathers_predictions else None,
        describe=lambda _: "moving predictions off the GPU after each evaluation batch",
        by_hand=lambda steps: f"eval_accumulation_steps={steps}",
    ),
    Remedy(
        name="collective_timeout",
        phases=ALL_PHASES,
        causes=frozenset({Cause.COLLECTIVE_TIMEOUT}),
        higher_goes_further=True,
        saves="a job in which one rank is slow, as in a long data preparation",
        costs="a longer wait before a real deadlock ends",
        next_value=_longer_timeout_s,
        describe=lambda seconds: f"letting collectives wait for {seconds // 60} minutes",
        by_hand=lambda seconds: f"ddp_timeout={seconds}",
    ),
)
MICRO_BATCH_REMEDY = Remedy(
    name="micro_batch",
    phases=frozenset({Phase.TRAIN}),
    causes=frozenset({Cause.GPU_OUT_OF_MEMORY}),
    needs_opt_in=True,
    higher_goes_further=True,
    saves="activations on the GPU",
    costs="the same global batch, but other rounding, dropout and in-batch statistics",
    next_value=_next_divisor,
    describe=lambda divisor: (
        f"using 1/{divisor} of the micro-batch, with {divisor} times the accumulation"
    ),
)
