"""Names for phases, signals, ranks and counts, as they stand in our sentences."""

import signal
from collections.abc import Sequence

from safelaunch.protocol import Phase

# For what the plan foresees, and for where an attempt failed.
PHASE_CLAUSES = {
    Phase.DATA: "while preparing data",
    Phase.LOAD: "while loading",
    Phase.SETUP: "while setting up",
    Phase.RESUME: "while resuming",
    Phase.TRAIN: "while training",
    Phase.EVALUATE: "while evaluating",
    Phase.SAVE: "while saving",
    Phase.FINAL: "at the final save",
}
_FAILURE_CLAUSES = {
    Phase.DATA: "while starting or preparing data",
    Phase.LOAD: "while loading the model",
    Phase.SETUP: "while setting up",
    Phase.RESUME: "while resuming",
    Phase.TRAIN: "while training, after step {step}",
    Phase.EVALUATE: "while evaluating at step {step}",
    Phase.SAVE: "while saving step {step}",
    Phase.FINAL: "after training, in the final save or evaluation",
}


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def when(phase: str, step: int | None) -> str:
    return _FAILURE_CLAUSES[phase].format(step=step or 0)


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def format_count(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"
