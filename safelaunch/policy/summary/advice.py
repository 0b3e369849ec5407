"""What a run teaches about the next one: the memory to ask for, and the settings to begin with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.policy.causes import MEMORY_CAUSES, Cause
from safelaunch.policy.remedies.own import OWN_PREFIX
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.remedies.table import by_hand, describe
from safelaunch.policy.slurm import memory_to_ask_for
from safelaunch.policy.summary.attempts import AttemptSummary
from safelaunch.sizes import GIB, MIB, format_size

_MARGIN = 1.2  # for page cache, and for peaks that differ from run to run
_SUPERVISOR_BYTES = 64 * MIB  # it shares the allocation, and is no part of the job's peak


@dataclass(frozen=True)
class MemoryAdvice:
    bytes: int  # for each node
    reason: str
    is_guess: bool


@dataclass(frozen=True)
class SettingAdvice:
    remedy: str
    value: int
    description: str
    setting: str | None  # None: no one setting does the same


def _of_remedies(adjustments: Adjustments) -> dict[str, int]:
    """Without the features of ours that were switched off, which say nothing about the job."""
    return {
        name: value
        for name, value in adjustments.items()
        if name.startswith(OWN_PREFIX) or describe({name: value})
    }


def _was_cured(failed: AttemptSummary, later: Sequence[AttemptSummary]) -> bool:
    """A rescue never is: the last attempt of a job that grows may just have been short."""
    return (
        failed.cause == Cause.OUT_OF_MEMORY
        and _of_remedies(failed.next_adjustments) != _of_remedies(failed.adjustments)
        and any(each.cause == Cause.SUCCESS for each in later)
    )


def _beyond_the_limit(failed: AttemptSummary) -> MemoryAdvice | None:
    if not (reached_bytes := failed.limit_bytes or failed.peak_bytes):
        return None
    reached = format_size(reached_bytes)
    reason = f"attempt {failed.number} needed more than {reached}, and its true peak was not seen"
    if failed.cause == Cause.RESCUED:
        reason = f"it kept growing to {reached}; if it leaks, more only delays restarts"
    return MemoryAdvice(memory_to_ask_for(reached_bytes, failed.shortfall_bytes), reason, True)


def _above_the_peak(attempts: Sequence[AttemptSummary], whose: str) -> MemoryAdvice | None:
    if not (peak_bytes := max((each.peak_bytes or 0 for each in attempts), default=0)):
        return None
    wanted_bytes = peak_bytes * _MARGIN + _SUPERVISOR_BYTES
    unit_bytes = GIB if wanted_bytes > 8 * GIB else 256 * MIB
    reason = f"the peak{whose} was {format_size(peak_bytes)}, and this adds at least a fifth"
    if is_guess := attempts[-1].cause != Cause.SUCCESS:
        reason = f"the peak so far is {format_size(peak_bytes)}, and the rest may need more"
    return MemoryAdvice(math.ceil(wanted_bytes / unit_bytes) * unit_bytes, reason, is_guess)


def memory_next_time(attempts: Sequence[AttemptSummary]) -> MemoryAdvice | None:
    """None if no memory was measured."""
    starved = [index for index, each in enumerate(attempts) if each.cause in MEMORY_CAUSES]
    if not starved:
        return _above_the_peak(attempts, "")
    failed, later = attempts[starved[-1]], attempts[starved[-1] + 1 :]
    seen = _above_the_peak(later, " with the changes")
    if seen and _was_cured(failed, later):
        return seen
    peak_bytes = max((each.peak_bytes or 0 for each in later), default=0)
    was_given_more = peak_bytes > (failed.limit_bytes or failed.peak_bytes or 0)
    return _above_the_peak(later, "") if was_given_more else _beyond_the_limit(failed)


def settings_next_time(attempts: Sequence[AttemptSummary]) -> list[SettingAdvice]:
    """The remedies that the run had arrived at."""
    advice = []
    for name, value in _of_remedies(attempts[-1].next_adjustments if attempts else {}).items():
        own = f"with your remedy {name.removeprefix(OWN_PREFIX)}"
        setting = by_hand(name, value)
        advice.append(SettingAdvice(name, value, next(iter(describe({name: value})), own), setting))
    return advice
