"""Who is in an attempt, where each rank is, when it last made progress, and how it ended."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safelaunch.causes import Failure, Link
from safelaunch.host import processes
from safelaunch.protocol import Message, Phase, Progress
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.emergency import stack_file_name
from safelaunch.protocol.process import (
    ChildExited,
    CollectiveFailed,
    Goodbye,
    Hello,
    Raised,
    RankInfo,
    Welcome,
)
from safelaunch.protocol.step_state import SLOTS, STEP_STATE_NAME, SharedStepState
from safelaunch.protocol.training import SAMPLES_PREFIX
from safelaunch.ranks.server import Rank
from safelaunch.remedies.row import Adjustments

_SLOWEST_EXIT_S = 3
_SAVE_IS_STUCK_AFTER_S = 60  # without writing
_FINAL_SAVE_IS_OVER_AFTER_S = 2

_SUSPENDED_AFTER_S = 5  # between two of our ticks: Ctrl-Z, or Slurm's suspend
_SMOOTHING = 0.2
# NCCL's watchdog frees a waiting rank before it aborts it, so that rank may still make progress.
_SILENCE_IS_RECENT_S = 60
_RECURRING = {Phase.TRAIN, Phase.EVALUATE, Phase.SAVE}


class Lifelines:
    """One for each process: before Linux 5.6, any reader's exit signals all the other readers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[Path, int] = {}

    def open(self) -> Path | None:
        path = self._folder / f"lifeline-{os.urandom(4).hex()}"
        try:
            os.mkfifo(path)
            self._writers[path] = os.open(path, os.O_RDWR)
        except OSError:
            log_swallowed()
            return None
        return path

    def cut(self, path: Path) -> None:
        with suppress(KeyError):
            os.close(self._writers.pop(path))
        with suppress(OSError):
            path.unlink()

    def close(self) -> None:
        for path in list(self._writers):
            self.cut(path)


@dataclass
class _Life:
    lifeline: Path | None = None
    ended_s: float | None = None  # when it raised, said goodbye or vanished
    exception: str | None = None
    said_goodbye: bool = False
    was_loading_checkpoint: bool = False
    chain: tuple[Link, ...] = ()
    slot_index: int | None = None


class RankRegistry:
    def __init__(
        self,
        run_seed: int,
        adjustments: Adjustments,
        launcher_is_the_job: bool,
        runtime_folder: Path,
    ) -> None:
        self._folder = runtime_folder
        self._lifelines = Lifelines(runtime_folder)
        self.step_state: SharedStepState | None = None
        with suppress(OSError):
            self.step_state = SharedStepState(str(runtime_folder / STEP_STATE_NAME), create=True)
        self._free_slots = list(range(SLOTS)) if self.step_state else []
        self._ranks: list[Rank] | None = None
        self.clock = ProgressClock(time.monotonic())
        self._written_mib, self._wrote_s = 0, 0.0
        self.launcher_pid = 0
        self.about_checkpoints: Callable[[], dict[str, Any]] = dict  # further fields of `Welcome`
        self.statuses: dict[int, int] = {}
        self.collective_errors: dict[int, str] = {}  # by rank
        self._run_seed = run_seed
        self._adjustments = adjustments
        self.launcher_is_the_job = launcher_is_the_job
        self._lives: dict[Rank, _Life] = {}
        self._told_by_launcher: dict[int, Failure] = {}  # by rank
        self._hellos: Counter[int | None] = Counter()

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case Progress():
                rank.phase = message.phase
                rank.step = rank.step if message.step is None else message.step
                rank.beats += rank.slot is None
            case Hello():
                rank.answer(self._welcome(rank, message))
            case RankInfo():
                rank.info, self._ranks = message, None
                self.collective_errors.pop(rank.number, None)
                self._forget_earlier_launches()
            case Raised():
                life = self._end(rank)
                life.exception = f"{message.type_name}: {message.text}"
                life.was_loading_checkpoint = message.was_loading_checkpoint
                life.chain = tuple(Link(**each) for each in message.chain)
            case CollectiveFailed():
                self.collective_errors[rank.number] = message.error
            case Goodbye():
                self._end(rank).said_goodbye = True
            case ChildExited():
                self.statuses[message.pid] = message.status
                if message.rank is not None:
                    self._told_by_launcher[message.rank] = Failure(
                        time.monotonic(), message.rank, Phase.DATA, None, message.status
                    )
            case _:
                return False
        return True

    def _welcome(self, rank: Rank, hello: Hello) -> Welcome:
        rank.pid, rank.parent_pid = hello.pid, hello.parent_pid
        life = self._lives[rank] = _Life(self._lifelines.open())
        self._ranks = None
        if self.step_state and self._free_slots:
            life.slot_index = self._free_slots.pop()
            rank.slot = self.step_state.slot(life.slot_index)
            rank.slot.clear()
        return Welcome(
            seed=self._seed_for(hello.local_rank),
            adjustments=dict(self._adjustments),
            lifeline=str(life.lifeline) if life.lifeline else None,
            slot=life.slot_index,
            is_launcher=self._is_launcher(rank),
            **({} if self._is_launcher(rank) else self.about_checkpoints()),
        )

    def _forget_earlier_launches(self) -> None:
        """A launcher ends the peers of a failed rank at once, so a later rank is another job's."""
        recently_s = time.monotonic() - _SLOWEST_EXIT_S
        self._told_by_launcher = {
            rank: each for rank, each in self._told_by_launcher.items() if each.time_s > recently_s
        }

    def _is_launcher(self, process: Rank) -> bool:
        return process.pid == self.launcher_pid and not self.launcher_is_the_job

    def read_step_state(self) -> None:
        for rank in self.ranks():
            if slot := rank.slot:
                rank.step = slot.steps_plus_one - 1 if slot.steps_plus_one else rank.step
                rank.boundaries, rank.beats = slot.boundaries, slot.beats

    def boundaries(self) -> int:
        """The most that any live rank has passed."""
        return max((rank.boundaries for rank in self.ranks() if rank.is_connected), default=0)

    def is_finishing(self) -> bool:
        return {rank.phase for rank in self.ranks()} == {Phase.FINAL} and not self.failures()

    def is_writing_a_save(self, now_s: float) -> bool:
        saving = [
            rank
            for rank in self.ranks()
            if rank.is_connected and rank.phase in (Phase.SAVE, Phase.FINAL)
        ]
        written_mib = sum(processes.written_bytes(rank.pid) for rank in saving) >> 20
        if written_mib != self._written_mib or not self._wrote_s:
            self._written_mib, self._wrote_s = written_mib, now_s
        is_in_save = any(rank.phase == Phase.SAVE for rank in saving)
        patience_s = _SAVE_IS_STUCK_AFTER_S if is_in_save else _FINAL_SAVE_IS_OVER_AFTER_S
        return bool(saving) and now_s - self._wrote_s < patience_s

    def processes_with(self, pid: int) -> list[Rank]:
        return [each for each in self._lives if each.pid == pid and each.is_connected]

    def close(self) -> None:
        self._lifelines.close()
        if self.step_state:
            self.step_state.close()
        for pattern in (stack_file_name("*"), f"{SAMPLES_PREFIX}*"):
            for path in self._folder.glob(pattern):
                path.unlink(missing_ok=True)

    def _seed_for(self, local_rank: int | None) -> int:
        """Counted, so that a shell script's second training gets another seed than its first."""
        self._hellos[local_rank] += 1
        text = f"{self._run_seed} {local_rank} {self._hellos[local_rank]}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")

    def _end(self, rank: Rank) -> _Life:
        life = self._lives.setdefault(rank, _Life())
        life.ended_s = life.ended_s or time.monotonic()
        return life

    def drop(self, rank: Rank) -> None:
        life = self._end(rank)
        self.read_step_state()
        rank.slot = None
        if life.slot_index is not None:
            self._free_slots.insert(0, life.slot_index)
        if processes.is_running(rank.pid):  # it is finishing, or has become another program
            life.said_goodbye = True
            return
        if not life.said_goodbye and (fatal_signal := processes.fatal_signal(rank.pid)):
            self.statuses.setdefault(rank.pid, -fatal_signal)
        if life.lifeline:
            self._lifelines.cut(life.lifeline)

    def ranks(self) -> list[Rank]:
        """The latest process of each rank. Until one says so, the job's top Python processes."""
        if self._ranks is None:
            self._ranks = self._find_ranks()
        return self._ranks

    def _find_ranks(self) -> list[Rank]:
        ranks = [rank for rank in self._lives if rank.info]
        if not ranks:
            job = [rank for rank in self._lives if not self._is_launcher(rank)]
            pids = {rank.pid for rank in job}
            ranks = [rank for rank in job if rank.parent_pid not in pids]
        return list({rank.number: rank for rank in ranks}.values())

    def launcher_is_exiting(self) -> bool:
        recently_s = time.monotonic() - _SLOWEST_EXIT_S
        lives = (life for rank, life in self._lives.items() if rank.pid == self.launcher_pid)
        return any((life.ended_s or 0) > recently_s for life in lives)

    def is_short_of_ranks(self, nodes: int) -> bool:
        ranks = self.ranks()
        return any(rank.world_size > nodes * len(ranks) for rank in ranks)

    def as_failure(self, rank: Rank) -> Failure:
        life = self._lives[rank]
        return Failure(
            time_s=life.ended_s or time.monotonic(),
            rank=rank.number,
            phase=rank.phase,
            step=rank.step,
            status=self.statuses.get(rank.pid),
            exception=life.exception,
            said_goodbye=life.said_goodbye,
            was_loading_checkpoint=life.was_loading_checkpoint,
            chain=life.chain,
        )

    def failures(self) -> tuple[Failure, ...]:
        ended = (self.as_failure(rank) for rank in self.ranks() if self._lives[rank].ended_s)
        failed = (each for each in ended if each.status or each.exception or not each.said_goodbye)
        return (*failed, *self._failed_before_reporting())

    def _failed_before_reporting(self) -> list[Failure]:
        reported = {rank.number for rank in self.ranks() if rank.info}
        return [each for rank, each in self._told_by_launcher.items() if rank not in reported]

    def other_statuses(self) -> tuple[int, ...]:
        rank_pids = {rank.pid for rank in self.ranks()}
        return tuple(status for pid, status in self.statuses.items() if pid not in rank_pids)


class ProgressClock:
    def __init__(self, now_s: float) -> None:
        self.silence_s = 0.0
        self.usual_gap_s: float | None = None  # between steps
        self._longest_gaps_s: dict[frozenset[str], float] = {}
        self._phases: frozenset[str] = frozenset()
        self._mark: tuple[int, ...] = ()
        self._ticked_s = now_s
        self._ended_silence = (now_s, 0.0)  # when, and how long: the longest of the recent ones

    def ended_silence_s(self, now_s: float) -> float:
        ended_s, length_s = self._ended_silence
        return length_s if now_s - ended_s < _SILENCE_IS_RECENT_S else 0.0

    @property
    def longest_gap_s(self) -> float | None:
        """That the ranks have got over, in the phases that they are in now."""
        return self._longest_gaps_s.get(self._phases) if self._phases <= _RECURRING else None

    def tick(self, now_s: float, ranks: Sequence[Rank]) -> None:
        elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
        self.silence_s += min(elapsed_s, _SUSPENDED_AFTER_S)
        mark = (
            len(ranks),
            sum(rank.beats for rank in ranks),
            sum(rank.boundaries for rank in ranks),
        )
        if mark == self._mark:
            return
        if self.silence_s >= self.ended_silence_s(now_s):
            self._ended_silence = (now_s, self.silence_s)
        self._longest_gaps_s[self._phases] = max(
            self._longest_gaps_s.get(self._phases, 0), self.silence_s
        )
        if self._mark and mark[2] > self._mark[2] > 0:
            usual_s = self.silence_s if self.usual_gap_s is None else self.usual_gap_s
            self.usual_gap_s = usual_s + _SMOOTHING * (self.silence_s - usual_s)
        self._phases = frozenset(rank.phase for rank in ranks)
        self._mark, self.silence_s = mark, 0.0
