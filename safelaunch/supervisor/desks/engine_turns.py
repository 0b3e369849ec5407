"""The queue of ranks that flatten weights on the host."""

from safelaunch.protocol import Proceed
from safelaunch.supervisor.server import Rank


class FlatteningQueue:
    """A holder gives its turn up before any collective, so those who wait cannot block it."""

    def __init__(self) -> None:
        self.most_at_once: int | None = None
        self._holders: set[Rank] = set()
        self._waiting: list[Rank] = []

    @property
    def is_idle(self) -> bool:
        return not self._holders

    def join(self, rank: Rank) -> None:
        self._waiting.append(rank)
        self._admit()

    def leave(self, rank: Rank) -> None:
        self._holders.discard(rank)
        if rank in self._waiting:
            self._waiting.remove(rank)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (
            self.most_at_once is None or len(self._holders) < self.most_at_once
        ):
            rank = self._waiting.pop(0)
            self._holders.add(rank)
            rank.answer(Proceed())
