"""Looks into a long silence: is the job working, and if not, where is each rank?"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from safelaunch.failures.policy import hangs
from safelaunch.failures.policy.hangs import Activity, Stack
from safelaunch.host.files import read_text
from safelaunch.host.processes import Work, work_by_pid
from safelaunch.protocol import Phase
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.emergency import (
    RUNS_PYTHON_LINE,
    STACK_SIGNAL,
    stack_file_name,
    stack_request_name,
)
from safelaunch.ranks.registry import ProgressClock
from safelaunch.ranks.server import Rank
from safelaunch.ranks.tree import ProcessTree

_WATCHED_SHARE = 0.75  # of the patience
_STACK_SAMPLES = 6
_STACK_SAMPLE_S = 0.25


def crash_stack(runtime_folder: Path, pid: int) -> Stack:
    return hangs.parse_crash(read_text(runtime_folder / stack_file_name(pid)))


class IdleVote(Protocol):
    count: int  # of nodes

    def is_idle_everywhere(self, is_idle_here: bool | None, may_ask: bool = True) -> bool: ...


class HangWatch:
    def __init__(
        self,
        runtime_folder: Path,
        tree: ProcessTree,
        progress_clock: ProgressClock,
        nodes: IdleVote,
        stall_timeout_s: float | None,
        say: Callable[[str], None],
        report: Callable[[str], None],
    ) -> None:
        self.stall_timeout_s = stall_timeout_s
        self.blamed_ranks: list[int] | None = None  # not None once the job is found to hang
        self._nodes = nodes
        self._say = say
        self._print_report = report
        self._folder = runtime_folder
        self._tree = tree
        self._progress_clock = progress_clock
        self._quiet_from_s = 0.0  # these times are within the silence
        self._before: tuple[float, dict[int, Work]] | None = None
        self._samples: list[dict[int, str]] = []  # what each rank wrote when asked
        self._asked_s: float | None = None
        self._last_silence_s = 0.0
        self._idle: Activity | None = None  # if the last look found no work

    def tick(self, ranks: Sequence[Rank]) -> None:
        silence_s, nodes = self._progress_clock.silence_s, self._nodes
        has_moved = silence_s == 0
        if has_moved and self.blamed_ranks is not None:
            self._say(f"the job is moving again, after {self._last_silence_s:.0f} s")
        self._last_silence_s = silence_s
        connected = [rank for rank in ranks if rank.is_connected]
        if has_moved:
            self._start_over(0)
            self.blamed_ranks = self._idle = None
        if has_moved or not ranks:
            nodes.is_idle_everywhere(False)
        elif self.blamed_ranks is not None or not connected:
            nodes.is_idle_everywhere(True, may_ask=False)
        elif nodes.is_idle_everywhere(self._look(connected, silence_s)) and self._idle:
            self._report(self._idle, silence_s)

    def _look(self, ranks: Sequence[Rank], silence_s: float) -> bool | None:
        """Whether this node is idle, each time that its patience runs out."""
        patience_s = hangs.patience_s(self._progress_clock.longest_gap_s, self.stall_timeout_s)
        quiet_s = silence_s - self._quiet_from_s
        if self._before is None and quiet_s >= patience_s * (1 - _WATCHED_SHARE):
            self._before = (silence_s, work_by_pid(self._tree.members()))
        elif self._before and quiet_s >= patience_s and self._has_sampled_stacks(ranks, silence_s):
            idle = self._activity_if_idle(ranks, silence_s, *self._before)
            if idle and self._interrupts_the_mute(ranks, idle.last_stacks, silence_s):
                return None
            self._idle = idle
            self._start_over(silence_s)
            return self._idle is not None
        return None

    def _start_over(self, silence_s: float) -> None:
        self._quiet_from_s, self._before, self._samples, self._asked_s = silence_s, None, [], None

    def _has_sampled_stacks(self, ranks: Sequence[Rank], silence_s: float) -> bool:
        if self._asked_s is not None:
            if silence_s < self._asked_s + _STACK_SAMPLE_S:
                return False
            self._samples.append(
                {rank.number: read_text(self._folder / stack_file_name(rank.pid)) for rank in ranks}
            )
        if len(self._samples) >= _STACK_SAMPLES:
            return True
        self._asked_s = silence_s
        for rank in ranks:
            with suppress(OSError):
                os.truncate(self._folder / stack_file_name(rank.pid), 0)
                request = self._folder / stack_request_name(rank.pid)
                os.close(os.open(request, os.O_WRONLY | os.O_NONBLOCK))
        return False

    def _interrupts_the_mute(
        self, ranks: Sequence[Rank], stacks: dict[int, Stack], silence_s: float
    ) -> bool:
        """For one more sample. It is safe only because they have run no Python since the first."""
        mute = [rank for rank in ranks if not stacks[rank.number]]
        if not mute or len(self._samples) > _STACK_SAMPLES:
            return False
        self._asked_s = silence_s
        for rank in mute:
            with suppress(OSError):
                os.kill(rank.pid, STACK_SIGNAL)
        return True

    def _activity(self, ranks: Sequence[Rank], span_s: float, before: dict[int, Work]) -> Activity:
        numbers = {rank.pid: rank.number for rank in ranks}
        io_bytes, helper_cpu_s, rank_shares = 0, 0.0, {}
        for pid, now in work_by_pid(self._tree.members()).items():
            then = before.get(pid, Work())
            io_bytes += max(0, now.io_bytes - then.io_bytes)
            helper_cpu_s += now.children_cpu_s - then.children_cpu_s
            if pid in numbers:
                rank_shares[numbers[pid]] = (now.own_cpu_s - then.own_cpu_s) / span_s
            else:
                helper_cpu_s += now.own_cpu_s - then.own_cpu_s
        answers = {n: [each.get(n, "") for each in self._samples] for n in numbers.values()}
        io_bytes -= sum(len(text) for texts in answers.values() for text in texts)  # our own doing
        stacks = {n: [*filter(None, map(hangs.parse_stack, texts))] for n, texts in answers.items()}
        running = frozenset(n for n, texts in answers.items() if RUNS_PYTHON_LINE in "".join(texts))
        counts = {n: hangs.parse_counts("".join(texts)) for n, texts in answers.items()}
        return Activity(
            io_bytes / span_s, helper_cpu_s / span_s, rank_shares, stacks, running, counts
        )

    def _activity_if_idle(
        self, ranks: Sequence[Rank], silence_s: float, since_s: float, before: dict[int, Work]
    ) -> Activity | None:
        activity = self._activity(ranks, max(silence_s - since_s, 1e-3), before)
        stepping = [rank.number for rank in ranks if rank.phase in (Phase.TRAIN, Phase.EVALUATE)]
        return None if hangs.is_working(activity, stepping) else activity

    def _report(self, idle: Activity, silence_s: float) -> None:
        stacks, late = idle.last_stacks, hangs.latecomers(idle.counts)
        self.blamed_ranks = hangs.to_blame(stacks, late, is_whole_job=self._nodes.count == 1)
        usual_s = self._progress_clock.usual_gap_s
        usual = f", where a step takes {usual_s:.2g} s" if usual_s else ""
        lines = [
            f"no rank has made progress or done any work for {silence_s:.0f} s{usual}",
            *hangs.stack_lines(stacks, late),
        ]
        if not self.stall_timeout_s:
            lines.append("leaving it running; --stall-timeout SECONDS would restart it")
        self._print_report("\n".join(lines))
