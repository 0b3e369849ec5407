"""What an attempt's outcome means for the job, and how we say it: cause, evidence, advice."""

import signal
from dataclasses import dataclass

from safelaunch.causes import MEMORY_CAUSES, STOP_REQUEST, Cause, Failure, Sign
from safelaunch.errors import EXIT_UNFINISHED, SafelaunchError
from safelaunch.failures.policy import diagnosis as symptoms
from safelaunch.failures.policy.diagnosis import cause_of_stop, signal_of
from safelaunch.failures.policy.exceptions import transient_kind
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import RETRIED_CAUSES
from safelaunch.host.policy import LimitKind, Space
from safelaunch.sizes import MIB, format_size
from safelaunch.wording import name_ranks, plural, signal_name, when

_STOPPERS = {Cause.TIME_LIMIT: "the time limit", Cause.STOPPED: "`safelaunch stop`"}


def _sentence(blamed: Failure | None, verb: str) -> str:
    if blamed is None or blamed.rank is None:
        return f"the job {verb}"
    return f"rank {blamed.rank} {verb} {when(blamed.phase, blamed.step)}"


def _error_of(blamed: Failure | None) -> str:
    return (blamed.exception or "").partition(":")[0] if blamed else ""


def _kind_of_worker(blamed: Failure) -> str:
    return (
        "loader worker" if "DataLoader" in (blamed.exception or "") else "data preparation process"
    )


def _memory_figures(outcome: Outcome) -> str:
    peak, limit = format_size(outcome.peak_bytes), outcome.limit
    return f"up to {peak} of {format_size(limit.bytes)} seen in use; the limit is {limit.source}"


def _proof_of_no_memory(outcome: Outcome) -> str:
    diagnosis, evidence = outcome.diagnosis, outcome.evidence
    match diagnosis.sign:
        case Sign.USER_SPACE_KILLER:
            return f"the signal probably came from {evidence.oom_killer}, which runs on this host"
        case Sign.ALLOCATOR if diagnosis.blamed:
            asked = symptoms.bytes_asked_for(diagnosis.blamed.exception)
            size = f" of {format_size(asked)}" if asked else ""
            return f"an allocation{size} was refused ({_error_of(diagnosis.blamed)})"
        case Sign.NO_TIME_TO_SAVE:
            return "with no time to save, safelaunch ended the attempt ahead of the kernel"
        case Sign.OVER_CAP:
            return "safelaunch ended the attempt at that limit"
        case Sign.THRASHING:
            return f"it was thrashing, with no progress for {evidence.silence_s:.0f} s"
        case Sign.FORECAST:
            if (growth_bytes := outcome.growth_bytes_per_step) < MIB:
                return f"it grew by {format_size(1000 * growth_bytes)} in 1,000 steps"
            return f"it grew by {format_size(growth_bytes)} a step"
    whole_host = " with the whole host out of RAM" * (diagnosis.sign == Sign.HOST_KILL)
    shared = ", though that count is not this job's alone" * diagnosis.is_guess
    return f"the kernel counted {plural(evidence.oom_kills, 'OOM kill')}{whole_host}{shared}"


def _space(space: Space | None) -> list[str]:
    if space is None:
        return []
    free, total = format_size(space.free_bytes), format_size(space.total_bytes)
    return [f"{space.folder} had {free} free of {total}"]


def _explain_memory(outcome: Outcome) -> list[str]:
    blamed = outcome.diagnosis.blamed
    first = _sentence(blamed, "ran out of host RAM")
    if outcome.diagnosis.cause == Cause.RESCUED:
        first = (
            f"host RAM was about to run out: all ranks saved step {outcome.saved_step} and stopped"
        )
    elif blamed and _has_lost_worker(blamed):
        first += f", and lost a {_kind_of_worker(blamed)}"
    if outcome.usage.data_place:
        first += f", in the map at {outcome.usage.data_place}"
    return [first, f"{_memory_figures(outcome)}; {_proof_of_no_memory(outcome)}"]


def _has_lost_worker(blamed: Failure) -> bool:
    text = blamed.exception
    return symptoms.tells_of_killed_worker(text) or symptoms.tells_of_lost_worker(text)


def _explain_kill(outcome: Outcome) -> list[str]:
    blamed, is_guess = outcome.diagnosis.blamed, outcome.diagnosis.is_guess
    verb = "vanished, probably by SIGKILL," if is_guess else "got a SIGKILL"
    if blamed and blamed.exception:
        verb = (
            f"lost a {_kind_of_worker(blamed)}{', probably' * is_guess} to SIGKILL{',' * is_guess}"
        )
    proof = "it came from elsewhere, since the kernel counted no OOM kill at the time"
    return [_sentence(blamed, verb), proof]


def _explain_timeout(outcome: Outcome) -> list[str]:
    diagnosis, evidence = outcome.diagnosis, outcome.evidence
    verb = (
        "was aborted, probably for waiting too long" if diagnosis.is_guess else "timed out waiting"
    )
    lines = [_sentence(diagnosis.blamed, f"{verb} for the other ranks")]
    waited = {
        each.rank
        for each in evidence.failures
        if symptoms.cause_in(each.exception) or symptoms.tells_of_lost_peer(each.exception)
    } | evidence.collective_errors.keys()
    if not diagnosis.is_guess and (late := sorted(outcome.step_by_rank.keys() - waited)):
        who = f"{'at least one of ' * (len(late) > 1)}{name_ranks(late)}"
        lines.append(f"{who} did not come within {evidence.collective_timeout_s} s")
    return lines


def _explain_stop(outcome: Outcome) -> list[str]:
    diagnosis = outcome.diagnosis
    cause = _STOPPERS.get(diagnosis.cause) or signal_name(diagnosis.signal or signal.SIGTERM)
    saved = f", after all ranks saved step {outcome.saved_step}" * (outcome.saved_step is not None)
    return [f"stopped by {cause}{saved}"]


def _explain_failure(outcome: Outcome) -> list[str]:
    blamed, evidence = outcome.diagnosis.blamed, outcome.evidence
    error = f" ({_error_of(blamed)})" if _error_of(blamed) else ""
    number = signal_of(blamed.status if blamed else evidence.launcher_status)
    died = f"died of {signal_name(number)}" if number and not error else None
    match outcome.diagnosis.cause:
        case Cause.SHARED_MEMORY_FULL:
            how = error or " (SIGBUS)"
            return [
                _sentence(blamed, "ran out of shared memory") + how,
                *_space(evidence.shared_memory),
            ]
        case Cause.GPU_OUT_OF_MEMORY:
            doubt = ["CUDA says the same when it cannot pin host memory"] * (
                "OutOfMemoryError" not in error
            )
            return [_sentence(blamed, "ran out of GPU memory") + error, *doubt]
        case Cause.DEVICE_FAULT:
            return [_sentence(blamed, "met a fault of a GPU or its network") + error]
        case Cause.TRANSIENT_ERROR if blamed:
            return [
                f"{_sentence(blamed, 'failed')}{error}; {transient_kind(blamed.chain)} may pass"
            ]
        case Cause.DISK_FULL:
            return [_sentence(blamed, "ran out of disk space") + error, *_space(evidence.disk)]
        case Cause.BAD_CHECKPOINT:
            return [f"rank {blamed.rank if blamed else 0} could not load the checkpoint{error}"]
        case Cause.UNSUPPORTED_VERSIONS:
            return [f"the installed libraries refuse to load the checkpoint{error}"]
        case Cause.HOOK_FAILED:
            return [_sentence(blamed, f"failed in safelaunch's {evidence.failed_feature}") + error]
        case Cause.CRASH:
            return [
                _sentence(
                    blamed, died or ("lost a loader worker to a crash" if error else "crashed")
                )
            ]
    policy = "" if outcome.is_retry_wanted else "; an error of the script's is not retried"
    hint = ["InfiniBand could not pin memory: raise `ulimit -l`"] * bool(
        blamed and symptoms.tells_of_locked_memory(blamed.exception)
    )
    return [f"{_sentence(blamed, died or 'failed')}{error}{policy}", *hint]


def _headline(outcome: Outcome) -> list[str]:
    blamed = outcome.diagnosis.blamed
    match outcome.diagnosis.cause:
        case Cause.SUCCESS:
            return (
                [_sentence(blamed, "was killed") + ", yet the command exited 0"] if blamed else []
            )
        case Cause.OUT_OF_MEMORY | Cause.RESCUED:
            return _explain_memory(outcome)
        case Cause.KILLED:
            return _explain_kill(outcome)
        case Cause.COLLECTIVE_TIMEOUT:
            return _explain_timeout(outcome)
        case Cause.STALLED:
            return [f"{_sentence(blamed, 'hung')}, and --stall-timeout has passed"]
        case Cause.INTERRUPTED | Cause.TERMINATED | Cause.TIME_LIMIT | Cause.STOPPED:
            return _explain_stop(outcome)
        case Cause.DIFFERENT_JOB | Cause.NODE_LOST:
            return outcome.refusal.splitlines()
    if outcome.refusal:
        return outcome.refusal.splitlines()
    return _explain_failure(outcome)


def explain(outcome: Outcome) -> list[str]:
    return [*_headline(outcome), *outcome.details]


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
    is_stop_wanted: bool = False  # by `safelaunch stop`, whatever came first and ended the launch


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


def ending_between_attempts(stop_signal: int) -> Ending:
    if stop_signal == STOP_REQUEST:
        return Ending(Cause.STOPPED, EXIT_UNFINISHED, (f"stopped by {_STOPPERS[Cause.STOPPED]}",))
    lines = (f"stopped by {signal_name(stop_signal)}",)
    return Ending(cause_of_stop(stop_signal), 128 + stop_signal, lines, stop_signal)


def has_last_words(outcome: Outcome, nodes: int) -> bool:
    """Whether what is left of the job gets time to end by itself."""
    blamed = outcome.diagnosis.blamed
    if nodes > 1 and blamed and symptoms.tells_of_lost_peer(blamed.exception):
        return False
    return outcome.diagnosis.cause not in RETRIED_CAUSES and not outcome.evidence.intervention


def slurm_shortfall_bytes(cause: str, outcome: Outcome) -> int | None:
    """None unless a larger allocation would help."""
    needs_more = cause in MEMORY_CAUSES and outcome.limit.kind is LimitKind.SLURM
    return outcome.usage.shortfall_bytes if needs_more else None
