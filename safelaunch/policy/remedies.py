"""The remedy table: every setting that we change to make a job fit, and when."""

from safelaunch.policy.engine_remedies import ENGINE_REMEDIES
from safelaunch.policy.remedy import Adjustments, Change, Remedy, Usage, plural
from safelaunch.policy.swap_remedies import SWAP_REMEDIES
from safelaunch.protocol import Phase
from safelaunch.sizes import MIB

SHARE_WEIGHTS = "share_weights"
CONCURRENT_LOADS = "concurrent_loads"
PREFETCH = "prefetch"
LOADER_WORKERS = "loader_workers"

_WORTH_AN_ATTEMPT_BYTES = 32 * MIB  # a job's peak varies by about this much from run to run


def _share(usage: Usage) -> int | None:
    saved_bytes = (usage.unshared_copies - 1) * usage.copy_bytes
    return 1 if saved_bytes >= _WORTH_AN_ATTEMPT_BYTES else None


def _fewer_workers(usage: Usage) -> int | None:
    workers = usage.loader_workers
    if workers <= usage.fewest_loader_workers:
        return None
    # Big steps from a high count, so that the default five retries reach the bottom.
    return workers // 4 if workers >= 8 else workers // 2


_AFTER_LOADING = frozenset(
    {Phase.SETUP, Phase.RESUME, Phase.TRAIN, Phase.EVALUATE, Phase.SAVE, Phase.FINAL}
)

# In the order in which they are tried: those that cannot alter a result come first.
REMEDIES = (
    Remedy(
        name=SHARE_WEIGHTS,
        phases=_AFTER_LOADING | {Phase.LOAD},
        saves="a copy of the weights for each rank",
        costs="node-local disk for one converted copy",
        next_value=_share,
        describe=lambda _: "sharing one copy of the weights between the ranks",
    ),
    Remedy(
        name=CONCURRENT_LOADS,
        phases=frozenset({Phase.LOAD, Phase.SETUP}),
        saves="what the other ranks would hold while they load",
        costs="a slower start",
        next_value=lambda usage: usage.concurrent_loads // 2 or None,
        describe=lambda ranks: f"loading the model {plural(ranks, 'rank')} at a time",
    ),
    *ENGINE_REMEDIES,
    Remedy(
        name=PREFETCH,
        phases=_AFTER_LOADING | {Phase.DATA},
        saves="the batches that wait in each worker's queue",
        costs="less slack when fetching is uneven",
        next_value=lambda usage: 1 if usage.prefetch > 1 else None,
        describe=lambda count: f"prefetching {plural(count, 'batch', 'es')} per loader worker",
    ),
    *SWAP_REMEDIES,
    Remedy(
        name=LOADER_WORKERS,
        phases=_AFTER_LOADING | {Phase.DATA},
        saves="each worker's process and what it has copied or cached",
        costs="slower fetching; other random draws, if fetching or collating makes any",
        next_value=_fewer_workers,
        describe=lambda count: f"using {plural(count, 'loader worker')} per rank",
    ),
)


_RISING = {row.name for row in REMEDIES if row.higher_goes_further}


def _further(name: str, first: int, second: int) -> int:
    return max(first, second) if name in _RISING else min(first, second)


def merged(first: Adjustments, second: Adjustments) -> dict[str, int]:
    """Of two values for one remedy, the one that goes further."""
    both = {**first, **second}
    return {name: _further(name, value, first.get(name, value)) for name, value in both.items()}


def describe(adjustments: Adjustments) -> list[str]:
    return [row.describe(adjustments[row.name]) for row in REMEDIES if row.name in adjustments]


def next_change(phases: frozenset[str], usage: Usage, adjustments: Adjustments) -> Change | None:
    """The first remedy that can help in one of these phases and goes further than before."""
    for remedy in REMEDIES:
        value = remedy.next_value(usage)
        if value is None or not phases & remedy.phases:
            continue
        before = adjustments.get(remedy.name)
        if remedy.needs_opt_in:
            continue
        if before is None or _further(remedy.name, value, before) != before:
            return Change(remedy.name, value, remedy.describe(value))
    return None
