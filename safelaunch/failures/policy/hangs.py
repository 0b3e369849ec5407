"""Whether a silent job is hanging, and which rank is the odd one out."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from msgspec import Struct

from safelaunch.protocol.emergency import COLLECTIVES_PREFIX
from safelaunch.sizes import KIB
from safelaunch.wording import name_ranks

Stack = tuple[str, ...]  # innermost frame first, each as `file:line in function`
Counts = Mapping[str, int]  # of the collectives that a rank has started, by group

_TIMES_THE_LONGEST_GAP = 10
_LEAST_PATIENCE_S = 60
_PATIENCE_WITH_NO_HISTORY_S = 300
_WORKING_BYTES_PER_S = 16 * KIB  # above a tracker's chatter, and below any download
_BUSY_SHARE = 0.1
_HEADING = re.compile(r"^(?:Stack \(|(?:Current t|T)hread 0x)", re.MULTILINE)
_CRASH_HEADING = "Fatal Python error: "
_CRASHED_THREAD = re.compile(r"^Current thread 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_COUNTS = re.compile(rf"^{COLLECTIVES_PREFIX}(\{{.*\}})$", re.MULTILINE)
_MORE_THREADS = "..."  # than the hundred that a dump lists
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_IN_COLLECTIVE = re.compile(r".*/(torch/(distributed|autograd|nn/parallel)|deepspeed/comm)/")
_IN_DEBUGGER = re.compile(r".*/(bdb|pdb|pydevd\w*)\.py:")


class Activity(Struct, frozen=True):
    """What the job did while we watched it."""

    io_bytes_per_s: float
    helper_cpu_share: float  # of a core, by processes that are not ranks: workers, compilers
    rank_cpu_shares: Mapping[int, float]
    stacks: Mapping[int, Sequence[Stack]]  # several samples of each rank
    ranks_running_python: frozenset[int] = frozenset()  # in any of those samples
    counts: Mapping[int, Counts] = {}  # as last sampled

    @property
    def last_stacks(self) -> dict[int, Stack]:
        return {rank: each[-1] if each else () for rank, each in self.stacks.items()}


def parse_stack(text: str) -> Stack:
    """The main thread's, from the last of faulthandler's dumps, which list that thread last."""
    lines = _HEADING.split(text)[-1].splitlines()
    if _MORE_THREADS in lines:
        return ()
    matches = filter(None, map(_FRAME.fullmatch, lines))
    frames = (f"{each[1]}:{each[2]} in {each[3]}" for each in matches)
    return tuple(frame for frame in frames if "/safelaunch/agent/" not in frame)


def parse_crash(text: str) -> Stack:
    """The stack of the thread that crashed, or the main thread's if that one runs no Python."""
    _, heading, dump = text.rpartition(_CRASH_HEADING)
    if not heading:
        return ()
    crashed = _CRASHED_THREAD.search(dump)
    return parse_stack(crashed[1] if crashed else "") or parse_stack(dump)


def parse_counts(text: str) -> Counts:
    return json.loads(found[-1]) if (found := _COUNTS.findall(text)) else {}


def _leads(counts: Mapping[int, Counts]) -> list[tuple[int, int]]:
    """Each pair of ranks of which the first has started a collective that the second has not."""
    return [
        (first, second)
        for first, second in permutations(counts, 2)
        if any(count > counts[second].get(group, count) for group, count in counts[first].items())
    ]


def latecomers(counts: Mapping[int, Counts]) -> list[int]:
    """Those that another rank waits for, and that wait for none."""
    leads = _leads(counts)
    return sorted({second for _, second in leads} - {first for first, _ in leads})


def patience_s(longest_gap_s: float | None, stall_timeout_s: float | None) -> float:
    """How long a silence must last before we look into it."""
    if longest_gap_s is None:
        return stall_timeout_s or _PATIENCE_WITH_NO_HISTORY_S
    return stall_timeout_s or max(_LEAST_PATIENCE_S, _TIMES_THE_LONGEST_GAP * longest_gap_s)


def _is_waiting_for_others(stack: Stack) -> bool:
    return any(_IN_COLLECTIVE.match(frame) for frame in stack[:1])


def is_working(activity: Activity, stepping_ranks: Collection[int]) -> bool:
    """A rank that waits for its GPU burns a core, so where it may be, only movement counts.

    That is in training or evaluation, and wherever it has started a collective that a peer has not.
    """
    spinners = {*stepping_ranks, *(first for first, _ in _leads(activity.counts))}
    if activity.io_bytes_per_s > _WORKING_BYTES_PER_S or activity.helper_cpu_share > _BUSY_SHARE:
        return True
    for rank, stacks in activity.stacks.items():
        if any(_IN_DEBUGGER.match(frame) for stack in stacks for frame in stack):
            return True
        is_busy = activity.rank_cpu_shares.get(rank, 0) > _BUSY_SHARE
        # One that gives no stack is in C code that holds the GIL, as a collective does not.
        is_waiting = bool(stacks) and all(map(_is_waiting_for_others, stacks))
        is_computing = rank not in spinners and not is_waiting
        is_moving = len(set(stacks)) > 1 or rank in activity.ranks_running_python
        if is_busy and (is_moving or is_computing):
            return True
    return False


def _groups(stacks: Mapping[int, Stack]) -> dict[Stack, list[int]]:
    groups: dict[Stack, list[int]] = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        groups[stack].append(rank)
    return groups


def odd_ones_out(stacks: Mapping[int, Stack], late: Sequence[int] = ()) -> list[int]:
    """The latecomers; or else those outside a majority; or else those in no collective."""
    if late:
        return list(late)
    majority = max(_groups(stacks).values(), key=len, default=[])
    if 2 * len(majority) > len(stacks):
        return sorted(stacks.keys() - majority)
    absent = [rank for rank, stack in sorted(stacks.items()) if not _is_waiting_for_others(stack)]
    return absent if len(absent) < len(stacks) else []


def to_blame(stacks: Mapping[int, Stack], late: Sequence[int], is_whole_job: bool) -> list[int]:
    """A node's only rank has none to differ from, and may be waiting for another node's."""
    if len(stacks) > 1:
        return odd_ones_out(stacks, late)
    is_waiting = not is_whole_job and all(map(_is_waiting_for_others, stacks.values()))
    return [] if is_waiting else list(stacks)


def frame_lines(stack: Stack) -> list[str]:
    return [f"  {frame.rpartition('-packages/')[2]}" for frame in stack]


def stack_lines(stacks: Mapping[int, Stack], late: Sequence[int]) -> list[str]:
    lines = []
    if odd := odd_ones_out(stacks, late):
        why = ", with fewer collectives started" * bool(late)
        lines.append(f"{name_ranks(odd)} {'are' if len(odd) > 1 else 'is'} the odd one out{why}")
    elif len(stacks) > 1:
        lines.append("no rank stands out")
    for stack, ranks in sorted(_groups(stacks).items(), key=lambda item: item[1][0] not in odd):
        state = "innermost call first:" if stack else "no answer: stopped, or stuck in the kernel"
        lines += [f"{name_ranks(ranks)}, {state}", *frame_lines(stack)]
    return lines
