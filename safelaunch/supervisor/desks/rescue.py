"""Has all ranks save at one step and wait there, so that the attempt can end with no step lost."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safelaunch.checkpoints.shelf import nearest_existing
from safelaunch.policy.diagnose import Diagnosis
from safelaunch.policy.records import LOOP_CALL
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.board import Board
from safelaunch.protocol.rescue import AtTarget, CanSave, MayStop, RescuePlan
from safelaunch.sizes import format_size
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.calls import CallDesk
from safelaunch.supervisor.naming import shown
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Rank

_LOOP_RANKS_MEET_WITHIN_S = 30  # they have all passed the same collective


class Rescue:
    def __init__(
        self, run: RunContext, roster: Roster, calls: CallDesk, board: Board | None
    ) -> None:
        self.reason: Diagnosis | None = None  # how the attempt ends, once the ranks have saved
        self.saved_step: int | None = None
        self.has_failed = False
        self.can_save: CanSave | None = None  # None in a hand-written loop
        self.at_loop_save: Callable[[int], None] = lambda steps_since_last: None
        self._run = run
        self._roster = roster
        self._calls = calls
        self._board = board
        self._has_target = False
        self._plan: RescuePlan | None = None
        self._waiting: dict[Rank, int] = {}  # with each one's step
        self._waiting_since_s = 0.0
        self._loop_saved_at = self.loop_save_interval = 0  # in boundaries

    def is_possible(self) -> bool:
        """Whether some rank is in a training that we could stop without loss."""
        run = self._run
        if self._board is None or run.history.stood_back or self.has_failed:
            return False
        is_resumable_loop = run.hints.loop_can_resume and (
            run.hints.saves_state or run.history.saves
        )
        return bool(self.can_save or (LOOP_CALL in run.history.calls and is_resumable_loop))

    def request(self, reason: Diagnosis) -> None:
        self.reason = reason
        self._run.nodes.ask_to_stop(reason)
        self.tick()

    def steps_to_next_loop_save(self) -> int | None:
        if self.can_save or not self.loop_save_interval:
            return None
        return max(0, self._loop_saved_at + self.loop_save_interval - self._roster.boundaries())

    def tick(self) -> None:
        if (
            self.reason
            and self.can_save
            and self._board
            and not self._has_target
            and self._board.hold()
        ):
            self._roster.read_board()
            if (target := self._run.nodes.choose_target(self._roster.boundaries())) is not None:
                self._has_target = target > 0
                self._board.release(target)
        is_stuck = time.monotonic() > self._waiting_since_s + _LOOP_RANKS_MEET_WITHIN_S
        if self._waiting and not self.can_save and self.saved_step is None and is_stuck:
            self.release()

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case CanSave():
                self.can_save = message
            case AtTarget():
                self._plan = self._plan or self._make_plan(rank, message)
                self._answer_with(rank, self._plan)
            case MayStop():
                self._may_stop(rank, message.step)
            case _:
                return False
        return True

    def _answer_with(self, rank: Rank, plan: RescuePlan) -> None:
        def answer(all_can: bool) -> None:
            rank.answer(plan if all_can else RescuePlan(None))

        self._run.nodes.vote_on_save("rescue", plan.folder is not None, True, answer)

    def _make_plan(self, rank: Rank, message: AtTarget) -> RescuePlan:
        run = self._run
        if message.has_checkpoint:
            return RescuePlan(None)
        output_folder = Path(
            run.history.first_record(self._calls.call_of(rank)).output_folder or "."
        )
        folder = run.vault.private_folder(output_folder) / f"rescue-{run.history.attempts}"
        free_bytes = shutil.disk_usage(nearest_existing(folder)).free
        if self.can_save and free_bytes < self.can_save.state_bytes:
            run.say(
                f"cannot save now: that takes about {format_size(self.can_save.state_bytes)}, "
                f"and the disk of {shown(output_folder)} has {format_size(free_bytes)} free"
            )
            return RescuePlan(None)
        with suppress(OSError):  # its absence would later read as the user's wish to start anew
            output_folder.mkdir(parents=True, exist_ok=True)
        return RescuePlan(str(folder))

    def _may_stop(self, rank: Rank, step: int) -> None:
        call = self._calls.call_of(rank)
        if call == LOOP_CALL and rank.boundaries > self._loop_saved_at:
            self.can_save = None
            self.loop_save_interval = rank.boundaries - self._loop_saved_at
            self._loop_saved_at = rank.boundaries
            self.at_loop_save(self.loop_save_interval)
        if self.reason is None or self.has_failed:
            rank.answer(Proceed())
            return
        self._waiting[rank], self._waiting_since_s = step, time.monotonic()
        newest = self._run.history.candidates(call)[:1]
        if any(x.sealed and x.step == step and self._run.vault.good_copy(x) for x in newest):
            self.saved_step = step
        elif len(self._waiting) == len(self._roster.ranks()):
            self.has_failed = call != LOOP_CALL  # a loop may save `best` now, and `step_N` later
            self.release()

    def release(self) -> None:
        for rank in self._waiting:
            rank.answer(Proceed())
        self._waiting.clear()
