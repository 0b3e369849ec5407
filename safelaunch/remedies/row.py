"""What a row of the remedy table is, and what it may look at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.protocol import Phase
from safelaunch.protocol.process import FEATURE_OFF_PREFIX
from safelaunch.sizes import MIB

EARLY_STOP_OFF = FEATURE_OFF_PREFIX + "stopping ahead of the kernel"  # as journals spell it
# Adjustments are what the remedies have set so far, by remedy name. They last for the run.
Adjustments = Mapping[str, int]


@dataclass(frozen=True)
class ZeroUsage:
    """The settings that were in force."""

    stage: int = 0
    trains_on_host: bool = False
    offloads_to: frozenset[str] = frozenset()  # cpu or nvme; of the optimizer and the weights
    offloads_optimizer: bool = False
    pins: bool = False
    keeps_gathered_weights: bool = False
    pipelines_loading: bool = False
    gathers_on_save: bool = False


@dataclass(frozen=True)
class EngineUsage:
    zero: ZeroUsage = ZeroUsage()
    had_its_way: bool = False  # at the latest spike, which we had expected to fit
    read_whole_files: bool = False
    loaded_whole: bool = False  # under ZeRO-3, on every rank
    can_relay: bool = False  # several ranks, all on this node, that each load a shard of their own
    has_nothing_to_resume: bool = False  # for certain
    has_nvme_folder: bool = False


class SwapUsage(Struct, frozen=True):
    allowed_bytes: int = 0  # what the attempt was let have
    reachable_bytes: int = 0  # the most that we could let the next one have
    limit_bytes: int = 0  # on its RAM


@dataclass(frozen=True)
class Usage:
    """What the job does that a remedy could reduce. Zero means none, or not known."""

    unshared_copies: int = 0  # ranks that each loaded a private copy of weights we could share
    concurrent_loads: int = 0  # the most ranks that loaded at one time
    prefetch: int = 0  # batches that each loader worker fetches ahead
    loader_workers: int = 0  # per rank, of loaders whose data order does not depend on them
    fewest_loader_workers: int = 0  # some loaders cannot do without a worker
    copy_bytes: int = 0  # of the largest model that the ranks loaded
    loads_float32: int = 0  # whether a model was loaded so
    pins: int = 0  # whether a loader pins its batches
    persistent_workers: int = 0
    stream_workers: int = 0  # per rank, of iterable data sets
    data_place: str = ""  # the script's line, of a `datasets.map` that was under way
    data_ranks: int = 0  # that were in one at the same time
    data_processes: int = 0  # its `num_proc`
    data_shards: int = 0  # how many of those ran at a time
    worker_bytes: int = 0  # what the ranks' child processes held, together
    queued_bytes: int = 0  # in /dev/shm, where batches wait
    allocator_slack_bytes: int = 0  # freed, and kept by glibc, in all ranks together
    shard_bytes: int = 0  # of the largest file of weights being saved
    gathers_predictions: int = 0  # whether an evaluation keeps them on the GPU
    micro_batch: int = 0  # as the script wrote it
    micro_batch_divisor: int = 0
    collective_timeout_s: int = 0
    shortfall_bytes: int = 0  # how much more the attempt was seen to need; a lower bound
    engine: EngineUsage = field(default_factory=EngineUsage)
    swap: SwapUsage = field(default_factory=SwapUsage)


@dataclass(frozen=True)
class Remedy:
    name: str
    phases: frozenset[str]  # where the attempt must have failed for this to help
    saves: str
    costs: str
    next_value: Callable[[Usage], int | None]  # None: nothing left to gain
    describe: Callable[[int], str]
    causes: frozenset[str] = frozenset({Cause.OUT_OF_MEMORY})
    needs_opt_in: bool = False  # it can alter results; until allowed, it is only offered
    higher_goes_further: bool = False
    alters_draws: bool = False  # of random numbers; such a row is the last automatic resort
    gain_bytes: Callable[[Usage, int], int] | None = None  # the most that a value can save
    by_hand: Callable[[int], str] | None = None  # the one setting that does the same from the start


ALL_PHASES = frozenset(value for name, value in vars(Phase).items() if name.isupper())
AFTER_LOADING = ALL_PHASES - {Phase.DATA, Phase.LOAD}
WORTH_AN_ATTEMPT_BYTES = 32 * MIB  # a job's peak varies by about this much from run to run


class Change(Struct, frozen=True):
    name: str
    value: int
    text: str
