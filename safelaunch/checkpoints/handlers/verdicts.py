"""Says how exact a resume is, and how redone steps came out, once all ranks here have reported."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from safelaunch.checkpoints.handlers.guard import Peers
from safelaunch.checkpoints.policy.resume import redone_line, traits_left, verdict, why_inexact
from safelaunch.protocol.training import StateRestored, StepsRedone
from safelaunch.ranks.server import Rank
from safelaunch.remedies.row import Adjustments

_MOST_REASONS = 6  # of the ranks', each of which may name other things


class Resumed(Struct, frozen=True):
    """What is known before the ranks have loaded."""

    heading: str
    traits: set[str]
    accepted: list[str]  # differences in the job
    other_reasons: list[str]
    takes_no_step: bool


class Verdicts:
    def __init__(
        self, nodes: Peers, say: Callable[[str], None], adjustments: Callable[[], Adjustments]
    ) -> None:
        self._nodes = nodes
        self._say = say
        self._adjustments = adjustments
        self._expected: dict[int, Resumed] = {}
        self._reports: dict[tuple[int, type], dict[int, Any]] = defaultdict(dict)

    def expect(self, call: int, resumed: Resumed) -> None:
        self._expected[call] = resumed

    def add(self, call: int, rank: Rank, message: StateRestored | StepsRedone) -> None:
        reports = self._reports[call, type(message)]
        reports[rank.number] = message
        if len(reports) * self._nodes.count != rank.world_size:
            return
        in_order = [reports[number] for number in sorted(reports)]
        if isinstance(message, StateRestored):
            self._judge(call, in_order)
        elif line := redone_line(in_order):
            self._say(line)

    def _judge(self, call: int, reports: list[StateRestored]) -> None:
        if (resumed := self._expected.pop(call, None)) is None:
            return
        traits = traits_left(resumed.traits, reports)
        reasons = [
            *resumed.accepted,
            *list(dict.fromkeys(x for each in reports for x in each.reasons))[:_MOST_REASONS],
            *why_inexact(traits, self._adjustments(), resumed.takes_no_step),
            *resumed.other_reasons,
        ]
        is_deterministic = resumed.takes_no_step or all(x.is_deterministic for x in reports)

        def say(is_exact_everywhere: bool) -> None:
            elsewhere = ["another node has said why"] * (not is_exact_everywhere)
            self._say(f"{resumed.heading}: {verdict(reasons or elsewhere, is_deterministic)}")

        self._nodes.vote_on_save(f"exact {call}", not reasons, True, say)
