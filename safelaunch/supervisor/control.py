"""An attempt's part in `safelaunch status`, `save` and `stop`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from safelaunch.causes import Cause
from safelaunch.checkpoints.handlers.emergency import EmergencySave
from safelaunch.checkpoints.handlers.safety import SafetySaves
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.journal.mailbox import Mailbox
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.status import Answer, Figures, Reply, Trend, Wish
from safelaunch.memory.gauge import Gauge
from safelaunch.protocol import Message, Phase
from safelaunch.protocol.loops import LoopLength
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank
from safelaunch.sizes import MIB
from safelaunch.supervisor.policy import Finding, Stop

_LOOK_EVERY_S = 0.25
_STEPS_TO_OFFER_A_SAVE = 3  # a loop shows by then whether we can save it
_BEFORE_TRAINING = {Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.RESUME}
_STOP = Diagnosis(Cause.STOPPED)


@dataclass
class Control:
    mailbox: Mailbox
    history: History
    manager: CheckpointManager
    registry: RankRegistry
    gauge: Gauge
    safety: SafetySaves
    emergency_save: EmergencySave
    say: Callable[[str], None]
    _trend: Trend = field(default_factory=Trend)
    _first_step: int | None = None
    _look_at_s: float = 0.0
    _first_serials: dict[str, int] = field(default_factory=dict)  # that would do, by request
    _loop_ends: dict[int, int | None] = field(default_factory=dict)  # last steps, by rank

    def handle(self, rank: Rank, message: Message) -> bool:
        if isinstance(message, LoopLength):
            self._loop_ends[rank.number] = message.last_step
        return isinstance(message, LoopLength)

    def _last_step(self) -> int | None:
        """As a rule only the first rank has a progress bar."""
        can_save = self.emergency_save.can_save
        ends = [end for _, end in sorted(self._loop_ends.items())]
        last = next(filter(None, [can_save and can_save.last_step, *ends]), None)
        return last if last and last >= (self._step() or 0) else None

    def tick(self, now_s: float, stop: Stop) -> Iterator[Finding]:
        if now_s < self._look_at_s:
            return
        self._look_at_s = now_s + _LOOK_EVERY_S
        self.mailbox.figures = self._figures(now_s)
        for name in self.mailbox.waiting(Wish.SAVE):
            self.mailbox.answer(name, self._answer_to_save(name))
        self.safety.set_requested(bool(self.mailbox.waiting(Wish.SAVE)))
        if names := self.mailbox.waiting(Wish.STOP):
            answer, finding = self._answer_to_stop(stop)
            for name in names:
                self.mailbox.answer(name, answer)
            if answer.reply is Reply.REFUSED:
                self.say(f"going on despite `safelaunch stop`: {answer.text}")
            if finding:
                yield finding

    def _step(self) -> int | None:
        return max((x.step for x in self.registry.ranks() if x.step is not None), default=None)

    def _figures(self, now_s: float) -> Figures:
        step, reading = self._step(), self.gauge.last
        phase = next((rank.phase for rank in self.registry.ranks()), None)
        if step is not None and phase == Phase.TRAIN:
            self._first_step = step if self._first_step is None else self._first_step
            self._trend.observe(now_s, step, reading.used_bytes)
        newest = None if self.history.passive_reason else self.safety.newest_resumable()
        return Figures(
            attempt=self.history.attempts,
            phase=phase,
            step=step,
            total_steps=self._last_step(),
            step_s=self._trend.step_s,
            resume_step=newest.step if newest else 0,
            used_bytes=reading.used_bytes // MIB * MIB,  # or every look would rewrite the file
            limit_bytes=reading.limit.bytes // MIB * MIB,
            limit_source=reading.limit.source,
            growth_bytes_per_hour=self._trend.growth_bytes_per_hour,
        )

    def _is_before_training(self) -> bool:
        phases = {rank.phase for rank in self.registry.ranks()}
        return not self.registry.boundaries() and phases <= _BEFORE_TRAINING

    def _next_chance(self) -> Answer:
        """What a save that is asked for now has to wait for."""
        save, step = self.emergency_save, self._step()
        if reason := self.history.passive_reason:
            return Answer(Reply.REFUSED, f"safelaunch cannot see the whole job: {reason}")
        if self.registry.is_finishing():
            return Answer(Reply.WAITING, "the script to finish, since its training has ended")
        if step is None or self._is_before_training():
            return Answer(Reply.WAITING, "the first step")
        if not save.can_save and save.is_possible():
            return Answer(Reply.WAITING, "the script's next save, since only it can save this loop")
        steps = max(self.registry.boundaries(), step - min(step, self._first_step or 0))
        if not save.can_save and steps >= _STEPS_TO_OFFER_A_SAVE:
            text = "safelaunch cannot save this training, and sees no save that it resumes from"
            return Answer(Reply.REFUSED, text)
        return Answer(Reply.WAITING, "the ranks to end their step and save")

    def _answer_to_save(self, name: str) -> Answer:
        """Any checkpoint will do that is newer than the request, or holds the latest step."""
        first_serial = self._first_serials.setdefault(name, self.history.next_serial)
        save, step = self.safety.newest_resumable(), self._step()
        is_new = save and (save.serial >= first_serial or save.step == step)
        if save and is_new and not (self.safety.is_saving or self.history.passive_reason):
            if path := self.manager.good_copy(save):
                return Answer(Reply.SAVED, save.within(path), save.step)
            if save.serial >= first_serial:
                return Answer(Reply.REFUSED, f"what was saved in {save.location} is not good")
        if self.emergency_save.can_save and (refusal := self.safety.refusal()):
            return Answer(Reply.REFUSED, refusal)
        return self._next_chance()

    def _answer_to_stop(self, stop: Stop) -> tuple[Answer, Finding | None]:
        save = self.emergency_save
        if stop.signal:
            return Answer(Reply.WAITING, "the job to end"), None
        if self._is_before_training():
            line = "`safelaunch stop`: stopping now, since no step has been seen"
            return Answer(Reply.WAITING, "the job to end"), Finding(_STOP, False, line)
        if save.has_failed:
            return Answer(Reply.REFUSED, "the ranks could not save"), None
        answer = self._next_chance()
        if stop.reason:  # the ranks are saving already, and no attempt will follow
            is_final = answer.reply is Reply.WAITING or self.history.passive_reason
            return answer if is_final else Answer(Reply.WAITING, "the script's next save"), None
        if not save.is_possible() or self.registry.is_finishing():
            return answer, None
        if problem := save.lack_of_room(self.registry.ranks()[0]):
            return Answer(Reply.REFUSED, problem), None
        when = "at the next step" if save.can_save else "at the script's next save"
        return answer, Finding(_STOP, True, f"`safelaunch stop`: saving and stopping {when}")
