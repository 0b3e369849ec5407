"""Whether a silent job is hanging, and which rank is the odd one out."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from safelaunch.sizes import KIB
from safelaunch.wording import name_ranks

Stack = tuple[str, ...]  # innermost frame first, each as `file:line in function`

_TIMES_THE_LONGEST_GAP = 10
_LEAST_PATIENCE_S = 60
_PATIENCE_WITH_NO_HISTORY_S = 300
_WORKING_BYTES_PER_S = 16 * KIB  # above a tracker's chatter, and below any download
_BUSY_SHARE = 0.1
_HEADING = re.compile(r"^(?:Stack \(|Thread 0x)", re.MULTILINE)
_MORE_THREADS = "..."  # than the hundred that a dump lists
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_IN_COLLECTIVE = re.compile(r".*/(torch/(distributed|autograd|nn/parallel)|deepspeed/comm)/")
_IN_DEBUGGER = re.compile(r".*/(bdb|pdb|pydevd\w*)\.py:")


@dataclass(frozen=True)
class Activity:
    """What the job did while we watched it."""

    io_bytes_per_s: float
    helper_cpu_share: float  # of a core, by processes that are not ranks: workers, compilers
    rank_cpu_shares: Mapping[int, float]
    stacks: Mapping[int, Sequence[Stack]]  # several samples of each rank
    ranks_running_python: frozenset[int] = frozenset()  # in any of those samples


def parse_stack(text: str) -> Stack:
    """The main thread's, from the last of faulthandler's dumps, which list that thread last."""
    lines = _HEADING.split(text)[-1].splitlines()
    if _MORE_THREADS in lines:
        return ()
    matches = filter(None, map(_FRAME.fullmatch, lines))
    frames = (f"{each[1]}:{each[2]} in {each[3]}" for each in matches)
    return tuple(frame for frame in frames if "/safelaunch/agent/" not in frame)


def patience_s(longest_gap_s: float | None, stall_timeout_s: float | None) -> float:
    """How long a silence must last before we look into it."""
    if longest_gap_s is None:
        return stall_timeout_s or _PATIENCE_WITH_NO_HISTORY_S
    return stall_timeout_s or max(_LEAST_PATIENCE_S, _TIMES_THE_LONGEST_GAP * longest_gap_s)


def _is_waiting_for_others(stack: Stack) -> bool:
    return any(_IN_COLLECTIVE.match(frame) for frame in stack[:1])


def is_working(activity: Activity, may_spin: bool) -> bool:
    """`may_spin`: a rank that waits for its GPU burns a core, so there only movement counts."""
    if activity.io_bytes_per_s > _WORKING_BYTES_PER_S or activity.helper_cpu_share > _BUSY_SHARE:
        return True
    for rank, stacks in activity.stacks.items():
        if any(_IN_DEBUGGER.match(frame) for stack in stacks for frame in stack):
            return True
        is_busy = activity.rank_cpu_shares.get(rank, 0) > _BUSY_SHARE
        # One that gives no stack is in C code that holds the GIL, as a collective does not.
        is_waiting = bool(stacks) and all(map(_is_waiting_for_others, stacks))
        is_computing = not may_spin and not is_waiting
        is_moving = len(set(stacks)) > 1 or rank in activity.ranks_running_python
        if is_busy and (is_moving or is_computing):
            return True
    return False


def _groups(stacks: Mapping[int, Stack]) -> dict[Stack, list[int]]:
    groups: dict[Stack, list[int]] = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        groups[stack].append(rank)
    return groups


def odd_ones_out(stacks: Mapping[int, Stack]) -> list[int]:
    """Those outside a majority; failing that, those that are in no collective."""
    majority = max(_groups(stacks).values(), key=len, default=[])
    if 2 * len(majority) > len(stacks):
        return sorted(stacks.keys() - majority)
    absent = [rank for rank, stack in sorted(stacks.items()) if not _is_waiting_for_others(stack)]
    return absent if len(absent) < len(stacks) else []


def to_blame(stacks: Mapping[int, Stack], is_whole_job: bool) -> list[int]:
    """A node's only rank has none to differ from, and may be waiting for another node's."""
    if len(stacks) > 1:
        return odd_ones_out(stacks)
    is_waiting = not is_whole_job and all(map(_is_waiting_for_others, stacks.values()))
    return [] if is_waiting else list(stacks)


def frame_lines(stack: Stack) -> list[str]:
    return [f"  {frame.rpartition('-packages/')[2]}" for frame in stack]


def stack_lines(stacks: Mapping[int, Stack]) -> list[str]:
    lines = []
    if odd := odd_ones_out(stacks):
        lines.append(f"{name_ranks(odd)} {'are' if len(odd) > 1 else 'is'} the odd one out")
    elif len(stacks) > 1:
        lines.append("no rank stands out")
    for stack, ranks in sorted(_groups(stacks).items(), key=lambda item: item[1][0] not in odd):
        state = "innermost call first:" if stack else "no answer: stopped, or stuck in the kernel"
        lines += [f"{name_ranks(ranks)}, {state}", *frame_lines(stack)]
    return lines
