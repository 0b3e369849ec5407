"""What every framework has in common: a training's start, its steps, its saves and its stop.

An adapter hooks its framework, and calls `begin`, `step_ended`, `between_steps`, `saving` and
`seal` at the right moments. It fills in the methods that those call in turn.
"""

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from safelaunch.agent import leaks
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.files import tracker
from safelaunch.agent.link import link
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.emergency import AtTarget, EmergencyPlan, MayStop
from safelaunch.protocol.process import Uses
from safelaunch.protocol.safety import AtSafetyPoint, SafetyPlan
from safelaunch.protocol.training import DataCheck, SaveBegins, SaveEnded, SaveSealed, WhichData

if TYPE_CHECKING:
    from safelaunch.agent.data.check import TrainingData
    from safelaunch.agent.frameworks.safety import SafetySave

_running: list["Adapter"] = []
_reliefs_done = 0


def is_a_framework_running() -> bool:
    """Then the optimizer's steps and the saves are its adapter's to report."""
    return bool(_running)


class Adapter(ABC):
    def __init__(self) -> None:
        self._data: TrainingData | None = None
        self._unsealed_keys: list[str] = []
        self.safety: SafetySave | None = None  # while one is under way

    @property
    @abstractmethod
    def step(self) -> int:
        """How many optimizer steps the training has taken, earlier attempts included."""

    @property
    @abstractmethod
    def can_save(self) -> bool:
        """False while only the script can decide to save."""

    @abstractmethod
    def save_and_stop(self, plan: EmergencyPlan) -> None:
        """Write a checkpoint to the plan's folder, if it has one, and call `offer_to_stop`."""

    @abstractmethod
    def pass_safety_boundary(self, boundary: int, has_checkpoint: bool) -> None:
        """Call `save_and_go_on`, here or at the next place for a save."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The settings that decide the weights, to be compared between attempts."""

    @abstractmethod
    def dataset(self) -> Any:
        """The training data as the script gave it, or None."""

    @abstractmethod
    def resume(self, description: dict[str, str], data_check: str) -> None:
        """Tell the supervisor that training begins, and go on from where it answers."""

    def data_request(self) -> tuple[WhichData, Callable[[], Any] | None]:
        """With what makes the loader's data set, if that is not the script's own."""
        return WhichData(None), None

    def fetched_dataset(self) -> Any:
        return self._data.dataset if self._data else None

    def save_report(self, key: str) -> SaveEnded:
        return SaveEnded(key)

    @contextmanager
    def running(self) -> Iterator[None]:
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()

    def begin(self) -> None:
        link.claim_rank()
        description: dict[str, str] = {}
        data_check = DataCheck.NOT_COMPARED
        with best_effort("comparing this job with its earlier attempts"):
            from safelaunch.agent.data.check import TrainingData

            self._data = TrainingData(self.dataset())
            description = self.describe()
            facts, data_check = self._data.check(*self.data_request())
            description |= facts
        self.resume(description, data_check)

    def report_data(self) -> None:
        with best_effort(Feature.FINGERPRINTS):
            if self._data:
                self._data.report(self.fetched_dataset())

    def step_ended(self) -> None:
        link.enter(Phase.TRAIN, self.step)
        tracker.after_step()

    def between_steps(self, has_checkpoint: bool = False) -> None:
        """Save here, if that is agreed. Every rank must call this at the same places."""
        is_agreed = _pass_boundary()
        if (
            is_agreed
            and self.can_save
            and (plan := link.ask(AtTarget(has_checkpoint), EmergencyPlan))
        ):
            self.save_and_stop(plan)
        elif (boundary := _safety_boundary()) and self.can_save:
            self.pass_safety_boundary(boundary, has_checkpoint)

    def save_and_go_on(
        self, arrival: AtSafetyPoint, write: Callable[["SafetySave"], str | None]
    ) -> None:
        from safelaunch.agent.frameworks.safety import SafetySave

        if plan := link.ask(arrival, SafetyPlan):
            self.safety = SafetySave(plan)
            try:
                self.safety.run(write)
            finally:
                self.safety = None

    def offer_to_stop(self) -> None:
        """If the supervisor takes the offer, this process is killed before the answer comes."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        link.ask(MayStop(self.step), Proceed)

    @contextmanager
    def saving(
        self,
        key: str,
        path: str,
        is_private: bool = False,
        is_emergency: bool = False,
        training: int | None = None,
    ) -> Iterator[None]:
        """Around the call that writes a checkpoint's folder. `seal` completes the transaction."""
        self.seal()
        self._before_save()
        added = tracker.written_since_step(path)
        safety = self.safety
        save = SaveBegins(
            key, path, self.step, is_private, is_emergency, added, False, training, bool(safety)
        )
        with link.during(Phase.SAVE):
            try:
                with tracker.saving(save), safety.writing(path) if safety else nullcontext():
                    yield
            finally:  # one that raises is sealed too, as one that never ended
                self._unsealed_keys.append(key)
            with best_effort("resuming from this save"):
                problem = safety.problem if safety else None
                link.ask(
                    SaveEnded(key, problem=problem) if problem else self.save_report(key), Proceed
                )

    def save_of_files(self, key: str, folder: str, path: str) -> SaveBegins:
        """For a save that is no single call: `path` is one of its files."""
        self._before_save()
        if key not in self._unsealed_keys:
            self._unsealed_keys.append(key)
        added = [each for each in tracker.written_since_step(folder) if each != path]
        return SaveBegins(key, folder, self.step, added=added, is_of_files=True)

    def _before_save(self) -> None:
        link.claim_rank()
        self.report_data()

    @property
    def has_unsealed_save(self) -> bool:
        return bool(self._unsealed_keys)

    def seal(self, at_next_step: bool = False) -> None:
        """A script may add files after the call that saves, so a save is final once it moves on."""
        if keys := self._unsealed_keys:
            self._unsealed_keys = []
            logs = tracker.seal()
            for key in keys:
                link.ask(SaveSealed(key, at_next_step, logs=logs), Proceed)


def _trim_allocator(gives_memory_back: bool) -> None:
    from safelaunch.agent import heap

    if usage := heap.usage():
        link.tell(Uses({"allocator_slack_bytes": usage.free_bytes}))
    if gives_memory_back:
        # A full collection writes to every object, which copies the pages shared with workers.
        has_workers = bool(sys.modules["multiprocessing"].active_children())
        gc.collect(1 if has_workers else 2)
        if empty_pinned_cache := getattr(sys.modules["torch"]._C, "_host_emptyCache", None):
            empty_pinned_cache()
        heap.trim()


def _safety_boundary() -> int:
    """The one that this rank has just passed, if the ranks meet there. Otherwise 0."""
    step_state, slot = link.step_state, link.slot
    is_agreed = step_state and slot and step_state.safety_target == slot.boundaries
    return slot.boundaries if slot and is_agreed else 0


def _pass_boundary() -> bool:
    """Whether all ranks stop here."""
    global _reliefs_done
    step_state, slot = link.step_state, link.slot
    if step_state is None or slot is None:
        return False
    is_asked = step_state.reliefs != _reliefs_done
    if is_asked or slot.boundaries.bit_count() == 1:  # ever more rarely: it walks the heap
        _reliefs_done = step_state.reliefs
        with best_effort("trimming the allocator"):
            _trim_allocator(gives_memory_back=is_asked)
    leaks.between_steps()
    return step_state.pass_boundary(slot)
