"""How an attempt ended, and how we say so: the cause first, then the evidence."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch.errors import EXIT_OUT_OF_MEMORY, EXIT_USAGE
from safelaunch.policy.budget import Budget
from safelaunch.policy.diagnose import Cause, Diagnosis, Evidence, Failure, signal_of
from safelaunch.policy.remedy import Usage
from safelaunch.protocol import Phase
from safelaunch.sizes import format_size

_WHILE = {
    Phase.DATA: "while starting or preparing data",
    Phase.LOAD: "while loading the model",
    Phase.SETUP: "while setting up",
    Phase.RESUME: "while resuming",
    Phase.TRAIN: "while training, after step {step}",
    Phase.EVALUATE: "while evaluating at step {step}",
    Phase.SAVE: "while saving step {step}",
    Phase.FINAL: "after training, in the final save or evaluation",
}
_ADVICE = {
    Phase.DATA: "prepare the data beforehand",
    Phase.LOAD: "load in bfloat16",
    Phase.SETUP: "load in bfloat16",
    Phase.EVALUATE: "set eval_accumulation_steps, or evaluate on less data",
}


@dataclass(frozen=True)
class Outcome:
    diagnosis: Diagnosis
    evidence: Evidence
    phases: frozenset[str]  # of all ranks at the end; empty if none reported in
    is_in_view: bool  # whether we would have seen any training that it did
    shared_weights: bool
    usage: Usage
    peak_bytes_by_phase: Mapping[str, int]
    limit: Budget
    model_folder: str | None = None
    refusal: str = ""

    @property
    def exit_status(self) -> int:
        match self.diagnosis.cause:
            case Cause.OUT_OF_MEMORY:
                return EXIT_OUT_OF_MEMORY
            case Cause.KILLED:
                return 128 + signal.SIGKILL
            case Cause.DIFFERENT_JOB:
                return EXIT_USAGE
        if self.diagnosis.signal:
            return 128 + self.diagnosis.signal
        status = self.evidence.launcher_status
        return 128 - status if status < 0 else status


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _sentence(blamed: Failure | None, verb: str) -> str:
    if blamed is None or blamed.rank is None:
        return f"the job {verb}"
    return f"rank {blamed.rank} {verb} {_WHILE[blamed.phase].format(step=blamed.step or 0)}"


def _memory_figures(outcome: Outcome) -> str:
    peak = format_size(max(outcome.peak_bytes_by_phase.values(), default=0))
    limit = outcome.limit
    return f"up to {peak} of {format_size(limit.bytes)} seen in use; the limit is {limit.source}"


def explain(outcome: Outcome) -> list[str]:
    diagnosis, evidence = outcome.diagnosis, outcome.evidence
    blamed = diagnosis.blamed
    match diagnosis.cause:
        case Cause.OUT_OF_MEMORY:
            kills = f"{evidence.oom_kills} OOM kill{'' if evidence.oom_kills == 1 else 's'}"
            proof = f"the kernel counted {kills}"
            if evidence.over_limit:
                proof = "safelaunch ended the attempt at that limit"
            elif diagnosis.is_guess:
                proof += ", though that count is not this job's alone"
            return [
                _sentence(blamed, "ran out of host RAM"),
                f"{_memory_figures(outcome)}; {proof}",
            ]
        case Cause.KILLED:
            verb = "vanished, probably by SIGKILL," if diagnosis.is_guess else "got a SIGKILL"
            if blamed and blamed.exception:
                verb = "lost a loader worker to SIGKILL"
            return [
                _sentence(blamed, verb),
                "it came from elsewhere, since the kernel counted no OOM kill at the time",
            ]
        case Cause.SCRIPT_ERROR:
            number = signal_of(blamed.status) if blamed and not blamed.exception else None
            verb = f"died of {_signal_name(number)}" if number else "failed"
            detail = (
                f" ({blamed.exception.partition(':')[0]})" if blamed and blamed.exception else ""
            )
            return [f"{_sentence(blamed, verb)}{detail}; an error of the script's is not retried"]
        case Cause.INTERRUPTED | Cause.TERMINATED:
            return [f"stopped by {_signal_name(diagnosis.signal or signal.SIGTERM)}"]
        case Cause.DIFFERENT_JOB:
            return outcome.refusal.splitlines()
    return [_sentence(blamed, "was killed") + ", yet the command exited 0"] if blamed else []


def advice(outcome: Outcome) -> str:
    """For a job that ran out of memory, once we have nothing left to try."""
    blamed = outcome.diagnosis.blamed
    own = _ADVICE.get(blamed.phase if blamed else "", "look for what grows from step to step")
    return (
        f"give it more than {format_size(outcome.limit.bytes)}, run fewer ranks per node, or {own}"
    )
