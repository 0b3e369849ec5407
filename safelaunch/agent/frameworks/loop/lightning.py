"""A Lightning fit. Its own checkpoint has the weights, and the census the rest of a half epoch."""

import functools
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.frameworks.loop import code
from safelaunch.agent.frameworks.loop.engines import Engine
from safelaunch.agent.frameworks.loop.keeper import Keeper
from safelaunch.agent.frameworks.loop.roots import Roots
from safelaunch.agent.frameworks.loop.route import is_counted, stack_from
from safelaunch.agent.frameworks.loop.training import Names, Training

_FILE = "lightning.ckpt"


class Fit:
    def __init__(self, keeper: Keeper, trainer: Any) -> None:
        self.is_training = False  # not while it looks for a learning rate, say
        self._keeper, self.trainer = keeper, trainer
        self._batches = 0
        self._resumes, self._number = False, keeper.trainings

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound, keeper = inspect.signature(original).bind(*args, **kwargs), self._keeper
        resumption, pending = keeper.resumption, keeper.pending
        if resumption and pending and not pending.stack and pending.training == self._number:
            resumption.note_loaded(bound.arguments.get("ckpt_path"))
            self._resumes = keeper.begin_replay()
        if not (self._resumes and resumption and resumption.next):
            keeper.count_training()
        else:
            bound.arguments["ckpt_path"] = os.path.join(resumption.next[0], _FILE)
            if "weights_only" in bound.signature.parameters:  # it may hold the script's classes
                bound.arguments["weights_only"] = False
        try:
            return original(*bound.args, **bound.kwargs)
        finally:
            self._keeper.training = None

    def _roots(self) -> Roots:
        roots, trainer = Roots(), self.trainer
        roots.used[" trainer:trainer"] = trainer
        roots.hidden[id(trainer)] = ("._checkpoint_connector",)
        for frame in stack_from(sys._getframe()):
            if is_counted(frame, ()):
                roots.add_call(frame)
        return roots

    def _engine(self) -> Engine:
        trainer = self.trainer
        return Engine(
            [trainer.lightning_module],
            list(trainer.optimizers),
            lambda folder: trainer.save_checkpoint(os.path.join(folder, _FILE)),
            lambda _: None,  # the fit has begun with that
        )

    def _look(self, training: Training) -> tuple[Roots, Names]:
        """Lightning may call any of the script's methods."""
        called = training.functions.reached([], training.functions.names())
        return self._roots(), Names(code.assigned_by_functions(called))

    def _begin(self) -> None:
        keeper, fit_loop = self._keeper, self.trainer.fit_loop
        if not self._resumes:
            with best_effort(Feature.LIGHTNING):
                keeper.take_up(Training(self._number, self._roots(), self._engine()))
            return
        # While they take themselves for restarting, they skip a batch or a validation.
        for each in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            each.restarting = False
            getattr(each, "on_iteration_done", bool)()
        keeper.restore(Training(self._number, self._roots(), self._engine()), self._roots())

    def _last_step(self) -> int | None:
        """Lightning counts each optimizer's steps where the module takes them itself."""
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization:
            return None
        left = trainer.estimated_stepping_batches - trainer.global_step
        return self._keeper.step + int(left) if 0 < left < math.inf else None

    def before_batch(self) -> None:
        keeper = self._keeper
        self._batches += 1
        if self._batches == 1:
            self._begin()
            with best_effort(Feature.LOOP_LENGTH):
                keeper.expect_end(self._last_step())
        elif training := keeper.training:
            if self._batches == 3:
                with best_effort(Feature.LIGHTNING):
                    training.note_lengths(self._roots())
            if keeper.wants_to_save:
                keeper.carry_out_plan(keeper.position(), functools.partial(self._look, training))
                self._obey_sigterm()

    def _obey_sigterm(self) -> None:
        """Lightning would take another step first, which the resume would do again."""
        if getattr(self.trainer, "received_sigterm", False):
            loops = sys.modules[type(self.trainer.fit_loop.epoch_loop).__module__]
            raise loops.SIGTERMException
