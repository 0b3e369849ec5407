"""Has all ranks save at one step and go on, so that a sudden death costs few steps.

Node 0 names a boundary a little ahead. The ranks save only once all of them wait at the same step,
and go on only once all have ended, so that one which fails leaves no other in a collective.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.guard import Peers
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.policy import safety
from safelaunch.checkpoints.policy.safety import Exposure, size_bytes_of
from safelaunch.host import processes
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import LOOP_CALL, Saved
from safelaunch.memory.watchdog import Watchdog
from safelaunch.protocol import Message, Phase, Proceed
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.emergency import CanSave
from safelaunch.protocol.safety import (
    SAFETY_FEATURE,
    AtSafetyPoint,
    EvaluationAhead,
    SafetyPlan,
    SafetySaveEnded,
)
from safelaunch.protocol.training import SaveBegins
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank
from safelaunch.sizes import format_size

_NODES_HEAR_WITHIN_S = 1
_RANKS_MEET_WITHIN_S = 30
_MOST_MISSED_MEETINGS = 3
_MOST_STEPS_TO_THE_TOP = 8  # of a loop's body, which may take several
_MOST_WAIT_AFTER_REFUSALS_S = 600
_MOST_REFUSALS_OF_A_REQUEST = 5
_PATIENCE_S = 15  # once a rank has failed, for the others, beyond what a save takes
_YOUNG_S = 600  # a loop with no checkpoint after this long is not getting any


@dataclass
class _Round:
    number: int
    boundary: int
    waiting: dict[Rank, AtSafetyPoint] = field(default_factory=dict)
    ended: dict[Rank, str | None] = field(default_factory=dict)  # with each one's problem
    has_voted: bool = False
    folder: Path | None = None  # once the ranks are saving
    began_s: float = 0.0
    deadline_s: float = math.inf
    written_bytes: int = 0


@dataclass
class _Evaluation:
    """The latest that a rank has announced. The first rank's figures hold for the node."""

    name: str
    is_due: bool
    has_round: bool = False


def _written_bytes(ranks: Iterable[Rank]) -> int:
    return sum(processes.written_bytes(rank.pid) for rank in ranks)


@dataclass
class SafetySaves:
    every: str | float
    has_failed: bool  # at first: in an earlier attempt
    loop_can_resume: bool
    journal: Journal
    manager: CheckpointManager
    nodes: Peers
    registry: RankRegistry
    calls: CallHandler
    watchdog: Watchdog
    can_save: Callable[[], CanSave | None]
    has_ram_for: Callable[[CanSave], bool]
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._history = self.journal.history
        self._was_off = self.has_failed
        self._before = safety.exposure_before(self._history)
        self._began_s = time.monotonic()
        self._saved_s: float | None = None  # or began to train
        self._not_before_s = 0.0
        self._was_asked = self._is_owed = self._is_requested = False
        self._why_off = "one has failed in an earlier attempt"
        self._shortage: str | None = None  # that the requested save has met
        self._round: _Round | None = None
        self._rounds = self._missed_meetings = self._refusals = 0
        self._is_stopping = False
        self._ahead = _Evaluation("", is_due=False)
        self._last_look = (self._began_s, 0)  # the time, and the boundaries

    @property
    def _may_save(self) -> bool:
        return not (self.has_failed or self._history.passive_reason)

    @property
    def _is_on(self) -> bool:
        """Whether we save unasked."""
        return self._may_save and self.every != safety.OFF

    @property
    def is_saving(self) -> bool:
        return bool(self._round and self._round.folder)

    @property
    def takes_disk(self) -> bool:
        """A quota does not show as free space, so ours may be what the script's save lacked."""
        saves = self._history.saves.values()
        return not self._was_off and any(x.is_safety and Path(x.path).exists() for x in saves)

    @property
    def is_young(self) -> bool:
        is_due = self.every != safety.OFF and bool(self.can_save() or self._saved_s is None)
        return is_due and self._exposure(time.monotonic()).seconds < _YOUNG_S

    def ask_for_one(self) -> bool:
        """Once in an attempt, due or not. False while there is no prospect of it."""
        if not self._was_asked:
            self._was_asked = self._is_owed = True
        return self._is_on and not self._refusals

    def set_requested(self, is_requested: bool) -> None:
        """While a user waits for one, it is due whatever --checkpoint-every says."""
        if is_requested and not self._is_requested:
            self._refusals, self._not_before_s, self._shortage = 0, 0.0, None
        self._is_requested = is_requested

    def refusal(self) -> str | None:
        """Why the one that is requested will not come."""
        if self.nodes.number:
            return "only node 0 can begin a save: ask where its state folder is"
        if self.has_failed:
            return (
                f"{SAFETY_FEATURE} are off, since {self._why_off}; `safelaunch stop` may still save"
            )
        if not self._is_requested:
            return None
        if self._refusals >= _MOST_REFUSALS_OF_A_REQUEST:
            return f"some rank or node could not save, {self._refusals} times in a row"
        return self._shortage

    def newest_resumable(self) -> Saved | None:
        """Of the training under way, going by the journal alone."""
        if not (ranks := self.registry.ranks()):
            return None
        is_finishing = self.registry.is_finishing()
        call = (self.calls.latest_call if is_finishing else self.calls.call_of)(ranks[0])
        for save in reversed(self._history.saves.values()):
            is_whole = save.sealed and save.is_usable and not self._history.is_torn(save)
            is_of_call = is_whole and max(save.call, LOOP_CALL) == call
            if is_of_call and (save.is_private or self._script_can_resume(call)):
                return save
        return None

    def _exposure(self, now_s: float) -> Exposure:
        return Exposure(self._before.seconds + now_s - self._began_s, self._before.deaths)

    def _save_s(self) -> float:
        measured_s = self.watchdog.spikes.safety_save_s
        return measured_s or safety.estimated_save_s(self.watchdog.save_s(self.can_save()))

    def tick(self, now_s: float, is_stopping: bool) -> bool:
        """Whether a rank has failed in its save, so that the attempt cannot go on."""
        self._is_stopping = is_stopping
        (looked_s, before), boundaries = self._last_look, self.registry.boundaries()
        self._last_look = now_s, boundaries
        if self._saved_s is None and boundaries:
            self._saved_s = now_s
        if self._round is None:
            steps_per_s = (boundaries - before) / max(now_s - looked_s, 1e-3)
            lead = (self.nodes.count > 1) * (1 + math.ceil(steps_per_s * _NODES_HEAR_WITHIN_S))
            self._begin_round(lambda: self._is_due(now_s), lead)
            return False
        is_late = now_s > self._round.deadline_s
        is_past = boundaries > self._round.boundary + _MOST_STEPS_TO_THE_TOP
        if not self._round.has_voted and (is_late or is_past):
            self._missed_meetings += is_late
            if self._missed_meetings >= _MOST_MISSED_MEETINGS:
                self._switch_off("the ranks do not get to a step together")
            self._vote(self._round, False)
            return False
        return is_late and self.is_saving and not self._is_writing(self._round)

    def _is_writing(self, current: _Round) -> bool:
        """Then the others are only slow, and get more time."""
        working = current.waiting.keys() - current.ended.keys()
        before, current.written_bytes = current.written_bytes, _written_bytes(working)
        if is_writing := current.written_bytes > before and current.deadline_s > 0:
            current.deadline_s = time.monotonic() + _PATIENCE_S
        return is_writing

    def _is_due(self, now_s: float) -> bool:
        is_training = {rank.phase for rank in self.registry.ranks()} == {Phase.TRAIN}
        is_wanted = self._is_on or (self._is_requested and self._may_save)
        if not (is_wanted and is_training and self.can_save()) or self._saved_s is None:
            return False
        if (self._is_owed or self._is_requested) and now_s >= self._not_before_s:
            return True
        wait_s = safety.interval_s(self.every, self._exposure(now_s), self._save_s())
        if now_s < max(self._saved_s + wait_s, self._not_before_s):
            return False
        call = self.calls.call_of(self.registry.ranks()[0])
        if (scripts := self._newest(call, is_ours=False)) and self._script_can_resume(call):
            self._saved_s = max(self._saved_s, now_s - max(0, time.time() - scripts.time_s))
        return now_s >= self._saved_s + wait_s

    def _begin_round(self, is_wanted: Callable[[], bool], lead: int) -> None:
        """Node 0 names the boundary, `lead` after the next, and the others follow."""
        nodes, step_state = self.nodes, self.registry.step_state
        boundary = nodes.safety_boundary(self._rounds)
        is_due = nodes.number == 0 and not self._is_stopping and is_wanted()
        if boundary is None and not is_due:
            return
        # A stop's target may be in the making, under the same lock.
        is_held = bool(step_state and not self._is_stopping and step_state.hold())
        if boundary is None and not is_held:
            return
        self.registry.read_step_state()
        if boundary is None:
            boundary = self.registry.boundaries() + 1 + lead
            nodes.announce_safety_boundary(self._rounds, boundary)
        self._round, self._rounds = _Round(self._rounds, boundary), self._rounds + 1
        is_ahead = is_held and boundary > self.registry.boundaries()
        if step_state and is_held:
            step_state.safety_target = boundary * is_ahead
            step_state.release(step_state.target)
        if not is_ahead:
            self._vote(self._round, False)

    def handle(self, rank: Rank, message: Message) -> bool:
        current = self._round
        match message:
            case AtSafetyPoint():
                if not current or current.boundary != message.boundary or current.has_voted:
                    rank.answer(Proceed())
                    return True
                current.waiting[rank] = message
                current.deadline_s = time.monotonic() + _RANKS_MEET_WITHIN_S
                if len(current.waiting) * self.nodes.count == rank.world_size:
                    self._missed_meetings = 0
                    self._vote(current, self._can_save_here(current, rank))
            case EvaluationAhead():
                self._consider(rank, message)
            case SafetySaveEnded() if current:
                self._end(current, rank, message)
            case SaveBegins() if not message.is_private:
                self._make_way_for(self.calls.call_of(rank), Path(message.path))
                return False
            case _:
                return False
        return True

    def _consider(self, rank: Rank, evaluation: EvaluationAhead) -> None:
        """The ranks of every node wait just short of the boundary, so it needs no lead."""
        name = f"evaluation {self.calls.call_of(rank)} {evaluation.step}"
        if self._ahead.name != name:
            is_due = safety.is_due_before(
                evaluation,
                rank.world_size // self.nodes.count,
                safety.fatal_evaluations(self._history),
                time.monotonic() - (self._saved_s or self._began_s),
                self._save_s(),
            )
            self._ahead = _Evaluation(name, is_due)
        ahead = self._ahead

        def begin_round() -> None:
            if self._round is None and not ahead.has_round:
                self._begin_round(lambda: True, lead=0)
            ahead.has_round |= self._round is not None

        def follow(_: bool) -> None:
            begin_round()
            rank.answer(Proceed())

        def announce(is_wanted: bool) -> None:
            if is_wanted:
                begin_round()
                self.nodes.vote_on_save(f"{name} announced", True, True, follow)
            else:
                rank.answer(Proceed())

        self.nodes.vote_on_save(name, self._is_on, ahead.is_due, announce)

    def _script_can_resume(self, call: int) -> bool:
        if call == LOOP_CALL:
            return self.loop_can_resume
        return not self._history.first_record(call).cannot_resume

    def _must_be_exact(self, call: int) -> bool:
        return self.every == safety.AUTO and self._script_can_resume(call)

    def _newest(self, call: int, is_ours: bool) -> Saved | None:
        history = self._history
        is_of_loop = is_ours and call == LOOP_CALL
        saves = history.loop_checkpoints() if is_of_loop else history.candidates(call)
        return next((x for x in saves if (x.is_safety if is_ours else not x.is_private)), None)

    def _folder(self, current: _Round, call: int) -> Path:
        private = self.manager.mover.private_folder(self.manager.output_folder(call))
        return private / f"safety-{self._history.attempts}-{current.number}"

    def _can_save_here(self, current: _Round, rank: Rank) -> bool:
        call, arrivals = self.calls.call_of(rank), current.waiting.values()
        can_save, scripts = self.can_save(), self._newest(call, is_ours=False)
        are_ready = len({x.step for x in arrivals}) == 1 and all(x.can_save for x in arrivals)
        if not (self._may_save and can_save and are_ready) or self._is_stopping:
            return False
        doubt = next((each.doubt for each in arrivals if each.doubt), None)
        if call != LOOP_CALL and self._history.script_amends_saves:
            doubt = "ours would lack the files that the script adds to its own"
        needed_bytes = safety.disk_bytes_needed(
            size_bytes_of(self._newest(call, is_ours=True), can_save.state_bytes),
            size_bytes_of(scripts, can_save.state_bytes),
        )
        free_bytes = room_on_disk_bytes(self._folder(current, call))
        if doubt and self._must_be_exact(call):
            self._switch_off(doubt)
        elif free_bytes < needed_bytes:
            shortage = (
                f"one of ours and one of the script's take about {format_size(needed_bytes)}, "
                f"and the disk has {format_size(free_bytes)} free"
            )
            if self._is_requested:  # the user may make room, and ask again
                self._shortage = shortage
                return False
            self._switch_off(shortage)
        elif not self.has_ram_for(can_save):
            self.say("no safety checkpoints while host RAM has no room for a save")
            self._saved_s, self._shortage = time.monotonic(), "host RAM has no room for a save"
            return False
        return self._may_save

    def _vote(self, current: _Round, can: bool) -> None:
        current.has_voted, current.deadline_s = True, math.inf
        current.began_s = time.monotonic()

        def answer(all_can: bool) -> None:
            for rank in current.waiting:
                call = self.calls.call_of(rank)
                current.folder = current.folder or (
                    self._folder(current, call) if all_can else None
                )
                plan = SafetyPlan(str(current.folder), self._must_be_exact(call))
                rank.answer(plan if all_can else Proceed())
            self._refusals = 0 if all_can else self._refusals + 1
            if not all_can:  # perhaps by another node, which will go on refusing
                wait_s = min(2 ** min(self._refusals - 1, 10), _MOST_WAIT_AFTER_REFUSALS_S)
                self._round, self._not_before_s = None, time.monotonic() + wait_s

        self.nodes.vote_on_save(f"safety {current.number}", can, True, answer)

    def _end(self, current: _Round, rank: Rank, message: SafetySaveEnded) -> None:
        problem = message.problem
        current.ended[rank] = problem and f"rank {rank.number} could not save ({problem})"
        if problem:
            current.written_bytes = _written_bytes(current.waiting.keys() - current.ended.keys())
            patience_s = _PATIENCE_S + 2 * self._save_s()
            current.deadline_s = min(current.deadline_s, time.monotonic() + patience_s)
        if message.must_restart:
            current.deadline_s = 0
        if len(current.ended) == len(current.waiting) and current.deadline_s:
            is_well = not any(current.ended.values())
            name = f"safety {current.number} ended"
            self.nodes.once_saved(
                lambda: self.nodes.vote_on_save(
                    name, is_well, True, lambda _: self._conclude(current)
                )
            )

    def _conclude(self, current: _Round) -> None:
        self._round, self._saved_s, self._is_owed = None, time.monotonic(), False
        self._is_requested = False  # or a second would replace the one whose path the user gets
        for rank in current.ended:
            rank.answer(Proceed())
        spikes, took_s = self.watchdog.spikes, self._saved_s - current.began_s
        spikes.safety_save_s = (took_s + (spikes.safety_save_s or took_s)) / 2
        saves = reversed(self._history.saves.values())
        save = next((x for x in saves if Path(x.path).parent == current.folder), None)
        is_good = bool(save and save.sealed and not save.problem)
        if current.folder and not is_good and self._history.keeps_folder(current.folder):
            self.manager.mover.remove_private(current.folder)
        problem = next(filter(None, current.ended.values()), None)
        if problem or not is_good:
            self._switch_off(problem or (save and save.problem) or "another node could not save")

    def _switch_off(self, reason: str) -> None:
        if not self.has_failed:
            self.has_failed, self._why_off = True, reason
            self.say(f"going on without {SAFETY_FEATURE}: {reason}")

    def _make_way_for(self, call: int, path: Path) -> None:
        """Before a save of the script's."""
        ours, scripts = self._newest(call, is_ours=True), self._newest(call, is_ours=False)
        if not (ours and scripts and self._script_can_resume(call) and Path(ours.path).exists()):
            return
        free_bytes = room_on_disk_bytes(path)
        may_lack = self.has_failed or free_bytes < safety.disk_bytes_needed(size_bytes_of(scripts))
        if may_lack and self.manager.good_copy(scripts):
            self.journal.append(replace(ours, is_export=True), durable=True)
            self.manager.remove_private(ours)
            self._switch_off("the script's own save needs the disk")
