"""Why an attempt ended, from the kernel's counters and the agent's events."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from signal import (
    SIGABRT,
    SIGBUS,
    SIGFPE,
    SIGHUP,
    SIGILL,
    SIGINT,
    SIGKILL,
    SIGSEGV,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
)

from msgspec import Struct

from safelaunch.causes import Cause, Failure, Sign
from safelaunch.failures.policy.exceptions import transient_kind
from safelaunch.host.policy import Space
from safelaunch.protocol.emergency import EMERGENCY_FEATURE
from safelaunch.protocol.process import CollectiveError

# In order: a later pattern may also match an earlier one's text.
_PATTERNS = (
    (
        Cause.SHARED_MEMORY_FULL,
        r"killed by signal: Bus error|out of shared memory|insufficient shared memory"
        r"|unable to (allocate|write to|mmap).{0,60}(shared memory|</torch_)"
        r"|(/dev/shm|shared memory segment).{0,100}No space left",
    ),
    (
        Cause.OUT_OF_MEMORY,
        r"(^|after |Array)MemoryError|DefaultCPUAllocator: (can't|not enough)|std::bad_alloc"
        r"|^(?!.*ibv_\w+).*Cannot allocate memory|in pin memory thread.*out of memory",
    ),
    (
        Cause.GPU_OUT_OF_MEMORY,
        r"OutOfMemoryError|(CUDA|HIP|XPU|NPU|MPS)( error:| backend)? out of memory"
        r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|Failed to CUDA calloc"
        r"|(Triton Error \[CUDA\]:|CUDA driver error:|Cuda failure( 2)?) '?out of memory",
    ),
    (Cause.DISK_FULL, r"No space left on device|Disk quota exceeded|Not enough disk space"),
    (
        Cause.COLLECTIVE_TIMEOUT,
        r"Timed out waiting \d+ms for|collective operation timeout|wait timeout after"
        r"|timed out in monitoredBarrier|failed to pass monitoredBarrier"
        r"|Timed out after \d+ seconds waiting for clients",
    ),
    (Cause.CRASH, r"DataLoader worker .* killed by signal: (Segmentation|Illegal|Floating)"),
    # An assert or an illegal address in a kernel is the script's, whatever fails after it.
    (
        Cause.DEVICE_FAULT,
        r"^(?!.*(device-side assert triggered|illegal memory access))"
        r".*(uncorrectable (ECC|NVLink) error|unspecified launch failure|busy or unavailable"
        r"|ncclRemoteError|communicator was aborted)",
    ),
)
_WORKER_KILLED = r"DataLoader worker .* is killed by signal: Killed"
_WORKER_GONE = (
    r"DataLoader worker .* exited unexpectedly(?! with exit code)|abruptly died|BrokenProcessPool"
)
_LOST_PEER = (
    r"(?<!\] )(?<!')Connection (closed|reset) by (remote )?peer"  # but not Python's own OSError
    r"|remote process exited|ncclRemoteError|communicator was aborted|gloo/transport.*Broken pipe"
)
_FAILED_WRITE = r"file write failed|unexpected pos \d+ vs \d+|iostream error"
_LOCKED_MEMORY = r"ibv_\w+ failed.*Cannot allocate memory"
_REFUSED_BY_VERSION = r"upgrade torch to at least v2\.6|Unsupported global: GLOBAL deepspeed\."
_ASKED_FOR = r"allocate ([\d.]+) (bytes|[KMGTPE]iB)"

# A killed rank's peers fail within moments, and may be heard first. A launcher's own SIGKILL
# for ranks that will not stop comes much later: 5 s at the earliest.
SAME_FAILURE_S = 2.0
# An OOM kill that the job outlived by this long is not why it failed.
OOM_STILL_RELEVANT_S = 120.0
_SHELL_SIGNAL_BASE = 128
_CRASH_SIGNALS = (SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE)


def cause_in(exception: str | None) -> str | None:
    return next(
        (cause for cause, found in _PATTERNS if re.search(found, exception or "", re.S)), None
    )


def tells_of_killed_worker(exception: str | None) -> bool:
    return bool(re.search(_WORKER_KILLED, exception or ""))


def tells_of_lost_worker(exception: str | None) -> bool:
    return bool(re.search(_WORKER_GONE, exception or ""))


def tells_of_lost_peer(exception: str | None) -> bool:
    return bool(re.search(_LOST_PEER, exception or ""))


def tells_of_failed_write(exception: str | None) -> bool:
    return bool(re.search(_FAILED_WRITE, exception or ""))


def tells_of_locked_memory(exception: str | None) -> bool:
    return bool(re.search(_LOCKED_MEMORY, exception or ""))


def bytes_asked_for(exception: str | None) -> int:
    """By the allocation that failed; 0 if the text does not say."""
    if not (match := re.search(_ASKED_FOR, exception or "")):
        return 0
    return int(float(match[1]) * (1 << 10 * "bKMGTPE".index(match[2][0])))


class Diagnosis(Struct, frozen=True):
    cause: str
    blamed: Failure | None = None
    is_guess: bool = False
    signal: int | None = None
    sign: str | None = None


@dataclass(frozen=True)
class Evidence:
    launcher_status: int
    ended_s: float
    failures: tuple[Failure, ...] = ()
    other_statuses: tuple[int, ...] = ()  # of the launcher's children that are not ranks
    stop_signal: int | None = None  # sent to us, or to a job that defers it
    stop_reached_script: bool = True
    oom_kills: int = 0
    last_oom_kill_s: float | None = None
    counts_only_this_job: bool = False
    largest_rank: Failure | None = None  # only where an OOM kill takes every rank at once
    host_is_the_limit: bool = False
    oom_killer: str | None = None  # one that runs in user space, while the host was short of RAM
    intervention: Diagnosis | None = None  # why we ended the attempt ourselves
    shared_memory: Space | None = None  # /dev/shm at its fullest, lately
    disk: Space | None = None  # the fullest of the output folders'
    silence_s: float = 0.0  # since any rank last made progress
    ended_silence_s: float = 0.0  # the longest that ended just before the first failure
    collective_timeout_s: int = 0
    collective_errors: Mapping[int, str] = field(default_factory=dict)  # NCCL's own, by rank
    failed_feature: str | None = None
    resumed_from_ours: bool = False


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


def _is_own(failure: Failure) -> bool:
    """Unlike a lost connection or the launcher's SIGTERM, which follow another rank's failure."""
    if failure.exception:
        return not tells_of_lost_peer(failure.exception)
    return signal_of(failure.status) != SIGTERM


def _was_signalled_while_exiting(failure: Failure) -> bool:
    is_exiting = failure.said_goodbye and not failure.exception
    return is_exiting and failure.status in (-SIGTERM, -SIGKILL)  # 137 is its own exit


def _failures_that_count(failures: tuple[Failure, ...]) -> Sequence[Failure]:
    """The launcher clears away an exiting rank only once another has failed."""
    others = [each for each in failures if not _was_signalled_while_exiting(each)]
    if any(map(_is_own, others)):
        return others
    if any(each.exception for each in others):
        return failures  # it may have left with an error status, and so cut off its peers
    return [each if each in others else replace(each, said_goodbye=False) for each in failures]


def _first_failures(evidence: Evidence) -> list[Failure]:
    in_order = sorted(_failures_that_count(evidence.failures), key=lambda failure: failure.time_s)
    return [each for each in in_order if each.time_s <= in_order[0].time_s + SAME_FAILURE_S]


def _vanished(failure: Failure, evidence: Evidence) -> bool:
    """No goodbye, no status, and no wrapper that reports some other signal."""
    signals = set(map(signal_of, (evidence.launcher_status, *evidence.other_statuses)))
    is_silent = failure.status is None and not failure.said_goodbye and not failure.exception
    return is_silent and (SIGKILL in signals or signals == {None})


def _first_to_fail(first: list[Failure]) -> Failure | None:
    """A rank that only lost its connection may still be heard before the one that failed."""
    return next(filter(_is_own, first), next(iter(first), None))


def _diagnose_kill(evidence: Evidence, first: list[Failure]) -> Diagnosis | None:
    blamed = _first_to_fail(first)
    killed = next(filter(was_killed, first), None) or next(
        (each for each in first if tells_of_killed_worker(each.exception)), None
    )
    lost_launcher = signal_of(evidence.launcher_status) == SIGKILL and not blamed
    vanished = next((each for each in first if _vanished(each, evidence)), None)
    lost_worker = next((each for each in first if tells_of_lost_worker(each.exception)), None)
    suspect = killed or vanished or lost_worker

    failed_s = first[0].time_s if first else evidence.ended_s
    last_oom_s = evidence.last_oom_kill_s
    is_oom_recent = last_oom_s is not None and failed_s - last_oom_s <= OOM_STILL_RELEVANT_S
    if is_oom_recent and (evidence.counts_only_this_job or suspect or lost_launcher):
        sign = Sign.HOST_KILL if evidence.host_is_the_limit else Sign.CGROUP_KILL
        is_guess = not evidence.counts_only_this_job
        victim = evidence.largest_rank or suspect or blamed
        return Diagnosis(Cause.OUT_OF_MEMORY, victim, is_guess, sign=sign)
    is_terminated = _first_signal(evidence, blamed) == SIGTERM
    if evidence.oom_killer and (suspect or lost_launcher or is_terminated):
        return Diagnosis(Cause.OUT_OF_MEMORY, suspect or blamed, True, sign=Sign.USER_SPACE_KILLER)
    if killed or vanished or lost_launcher:
        is_guess = not killed and signal_of(evidence.launcher_status) != SIGKILL
        return Diagnosis(Cause.KILLED, killed or vanished, is_guess)
    if lost_worker and not cause_in(lost_worker.exception):
        return Diagnosis(Cause.KILLED, lost_worker, is_guess=True)
    return None


def _first_signal(evidence: Evidence, blamed: Failure | None) -> int | None:
    if blamed and blamed.exception:
        return None
    if blamed and (blamed.status is not None or blamed.said_goodbye):
        return signal_of(blamed.status)
    wrappers = (evidence.launcher_status, *evidence.other_statuses)  # they alone saw how it ended
    return next(filter(None, map(signal_of, wrappers)), None)


def _diagnose_nccl(evidence: Evidence, blamed: Failure | None) -> Diagnosis | None:
    """Its watchdog aborts the communicators and then the process, and neither says why."""
    errors = evidence.collective_errors.values()
    if CollectiveError.TIMEOUT in errors:
        return Diagnosis(Cause.COLLECTIVE_TIMEOUT, blamed)
    if CollectiveError.FAULT in errors:
        return Diagnosis(Cause.DEVICE_FAULT, blamed)
    silence_s = max(evidence.silence_s, evidence.ended_silence_s)
    if silence_s >= 0.9 * evidence.collective_timeout_s > 0:
        return Diagnosis(Cause.COLLECTIVE_TIMEOUT, blamed, is_guess=True)
    return None


def _diagnose_exception(evidence: Evidence, blamed: Failure) -> Diagnosis:
    cause = cause_in(blamed.exception)
    if evidence.failed_feature == EMERGENCY_FEATURE and cause != Cause.OUT_OF_MEMORY:
        return Diagnosis(Cause.HOOK_FAILED, blamed)  # the job itself would not have saved there
    is_cut_off = cause == Cause.DEVICE_FAULT and tells_of_lost_peer(blamed.exception)
    if is_cut_off and (diagnosis := _diagnose_nccl(evidence, blamed)):
        return diagnosis
    if cause:
        return Diagnosis(
            cause, blamed, sign=Sign.ALLOCATOR if cause == Cause.OUT_OF_MEMORY else None
        )
    if tells_of_failed_write(blamed.exception) and evidence.disk and evidence.disk.is_full:
        return Diagnosis(Cause.DISK_FULL, blamed)
    if transient_kind(blamed.chain):
        return Diagnosis(Cause.TRANSIENT_ERROR, blamed)
    if evidence.failed_feature:
        return Diagnosis(Cause.HOOK_FAILED, blamed)
    is_refused = any(re.search(_REFUSED_BY_VERSION, each.text) for each in blamed.chain)
    if blamed.was_loading_checkpoint and is_refused:
        return Diagnosis(Cause.UNSUPPORTED_VERSIONS, blamed)
    if blamed.was_loading_checkpoint and evidence.resumed_from_ours:
        return Diagnosis(Cause.BAD_CHECKPOINT, blamed)
    return Diagnosis(Cause.SCRIPT_ERROR, blamed)


def _diagnose_signal(evidence: Evidence, blamed: Failure | None) -> Diagnosis:
    number = _first_signal(evidence, blamed)
    if number == SIGBUS and evidence.shared_memory and evidence.shared_memory.is_full:
        return Diagnosis(Cause.SHARED_MEMORY_FULL, blamed)
    # A rank that runs on after its communicators have gone may crash before it is aborted.
    is_aborted = number == SIGABRT or (number in _CRASH_SIGNALS and evidence.collective_errors)
    if is_aborted and (diagnosis := _diagnose_nccl(evidence, blamed)):
        return diagnosis
    if number in _CRASH_SIGNALS:
        return Diagnosis(Cause.CRASH, blamed)
    # The launcher sends these too, but only once another rank has failed.
    if number in (SIGTERM, SIGHUP, SIGUSR1, SIGUSR2):
        return Diagnosis(Cause.TERMINATED, blamed, signal=number)
    return Diagnosis(Cause.SCRIPT_ERROR, blamed)


def diagnose(evidence: Evidence) -> Diagnosis:
    # A script may take Ctrl-C as its cue to finish. After SIGTERM, a later launch must go on.
    has_finished = evidence.launcher_status == 0 and (
        evidence.stop_signal == SIGINT or not evidence.stop_reached_script
    )
    if evidence.stop_signal is not None and not has_finished:
        return Diagnosis(cause_of_stop(evidence.stop_signal), signal=evidence.stop_signal)
    if evidence.intervention:
        return evidence.intervention
    if evidence.launcher_status == 0:
        return Diagnosis(Cause.SUCCESS, next(filter(was_killed, evidence.failures), None))
    first = _first_failures(evidence)
    if kill := _diagnose_kill(evidence, first):
        return kill
    blamed = _first_to_fail(first)
    if blamed and blamed.exception:
        return _diagnose_exception(evidence, blamed)
    return _diagnose_signal(evidence, blamed)
