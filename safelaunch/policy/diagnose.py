"""Why an attempt ended, from the kernel's counters and the agent's events."""

import re
from dataclasses import dataclass
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

# A killed rank's peers fail within moments, and may be heard first. A launcher's own SIGKILL
# for ranks that will not stop comes much later: 5 s at the earliest.
SAME_FAILURE_S = 2.0
# An OOM kill that the job outlived by this long is not why it failed.
OOM_STILL_RELEVANT_S = 120.0
_SHELL_SIGNAL_BASE = 128
_WORKER_KILLED = re.compile(r"DataLoader worker .* is killed by signal: Killed")
_WORKER_GONE = re.compile(r"DataLoader worker .* exited unexpectedly|abruptly died")


class Cause:
    """These names appear in the journal."""

    SUCCESS = "success"
    OUT_OF_MEMORY = "out_of_memory"
    KILLED = "killed"
    SCRIPT_ERROR = "script_error"
    INTERRUPTED = "interrupted"
    TERMINATED = "terminated"
    SUPERVISOR_LOST = "supervisor_lost"
    DIFFERENT_JOB = "different_job"


@dataclass(frozen=True)
class Failure:
    """A rank that raised, exited with an error, or vanished."""

    time_s: float
    rank: int | None
    phase: str
    step: int | None
    status: int | None = None  # negative for a signal; None if nobody saw it
    exception: str | None = None
    said_goodbye: bool = False


@dataclass(frozen=True)
class Evidence:
    launcher_status: int
    ended_s: float
    failures: tuple[Failure, ...] = ()
    other_statuses: tuple[int, ...] = ()  # of the launcher's children that are not ranks
    stop_signal: int | None = None  # sent to us
    oom_kills: int = 0
    last_oom_kill_s: float | None = None
    counts_only_this_job: bool = False
    over_limit: Failure | None = None  # the largest rank, when we ended the attempt ourselves


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    blamed: Failure | None = None
    is_guess: bool = False
    signal: int | None = None


def signal_of(status: int | None) -> int | None:
    """A shell reports a signal as 128+N."""
    if status is None or 0 <= status <= _SHELL_SIGNAL_BASE or status > _SHELL_SIGNAL_BASE + 64:
        return None
    return -status if status < 0 else status - _SHELL_SIGNAL_BASE


def cause_of_stop(stop_signal: int) -> str:
    return Cause.INTERRUPTED if stop_signal == SIGINT else Cause.TERMINATED


def was_killed(failure: Failure) -> bool:
    """A rank that had already failed or finished was only cleared away."""
    return not (failure.said_goodbye or failure.exception) and signal_of(failure.status) == SIGKILL


def _first_failures(evidence: Evidence) -> list[Failure]:
    in_order = sorted(evidence.failures, key=lambda failure: failure.time_s)
    return [each for each in in_order if each.time_s <= in_order[0].time_s + SAME_FAILURE_S]


def _vanished(failure: Failure, evidence: Evidence) -> bool:
    """No goodbye, no status, and no wrapper that reports some other signal."""
    signals = set(map(signal_of, (evidence.launcher_status, *evidence.other_statuses)))
    is_silent = failure.status is None and not failure.said_goodbye and not failure.exception
    return is_silent and (SIGKILL in signals or signals == {None})


def diagnose(evidence: Evidence) -> Diagnosis:
    # A script may take Ctrl-C as its cue to finish. After SIGTERM, a later launch must go on.
    has_finished = evidence.stop_signal == SIGINT and evidence.launcher_status == 0
    if evidence.stop_signal is not None and not has_finished:
        return Diagnosis(cause_of_stop(evidence.stop_signal), signal=evidence.stop_signal)
    if evidence.over_limit:
        return Diagnosis(Cause.OUT_OF_MEMORY, evidence.over_limit)
    if evidence.launcher_status == 0:
        return Diagnosis(Cause.SUCCESS, next(filter(was_killed, evidence.failures), None))

    first = _first_failures(evidence)
    blamed = first[0] if first else None
    killed = next(filter(was_killed, first), None) or next(
        (each for each in first if _WORKER_KILLED.search(each.exception or "")), None
    )
    launcher_signal = signal_of(evidence.launcher_status)
    vanished = next((each for each in first if _vanished(each, evidence)), None)
    lost_worker = next((each for each in first if _WORKER_GONE.search(each.exception or "")), None)
    suspect = killed or vanished or lost_worker
    something_was_killed = bool(suspect) or (launcher_signal == SIGKILL and not blamed)

    failed_s = blamed.time_s if blamed else evidence.ended_s
    last_oom_s = evidence.last_oom_kill_s
    is_oom_recent = last_oom_s is not None and failed_s - last_oom_s <= OOM_STILL_RELEVANT_S
    if is_oom_recent and (evidence.counts_only_this_job or something_was_killed):
        is_guess = not evidence.counts_only_this_job
        return Diagnosis(Cause.OUT_OF_MEMORY, suspect or blamed, is_guess)
    if killed or vanished or (launcher_signal == SIGKILL and not blamed):
        is_guess = not killed and launcher_signal != SIGKILL
        return Diagnosis(Cause.KILLED, killed or vanished, is_guess)

    # The launcher sends these too, but only once another rank has failed.
    first_signal = signal_of(blamed.status) if blamed else launcher_signal
    if first_signal in (SIGTERM, SIGHUP, SIGUSR1, SIGUSR2) and not (blamed and blamed.exception):
        return Diagnosis(Cause.TERMINATED, blamed, signal=first_signal)
    return Diagnosis(Cause.SCRIPT_ERROR, blamed)
