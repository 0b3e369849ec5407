"""When a Slurm job must save, whether it goes back into the queue, and with how much memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from signal import SIGUSR1, SIGUSR2

from safelaunch.sizes import GIB, MIB, format_size, size_word

LAST_MOMENT_S = 10  # before the end: an attempt that has not saved by then gives way to the requeue
_UNMEASURED_SAVE_S = 300  # a 70B model's full state, at 3 GB/s
_STEP_SPREAD = 1.5
_PACE_SPREAD = 1.1
_SAVE_SPREAD = 2  # a shared file system is that much slower on a bad day
_TIDYING_S = 20  # stopping the ranks, verifying the save and calling scontrol
_POLL_EVERY_S = (2, 60)  # every job of a cluster asks the same controller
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


@dataclass(frozen=True)
class NodeMemory:
    bytes: int
    source: str


def poll_interval_s(running_s: float, left_s: float) -> float:
    """Limits are mostly corrected just after the start, and extended just before the end."""
    shortest_s, longest_s = _POLL_EVERY_S
    return max(shortest_s, min(longest_s, running_s / 10, left_s / 10))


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
