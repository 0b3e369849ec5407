"""Whether to try again after an attempt, and with what change."""

from dataclasses import dataclass

from safelaunch.policy.diagnose import Cause
from safelaunch.policy.remedies import next_change
from safelaunch.policy.remedy import Adjustments, Change, Usage

RETRIED_CAUSES = (Cause.OUT_OF_MEMORY, Cause.KILLED)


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


@dataclass(frozen=True)
class Decision:
    retry: bool
    change: Change | None = None
    reason: str | None = None  # for stopping after a cause that is normally retried


def decide(situation: Situation) -> Decision:
    if situation.cause not in RETRIED_CAUSES:
        return Decision(retry=False)
    change = None
    if situation.cause == Cause.OUT_OF_MEMORY:
        change = next_change(situation.phases, situation.usage, situation.adjustments)
        if change is None and not situation.made_progress:
            reason = "no remedy is left, and the same attempt would end the same way"
            return Decision(retry=False, reason=reason)
    if situation.obstacle:
        return Decision(retry=False, change=change, reason=situation.obstacle)
    if situation.retries_allowed == 0:
        return Decision(retry=False, change=change, reason="--retries or --max_restarts is 0")
    if situation.retries_without_progress >= situation.retries_allowed:
        reason = (
            f"the {situation.retries_allowed} allowed in a row without a newer checkpoint are "
            "used up; --retries allows more"
        )
        return Decision(retry=False, change=change, reason=reason)
    return Decision(retry=True, change=change)
