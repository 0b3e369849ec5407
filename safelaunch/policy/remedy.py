"""What a row of the remedy table is, and what it may look at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from safelaunch.policy.diagnose import Cause
from safelaunch.policy.engine_usage import EngineUsage
from safelaunch.policy.swap_usage import SwapUsage

# Adjustments are what the remedies have set so far, by remedy name. They last for the run.
Adjustments = Mapping[str, int]


@dataclass(frozen=True)
class Usage:
    """What the job does that a remedy could reduce. Zero means none, or not known."""

    unshared_copies: int = 0  # ranks that each loaded a private copy of weights we could share
    concurrent_loads: int = 0  # the most ranks that loaded at one time
    prefetch: int = 0  # batches that each loader worker fetches ahead
    loader_workers: int = 0  # per rank, of loaders whose data order does not depend on them
    fewest_loader_workers: int = 0  # some loaders cannot do without a worker
    copy_bytes: int = 0  # of the largest model that the ranks loaded
    shortfall_bytes: int = 0  # how much more the attempt would have needed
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


@dataclass(frozen=True)
class Change:
    name: str
    value: int
    text: str


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"
