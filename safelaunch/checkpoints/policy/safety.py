"""When a safety checkpoint is due, and whether the disk has room for it."""

import math
from collections.abc import Collection

from msgspec import Struct

from safelaunch.causes import MEMORY_CAUSES, Cause
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import Saved
from safelaunch.protocol import Phase
from safelaunch.protocol.safety import EvaluationAhead

AUTO, OFF = "auto", "off"
FIRST_AFTER_S = 60

_MOST_SHARE_OF_TIME = 0.018  # 2%, and a save may take longer than the ones before
_LEAST_SAVE_S = 0.25  # for an estimate: the census, and the ranks' meeting
_LIFETIMES_S = (3600, 86_400)  # what we expect of a run that has never died: as long again
_ROOM_FOR_A_SAVE = 1.1
_GUESS_MAY_BE_SHORT_BY = 2  # an evaluation's rows may be longer than the training's
_CHEAP_SAVE_S = 5
_COST_NO_STEP = (Cause.SUCCESS, Cause.RESCUED, Cause.TERMINATED, Cause.TIME_LIMIT)
_ASKED_FOR = (Cause.INTERRUPTED, Cause.STOPPED, Cause.DIFFERENT_JOB)


class Exposure(Struct, frozen=True):
    """How long a run has been running, and how often it has died in training."""

    seconds: float
    deaths: int


def exposure_before(history: History) -> Exposure:
    """Of the attempts before the latest."""
    seconds, deaths = 0.0, 0
    for began, following in zip(history.begun, history.begun[1:], strict=False):
        start_s, next_s = began.time_s, following.time_s
        ended = next((x for x in history.endings if start_s <= x.time_s <= next_s), None)
        if ended and ended.cause != Cause.SUPERVISOR_LOST:
            seconds += ended.time_s - start_s
            deaths += bool(ended.last_step) and ended.cause not in (*_COST_NO_STEP, *_ASKED_FOR)
        else:  # the machine went, some time after the last save
            saves_s = (x.time_s for x in history.saves.values() if start_s <= x.time_s <= next_s)
            seconds, deaths = seconds + max(saves_s, default=start_s) - start_s, deaths + 1
    return Exposure(seconds, deaths)


def estimated_save_s(writing_s: float) -> float:
    return _LEAST_SAVE_S + writing_s


def interval_s(every: str | float, exposure: Exposure, save_s: float) -> float:
    """From the end of any save to ours. Under `auto`, Young and Daly's, within the budget."""
    if not isinstance(every, str):
        return every
    if every == OFF or exposure.seconds < FIRST_AFTER_S:
        return math.inf
    lifetime_s = min(max(exposure.seconds, _LIFETIMES_S[0]), _LIFETIMES_S[1])
    if exposure.deaths:
        lifetime_s = min(exposure.seconds / exposure.deaths, _LIFETIMES_S[1])
    return max(math.sqrt(2 * save_s * lifetime_s), save_s / _MOST_SHARE_OF_TIME)


def fatal_evaluations(history: History) -> set[int | None]:
    """The steps after which an attempt has run out of RAM in one."""
    endings = (each for each in history.endings if each.cause in MEMORY_CAUSES)
    return {each.last_step for each in endings if each.phase == Phase.EVALUATE}


def is_due_before(
    evaluation: EvaluationAhead,
    ranks: int,
    fatal_steps: Collection[int | None],
    unsaved_s: float,
    save_s: float,
) -> bool:
    """If it may not fit. For a mere guess, the save must not cost more than is at stake."""
    may_not_fit = ranks * evaluation.need_bytes * _GUESS_MAY_BE_SHORT_BY > evaluation.headroom_bytes
    is_worth_it = save_s <= max(unsaved_s, _CHEAP_SAVE_S)
    return evaluation.step in fatal_steps or (may_not_fit and is_worth_it)


def size_bytes_of(save: Saved | None, otherwise_bytes: int = 0) -> int:
    return sum(size_bytes for size_bytes, _ in save.files.values()) if save else otherwise_bytes


def disk_bytes_needed(*saves_bytes: int) -> int:
    return int(sum(saves_bytes) * _ROOM_FOR_A_SAVE)
