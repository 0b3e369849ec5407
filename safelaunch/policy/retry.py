"""Whether to try again after an attempt, when, and with what changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from safelaunch.policy.causes import Cause, Sign
from safelaunch.policy.records import AttemptEnded
from safelaunch.policy.remedies.row import Adjustments, Change, Usage
from safelaunch.policy.remedies.table import Table
from safelaunch.protocol.process import FEATURE_OFF_PREFIX

# What may pass by itself, so that the same attempt is worth making again.
_CHANCE_CAUSES = (Cause.KILLED, Cause.STALLED)
RETRIED_CAUSES = (
    *_CHANCE_CAUSES,
    Cause.OUT_OF_MEMORY,
    Cause.RESCUED,
    Cause.SHARED_MEMORY_FULL,
    Cause.GPU_OUT_OF_MEMORY,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.CRASH,
    Cause.BAD_CHECKPOINT,
    Cause.HOOK_FAILED,
)
EARLY_STOP_OFF = FEATURE_OFF_PREFIX + "stopping ahead of the kernel"

_FAST_FAILURE_S = 120
_BACK_OFF_S = (0, 1, 4, 15, 60, 300)
_RESCUES_ARE_CHEAP_AFTER_S = 1800  # of an attempt; a large job takes minutes to restart
_TAKEN_SHARE = 0.1
_ROOMIER_LIMIT = 1.05  # of the one that a job needed the last 2% of


@dataclass(frozen=True)
class Situation:
    cause: str
    phases: frozenset[str]  # where the ranks were
    usage: Usage
    adjustments: Adjustments
    made_progress: bool  # the attempt left a newer checkpoint
    retries_without_progress: int  # made since the last newer checkpoint
    retries_allowed: int
    obstacle: str | None = None  # why a restart would be unsafe
    table: Table = field(default_factory=Table)
    sign: str | None = None
    lasted_s: float = 0.0
    memory_came_back: bool = False  # another program had taken it
    can_fall_back: bool = False  # to the checkpoint before the one that would not load
    failed_feature: str | None = None
    can_ask_for_memory: bool = False  # of Slurm, by a requeue


@dataclass(frozen=True)
class Decision:
    retry: bool
    changes: tuple[Change, ...] = ()
    reason: str | None = None  # for stopping after a cause that is normally retried
    delay_s: float = 0.0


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
    if cause == Cause.HOOK_FAILED:
        name = f"{FEATURE_OFF_PREFIX}{situation.failed_feature}"
        return (
            () if name in adjustments else (Change(name, 1, f"without {situation.failed_feature}"),)
        )
    is_rescue = cause == Cause.RESCUED
    if situation.memory_came_back or (
        is_rescue and situation.lasted_s > _RESCUES_ARE_CHEAP_AFTER_S
    ):
        return ()
    changes = situation.table.next_changes(
        Cause.OUT_OF_MEMORY if is_rescue else cause,
        situation.phases,
        situation.usage,
        adjustments,
        only_harmless=is_rescue and situation.made_progress,
    )
    is_untried = situation.sign == Sign.NO_TIME_TO_SAVE and EARLY_STOP_OFF not in adjustments
    if is_untried and not changes and not situation.made_progress:  # it might just have fitted
        return (Change(EARLY_STOP_OFF, 1, "leaving the last 2% below the limit to the job"),)
    return changes


def _why_it_would_end_the_same(situation: Situation) -> str | None:
    if situation.cause == Cause.BAD_CHECKPOINT:
        return None if situation.can_fall_back else "there is no other checkpoint worth trying"
    if situation.cause in _CHANCE_CAUSES or situation.made_progress or situation.memory_came_back:
        return None
    return "no remedy is left, and the same attempt would end the same way"


def decide(situation: Situation) -> Decision:
    if situation.cause not in RETRIED_CAUSES:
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
    is_fast_repeat = not changes and situation.lasted_s < _FAST_FAILURE_S
    repeats = min(situation.retries_without_progress, len(_BACK_OFF_S) - 1)
    return Decision(retry=True, changes=changes, delay_s=_BACK_OFF_S[repeats] * is_fast_repeat)


def bytes_to_wait_for(first_limit_bytes: int, last_limit_bytes: int, peak_bytes: int) -> int | None:
    """How much must be free again, if another program took RAM that the attempt began with."""
    if last_limit_bytes > first_limit_bytes * (1 - _TAKEN_SHARE):
        return None
    return int(
        min(first_limit_bytes * (1 - _TAKEN_SHARE / 2), 2 * max(peak_bytes, last_limit_bytes))
    )
