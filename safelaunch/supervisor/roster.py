"""Who is in an attempt, where each rank is, and how each one ended."""

import hashlib
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safelaunch.host import processes
from safelaunch.policy.diagnose import Failure
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.protocol import Message, Phase, Progress
from safelaunch.protocol.board import BOARD_NAME, SLOTS, Board
from safelaunch.protocol.process import ChildExited, Goodbye, Hello, Raised, RankInfo, Welcome
from safelaunch.protocol.rescue import stack_file_name
from safelaunch.supervisor.lifelines import Lifelines
from safelaunch.supervisor.server import Rank

_SLOWEST_EXIT_S = 3


@dataclass
class _Life:
    lifeline: Path | None = None
    ended_s: float | None = None  # when it raised, said goodbye or vanished
    exception: str | None = None
    said_goodbye: bool = False
    was_loading_checkpoint: bool = False
    slot_index: int | None = None


class Roster:
    def __init__(
        self,
        run_seed: int,
        adjustments: Adjustments,
        launcher_is_the_job: bool,
        runtime_folder: Path,
    ) -> None:
        self._folder = runtime_folder
        self._lifelines = Lifelines(runtime_folder)
        self.board: Board | None = None
        with suppress(OSError):
            self.board = Board(str(runtime_folder / BOARD_NAME), create=True)
        self._free_slots = list(range(SLOTS)) if self.board else []
        self._ranks: list[Rank] | None = None
        self.launcher_pid = 0
        self.statuses: dict[int, int] = {}
        self._run_seed = run_seed
        self._adjustments = adjustments
        self._launcher_is_the_job = launcher_is_the_job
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
                self._forget_earlier_launches()
            case Raised():
                life = self._end(rank)
                life.exception = f"{message.type_name}: {message.text}"
                life.was_loading_checkpoint = message.was_loading_checkpoint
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
        if self.board and self._free_slots:
            life.slot_index = self._free_slots.pop()
            rank.slot = self.board.slot(life.slot_index)
            rank.slot.clear()
        return Welcome(
            seed=self._seed_for(hello.local_rank),
            adjustments=dict(self._adjustments),
            lifeline=str(life.lifeline) if life.lifeline else None,
            slot=life.slot_index,
            is_launcher=self._is_launcher(rank),
        )

    def _forget_earlier_launches(self) -> None:
        """A launcher ends the peers of a failed rank at once, so a later rank is another job's."""
        recently_s = time.monotonic() - _SLOWEST_EXIT_S
        self._told_by_launcher = {
            rank: each for rank, each in self._told_by_launcher.items() if each.time_s > recently_s
        }

    def _is_launcher(self, process: Rank) -> bool:
        return process.pid == self.launcher_pid and not self._launcher_is_the_job

    def read_board(self) -> None:
        for rank in self.ranks():
            if slot := rank.slot:
                rank.step = slot.steps_plus_one - 1 if slot.steps_plus_one else rank.step
                rank.boundaries, rank.beats = slot.boundaries, slot.beats

    def boundaries(self) -> int:
        """The most that any live rank has passed."""
        return max((rank.boundaries for rank in self.ranks() if rank.is_connected), default=0)

    def is_finishing(self) -> bool:
        return {rank.phase for rank in self.ranks()} == {Phase.FINAL} and not self.failures()

    def processes_with(self, pid: int) -> list[Rank]:
        return [each for each in self._lives if each.pid == pid and each.is_connected]

    def close(self) -> None:
        self._lifelines.close()
        if self.board:
            self.board.close()
        for path in self._folder.glob(stack_file_name("*")):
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
        self.read_board()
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
