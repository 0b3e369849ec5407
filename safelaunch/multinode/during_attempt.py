"""What the nodes do together while an attempt runs. Nothing here blocks."""

import hashlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.saves import SaveHandler
from safelaunch.errors import DifferentJobError, best_effort
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.multinode.checkpoints import SharedSaveHandler, Waits
from safelaunch.multinode.coordinator import Coordinator
from safelaunch.multinode.one_node import Action, Nodes
from safelaunch.multinode.policy import agreement
from safelaunch.multinode.policy.agreement import (
    Boundary,
    First,
    Flag,
    GoPassive,
    Idle,
    Ready,
    SafetyWanted,
    Same,
    StopWanted,
    WillSave,
)
from safelaunch.multinode.policy.placement import is_where_expected
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.emergency import AtTarget, MayStop
from safelaunch.protocol.process import RankInfo
from safelaunch.protocol.training import SaveBegins, TrainEnded
from safelaunch.ranks.server import Rank, Request

_NODE_0_OPENS_A_SAVE_WITHIN_S = 30
_SLOWEST_EMERGENCY_S = 3600


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class NodesInAttempt(Nodes):
    def __init__(self, coordinator: Coordinator) -> None:
        self.number, self.count = coordinator.node, coordinator.nodes
        self._coordinator = coordinator
        self._of_ranks = Waits(self._failing_alone)  # dropped as soon as the ranks are dead
        self._of_node = Waits(self._failing_alone)
        self._served: Rank | None = None
        self.begin_attempt(0)

    def begin_attempt(self, number: int) -> None:
        self._attempt = number
        self._is_running = number > 0
        self._saves: SharedSaveHandler | None = None
        self._offered: set[tuple[type, agreement.Topic]] = set()
        self._all_have_ranks = False
        self._holds = self._silences = 0
        self._may_delay_saves = True
        self._of_node.clear()

    def _offer_once(self, name: str, offer: agreement.Offer) -> None:
        if (key := (type(offer), (name, self._attempt))) not in self._offered:
            self._offered.add(key)
            self._coordinator.offer(key[1], offer)

    def _verdict(self, name: str, kind: type[agreement.OfferT]) -> agreement.OfferT | None:
        return self._coordinator.verdict((name, self._attempt), kind)

    def _failing_alone(self) -> AbstractContextManager[None]:
        return best_effort("a step that the nodes take together", lambda text: self._say(text))

    @contextmanager
    def _serving(self, rank: Rank, request: Request | None) -> Iterator[None]:
        before, self._served = self._served, rank
        try:
            with rank.handling(request):
                yield
        finally:
            self._served = before

    def _hold(
        self, is_ready: Callable[[], object], action: Action, patience_s: float = 1e9
    ) -> None:
        """A node that is passive answers its ranks at once, so nobody may wait for it."""
        if rank := self._served:
            action = self._for_request_in_hand(rank, action)
        self._of_ranks.add(lambda: is_ready() or self._history.passive_reason, action, patience_s)

    def _for_request_in_hand(self, rank: Rank, action: Action) -> Action:
        """By the time it runs, the rank may have asked more. If it fails, the rank goes on."""
        request = rank.request_in_hand

        def run() -> None:
            with self._serving(rank, request):
                with self._failing_alone():
                    action()
                    return
                if rank.awaits_answer:
                    rank.answer(Proceed())

        return run

    def tick(self) -> None:
        with self._failing_alone():
            self._coordinator.poll()
        self._all_have_ranks |= self._verdict("ranks", Ready) is not None
        if notice := self._coordinator.verdict((), GoPassive):
            with self._failing_alone():
                self.go_passive(notice.reason)
        if self._saves:
            with self._failing_alone():
                self._saves.answer_for_absence()
        self._of_node.run_due()
        self._of_ranks.run_due()

    def say(self, text: str, write: Action) -> None:
        """Where all nodes write to one file, a line that all have to say appears at most twice."""
        name = digest_of(text)

        def write_if_first() -> None:
            if self._verdict(name, First) == First(self.number):
                write()

        if self._is_running:
            self._offer_once(name, First(self.number))
        if self.speaks or not self._is_running:
            write()
        else:
            self._of_node.add(lambda: self._verdict(name, First), write_if_first)

    def save_handler(self, calls: CallHandler, loads_from_folder: bool | None) -> SaveHandler:
        self._saves = SharedSaveHandler(
            self._journal, self._manager, calls, self._say, self._coordinator, self._of_node
        )
        return self._saves

    def why_misplaced(self, rank: RankInfo, is_training: bool) -> str | None:
        if rank.world_size == 1 and not is_training:
            return None
        if is_where_expected(self.number, self.count, **vars(rank)):
            self._offer_once("ranks", Ready())
            return None
        reason = (
            f"rank {rank.rank} of {rank.world_size} runs on node {self.number} of {self.count}, "
            "where we expect the same number of ranks on each node, in the nodes' order"
        )
        history = self._history
        if any(
            save.time_s < history.attempt_began_s and save.mark for save in history.saves.values()
        ):
            raise DifferentJobError(f"not resuming: {reason}\n--fresh starts anew")
        return reason

    def in_turn(self, rank: Rank, message: Message, handle: Action) -> None:
        with self._serving(rank, rank.request_in_hand):
            self._handle_or_hold(rank, message, handle)

    def _handle_or_hold(self, rank: Rank, message: Message, handle: Action) -> None:
        saves = self._saves
        # Where a node's ranks are out of our sight, its part of a save would never be reported.
        if saves is None or not self._all_have_ranks or self._history.passive_reason:
            handle()
        elif isinstance(message, SaveBegins):
            self._begin_save(saves, saves.mark_of(rank, message), handle)
        elif isinstance(message, MayStop) and self._verdict("target", Flag):
            self._hold(saves.has_finished, handle, _SLOWEST_EMERGENCY_S)
        elif isinstance(message, AtTarget | MayStop | TrainEnded):
            self._hold(saves.has_finished, handle, self._settings.node_timeout)
        else:
            handle()

    def _begin_save(self, saves: SharedSaveHandler, mark: agreement.Mark, handle: Action) -> None:
        """Its rotation must find the last save protected, and node 0 must first make way for it."""

        def wait(is_ready: Callable[[], bool], patience_s: float, action: Action) -> None:
            def go_on() -> None:
                self._may_delay_saves &= is_ready()  # a script that saves otherwise waits only once
                action()

            self._hold(lambda: is_ready() or not self._may_delay_saves, go_on, patience_s)

        def when_open() -> None:
            wait(
                lambda: self.number == 0 or saves.is_open(mark),
                _NODE_0_OPENS_A_SAVE_WITHIN_S,
                handle,
            )

        wait(lambda: saves.has_finished(before=mark), self._settings.node_timeout, when_open)

    def once_same(self, call: int, start: Hashable, proceed: Action) -> None:
        name = f"call {call}"
        self._offer_once(name, Same(digest_of(start)))
        has_saves = any(save.mark for save in self._history.saves.values())
        if self._attempt == 1 or not (has_saves or self._all_have_ranks):
            proceed()
            return

        def check() -> None:
            verdict = self._verdict(name, Same)
            if verdict is None or verdict.odd_node is not None:
                other = f"node {verdict.odd_node}" if verdict else "another node"
                raise DifferentJobError(
                    f"not resuming: {other} would start from another checkpoint than node 0\n"
                    "launch again with --resume to look for a common one, or with --fresh"
                )
            proceed()

        self._hold(lambda: self._verdict(name, Same), check)

    def once_saved(self, proceed: Action) -> None:
        self._hold(lambda: self._saves is None or self._saves.has_finished(), proceed)

    def vote_on_save(
        self, name: str, can: bool, wants: bool, answer: Callable[[bool], None]
    ) -> None:
        self._offer_once(name, WillSave(can, wants))

        def tell() -> None:
            verdict = self._verdict(name, WillSave)
            answer(bool(verdict and verdict.can and verdict.wants))

        self._hold(lambda: self._verdict(name, WillSave), tell)

    def choose_target(self, highest_boundary: int) -> int | None:
        name = f"hold {self._holds}"
        self._offer_once(name, Boundary(highest_boundary))
        if (verdict := self._verdict(name, Boundary)) is None:
            return None
        if verdict.highest is None:
            self._holds += 1
            return 0
        self._offer_once("target", Flag())
        return verdict.highest + 1

    def announce_safety_boundary(self, number: int, boundary: int) -> None:
        self._coordinator.offer((number, self._attempt), SafetyWanted(boundary))

    def safety_boundary(self, number: int) -> int | None:
        wanted = self._coordinator.verdict((number, self._attempt), SafetyWanted)
        return wanted.boundary if wanted else None

    def ask_to_stop(self, reason: Diagnosis) -> None:
        self._offer_once(reason.cause, StopWanted(self.number, reason.cause, reason.signal))

    def asked_to_stop(self) -> Diagnosis | None:
        for topic in self._coordinator.take_news(StopWanted):
            wanted = self._coordinator.verdict(topic, StopWanted)
            if wanted and wanted.node != self.number and topic[-1] == self._attempt:
                return Diagnosis(wanted.cause, signal=wanted.signal)
        return None

    def is_idle_everywhere(self, is_idle_here: bool | None, may_ask: bool = True) -> bool:
        """Each answers with its first finding after the question, as the work may change nodes."""
        name = f"silence {self._silences}"
        if verdict := self._verdict(name, Idle):
            self._silences += 1
            return verdict.is_idle
        if self._verdict(name, Flag):
            if is_idle_here is not None:
                self._offer_once(name, Idle(is_idle_here))
        elif is_idle_here and may_ask:
            self._offer_once(name, Flag())
        return False

    def go_passive(self, reason: str) -> None:
        if not self._history.passive_reason:
            super().go_passive(reason)
            self._coordinator.offer((), GoPassive(agreement.as_text(reason)))

    def raise_alarm(self) -> None:
        self._offer_once("alarm", Flag())

    def alarmed_for_s(self) -> float | None:
        if self._coordinator.left:
            return float("inf")
        if not self._verdict("alarm", Flag):
            return None
        return time.monotonic() - self._coordinator.heard_s(("alarm", self._attempt), Flag)
