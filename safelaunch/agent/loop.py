"""Hand-written loops: optimizer steps, and accelerate's `save_state` and `load_state`."""

import atexit
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from safelaunch.agent import boundary, shield, trainer
from safelaunch.agent.hooks import on_import, stepping_aside, wrap
from safelaunch.agent.link import link
from safelaunch.agent.outputs import absolute, report_output_folder
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.training import (
    LoadState,
    LoopBegins,
    SaveBegins,
    SaveEnded,
    SaveSealed,
    StateToLoad,
)


def _describe(accelerator: Any) -> dict[str, str]:
    from safelaunch.agent.data_probe import probe

    description = {
        "the engine": accelerator.distributed_type.value,
        "mixed_precision": accelerator.mixed_precision,
        "gradient_accumulation_steps": str(accelerator.gradient_accumulation_steps),
    }
    for loader in accelerator._dataloaders[:1]:
        description["the batch size"] = str(loader.total_batch_size)
        description |= probe(loader.dataset).description("training data")
    return description


class _Loop:
    def __init__(self) -> None:
        self._accelerator: Callable[[], Any] = lambda: None
        self._first_optimizer: Callable[[], Any] = lambda: None
        self._began = self._is_moving_state = False
        self._step = 0
        self._loaded: str | None = None
        self._saves_by_path: Counter[str] = Counter()
        self._unsealed: list[str] = []

    def _is_followed(self) -> bool:
        import torch

        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        return link.active and not (is_compiling() or trainer.is_running() or self._is_moving_state)

    @contextmanager
    def _moving_state(self, phase: str) -> Iterator[None]:
        """FSDP takes a step of its own to make the optimizer's state, when it loads or saves it."""
        self._is_moving_state = True
        try:
            with link.during(phase):
                yield
        finally:
            self._is_moving_state = False

    def before_step(self, *_: Any) -> None:
        """The last moment at which the latest save still holds the whole state."""
        if self._unsealed and self._is_followed():
            self.seal(at_next_step=True)
            boundary.offer_to_stop(self._step)

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_followed():
            return
        if self._first_optimizer() is None:  # a script with two optimizers still takes one step
            self._first_optimizer = weakref.ref(optimizer)
        if not self._began:
            self._begin()
        self._step += optimizer is self._first_optimizer()
        link.enter(Phase.TRAIN, self._step)
        if optimizer is self._first_optimizer():
            boundary.pass_boundary()

    def _begin(self) -> None:
        self._began = True
        shield.put_up_gate()
        description = {"the world size": str(link.claim_rank().world_size)}
        with stepping_aside("comparing this job with its earlier attempts"):
            if accelerator := self._accelerator():
                description |= _describe(accelerator)
        link.ask(LoopBegins(self._loaded, description), Proceed)

    def seal(self, at_next_step: bool = False) -> None:
        """A script may add files after `save_state`, so a save is final once it has moved on."""
        for key in self._unsealed:
            link.ask(SaveSealed(key, at_next_step), Proceed)
        self._unsealed.clear()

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
        if trainer.is_running() or not isinstance(folder, str | os.PathLike):
            return original(*args, **kwargs)
        link.claim_rank()
        self.seal()
        path = absolute(folder)
        self._saves_by_path[path] += 1
        key = f"{path}#{self._saves_by_path[path]}"
        with self._moving_state(Phase.SAVE):
            link.ask(SaveBegins(key, path, self._step), Proceed)
            result = original(*args, **kwargs)
            link.ask(SaveEnded(key), Proceed)
        self._unsealed.append(key)
        return result

    def load_state(
        self, original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if trainer.is_running() or self._began:
            return original(accelerator, *args, **kwargs)
        link.claim_rank()
        folder = args[0] if args else kwargs.pop("input_dir", None)
        answer = link.ask(LoadState(absolute(folder) if folder else None), StateToLoad)
        if answer:
            folder = folder or answer.path
            self._loaded, self._step = answer.path, answer.step
        with self._moving_state(Phase.RESUME):
            result = original(accelerator, folder, *args[1:], **kwargs)
        # accelerate numbers its saves from 0 again, and then refuses the folder that exists.
        project = accelerator.project_configuration
        number = re.search(r"checkpoint_(\d+)$", self._loaded or "")
        if answer and answer.is_resume and number and project.automatic_checkpoint_naming:
            project.iteration = max(project.iteration, int(number[1]) + 1)
        return result


def _accelerator_made(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    configuration = kwargs.get("project_config")
    report_output_folder(kwargs.get("project_dir") or getattr(configuration, "project_dir", None))
    original(*args, **kwargs)


def install() -> None:
    loop = _Loop()

    def hook_accelerator(module: Any) -> None:
        wrap(module.Accelerator, "__init__", _accelerator_made)
        for name in ("prepare", "save_state", "load_state"):
            wrap(module.Accelerator, name, getattr(loop, name))

    def hook_optimizers(module: Any) -> None:
        module.register_optimizer_step_pre_hook(loop.before_step)
        module.register_optimizer_step_post_hook(loop.after_step)

    on_import("accelerate.accelerator", hook_accelerator)
    on_import("torch.optim.optimizer", hook_optimizers)
    atexit.register(loop.seal)
