"""Answers the ranks' questions about loading, for one attempt."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from safelaunch.loading import policy, scratch
from safelaunch.loading.policy import positions_equal_everywhere
from safelaunch.loading.turns import LoadProgress, TurnQueue
from safelaunch.protocol import Message
from safelaunch.protocol.loading import (
    AboutToBroadcast,
    AboutToWait,
    Loaded,
    Share,
    SkipInBroadcast,
    TurnOver,
    WantToLoad,
    WroteShared,
)
from safelaunch.ranks.server import Rank
from safelaunch.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS
from safelaunch.sizes import format_size

# Members arrive together, fresh from a collective. One that never asks has no agent.
MEMBER_TIMEOUT_S = 30.0

_MEMORY_SCAN_EVERY_S = 1.0
# Long enough for a rank that loads late, such as after `main_process_first`, to have asked.
_UNUSED_MEMORY_KEPT_S = 5.0


@dataclass
class _Round:
    opened_at_s: float
    contents_by_rank: dict[Rank, list[str]] = field(default_factory=dict)
    verdict: SkipInBroadcast | None = None

    def close(self, positions: list[int]) -> None:
        self.verdict = SkipInBroadcast(positions)
        ranks, self.contents_by_rank = self.contents_by_rank, {}
        for rank in ranks:
            rank.answer(self.verdict)


class BroadcastRounds:
    """Something is skipped only once every member has asked, so no member can be out of step."""

    def __init__(self) -> None:
        self._rounds: dict[tuple[int, ...], _Round] = {}
        self._now_s = 0.0

    def join(self, rank: Rank, request: AboutToBroadcast) -> None:
        key = (request.ordinal, *request.group_ranks)
        round_ = self._rounds.setdefault(key, _Round(self._now_s))
        if round_.verdict:
            rank.answer(round_.verdict)
            return
        round_.contents_by_rank[rank] = request.contents
        if not any(request.contents):
            round_.close([])
        elif len(round_.contents_by_rank) == len(request.group_ranks):
            round_.close(positions_equal_everywhere(list(round_.contents_by_rank.values())))

    def leave(self, rank: Rank) -> None:
        for round_ in self._rounds.values():
            if round_.contents_by_rank.pop(rank, None) is not None:
                round_.close([])

    def tick(self, now_s: float) -> None:
        self._now_s = now_s
        for round_ in self._rounds.values():
            if not round_.verdict and now_s - round_.opened_at_s >= MEMBER_TIMEOUT_S:
                round_.close([])


@dataclass
class _Decision:
    """Made when the first rank asks, and then the same for all."""

    share: Share | None
    is_tight: bool
    could_have_shared: bool
    ranks_to_come: int


class LoadHandler:
    def __init__(
        self,
        *,
        share_weights: str,
        adjustments: Mapping[str, int],
        scratch_name: str,
        headroom_bytes: Callable[[], int],
        say: Callable[[str], None],
    ) -> None:
        self._setting = share_weights
        self._forced_by_remedy = bool(adjustments.get(SHARE_WEIGHTS))
        self._scratch_name = scratch_name
        self._headroom_bytes = headroom_bytes
        self._say = say
        self._turns = TurnQueue(adjustments.get(CONCURRENT_LOADS), headroom_bytes)
        self._broadcasts = BroadcastRounds()
        self._progress = LoadProgress(say)
        # Keyed with the count of a rank's earlier loads: a reference model is a second demand.
        self._decisions: dict[tuple[WantToLoad, int], _Decision] = {}
        self._times_asked: Counter[tuple[Rank, WantToLoad]] = Counter()
        self._sharing_now: dict[Rank, WantToLoad] = {}
        self.has_shared = False
        self._crowded_folders: list[Path] = []
        self._sharers: set[Rank] = set()
        self._unshared: set[Rank] = set()
        self._memory_folders = scratch.existing_memory_folders(scratch_name)
        self._memory_bytes = sum(map(scratch.bytes_in, self._memory_folders))
        self._memory_scanned_at_s = 0.0
        self._memory_needed_at_s = 0.0

    @property
    def concurrent_loads(self) -> int:
        return self._turns.most_at_once

    @property
    def unshared_copies(self) -> int:
        return len(self._unshared)

    @property
    def shared_memory_bytes(self) -> int:
        return self._memory_bytes

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case WantToLoad():
                self._answer(rank, message)
            case WroteShared():
                self._progress.note_written(rank, message.size_bytes)
            case Loaded():
                self._sharing_now.pop(rank, None)
                self._turns.note_loaded(rank)
            case TurnOver():
                self._turns.leave(rank)
            case AboutToWait():
                self._turns.hold_until_empty(rank)
            case AboutToBroadcast():
                self._broadcasts.join(rank, message)
            case _:
                return False
        return True

    def drop(self, rank: Rank) -> None:
        self._sharing_now.pop(rank, None)
        self._sharers.discard(rank)
        self._turns.leave(rank)
        self._broadcasts.leave(rank)

    def tick(self, now_s: float, collective_timeout_s: float = 0) -> None:
        self._turns.tick(now_s, collective_timeout_s)
        self._broadcasts.tick(now_s)
        holding = {
            rank: holder.request
            for rank, holder in self._turns.holders.items()
            if holder.loaded_at_s is None or self._turns.waiting
        }
        self._progress.tick(now_s, self._sharing_now, holding, self._turns.waiting)
        if (
            self._memory_folders or self._crowded_folders
        ) and now_s - self._memory_scanned_at_s >= _MEMORY_SCAN_EVERY_S:
            self._scan_shared_memory(now_s)

    def _answer(self, rank: Rank, request: WantToLoad) -> None:
        key = (request, self._times_asked[rank, request])
        self._times_asked[rank, request] += 1
        if key not in self._decisions:
            self._decisions[key] = self._decide(
                request, rank.info.local_world_size if rank.info else 1
            )
        decision = self._decisions[key]
        decision.ranks_to_come -= 1
        if decision.share:
            self._sharing_now[rank] = request
            self._sharers.add(rank)
            self.has_shared = True
            rank.answer(decision.share)
            return
        if decision.could_have_shared:
            self._unshared.add(rank)
        self._turns.join(rank, request, decision.is_tight)

    def _decide(self, request: WantToLoad, ranks: int) -> _Decision:
        promised_bytes = sum(
            earlier.copy_bytes * max(0, decision.ranks_to_come)
            for (earlier, _), decision in self._decisions.items()
            if earlier.shareable and not decision.share
        )
        demand = policy.Demand(request.copy_bytes, ranks, self._headroom_bytes() - promised_bytes)
        wants_sharing = request.shareable and policy.wants_sharing(
            self._setting, self._forced_by_remedy, demand
        )
        return _Decision(
            share=self._find_room(request.name, demand) if wants_sharing else None,
            is_tight=ranks > 1 and not demand.is_comfortable,
            could_have_shared=request.shareable and self._setting == "auto" and not wants_sharing,
            ranks_to_come=ranks,
        )

    def _find_room(self, name: str, demand: policy.Demand) -> Share | None:
        places = scratch.make_places(self._scratch_name)
        self._memory_folders = [Path(place.folder) for place in places if place.in_memory]
        self._crowded_folders = [
            Path(place.folder) for place in places if policy.is_crowded(place, demand)
        ]
        size = format_size(demand.copy_bytes)
        if not (folders := policy.choose_places(places, demand)):
            self._say(
                f"not sharing {name}: no room for {size} in"
                f" {', '.join(map(str, scratch.scratch_parents()))};"
                f" {scratch.SCRATCH_VARIABLE} names other folders"
            )
            return None
        who = f"{demand.ranks} ranks share" if demand.ranks > 1 else "the rank maps"
        first = next(place for place in places if place.folder == next(iter(folders)))
        where = f"{Path(first.folder).parent}{', which counts as RAM' if first.in_memory else ''}"
        self._say(f"{who} one copy of {name} ({size}); converted weights go to {where}")
        return Share(folders)

    def _scan_shared_memory(self, now_s: float) -> None:
        """Once every rank has moved the weights to its device, give their RAM or disk back."""
        self._memory_scanned_at_s = now_s
        pids = [rank.pid for rank in self._sharers]
        folders = [*self._memory_folders, *self._crowded_folders]
        if (
            not (self._memory_bytes or self._crowded_folders)
            or not pids
            or self._sharing_now
            or any(scratch.is_mapped(folder, pids) for folder in folders)
        ):
            self._memory_needed_at_s = now_s
        elif now_s - self._memory_needed_at_s >= _UNUSED_MEMORY_KEPT_S:
            for folder in folders:
                scratch.empty(folder)
            self._crowded_folders = []
        self._memory_bytes = sum(map(scratch.bytes_in, self._memory_folders))
