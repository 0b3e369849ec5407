"""Names for phases, signals, ranks and counts, as they stand in our sentences."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from safelaunch.protocol import Phase


class _PhaseWords(NamedTuple):
    foreseen: str  # by the plan
    failed: str  # where an attempt did


_PHASES = {
    Phase.DATA: _PhaseWords("while preparing data", "while starting or preparing data"),
    Phase.LOAD: _PhaseWords("while loading", "while loading the model"),
    Phase.SETUP: _PhaseWords("while setting up", "while setting up"),
    Phase.RESUME: _PhaseWords("while resuming", "while resuming"),
    Phase.TRAIN: _PhaseWords("while training", "while training, after step {step}"),
    Phase.EVALUATE: _PhaseWords("while evaluating", "while evaluating at step {step}"),
    Phase.SAVE: _PhaseWords("while saving", "while saving step {step}"),
    Phase.FINAL: _PhaseWords(
        "at the final save", "after training, in the final save or evaluation"
    ),
}


def during(phase: str) -> str:
    return _PHASES[phase].foreseen


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def when(phase: str, step: int | None) -> str:
    return _PHASES[phase].failed.format(step=step or 0)


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def format_count(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"


def printable(text: str) -> str:
    """A file name or an exception's text must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
