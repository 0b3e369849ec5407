"""Hand-written loops: their steps, their own saves and loads, and the way in to ours.

What makes and resumes our checkpoints imports torch, so it is loaded only once the script has.
"""

import atexit
import functools
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from safelaunch.agent.features import Feature, best_effort, is_off
from safelaunch.agent.files import absolute, report_output_folder, tracker
from safelaunch.agent.frameworks.adapter import Adapter, is_a_framework_running
from safelaunch.agent.frameworks.loop.file_saves import state_held_by
from safelaunch.agent.link import link
from safelaunch.agent.process import signals
from safelaunch.protocol import Phase
from safelaunch.protocol.emergency import EmergencyPlan
from safelaunch.protocol.files import state_in
from safelaunch.protocol.process import Welcome
from safelaunch.protocol.training import (
    Fact,
    LoadState,
    LoopBegins,
    LoopPlan,
    SaveBegins,
    StateToLoad,
)

if TYPE_CHECKING:
    from safelaunch.agent.frameworks.loop.driver import Driver
    from safelaunch.agent.frameworks.loop.keeper import Keeper
    from safelaunch.agent.frameworks.loop.lightning import Fit
    from safelaunch.agent.frameworks.loop.logs import Logged
    from safelaunch.agent.frameworks.loop.replay import Replay
    from safelaunch.agent.frameworks.loop.resumption import Resumption


class LoopAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__()
        self._accelerator: Callable[[], Any] = lambda: None
        self._first_optimizer: Callable[[], Any] = lambda: None
        self._began = self._is_moving_state = False
        self._step = 0
        self._loaded: str | None = None
        self._saves_by_path: Counter[str] = Counter()
        self.logs_since_step = 0
        self._knows_step = True
        self._welcome = Welcome(0, {}, None)
        self._resumption: Resumption | None = None
        self.fit: Fit | None = None
        self._last_optimizer = 0  # its id
        self._counted_loop: object = None

    def install(self, welcome: Welcome) -> None:
        self._welcome = welcome
        if welcome.loop_checkpoints:
            from safelaunch.agent.frameworks.loop import gates
            from safelaunch.agent.frameworks.loop.resumption import Resumption

            self._resumption = Resumption(welcome.loop_checkpoints)
            gates.install(self._resumption, lambda: self._replay)

    @property
    def saves_loops(self) -> bool:
        is_on = self._welcome.saves_loops and not is_off(Feature.LOOP_CHECKPOINTS)
        return is_on and self._has_its_modules

    @functools.cached_property
    def _has_its_modules(self) -> bool:
        """The job's Python may be another than ours, and lack NumPy."""
        with best_effort(Feature.LOOP_CHECKPOINTS):
            return bool(self._driver)
        return False

    @functools.cached_property
    def keeper(self) -> "Keeper":
        from safelaunch.agent.frameworks.loop.keeper import Keeper

        return Keeper(self, self._resumption, self._welcome.settings_changed)

    @functools.cached_property
    def _driver(self) -> "Driver":
        from safelaunch.agent.frameworks.loop.driver import Driver

        return Driver(self.keeper)

    @functools.cached_property
    def _replay(self) -> "Replay":
        from safelaunch.agent.frameworks.loop.replay import Replay

        return Replay(self.keeper, self._driver)

    @functools.cached_property
    def _logged(self) -> "Logged":
        from safelaunch.agent.frameworks.loop.logs import Logged

        return Logged(os.path.join(self._welcome.run_folder, f"logged-{link.claim_rank().rank}"))

    @property
    def can_save(self) -> bool:
        return self.saves_loops and self.keeper.training is not None

    def save_and_stop(self, plan: EmergencyPlan) -> None:
        """Not here, inside a step: the driver waits for the next one's beginning."""
        if plan.folder:
            self.keeper.plan = plan
        else:
            self.keeper.give_up(None)

    def pass_safety_boundary(self, boundary: int, has_checkpoint: bool) -> None:
        self.keeper.safety_boundary = boundary

    def saving_ours(self, path: str, training: int, is_end: bool) -> AbstractContextManager[None]:
        return self.saving(path.rpartition("/")[2], path, True, not is_end, training)

    def count_from(self, step: int) -> None:
        """The script is at a later one, but we cannot tell which."""
        self._step = step

    def torch_load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        value, resumption = original(*args, **kwargs), self._resumption
        if resumption and resumption.next and not resumption.is_replaying:
            with best_effort(Feature.LOOP_CHECKPOINTS):
                if state_in(value):
                    resumption.note_loaded(args[0] if args else kwargs.get("f"))
        return value

    def go_on_from(self, step: int, logs_since_step: int) -> None:
        self._step, self.logs_since_step, self._began = step, logs_since_step, True
        self.count_any_optimizer()
        tracker.reports_overwrites = True
        signals.intercept_save_signals()
        self.step_ended()

    def accelerator(self) -> Any:
        return self._accelerator()

    @property
    def step(self) -> int:
        return self._step

    def _first_loader(self) -> Any:
        accelerator = self._accelerator()
        return next(iter(accelerator._dataloaders), None) if accelerator else None

    def describe_engine(self) -> dict[str, str]:
        if not (accelerator := self._accelerator()):
            return {}
        return {
            Fact.ENGINE: accelerator.distributed_type.value,
            "mixed_precision": accelerator.mixed_precision,
            "gradient_accumulation_steps": str(accelerator.gradient_accumulation_steps),
        }

    def describe(self) -> dict[str, str]:
        description = self.describe_engine()
        if (loader := self._first_loader()) is not None:
            description[Fact.BATCH_SIZE] = str(loader.total_batch_size)
        return description

    def dataset(self) -> Any:
        return None if (loader := self._first_loader()) is None else loader.dataset

    def resume(self, description: dict[str, str], data_check: str) -> None:
        """By now the script has loaded whatever it is going to."""
        description = {Fact.WORLD_SIZE: str(link.claim_rank().world_size)} | description
        plan = link.ask(LoopBegins(self._loaded, description, data_check), LoopPlan)
        if plan and plan.resumed_step is not None:
            self._step = plan.resumed_step
            tracker.reports_overwrites = True
        self._knows_step = not plan or plan.knows_step

    def _is_followed(self) -> bool:
        import torch

        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        return link.active and not (
            is_compiling() or is_a_framework_running() or self._is_moving_state
        )

    @contextmanager
    def moving_state(self) -> Iterator[None]:
        """torch takes a step of its own to make an optimizer's state, to load or save shards."""
        was_moving, self._is_moving_state = self._is_moving_state, True
        try:
            yield
        finally:
            self._is_moving_state = was_moving

    def make_optimizer_state(
        self, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.moving_state():
            return original(*args, **kwargs)

    def before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_followed():
            return
        if self.has_unsealed_save:  # the last moment at which it still holds the whole state
            self.seal(at_next_step=True)
            if not self.can_save:
                self.offer_to_stop()
        if self.saves_loops and not self.fit and self._driver.before_step(optimizer):
            self.count_any_optimizer()
        elif self._resumption and not self.saves_loops:  # one of our patches does not fit
            self.keeper.count_training()

    def count_any_optimizer(self) -> None:
        """Whichever steps next."""
        self._first_optimizer = lambda: None

    def _counts(self, optimizer: Any, place: object) -> bool:
        """A script with two optimizers still takes one step: that of the first, while it steps."""
        has_taken_over = id(optimizer) == self._last_optimizer and place is self._counted_loop
        self._last_optimizer = id(optimizer)
        if (first := self._first_optimizer()) is not optimizer:
            if first is not None and not (place and has_taken_over):
                return False
            self._step += first is not None
            self._first_optimizer = weakref.ref(optimizer)
        self._counted_loop = place
        return True

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_followed():
            return
        driver = self._driver if self.saves_loops and not self.fit else None
        if driver and driver.is_replayed(driver.route):
            return
        counts = self._counts(optimizer, driver and driver.route and driver.route.loop)
        if self.saves_loops:
            self.keeper.offer_saves()
        if not self._began:
            self._began = True
            signals.intercept_save_signals()
            if not (self._resumption and self._resumption.next):
                self.begin()
        if not counts:
            link.enter(Phase.TRAIN, self._step)
            return
        self._step, self.logs_since_step = self._step + 1, 0
        self.step_ended()
        self.between_steps()
        if driver:
            driver.after_step(self._step)

    def engine_step(
        self, original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """DeepSpeed has its optimizer step once for each group of weights."""
        optimizer = engine.optimizer or engine
        self.before_step(optimizer)
        with self.moving_state():
            result = original(engine, *args, **kwargs)
        self.after_step(optimizer)
        return result

    def log(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        log, logged = functools.partial(original, *args, **kwargs), None
        if self._welcome.run_folder and not is_a_framework_running():
            with best_effort(Feature.LOOP_LOGS):
                logged = self._logged
        self.logs_since_step += 1
        mark = (self._step, self.logs_since_step) if self._knows_step else None
        return logged.log(mark, args[0], log) if logged else log()

    def file_save(self, path: str, value: Any) -> tuple[SaveBegins, list[str]] | None:
        """The files of one folder that hold the state at one step are one save."""
        holds: list[str] = []
        with best_effort("telling checkpoints from other files"):
            holds = state_held_by(value, self._first_optimizer())
        if is_a_framework_running() or not holds or self._saves_by_path:
            return None
        if not self._began:  # with no steps to go by, each file is a save
            self.seal()
        folder = os.path.dirname(path)
        return self.save_of_files(f"{folder}@{self._step}", folder, path), holds

    def prepare(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if link.phase == Phase.DATA:
            link.claim_rank()
            link.enter(Phase.SETUP)
        self._accelerator = weakref.ref(args[0])
        return original(*args, **kwargs)

    def save_state(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        accelerator = args[0]
        folder = args[1] if len(args) > 1 else kwargs.get("output_dir")
        if (
            accelerator.project_configuration.automatic_checkpoint_naming
            and accelerator.project_dir
        ):
            name = f"checkpoint_{accelerator.save_iteration}"
            folder = os.path.join(accelerator.project_dir, "checkpoints", name)
        if is_a_framework_running() or not isinstance(folder, str | os.PathLike):
            return original(*args, **kwargs)
        path = absolute(folder)
        if (
            self._resumption and self._resumption.is_replaying
        ):  # it has been saved, with trained weights
            return folder
        self._saves_by_path[path] += 1
        key = f"{path}#{self._saves_by_path[path]}"
        with self.moving_state(), self.saving(key, path):
            return original(*args, **kwargs)

    def load_state(
        self, original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_a_framework_running() or self._began:
            return original(accelerator, *args, **kwargs)
        link.claim_rank()
        folder = args[0] if args else kwargs.pop("input_dir", None)
        answer = link.ask(LoadState(absolute(folder) if folder else None), StateToLoad)
        if answer:
            folder = folder or answer.path
            self._loaded, self._step = answer.path, answer.step
        with self.moving_state(), link.during(Phase.RESUME):
            result = original(accelerator, folder, *args[1:], **kwargs)
        # accelerate numbers its saves from 0 again, and then refuses the folder that exists.
        project = accelerator.project_configuration
        number = re.search(r"checkpoint_(\d+)$", self._loaded or "")
        if answer and answer.is_resume and number and project.automatic_checkpoint_naming:
            project.iteration = max(project.iteration, int(number[1]) + 1)
        return result


def accelerator_made(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    configuration = kwargs.get("project_config")
    report_output_folder(kwargs.get("project_dir") or getattr(configuration, "project_dir", None))
    original(*args, **kwargs)


loop = LoopAdapter()


def hook_before_step(register: Callable[[Any], object]) -> None:
    register(loop.before_step)


def hook_after_step(register: Callable[[Any], object]) -> None:
    register(loop.after_step)


def install(welcome: Welcome) -> None:
    loop.install(welcome)
    tracker.file_save = loop.file_save
    atexit.register(loop.seal)
