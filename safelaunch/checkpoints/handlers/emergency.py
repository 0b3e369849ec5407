"""Has all ranks save at one step and wait there, so that the attempt can end with no step lost."""

import time
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.guard import Peers
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.host.files import shown
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.emergency import AtTarget, CanSave, EmergencyPlan, MayStop
from safelaunch.protocol.loops import CannotSave
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank
from safelaunch.sizes import format_size

_LOOP_RANKS_MEET_WITHIN_S = 30  # they have all passed the same collective


class EmergencySave:
    def __init__(
        self,
        history: History,
        manager: CheckpointManager,
        hints: ScriptHints,
        nodes: Peers,
        say: Callable[[str], None],
        registry: RankRegistry,
        calls: CallHandler,
    ) -> None:
        self.saved_step: int | None = None
        self.has_failed = False
        self.can_save: CanSave | None = None  # None in a loop that only the script can save
        self.loop_save_interval = 0  # in boundaries
        self.most_growth_bytes: int | None = None  # once it is memory that calls for the save
        self._history = history
        self._manager = manager
        self._hints = hints
        self._nodes = nodes
        self._say = say
        self._registry = registry
        self._calls = calls
        self._step_state = registry.step_state
        self._has_target = self._has_new_loop_save = self._has_let_go = False
        self._plan: EmergencyPlan | None = None
        self._offers: dict[Rank, int] = {}  # to stop at this step, which have yet to be looked at
        self._waiting: set[Rank] = set()
        self._waiting_since_s = 0.0
        self._loop_saved_at = 0

    def is_possible(self) -> bool:
        """Whether some rank is in a training that we could stop without loss."""
        if self._step_state is None or self._history.passive_reason or self.has_failed:
            return False
        is_resumable_loop = self._hints.loop_can_resume and (
            self._hints.saves_state or self._history.saves
        )
        return bool(self.can_save or (LOOP_CALL in self._history.calls and is_resumable_loop))

    def take_loop_save(self) -> int:
        """If a loop has just saved, the steps since the save before. Otherwise 0."""
        is_new, self._has_new_loop_save = self._has_new_loop_save, False
        return self.loop_save_interval if is_new else 0

    def next_loop_save_s(self) -> float:
        if self.can_save or not self.loop_save_interval:
            return 0.0
        steps = self._loop_saved_at + self.loop_save_interval - self._registry.boundaries()
        return max(0, steps) * (self._registry.clock.usual_gap_s or 0)

    def tick(self, is_wanted: bool) -> bool:
        """Whether the save has just ended, well or badly."""
        before = self.saved_step, self.has_failed
        is_untargeted = is_wanted and self.can_save and not self._has_target
        if is_untargeted and self._step_state and self._step_state.hold():
            self._registry.read_step_state()
            if (target := self._nodes.choose_target(self._registry.boundaries())) is not None:
                self._has_target = target > 0
                self._step_state.release(target)
        for rank in list(self._offers):
            if is_wanted and not (self.has_failed or self._has_let_go):
                self._hold(rank, self._offers[rank])
            else:
                rank.answer(Proceed())
            self._offers.pop(rank, None)
        is_stuck = time.monotonic() > self._waiting_since_s + _LOOP_RANKS_MEET_WITHIN_S
        if self._waiting and not self.can_save and self.saved_step is None and is_stuck:
            self.release()
        return before != (self.saved_step, self.has_failed)

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case CanSave():
                self.can_save = message
            case CannotSave():
                self.can_save = None
            case AtTarget():
                self._plan = self._plan or self._make_plan(rank, message)
                self._answer_with(rank, self._plan)
            case MayStop():
                self._may_stop(rank, message.step)
            case _:
                return False
        return True

    def _answer_with(self, rank: Rank, plan: EmergencyPlan) -> None:
        def answer(all_can: bool) -> None:
            rank.answer(plan if all_can else EmergencyPlan(None))

        self._nodes.vote_on_save("rescue", plan.folder is not None, True, answer)

    def _folder(self, output_folder: Path) -> Path:
        private = self._manager.mover.private_folder(output_folder)
        return private / f"rescue-{self._history.attempts}"

    def lack_of_room(self, rank: Rank) -> str | None:
        output_folder = self._manager.output_folder(self._calls.call_of(rank))
        free_bytes = room_on_disk_bytes(self._folder(output_folder))
        if not self.can_save or free_bytes >= self.can_save.state_bytes:
            return None
        return (
            f"cannot save now: that takes about {format_size(self.can_save.state_bytes)}, "
            f"and the disk of {shown(output_folder)} has {format_size(free_bytes)} free"
        )

    def _make_plan(self, rank: Rank, message: AtTarget) -> EmergencyPlan:
        if message.has_checkpoint:
            return EmergencyPlan(None)
        if problem := self.lack_of_room(rank):
            self._say(problem)
            return EmergencyPlan(None)
        output_folder = self._manager.output_folder(self._calls.call_of(rank))
        folder = self._folder(output_folder)
        with suppress(OSError):  # its absence would later read as the user's wish to start anew
            output_folder.mkdir(parents=True, exist_ok=True)
        return EmergencyPlan(str(folder), self.most_growth_bytes)

    def _may_stop(self, rank: Rank, step: int) -> None:
        call = self._calls.call_of(rank)
        is_on_demand = self.can_save and self.can_save.last_step is None
        if call == LOOP_CALL and not is_on_demand and rank.boundaries > self._loop_saved_at:
            self.can_save = None
            self.loop_save_interval = rank.boundaries - self._loop_saved_at
            self._loop_saved_at = rank.boundaries
            self._has_new_loop_save = True
        self._offers[rank] = step

    def _hold(self, rank: Rank, step: int) -> None:
        call = self._calls.call_of(rank)
        self._waiting.add(rank)
        self._waiting_since_s = time.monotonic()
        is_ours_of_a_loop = call == LOOP_CALL and self.can_save is not None
        history = self._history
        newest = (history.loop_checkpoints() if is_ours_of_a_loop else history.candidates(call))[:1]
        if any(x.sealed and x.step == step and self._manager.good_copy(x) for x in newest):
            self.saved_step = step
        elif len(self._waiting) == len(self._registry.ranks()):
            # A loop may save `best` now, and `step_N` later.
            self.has_failed = call != LOOP_CALL or is_ours_of_a_loop
            self.release()

    def release(self) -> None:
        self._has_let_go = self.saved_step is not None  # a slower rank has yet to ask
        for rank in self._waiting:
            rank.answer(Proceed())
        self._waiting.clear()

    def give_up(self) -> None:
        """After a failure of ours, no rank may be left waiting."""
        self.has_failed = True
        self._waiting.update(self._offers)
        self._offers.clear()
        self.release()
