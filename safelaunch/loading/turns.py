"""The queue of ranks that load private copies, and the lines that say who waits.

A turn ends once the copy has left host RAM, the rank dies or starts a collective, or others wait
while it is idle or overdue. A rank that has had its turn waits before its next collective until its
node's queue is empty, so that the collective's timeout runs through the last load only.
"""

from collections.abc import Callable, Collection, Mapping

from safelaunch.host.processes import Effort, read_effort
from safelaunch.loading import policy
from safelaunch.protocol import Proceed
from safelaunch.protocol.loading import Turn, WantToLoad
from safelaunch.ranks.server import Rank
from safelaunch.sizes import format_size

# A loop that polls for a file, sleeping in between, stays well below this share of a core.
_BUSY_SHARE_OF_CORE = 0.2
_EFFORT_WINDOW_S = 0.5

FIRST_LINE_AFTER_S = 10.0
LINE_EVERY_S = 30.0


class _Holder:
    def __init__(self, request: WantToLoad, cost_bytes: int, effort: Effort, now_s: float):
        self.request = request
        self.loaded_at_s: float | None = None
        self.peak_growth_bytes = 0
        self.busy_at_s = now_s
        self._cost_bytes = cost_bytes
        self._start_bytes = effort.private_bytes
        self._window = (now_s, effort)

    @property
    def to_come_bytes(self) -> int:
        is_loading = self.loaded_at_s is None
        return max(0, self._cost_bytes - self.peak_growth_bytes) if is_loading else 0

    def observe(self, effort: Effort, now_s: float) -> None:
        growth_bytes = effort.private_bytes - self._start_bytes
        self.peak_growth_bytes = max(self.peak_growth_bytes, growth_bytes)
        since_s, before = self._window
        if now_s - since_s < _EFFORT_WINDOW_S:
            return
        if (
            effort.cpu_s - before.cpu_s > _BUSY_SHARE_OF_CORE * (now_s - since_s)
            or effort.disk_read_bytes > before.disk_read_bytes
            or (effort.wants_to_run and before.wants_to_run)
        ):
            self.busy_at_s = now_s
        self._window = (now_s, effort)


class TurnQueue:
    """First come, first served. Whenever nobody holds a turn, the next rank gets one."""

    def __init__(
        self,
        cap: int | None,
        headroom_bytes: Callable[[], int],
        effort_of: Callable[[int], Effort] = read_effort,
    ) -> None:
        self.most_at_once = 0
        self.waiting: dict[Rank, WantToLoad] = {}
        self.holders: dict[Rank, _Holder] = {}
        self._before_collective: list[Rank] = []
        self._cap = cap
        self._headroom_bytes = headroom_bytes
        self._effort_of = effort_of
        self._measured_bytes: dict[WantToLoad, int] = {}
        self._now_s = 0.0

    def join(self, rank: Rank, request: WantToLoad, is_tight: bool) -> None:
        # A holder keeps its place: its first copy cannot leave RAM while it waits for a second.
        if rank in self.holders:
            self._start(rank, request, outlasts_load=True)
        elif is_tight or self._cap is not None:
            self.waiting[rank] = request
            self._admit()
        else:
            self._start(rank, request, outlasts_load=False)

    def note_loaded(self, rank: Rank) -> None:
        if (holder := self.holders.get(rank)) and holder.loaded_at_s is None:
            holder.observe(self._effort_of(rank.pid), self._now_s)
            holder.loaded_at_s = self._now_s
            known_bytes = self._measured_bytes.get(holder.request, 0)
            self._measured_bytes[holder.request] = max(known_bytes, holder.peak_growth_bytes)

    def hold_until_empty(self, rank: Rank) -> None:
        self._before_collective.append(rank)
        self._admit()

    def leave(self, rank: Rank) -> None:
        self.waiting.pop(rank, None)
        self.holders.pop(rank, None)
        self._admit()

    def tick(self, now_s: float, collective_timeout_s: float = 0) -> None:
        self._now_s = now_s
        for rank, holder in self.holders.items():
            holder.observe(self._effort_of(rank.pid), now_s)
        if self.waiting:
            self._take_back_stale_turns(collective_timeout_s)
            self._admit()

    def _take_back_stale_turns(self, collective_timeout_s: float) -> None:
        next_load_fits = (
            self._cost_bytes(next(iter(self.waiting.values()))) <= self._headroom_bytes()
        )
        for rank, holder in list(self.holders.items()):
            since_load_s = 0.0 if holder.loaded_at_s is None else self._now_s - holder.loaded_at_s
            idle_s = self._now_s - holder.busy_at_s
            if policy.is_turn_stale(idle_s, since_load_s, next_load_fits, collective_timeout_s):
                del self.holders[rank]

    def _cost_bytes(self, request: WantToLoad) -> int:
        return policy.load_cost_bytes(request.copy_bytes, self._measured_bytes.get(request))

    def _admit(self) -> None:
        while self.waiting:
            rank, request = next(iter(self.waiting.items()))
            to_come_bytes = [holder.to_come_bytes for holder in self.holders.values()]
            if not policy.may_start_turn(
                self._cost_bytes(request), to_come_bytes, self._headroom_bytes(), self._cap
            ):
                return
            del self.waiting[rank]
            self._start(rank, request, outlasts_load=True)
        while self._before_collective:
            self._before_collective.pop().answer(Proceed())

    def _start(self, rank: Rank, request: WantToLoad, outlasts_load: bool) -> None:
        effort = self._effort_of(rank.pid)
        self.holders[rank] = _Holder(request, self._cost_bytes(request), effort, self._now_s)
        self.most_at_once = max(self.most_at_once, len(self.holders))
        rank.answer(Turn(outlasts_load))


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
