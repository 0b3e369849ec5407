"""Whether to try again after an attempt, when, and with what changes."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from safelaunch.causes import Cause, Sign
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.failures.policy.exceptions import is_named_by, transient_kind
from safelaunch.journal.policy.records import AttemptEnded
from safelaunch.protocol.process import FEATURE_OFF_PREFIX
from safelaunch.protocol.safety import SAFETY_FEATURE
from safelaunch.remedies.row import (
    EARLY_STOP_OFF,
    WORTH_AN_ATTEMPT_BYTES,
    Adjustments,
    Change,
    Usage,
)
from safelaunch.remedies.table import Table

# What may pass by itself, so that the same attempt is worth making again.
OUTAGE_CAUSES = (Cause.TRANSIENT_ERROR, Cause.DEVICE_FAULT)
CHANCE_CAUSES = (Cause.KILLED, Cause.STALLED, *OUTAGE_CAUSES)
RETRIED_CAUSES = (
    *CHANCE_CAUSES,
    Cause.OUT_OF_MEMORY,
    Cause.RESCUED,
    Cause.SHARED_MEMORY_FULL,
    Cause.GPU_OUT_OF_MEMORY,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.CRASH,
    Cause.BAD_CHECKPOINT,
    Cause.HOOK_FAILED,
)
RETRIED_IF_WANTED = (Cause.SCRIPT_ERROR, Cause.DISK_FULL)

_FAST_FAILURE_S = 120
_BACK_OFF_S = (0, 1, 4, 15, 60, 300)
_EMERGENCY_SAVES_ARE_CHEAP_AFTER_S = 1800  # of an attempt; a large job takes minutes to restart
_TAKEN_SHARE = 0.1
_ROOMIER_LIMIT = 1.05  # of the one that a job needed the last 2% of


class Situation(Struct, frozen=True):
    cause: str
    phases: frozenset[str]  # where the ranks were
    usage: Usage
    adjustments: Adjustments
    made_progress: bool  # the attempt left a newer checkpoint
    retries_without_progress: int  # made since the last newer checkpoint
    retries_allowed: int
    obstacle: str | None = None  # why a restart would be unsafe
    table: Table = Table()
    sign: str | None = None
    lasted_s: float = 0.0
    memory_came_back: bool = False  # another program had taken it
    can_fall_back: bool = False  # to the checkpoint before the one that would not load
    failed_feature: str | None = None
    can_ask_for_memory: bool = False  # of Slurm, by a requeue
    is_retry_wanted: bool = False
    follows_a_rescue: bool = False


class Decision(Struct, frozen=True):
    retry: bool
    changes: tuple[Change, ...] = ()
    reason: str | None = None  # for stopping after a cause that is normally retried
    delay_s: float = 0.0
    offers: tuple[str, ...] = ()  # of what might end a series of rescues


def is_retry_wanted(diagnosis: Diagnosis, retry_on: str | None, failed_feature: str | None) -> bool:
    """Although the same attempt may well end the same way."""
    chain = diagnosis.blamed.chain if diagnosis.blamed else ()
    has_lost_worker = diagnosis.cause == Cause.CRASH and bool(transient_kind(chain))
    return is_named_by(retry_on, chain) or has_lost_worker or failed_feature == SAFETY_FEATURE


def may_be_retried(cause: str, is_wanted: bool) -> bool:
    return cause in RETRIED_CAUSES or (is_wanted and cause in RETRIED_IF_WANTED)


def may_stop_early(
    adjustments: Adjustments,
    kill_would_take_us: bool,
    can_retry: bool,
    is_a_childs_doing: Callable[[], bool],
) -> bool:
    """The job might have fitted, so there must be a second chance, or else a kill of us too."""
    if EARLY_STOP_OFF in adjustments:
        return False
    return kill_would_take_us or (can_retry and not is_a_childs_doing())


def for_a_new_launch(
    adjustments: Adjustments, endings: Sequence[AttemptEnded], limit_bytes: int
) -> dict[str, int]:
    """With more memory than it was stopped under, a job is again ended ahead of the kernel."""
    stops = [each.limit_bytes or 0 for each in endings if each.sign == Sign.NO_TIME_TO_SAVE]
    has_more = bool(stops) and limit_bytes > stops[-1] * _ROOMIER_LIMIT
    return {
        name: value
        for name, value in adjustments.items()
        if not (has_more and name == EARLY_STOP_OFF)
    }


def _changes(situation: Situation) -> tuple[Change, ...]:
    cause, adjustments = situation.cause, situation.adjustments
    is_safety_saves_doing = situation.failed_feature == SAFETY_FEATURE
    if cause == Cause.HOOK_FAILED or (is_safety_saves_doing and cause != Cause.KILLED):
        name = f"{FEATURE_OFF_PREFIX}{situation.failed_feature}"
        return (
            () if name in adjustments else (Change(name, 1, f"without {situation.failed_feature}"),)
        )
    is_emergency = cause == Cause.RESCUED
    if situation.memory_came_back or (
        is_emergency and situation.lasted_s > _EMERGENCY_SAVES_ARE_CHEAP_AFTER_S
    ):
        return ()
    changes = situation.table.next_changes(
        Cause.OUT_OF_MEMORY if is_emergency else cause,
        situation.phases,
        situation.usage,
        adjustments,
        alters_unasked=not (is_emergency and situation.made_progress),
    )
    is_untried = situation.sign == Sign.NO_TIME_TO_SAVE and EARLY_STOP_OFF not in adjustments
    if is_untried and not changes and not situation.made_progress:  # it might just have fitted
        return (Change(EARLY_STOP_OFF, 1, "leaving the last 2% below the limit to the job"),)
    return changes


def _why_it_would_end_the_same(situation: Situation) -> str | None:
    if situation.cause == Cause.BAD_CHECKPOINT:
        return None if situation.can_fall_back else "there is no other checkpoint worth trying"
    if situation.cause in CHANCE_CAUSES or situation.made_progress or situation.memory_came_back:
        return None
    if situation.is_retry_wanted:
        return None
    offers = situation.table.offers(
        situation.cause, situation.phases, situation.usage, situation.adjustments
    )
    left = "the remedies that are left need your consent" if offers else "no remedy is left"
    return f"{left}, and the same attempt would end the same way"


def _offers(situation: Situation, changes: Sequence[Change]) -> tuple[str, ...]:
    """A job that is rescued again and again gets on, so nothing is altered for it unasked."""
    is_series = situation.cause == Cause.RESCUED and situation.follows_a_rescue
    has_large_workers = situation.usage.worker_bytes >= WORTH_AN_ATTEMPT_BYTES
    if not (is_series and has_large_workers and situation.made_progress):
        return ()
    adjustments = {**situation.adjustments, **{each.name: each.value for each in changes}}
    offers = situation.table.offers(
        Cause.OUT_OF_MEMORY, situation.phases, situation.usage, adjustments, alters_unasked=False
    )
    return tuple(offers[:1])


def _delay_s(situation: Situation, changes: Sequence[Change]) -> float:
    """An outage does not end sooner for a job that was slow to run into it."""
    is_outage = situation.cause in OUTAGE_CAUSES
    is_fast_repeat = not changes and situation.lasted_s < _FAST_FAILURE_S
    repeats = min(situation.retries_without_progress + is_outage, len(_BACK_OFF_S) - 1)
    return _BACK_OFF_S[repeats] * (is_outage or is_fast_repeat)


def decide(situation: Situation) -> Decision:
    if not may_be_retried(situation.cause, situation.is_retry_wanted):
        return Decision(retry=False)
    changes = _changes(situation)
    reason = None if changes else _why_it_would_end_the_same(situation)
    reason = reason or situation.obstacle
    if not reason and situation.retries_allowed == 0:
        reason = "--retries or --max_restarts is 0"
    if not reason and situation.retries_without_progress >= situation.retries_allowed:
        reason = (
            f"the {situation.retries_allowed} allowed in a row without a newer checkpoint are "
            "used up; --retries allows more"
        )
    if reason:
        return Decision(retry=False, changes=changes, reason=reason)
    if situation.can_ask_for_memory and any(each.name == EARLY_STOP_OFF for each in changes):
        # One kill by the kernel would mark the job OUT_OF_MEMORY.
        return Decision(retry=False, reason="no remedy is left but more memory")
    return Decision(True, changes, None, _delay_s(situation, changes), _offers(situation, changes))


def bytes_to_wait_for(first_limit_bytes: int, last_limit_bytes: int, peak_bytes: int) -> int | None:
    """How much must be free again, if another program took RAM that the attempt began with."""
    if last_limit_bytes > first_limit_bytes * (1 - _TAKEN_SHARE):
        return None
    return int(
        min(first_limit_bytes * (1 - _TAKEN_SHARE / 2), 2 * max(peak_bytes, last_limit_bytes))
    )
