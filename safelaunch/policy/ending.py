"""What an attempt's outcome on one node means for the whole job."""

from dataclasses import dataclass

from safelaunch.errors import SafelaunchError
from safelaunch.policy import symptoms
from safelaunch.policy.causes import MEMORY_CAUSES, Cause
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.retry import RETRIED_CAUSES
from safelaunch.policy.slurm import is_slurms
from safelaunch.policy.verdicts import explain


@dataclass(frozen=True)
class Ending:
    """How an attempt or a launch ended, the same on every node."""

    cause: str
    exit_status: int
    lines: tuple[str, ...] = ()
    signal: int | None = None
    is_ours: bool = True  # it happened on this node
    advice: tuple[str, ...] = ()
    shortfall_bytes: int | None = None  # where more of Slurm's memory would help
    is_clean: bool = False  # a success in which no rank failed, unlike some of `train.py | tee`
    has_progressed: bool = False  # the launch has left a newer checkpoint
    is_resumable: bool = True


class LaunchOverError(SafelaunchError):
    """The launch ends at once on every node, with no look at the disks."""

    def __init__(self, ending: Ending) -> None:
        super().__init__("\n".join(ending.lines))
        self.ending = ending
        self.exit_status = ending.exit_status


def ending_of(outcome: Outcome) -> Ending:
    cause, stop_signal = outcome.diagnosis.cause, outcome.diagnosis.signal
    is_clean = cause == Cause.SUCCESS and not outcome.evidence.failures
    lines = tuple(explain(outcome))
    return Ending(cause, outcome.exit_status, lines, stop_signal, is_clean=is_clean)


def has_last_words(outcome: Outcome, nodes: int) -> bool:
    """Whether what is left of the job gets time to end by itself."""
    blamed = outcome.diagnosis.blamed
    if nodes > 1 and blamed and symptoms.tells_of_lost_peer(blamed.exception):
        return False
    return outcome.diagnosis.cause not in RETRIED_CAUSES and not outcome.evidence.intervention


def slurm_shortfall_bytes(cause: str, outcome: Outcome) -> int | None:
    """None unless a larger allocation would help."""
    needs_more = cause in MEMORY_CAUSES and is_slurms(outcome.limit)
    return outcome.usage.shortfall_bytes if needs_more else None
