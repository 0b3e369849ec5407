"""The remedy table's rows for data loaders and data preparation."""

from safelaunch.causes import Cause
from safelaunch.protocol import Phase
from safelaunch.remedies.row import AFTER_LOADING, ALL_PHASES, Remedy, Usage
from safelaunch.wording import plural

PREFETCH = "prefetch"
LOADER_PERSISTENCE = "loader_persistence"
LOADER_WORKERS = "loader_workers"

_WITH_LOADERS = AFTER_LOADING | {Phase.DATA}
_RAM_OR_SHARED_MEMORY = frozenset({Cause.OUT_OF_MEMORY, Cause.SHARED_MEMORY_FULL})


def _fewer(count: int, usage: Usage) -> int:
    # Big steps from a high count, so that the default five retries reach the bottom.
    fewer = count // 4 if count >= 8 else count // 2
    if usage.worker_bytes:
        return max(0, min(fewer, count + count * usage.shortfall_bytes // -usage.worker_bytes))
    return fewer


def _fewer_workers(usage: Usage) -> int | None:
    if usage.loader_workers <= usage.fewest_loader_workers:
        return None
    return max(usage.fewest_loader_workers, _fewer(usage.loader_workers, usage))


def _fewer_but_one(count: int, usage: Usage) -> int | None:
    return max(1, _fewer(count, usage)) if count > 1 else None


HARMLESS_LOADER_REMEDIES = (
    Remedy(
        name="data_turns",
        phases=ALL_PHASES,
        saves="what the other ranks would hold while they prepare data",
        costs="a slower start, unless the later ranks find the first one's cache",
        next_value=lambda usage: 1 if usage.data_ranks > 1 else None,
        describe=lambda _: "preparing data one rank at a time",
    ),
    Remedy(
        name="data_shards",
        phases=ALL_PHASES,
        saves="each process that waits, and its batch of rows",
        costs="slower preparation",
        next_value=lambda usage: _fewer_but_one(usage.data_shards, usage),
        describe=lambda count: f"preparing data {plural(count, 'shard')} at a time",
    ),
    Remedy(
        name=PREFETCH,
        phases=_WITH_LOADERS,
        causes=_RAM_OR_SHARED_MEMORY,
        saves="the batches that wait in each worker's queue",
        costs="less slack when fetching is uneven",
        next_value=lambda usage: 1 if usage.prefetch > 1 else None,
        describe=lambda count: f"prefetching {plural(count, 'batch', 'es')} per loader worker",
        gain_bytes=lambda usage, _: usage.queued_bytes * (1 + usage.pins),
        by_hand=lambda count: f"dataloader_prefetch_factor={count}",
    ),
    Remedy(
        name="loader_pinning",
        phases=_WITH_LOADERS,
        saves="a pinned copy of each waiting batch, rounded up to a power of two",
        costs="slower copies to the GPU",
        next_value=lambda usage: 0 if usage.pins else None,
        describe=lambda _: "not pinning the loaders' batches",
        by_hand=lambda _: "dataloader_pin_memory=False",
    ),
)
DRAW_ALTERING_LOADER_REMEDIES = (
    Remedy(
        name=LOADER_PERSISTENCE,
        phases=_WITH_LOADERS,
        alters_draws=True,
        saves="what workers gather from epoch to epoch, and the evaluation's idle workers",
        costs="starting workers for each epoch; other random draws",
        next_value=lambda usage: 0 if usage.persistent_workers else None,
        describe=lambda _: "starting loader workers anew for each epoch",
        by_hand=lambda _: "dataloader_persistent_workers=False",
    ),
    Remedy(
        name=LOADER_WORKERS,
        phases=_WITH_LOADERS,
        causes=_RAM_OR_SHARED_MEMORY,
        alters_draws=True,
        saves="each worker's process and what it has copied or cached",
        costs="slower fetching; other random draws, if fetching or collating makes any",
        next_value=_fewer_workers,
        describe=lambda count: f"using {plural(count, 'loader worker')} per rank",
        by_hand=lambda count: f"dataloader_num_workers={count}",
    ),
)
OPT_IN_LOADER_REMEDIES = (
    Remedy(
        name="stream_workers",
        phases=_WITH_LOADERS,
        causes=_RAM_OR_SHARED_MEMORY,
        needs_opt_in=True,
        saves="each worker's process and shuffle buffer",
        costs="another order of the data, so a resume may repeat some rows and skip others",
        next_value=lambda usage: _fewer_but_one(usage.stream_workers, usage),
        describe=lambda count: f"using {plural(count, 'worker')} per iterable data set",
        by_hand=lambda count: f"dataloader_num_workers={count}",
    ),
    Remedy(
        name="data_processes",
        phases=ALL_PHASES,
        needs_opt_in=True,
        saves="each process and its batch of rows",
        costs="slower preparation; texts may be grouped and packed differently",
        next_value=lambda usage: _fewer_but_one(usage.data_processes, usage),
        describe=lambda count: f"preparing data in {plural(count, 'process', 'es')}",
        by_hand=lambda count: f"num_proc={count}",
    ),
)
