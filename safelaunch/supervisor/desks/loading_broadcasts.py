"""Telling every member of a group the same thing about which tensors need no broadcast."""

from dataclasses import dataclass, field

from safelaunch.policy.loading import positions_equal_everywhere
from safelaunch.protocol.loading import AboutToBroadcast, SkipInBroadcast
from safelaunch.supervisor.server import Rank

# Members arrive together, fresh from a collective. One that never asks has no agent.
MEMBER_TIMEOUT_S = 30.0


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
