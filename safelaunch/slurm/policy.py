"""When a Slurm job must save, whether it goes back into the queue, and with how much memory."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from signal import SIGUSR1, SIGUSR2

from msgspec import Struct

from safelaunch.sizes import GIB, MIB, format_size, size_word

LAST_MOMENT_S = 10  # before the end: an attempt that has not saved by then gives way to the requeue
_UNMEASURED_SAVE_S = 300  # a 70B model's full state, at 3 GB/s
_STEP_SPREAD = 1.5
_PACE_SPREAD = 1.1
_SAVE_SPREAD = 2  # a shared file system is that much slower on a bad day
_TIDYING_S = 20  # stopping the ranks, verifying the save and calling scontrol
_POLL_EVERY_S = (2, 60)  # every job of a cluster asks the same controller
_LOOK_AGAIN_S = 5  # before we act on an end time, which may have been put off
_UNSET_NODE_BYTES = MIB  # the RealMemory of a node for which slurm.conf gives none
_WARNING_WITHIN_S = 1800  # a --signal line asks for a few minutes' notice
_SHARE_OF_A_WHOLE_JOB = 0.75  # nodes with unequal CPU counts differ a little from the mean
_NEED_MARGIN = 1.25
_LEAST_GROWTH = 1.5  # a kill hides the true peak, and each requeue costs a wait in the queue


@dataclass(frozen=True)
class SlurmJob:
    """As the controller sees it now."""

    state: str
    reason: str
    start_s: float | None
    end_s: float | None  # None: no time limit
    allows_requeue: bool
    is_batch: bool
    restarts: int
    is_preempted: bool
    partition: str
    nodes: int
    node_bytes: int | None  # the allocation's mean

    @property
    def has_timed_out(self) -> bool:
        return self.state == "TIMEOUT" or self.reason == "TimeLimit"


class NodeMemory(Struct, frozen=True):
    bytes: int
    source: str


class MemoryLimit(Struct, frozen=True):
    """Of a cgroup that holds us."""

    bytes: int
    is_in_jobs_cgroup: bool  # by its path, which a cgroup namespace hides


def allocation_bytes(
    stated_bytes: Collection[int],
    limits: Collection[MemoryLimit],
    ask_controller: Callable[[], int | None],
) -> int | None:
    """What the variables state counts where a cgroup confirms it, or nothing else is known."""
    if confirmed := [limit.bytes for limit in limits if limit.bytes in stated_bytes]:
        return max(confirmed)
    size_bytes = ask_controller()
    if size_bytes is None:
        enforced_bytes = [limit.bytes for limit in limits if limit.is_in_jobs_cgroup]
        size_bytes = max(enforced_bytes or stated_bytes, default=0)
    return size_bytes if size_bytes > _UNSET_NODE_BYTES else None


def poll_interval_s(running_s: float, until_actions_s: Iterable[float], *, was_told: bool) -> float:
    """From one query to the next, since a limit can be changed while the job runs.

    A job that `was_told` its end in a variable asks seldom. Any other asks often at first, when
    limits are mostly corrected. Both ask once more before they act.
    """
    shortest_s, longest_s = _POLL_EVERY_S
    usual_s = longest_s if was_told else min(longest_s, running_s / 10)
    last_looks_s = (each_s - _LOOK_AGAIN_S for each_s in until_actions_s)
    return max(shortest_s, min([usual_s, *(each_s for each_s in last_looks_s if each_s > 0)]))


def notice_s(save_s: float | None, until_a_save_s: float, launched_with_s: float) -> float:
    """How long before the job's end to ask for a save, given the time that was left at launch."""
    guessed_s = until_a_save_s * _STEP_SPREAD
    if save_s is None:
        guessed_s += _UNMEASURED_SAVE_S
    # A guess must not use up a short job.
    return min(guessed_s, launched_with_s / 2) + _SAVE_SPREAD * (save_s or 0) + _TIDYING_S


def finishes_in_time(steps_s: float, longest_step_s: float, save_s: float, left_s: float) -> bool:
    """Whether the steps that are left, a last evaluation and the script's own save all fit."""
    return steps_s * _PACE_SPREAD + longest_step_s + _SAVE_SPREAD * save_s + _TIDYING_S < left_s


def why_it_was_stopped(job: SlurmJob, stop_signal: int | None, now_s: float) -> str | None:
    """What of Slurm's doing lies behind a signal. None if a person sent it, as with scancel."""
    if job.has_timed_out:
        return "reached its time limit"
    if job.is_preempted:
        return "was preempted"
    is_near_end = job.end_s is not None and job.end_s - now_s < _WARNING_WITHIN_S
    if stop_signal in (SIGUSR1, SIGUSR2) and is_near_end:
        return "is near its time limit"
    return None


def obstacle_to_requeue(job: SlurmJob, max_requeues: int) -> str | None:
    if job.state != "RUNNING" and not job.has_timed_out:
        return "Slurm is already ending it, or requeuing it by itself"
    if not job.is_batch:
        return "it was not submitted with sbatch"
    if not job.allows_requeue:
        return "it was submitted without --requeue"
    if job.restarts >= max_requeues:
        return f"the {max_requeues} requeues that --max-requeues allows are used up"
    return None


def requeue_notice(job: SlurmJob, max_requeues: int, *, appends_to_log: bool) -> str | None:
    """Slurm allows requeues unless told otherwise, so a script may not expect any."""
    if job.end_s is None or obstacle_to_requeue(job, max_requeues):
        return None
    notice = (
        f"at its time limit the job requeues itself ({job.restarts} of at most {max_requeues} "
        "times so far); --requeue off prevents that"
    )
    loss = "\na requeue may empty the job's log: add `#SBATCH --open-mode=append`"
    return notice + loss * (not appends_to_log)


def obstacle_to_more_time(job: SlurmJob, has_progressed: bool) -> str | None:
    if has_progressed or job.is_preempted:
        return None
    return "it has left no new checkpoint, so it would end the same way"


def memory_to_ask_for(allocated_bytes: int, shortfall_bytes: int) -> int:
    """Per node, in a round figure."""
    wanted = max(
        (allocated_bytes + shortfall_bytes) * _NEED_MARGIN, allocated_bytes * _LEAST_GROWTH
    )
    unit = GIB if wanted > 8 * GIB else 64 * MIB
    return math.ceil(wanted / unit) * unit


def largest_request(
    cap_bytes: int, node_sizes_bytes: Sequence[int], partition_bytes: int | None, job: SlurmJob
) -> NodeMemory:
    """Slurm accepts a size that too few nodes have, and the job then pends for ever."""
    enough_nodes = sorted(node_sizes_bytes, reverse=True)[: job.nodes]
    limits = [
        NodeMemory(cap_bytes, "--requeue-memory allows"),
        NodeMemory(enough_nodes[-1], f"the nodes of partition {job.partition} have"),
    ]
    if partition_bytes:
        limits.append(NodeMemory(partition_bytes, f"partition {job.partition} allows"))
    return min(limits, key=lambda limit: limit.bytes)


def obstacle_to_growth(
    job: SlurmJob, allocated_bytes: int, shortfall_bytes: int, most: NodeMemory
) -> str | None:
    if allocated_bytes < (job.node_bytes or 0) * _SHARE_OF_A_WHOLE_JOB:
        return "the limit is this step's own, well below the job's"
    need_bytes = allocated_bytes + shortfall_bytes
    if most.bytes // MIB * MIB > need_bytes:
        return None
    return f"it needs over {format_size(need_bytes)}, and {most.source} {format_size(most.bytes)}"


def mem_flag(size_bytes: int) -> str:
    return f"--mem={size_word(size_bytes // MIB * MIB)}"


@dataclass(frozen=True)
class Step:
    """The tasks that one `srun` has started."""

    job_id: int
    number: int
    tasks: int
    nodes: int
    node: int
    first_node: str
