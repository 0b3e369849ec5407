"""Who is in an attempt, where each rank is, and how each one ended."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safelaunch.host import processes
from safelaunch.policy.diagnose import Failure
from safelaunch.policy.remedy import Adjustments
from safelaunch.protocol import Message, Progress
from safelaunch.protocol.process import ChildExited, Goodbye, Hello, Raised, RankInfo, Welcome
from safelaunch.supervisor.lifelines import Lifelines
from safelaunch.supervisor.server import Rank

_SLOWEST_EXIT_S = 3


@dataclass
class _Life:
    lifeline: Path | None = None
    ended_s: float | None = None  # when it raised, said goodbye or vanished
    exception: str | None = None
    said_goodbye: bool = False


class Roster:
    def __init__(
        self,
        run_seed: int,
        adjustments: Adjustments,
        launcher_is_the_job: bool,
        lifelines: Lifelines,
    ) -> None:
        self._lifelines = lifelines
        self.launcher_pid = 0
        self.statuses: dict[int, int] = {}
        self._run_seed = run_seed
        self._adjustments = adjustments
        self._launcher_is_the_job = launcher_is_the_job
        self._lives: dict[Rank, _Life] = {}
        self._hellos: Counter[int | None] = Counter()

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case Progress():
                rank.phase = message.phase
                rank.step = rank.step if message.step is None else message.step
            case Hello():
                rank.pid, rank.parent_pid = message.pid, message.parent_pid
                lifeline = self._lifelines.open()
                self._lives[rank] = _Life(lifeline)
                seed = self._seed_for(message.local_rank)
                rank.answer(Welcome(seed, dict(self._adjustments), str(lifeline or "") or None))
            case RankInfo():
                rank.info = message
            case Raised():
                self._end(rank).exception = f"{message.type_name}: {message.text}"
            case Goodbye():
                self._end(rank).said_goodbye = True
            case ChildExited():
                self.statuses[message.pid] = message.status
            case _:
                return False
        return True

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
        if processes.is_running(rank.pid):  # it is finishing, or has become another program
            life.said_goodbye = True
            return
        if not life.said_goodbye and (fatal_signal := processes.fatal_signal(rank.pid)):
            self.statuses.setdefault(rank.pid, -fatal_signal)
        if life.lifeline:
            self._lifelines.cut(life.lifeline)

    def ranks(self) -> list[Rank]:
        """The latest process of each rank. Until one says so, the job's top Python processes."""
        ranks = [rank for rank in self._lives if rank.info]
        if not ranks:
            job = [
                rank
                for rank in self._lives
                if self._launcher_is_the_job or rank.pid != self.launcher_pid
            ]
            pids = {rank.pid for rank in job}
            ranks = [rank for rank in job if rank.parent_pid not in pids]
        return list({rank.number: rank for rank in ranks}.values())

    def launcher_is_exiting(self) -> bool:
        recently_s = time.monotonic() - _SLOWEST_EXIT_S
        lives = (life for rank, life in self._lives.items() if rank.pid == self.launcher_pid)
        return any((life.ended_s or 0) > recently_s for life in lives)

    def is_short_of_ranks(self) -> bool:
        ranks = self.ranks()
        return any(rank.world_size > len(ranks) for rank in ranks)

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
        )

    def failures(self) -> tuple[Failure, ...]:
        ended = (self.as_failure(rank) for rank in self.ranks() if self._lives[rank].ended_s)
        return tuple(
            each for each in ended if each.status or each.exception or not each.said_goodbye
        )

    def other_statuses(self) -> tuple[int, ...]:
        rank_pids = {rank.pid for rank in self.ranks()}
        return tuple(status for pid, status in self.statuses.items() if pid not in rank_pids)
