"""Lines that say, during a long load, which ranks are at work and which wait."""

from collections.abc import Callable, Collection, Mapping

from safelaunch.protocol.loading import WantToLoad
from safelaunch.sizes import format_size
from safelaunch.supervisor.server import Rank

FIRST_LINE_AFTER_S = 10.0
LINE_EVERY_S = 30.0


def _clause(ranks: Collection[Rank], singular: str, plural: str) -> list[str]:
    numbers = sorted(rank.info.rank for rank in ranks if rank.info)
    if len(numbers) > 1:
        return [f"ranks {', '.join(map(str, numbers))} {plural}"]
    return [f"rank {number} {singular}" for number in numbers]


class LoadProgress:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._next_line_at_s: float | None = None
        self._written_bytes = 0
        self._recent_writers: set[Rank] = set()

    def note_written(self, rank: Rank, size_bytes: int) -> None:
        self._written_bytes += size_bytes
        self._recent_writers.add(rank)

    def tick(
        self,
        now_s: float,
        sharing: Mapping[Rank, WantToLoad],
        holding: Mapping[Rank, WantToLoad],
        waiting: Mapping[Rank, WantToLoad],
    ) -> None:
        requests = [*sharing.values(), *holding.values(), *waiting.values()]
        if not requests:
            self._next_line_at_s = None
            self._written_bytes = 0
            self._recent_writers.clear()
        elif self._next_line_at_s is None:
            self._next_line_at_s = now_s + FIRST_LINE_AFTER_S
        elif now_s >= self._next_line_at_s:
            writers = self._recent_writers & sharing.keys()
            clauses = [
                *_clause(writers, "converts", "convert"),
                *_clause(sharing.keys() - writers, "waits to map it", "wait to map it"),
                *_clause(holding, "is loading", "are loading"),
                *_clause(waiting, "waits for a turn", "wait for a turn"),
            ]
            size = format_size(requests[0].copy_bytes)
            if sharing:
                size = f"{format_size(self._written_bytes)} of {size} converted"
            self._say(f"loading {requests[0].name} ({size}): {'; '.join(clauses)}")
            self._next_line_at_s = now_s + LINE_EVERY_S
            self._recent_writers.clear()
