"""Saves and restores the training that is under way, at the places that its driver finds."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from safelaunch.agent.features import Feature, all_or_none, say_going_on_without
from safelaunch.agent.frameworks.loop import checkpoint
from safelaunch.agent.frameworks.loop.checkpoint import Draft, gather
from safelaunch.agent.frameworks.loop.engines import Engine
from safelaunch.agent.frameworks.loop.position import Position
from safelaunch.agent.frameworks.loop.resumption import Resumption, misfit
from safelaunch.agent.frameworks.loop.roots import Roots
from safelaunch.agent.frameworks.loop.training import Names, Training
from safelaunch.agent.frameworks.safety import SafetySave
from safelaunch.agent.graph.matching import MisfitError
from safelaunch.agent.link import link, was_raised_while_waiting
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.emergency import CanSave, EmergencyPlan
from safelaunch.protocol.loops import CannotSave, LoopGivesWay, LoopLength, LoopResumes
from safelaunch.protocol.safety import AtSafetyPoint

_STEPS_TOO_EARLY = "the script takes a step before it gets to where it was saved"
_FEATURE = Feature.LOOP_CHECKPOINTS


class Loop(Protocol):
    """What the keeper needs of the loop's adapter."""

    logs_since_step: int
    safety: SafetySave | None

    @property
    def step(self) -> int: ...
    def accelerator(self) -> Any: ...
    def describe_engine(self) -> dict[str, str]: ...
    def count_from(self, step: int) -> None: ...
    def go_on_from(self, step: int, logs_since_step: int) -> None: ...
    def moving_state(self) -> AbstractContextManager[None]: ...
    def offer_to_stop(self) -> None: ...
    def save_and_go_on(
        self, arrival: AtSafetyPoint, write: Callable[[SafetySave], str | None]
    ) -> None: ...
    def seal(self, at_next_step: bool = False) -> None: ...
    def saving_ours(
        self, path: str, training: int, is_end: bool
    ) -> AbstractContextManager[None]: ...


def _problem_of(work: Callable[[], object]) -> str | None:
    """The ranks must go on to their next collective together."""
    try:
        work()
    except Exception as error:
        if was_raised_while_waiting(error):
            raise
        log_swallowed()
        return str(error) if type(error) is LookupError else f"{type(error).__name__}: {error}"
    return None


class Keeper:
    def __init__(self, loop: Loop, resumption: Resumption | None, settings_changed: bool) -> None:
        self.resumption = resumption
        self.training: Training | None = None  # None if we cannot save it
        self.plan: EmergencyPlan | None = None  # to be carried out at the next place for a save
        self.safety_boundary = 0  # likewise, for a safety checkpoint
        self.trainings = 0  # that have begun
        self.loopless_steps = 0
        self.latest_optimizer: Callable[[], Any] = lambda: None
        self._loop, self.settings_changed = loop, settings_changed
        self._is_offered = False
        self._last_step: int | None = None

    @property
    def pending(self) -> Position | None:
        found = self.resumption and self.resumption.next
        return found[1] if found else None

    @property
    def step(self) -> int:
        return self._loop.step

    @property
    def wants_to_save(self) -> bool:
        return bool(self.plan or self.safety_boundary)

    def roots(self) -> Roots:
        roots = Roots()
        if accelerator := self._loop.accelerator():
            roots.add_accelerator(accelerator)
        return roots

    def count_training(self) -> int:
        """For one that begins at its first step."""
        if (pending := self.pending) and self.trainings >= pending.training:
            misfit(_STEPS_TOO_EARLY)
        if pending:
            number = self.trainings + 1
            link.notice(f"training {number} is done again: we have no checkpoint of its end")
        self.trainings += 1
        return self.trainings - 1

    def count_loopless_step(self) -> None:
        self.loopless_steps += 1
        if (pending := self.pending) and self.loopless_steps > pending.loopless_steps:
            misfit(_STEPS_TOO_EARLY)

    def take_up(self, training: Training) -> None:
        self.training, self.trainings, self._is_offered = training, training.number + 1, False

    def offer_saves(self) -> None:
        if self.training and not self._is_offered:
            self._is_offered = True
            training = self.training
            link.tell(CanSave(None, training.spike_bytes, training.state_bytes))

    def expect_end(self, last_step: int | None) -> None:
        if last_step != self._last_step:
            self._last_step = last_step
            link.tell(LoopLength(last_step))

    def give_up(self, reason: str | None) -> None:
        """The script's own saves are then the only places to stop at."""
        if reason:
            link.notice(f"we cannot save this loop ahead of a stop: {reason}")
        self.training = self.plan = None
        self.safety_boundary = 0
        link.tell(CannotSave())

    def position(self, **place: Any) -> Position:
        assert self.training
        step, world_size = self._loop.step, link.claim_rank().world_size
        place |= {"logs": self._loop.logs_since_step, "loopless_steps": self.loopless_steps}
        return Position(self.training.number, step, world_size, **place)

    def save(
        self, plan: EmergencyPlan, position: Position, look: Callable[[], tuple[Roots, Names]]
    ) -> str | None:
        """On every rank. Returns why it has failed, which is the same on each."""
        training, drafts = self.training, list[tuple[Draft, list[Engine]]]()
        assert training and plan.folder

        def prepare() -> None:
            optimizer, most_bytes = self.latest_optimizer(), plan.most_growth_bytes
            drafts.append(training.draft(*look(), position, optimizer, most_bytes))

        with link.during(Phase.SAVE), self._loop.moving_state():
            problem = _problem_of(prepare)
            if drafts and self._loop.safety and self._loop.safety.must_be_exact:
                problem = drafts[0][0].doubt
            written = drafts[0][0].position.written if drafts else []
            problems, steps, files = zip(*gather((problem, position.step, written)), strict=True)
            if problem := next(filter(None, problems), None):
                return str(problem)
            if len(set(steps)) > 1:
                return "the ranks are at different steps"
            draft, engines = drafts[0]
            draft.position.written = sorted(set().union(*files))
            self._loop.seal(at_next_step=True)  # each rank has now been through the last step
            name = f"{'end' if position.is_end else 'step'}-{position.step}"
            return self._write(os.path.join(plan.folder, name), draft, engines)

    def _write(self, folder: str, draft: Draft, engines: list[Engine]) -> str | None:
        position, failures = draft.position, list[str]()
        if self._loop.safety:  # the supervisor sees that no rank is left waiting
            with self._loop.saving_ours(folder, position.training, is_end=False):
                draft.share(folder)
                for engine in engines:
                    engine.save(folder)
                draft.write(folder)
            self._loop.seal()
            return None

        def write() -> None:
            with self._loop.saving_ours(folder, position.training, position.is_end):
                draft.share(folder)
                with all_or_none(_FEATURE):
                    for engine in engines:
                        failures.append("an engine's save")  # which leaves the others waiting
                        engine.save(folder)
                        failures.pop()
                draft.write(folder)

        problem = _problem_of(write)
        if failures:
            raise RuntimeError(f"safelaunch failed in {failures[0]}: {problem}")
        if problem := next(filter(None, gather(problem)), None):
            checkpoint.remove_own_files(folder)
        self._loop.seal()
        return problem

    def carry_out_plan(self, position: Position, look: Callable[[], tuple[Roots, Names]]) -> None:
        plan, boundary, self.plan, self.safety_boundary = self.plan, self.safety_boundary, None, 0
        if plan is None:
            self._loop.save_and_go_on(
                AtSafetyPoint(boundary, position.step),
                lambda safety: self.save(EmergencyPlan(safety.folder), position, look),
            )
        elif problem := self.save(plan, position, look):
            say_going_on_without(_FEATURE, problem)
            self.give_up(None)
        else:
            self._loop.offer_to_stop()

    def begin_replay(self) -> bool:
        """On every rank. False if the script has a newer checkpoint of its own, and keeps that."""
        resumption, position = self.resumption, self.pending
        assert resumption and position
        if newer := next(filter(None, gather(resumption.newer_file)), None):
            link.ask(LoopGivesWay(newer), Proceed)
            self._loop.count_from(resumption.give_way())
            return False
        resumption.begin_replay()
        if (now := link.claim_rank().world_size) != position.world_size:
            misfit(f"the world size was {position.world_size} and is now {now}")
        return True

    def restore(self, training: Training, roots: Roots) -> None:
        """At the position of the next checkpoint."""
        assert self.resumption and self.resumption.next
        folder, position = self.resumption.next

        def announce(traits: list[str], data_check: str) -> None:
            description = self._loop.describe_engine()
            link.ask(LoopResumes(position.training, description, traits, data_check), Proceed)

        try:
            with self._loop.moving_state():
                report = training.restore(folder, position, roots, self.settings_changed, announce)
        except MisfitError as error:
            log_swallowed()
            misfit(str(error))
        self.resumption.arrive()
        self.take_up(training)
        self.offer_saves()
        self._loop.go_on_from(position.step, position.logs)
        link.ask(report, Proceed)
