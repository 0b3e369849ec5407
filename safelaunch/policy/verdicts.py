"""How we say that an attempt ended: the cause first, then the evidence, then what to do."""

import signal

from safelaunch.policy import symptoms
from safelaunch.policy.causes import MEMORY_CAUSES, Cause, Sign
from safelaunch.policy.diagnose import Failure, Space, signal_of
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.wording import name_ranks, plural, signal_name, when
from safelaunch.protocol import Phase
from safelaunch.sizes import MIB, format_size

_MEMORY_ADVICE = {
    Phase.DATA: "prepare the data beforehand",
    Phase.LOAD: "load in bfloat16",
    Phase.SETUP: "load in bfloat16",
    Phase.EVALUATE: "reduce the logits in preprocess_logits_for_metrics, or evaluate on less data",
}
_ADVICE = {
    Cause.SHARED_MEMORY_FULL: "enlarge /dev/shm: --shm-size in Docker, an emptyDir in Kubernetes",
    Cause.GPU_OUT_OF_MEMORY: "try gradient checkpointing, shorter sequences or sharding",
    Cause.COLLECTIVE_TIMEOUT: "look for code that only some ranks run",
    Cause.DISK_FULL: "free some space, or lower save_total_limit",
    Cause.BAD_CHECKPOINT: "`safelaunch checkpoints --deep` finds damage; --fresh starts anew",
}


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
    }
    if not diagnosis.is_guess and (late := sorted(outcome.step_by_rank.keys() - waited)):
        who = f"{'at least one of ' * (len(late) > 1)}{name_ranks(late)}"
        lines.append(f"{who} did not come within {evidence.collective_timeout_s} s")
    return lines


def _explain_stop(outcome: Outcome) -> list[str]:
    cause = "the time limit"
    if outcome.diagnosis.cause != Cause.TIME_LIMIT:
        cause = signal_name(outcome.diagnosis.signal or signal.SIGTERM)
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
        case Cause.DISK_FULL:
            return [_sentence(blamed, "ran out of disk space") + error, *_space(evidence.disk)]
        case Cause.BAD_CHECKPOINT:
            return [f"rank {blamed.rank if blamed else 0} could not load the checkpoint{error}"]
        case Cause.HOOK_FAILED:
            return [_sentence(blamed, f"failed in safelaunch's {evidence.failed_feature}") + error]
        case Cause.CRASH:
            return [
                _sentence(
                    blamed, died or ("lost a loader worker to a crash" if error else "crashed")
                )
            ]
    return [
        f"{_sentence(blamed, died or 'failed')}{error}; an error of the script's is not retried"
    ]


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
        case Cause.INTERRUPTED | Cause.TERMINATED | Cause.TIME_LIMIT:
            return _explain_stop(outcome)
        case Cause.DIFFERENT_JOB | Cause.NODE_LOST:
            return outcome.refusal.splitlines()
    return _explain_failure(outcome)


def explain(outcome: Outcome) -> list[str]:
    return [*_headline(outcome), *outcome.details]


def advice(outcome: Outcome) -> list[str]:
    """Once we have nothing left to try."""
    cause, blamed = outcome.diagnosis.cause, outcome.diagnosis.blamed
    if cause not in MEMORY_CAUSES:
        return [_ADVICE[cause]] if cause in _ADVICE else []
    own = _MEMORY_ADVICE.get(
        blamed.phase if blamed else "", "look for what grows from step to step"
    )
    return [
        f"give it more than {format_size(outcome.limit.bytes)}, run fewer ranks per node, or {own}"
    ]
