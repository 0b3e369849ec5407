"""The self-test's cases, and the verdict on each from what was seen of it."""

import signal
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

from safelaunch.causes import MEMORY_CAUSES, Cause
from safelaunch.sizes import MIB, format_size
from safelaunch.wording import plural

STEPS = 50
SAVE_EVERY_STEPS = 10
STEPS_FILE = "steps-{rank}"  # a line for each step: the process's id, and the step
WEIGHTS_FILE = "weights-{rank}"  # their digest, once the job has ended

_LEAST_ROOM_BYTES = 200 * MIB
_ROOM_SHARE = 0.1  # of the job's peak: the watchdog's margins are shares of the limit too
_SPARE_BYTES = 256 * MIB
_STOPPED_STATUS = 128 + signal.SIGTERM


class Case(str, Enum):
    UNDISTURBED = "undisturbed"
    KILL = "kill"
    SIGTERM = "sigterm"
    LEAK = "leak"


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


FAULTS = (Case.KILL, Case.SIGTERM, Case.LEAK)
_CAUSES_BY_FAULT = {
    Case.KILL: (Cause.KILLED,),
    Case.SIGTERM: (Cause.TERMINATED,),
    Case.LEAK: MEMORY_CAUSES,
}


@dataclass(frozen=True)
class Job:
    name: str  # of its script too
    libraries: tuple[str, ...]
    saves_by_itself: bool


JOBS = (
    Job("trainer", ("torch", "accelerate", "transformers"), saves_by_itself=True),
    Job("loop", ("torch", "accelerate"), saves_by_itself=False),
)


@dataclass(frozen=True)
class Seen:
    """Of one case, over all its launches."""

    statuses: tuple[int | None, ...]  # None for a launch that we gave up waiting for
    causes: tuple[str, ...]  # of each attempt's end, in the journal
    steps_by_process: tuple[tuple[int, ...], ...]  # as the last rank's processes noted them
    weights: tuple[str, ...]  # each rank's digest, or "" if it wrote none
    was_signalled: bool = False
    peak_bytes: int = 0
    output: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    text: str
    output: tuple[str, ...] = ()  # of the job, where something went wrong


@dataclass(frozen=True)
class Leak:
    limit_bytes: int
    bytes_per_step: int
    needed_bytes: int  # free RAM that holds all of it, should neither limit nor watchdog act


def plan_leak(peak_bytes: int) -> Leak:
    """One that gets to the limit half-way through the job."""
    room_bytes = max(_LEAST_ROOM_BYTES, int(peak_bytes * _ROOM_SHARE))
    return Leak(
        limit_bytes=peak_bytes + room_bytes,
        bytes_per_step=2 * room_bytes // STEPS,
        needed_bytes=peak_bytes + 2 * room_bytes + _SPARE_BYTES,
    )


def refuse_leak(leak: Leak, free_bytes: int) -> Verdict | None:
    if leak.needed_bytes <= free_bytes:
        return None
    needed, free = format_size(leak.needed_bytes), format_size(free_bytes)
    return Verdict(Outcome.SKIPPED, f"it needs {needed} of free RAM to be safe, and {free} is free")


def is_time_to_signal(case: Case, step: int, saved_steps: Sequence[int]) -> bool:
    """Between saves. A kill also waits for a checkpoint, and for a step that it lacks."""
    if step <= SAVE_EVERY_STEPS:
        return False
    return case is Case.SIGTERM or (case is Case.KILL and 0 < max(saved_steps, default=0) < step)


def why_unfinished(seen: Seen) -> str | None:
    if (status := seen.statuses[-1]) is None:
        return "did not end in time"
    if status:
        return f"ended with status {status}"
    return None if all(seen.weights) else "ended without writing its weights"


def judge_plain(plain: Seen) -> Verdict | None:
    """None if the job works without safelaunch."""
    if why := why_unfinished(plain):
        return Verdict(Outcome.FAILED, f"without safelaunch, the job {why}", plain.output)
    return None


def judge_undisturbed(ours: Seen, plain: Sequence[Seen]) -> Verdict:
    """Where the weights differ, a second plain run tells whether that is our doing."""
    if why := why_unfinished(ours):
        return Verdict(Outcome.FAILED, f"under safelaunch, the job {why}", ours.output)
    if ours.causes != (Cause.SUCCESS,):
        text = f"its attempts ended as {', '.join(ours.causes) or 'nothing in a journal'}"
        return Verdict(Outcome.FAILED, text, ours.output)
    if len({each.weights for each in plain}) > 1:
        text = "two runs without safelaunch end with different weights here"
        return Verdict(Outcome.INCONCLUSIVE, text)
    if ours.weights != plain[0].weights:
        text = "the weights differ from those of two equal runs without safelaunch"
        return Verdict(Outcome.FAILED, text, ours.output)
    return Verdict(Outcome.PASSED, "the same weights as without safelaunch")


def _why_not_resumed(case: Case, seen: Seen) -> str | None:
    if len(seen.steps_by_process) < 2:
        return "no second process took a step"
    for before, after in pairwise(seen.steps_by_process):
        if after[0] == 1:
            return "it began again at step 1"
        if after[0] > before[-1] + 1:
            return f"it went on at step {after[0]}, which leaves steps out"
    lost_steps = seen.steps_by_process[0][-1] + 1 - seen.steps_by_process[1][0]
    if case is Case.SIGTERM and lost_steps:
        return f"it was not saved, and lost {plural(lost_steps, 'step')}"
    return None


def _what_happened(case: Case, seen: Seen, leak: Leak) -> str:
    words = {Case.KILL: "killed", Case.SIGTERM: "stopped"}.get(case)
    if words is None:
        action = "saved ahead of" if seen.causes[0] == Cause.RESCUED else "ended unsaved at"
        words = f"{action} a limit of {format_size(leak.limit_bytes)}"
    return f"{words} after step {seen.steps_by_process[0][-1]}"


def _judge_the_fault_itself(case: Case, seen: Seen) -> Verdict | None:
    """None if it happened, in training, and safelaunch knew it for what it was."""
    is_missing = seen.causes == (Cause.SUCCESS,) if case is Case.LEAK else not seen.was_signalled
    if is_missing and not why_unfinished(seen):
        if case is Case.KILL:
            return Verdict(Outcome.FAILED, "the job ended with no checkpoint seen", seen.output)
        fault = "the leak did not reach the limit" if case is Case.LEAK else "no signal was sent"
        return Verdict(Outcome.INCONCLUSIVE, f"{fault} before the job ended", seen.output)
    if is_missing or not seen.steps_by_process:
        text = f"before the fault, the job {why_unfinished(seen) or 'noted no step'}"
    elif not seen.causes or seen.causes[0] not in _CAUSES_BY_FAULT[case]:
        text = f"the first attempt ended as {seen.causes[0] if seen.causes else 'nothing known'}"
    elif case is Case.SIGTERM and seen.statuses[0] != _STOPPED_STATUS:
        text = f"the stop gave status {seen.statuses[0]}, and not {_STOPPED_STATUS}"
    else:
        return None
    return Verdict(Outcome.FAILED, text, seen.output)


def judge_fault(case: Case, seen: Seen, leak: Leak, weights: tuple[str, ...] | None) -> Verdict:
    """`weights` are those of an undisturbed run, or None if two such runs differ."""
    if verdict := _judge_the_fault_itself(case, seen):
        return verdict
    happened = _what_happened(case, seen, leak)
    if why := why_unfinished(seen):
        return Verdict(Outcome.FAILED, f"{happened}; then the job {why}", seen.output)
    if why := _why_not_resumed(case, seen):
        return Verdict(Outcome.FAILED, f"{happened}; {why}", seen.output)
    resumed = f"{happened}, resumed after step {seen.steps_by_process[1][0] - 1}"
    if weights is None:
        return Verdict(Outcome.INCONCLUSIVE, f"{resumed}; the weights cannot be compared")
    if seen.weights != weights:
        text = f"{resumed}; the weights differ from an undisturbed run's"
        return Verdict(Outcome.FAILED, text, seen.output)
    return Verdict(Outcome.PASSED, f"{resumed}; the same weights")


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcomes)
    return ", ".join(f"{counts[each]} {each.value}" for each in Outcome if counts[each])


def exit_status(outcomes: Sequence[Outcome]) -> int:
    return int(Outcome.FAILED in outcomes or set(outcomes) == {Outcome.SKIPPED})


# What would make these jobs a part of the user's own: its launcher, its ranks and its settings.
_FOREIGN_PREFIXES = (
    *("SAFELAUNCH_", "ACCELERATE_", "FSDP_", "PET_", "TORCHELASTIC_", "MASTER_"),
    *("SLURM_", "PMI_", "PMIX_", "OMPI_", "MPI_", "MV2_"),
)
_FOREIGN_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
# Slurm's give the limit. Without the rest, a launch can neither requeue nor span nodes.
_KEPT_PREFIXES = ("SAFELAUNCH_DEBUG_LOG", "SLURM_MEM_PER_")
_KEPT_NAMES = ("SLURM_JOB_ID", "SLURM_JOB_SLUID", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE")


def without_foreign_variables(environ: Mapping[str, str]) -> dict[str, str]:
    def is_kept(name: str) -> bool:
        is_foreign = name.startswith(_FOREIGN_PREFIXES) or name in _FOREIGN_NAMES
        return not is_foreign or name.startswith(_KEPT_PREFIXES) or name in _KEPT_NAMES

    return {name: value for name, value in environ.items() if is_kept(name)}
