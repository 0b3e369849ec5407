"""Which of the job's processes hold the save signals back: training ranks, and their launchers."""

import os
import signal
from collections.abc import Collection
from contextlib import suppress

import psutil

from safelaunch.host import processes
from safelaunch.protocol import Phase
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Rank

# A launcher's SIGTERM follows a rank's failure, which we may hear of a moment later.
_SETTLING_S = 0.3
# A rank that waits inside a collective runs no handler, where without ours it would have died.
_KILL_AFTER_FAILURE_S = 5


class Shields:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._shielded: list[Rank] = []  # launchers before their ranks
        self._exposed: list[Rank] = []  # ranks that are to be shielded no more
        self._failed_s: float | None = None
        self._deferred_s: float | None = None

    def ranks(self) -> list[Rank]:
        return [each for each in self._shielded if each.info and each.is_connected]

    def covers(self, pid: int, number: int) -> bool:
        return any(each.pid == pid for each in self._without_handler(number))

    def that_handle(self, number: int) -> list[Rank]:
        """Scripts and drivers with a handler of their own. A launcher's does not count."""
        return [
            each for each in self._shielded if each.slot and each.slot.own_handlers >> number & 1
        ]

    def ranks_that_handle(self, number: int) -> list[Rank]:
        return [each for each in self.that_handle(number) if each.info]

    def _without_handler(self, number: int) -> list[Rank]:
        return [each for each in self._shielded if each not in self.that_handle(number)]

    def tick(self, now_s: float, *, are_wanted: bool) -> None:
        if self._roster.failures():
            self._after_failure(now_s)
            return
        self._failed_s = None
        if not are_wanted:
            return
        for rank in self._roster.ranks():
            if (
                rank.step is not None
                and rank.is_connected
                and rank not in (*self._shielded, *self._exposed)
            ):
                self._raise(rank)
        if self._shielded and not self.ranks():
            self.lower()

    def _raise(self, rank: Rank) -> None:
        lineage, pid = [rank], rank.pid
        while (pid := processes.parent_of(pid)) not in (0, os.getpid()):
            lineage[:0] = self._roster.processes_with(pid)
        for each in lineage:
            if each.slot and each not in self._shielded:
                each.slot.is_shielded = 1
                self._shielded.append(each)

    def _after_failure(self, now_s: float) -> None:
        if self._shielded:
            self.let_through()
        if any(not each.is_connected for each in self._roster.ranks()):
            self._failed_s = self._failed_s or now_s
            if now_s > self._failed_s + _KILL_AFTER_FAILURE_S:
                stuck = [
                    each
                    for each in self._exposed
                    if each.is_connected and each.phase != Phase.FINAL
                ]
                self.send(stuck, signal.SIGKILL)

    def let_through(self) -> None:
        """Including what has been held back so far."""
        self._exposed = self.ranks()
        self.lower(repeat_deferred=True)

    def deferred_signal(self, now_s: float) -> int:
        """One that was sent to the job, and not to us."""
        slots = [each.slot for each in self._shielded if each.slot]
        if not (number := max((slot.deferred_signal for slot in slots), default=0)):
            self._deferred_s = None
            return 0
        self._deferred_s = self._deferred_s or now_s
        return number if now_s >= self._deferred_s + _SETTLING_S else 0

    def forget_deferred(self) -> None:
        for each in self._shielded:
            if each.slot:
                each.slot.deferred_signal = 0

    def lower(self, repeat_deferred: bool = False) -> None:
        for each in self._shielded:
            if each.slot:
                each.slot.is_shielded = 0
                number, each.slot.deferred_signal = each.slot.deferred_signal, 0
                if number and repeat_deferred:
                    self.send([each], number)
        self._shielded.clear()

    def hand_over(self, ranks: Collection[Rank], number: int) -> None:
        """The launchers stay shielded, so that their own deadlines do not begin."""
        for rank in ranks:
            if rank.slot:
                rank.slot.is_shielded = 0
        self.send(ranks, number)

    @staticmethod
    def send(ranks: Collection[Rank], number: int) -> None:
        for rank in ranks:
            if rank.is_connected:
                with suppress(OSError):
                    os.kill(rank.pid, number)

    def kill_all(self, number: int) -> None:
        """Launchers first, or they would report their ranks' deaths as failures."""
        workers = []
        for rank in self.ranks():
            with suppress(psutil.Error):
                workers += psutil.Process(rank.pid).children()
        workers = [each for each in workers if processes.is_fork_of_parent(each.pid)]
        self.send(self._without_handler(number), signal.SIGKILL)
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()
