"""What the journal holds for a save with no state file: callbacks' attributes, and a sampler."""

import base64
import copy
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from safelaunch.agent import patches
from safelaunch.agent.hooks import patched


def restore_callbacks(trainer: Any, states: dict[str, Any]) -> None:
    """They stay the same objects, and so do their lists, since the script may refer to them."""
    seen: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        seen[class_name := type(callback).__name__] += 1
        for name, value in copy.deepcopy(
            states.get(f"{class_name}/{seen[class_name]}", {})
        ).items():
            current = getattr(callback, name, None)
            if isinstance(current, list) and isinstance(value, list):
                current[:] = value
            elif isinstance(current, dict) and isinstance(value, dict):
                current.clear()
                current.update(value)
            else:
                setattr(callback, name, value)


def _innermost_sampler(loader: Any) -> Any:
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, torch.utils.data.BatchSampler):
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = sampler if batch_sampler is None else batch_sampler
    while True:
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        if (wrapped := next((each for each in inner if each is not None), None)) is None:
            return sampler
        sampler = wrapped


def restore_sampler(loader: Any, state: dict[str, str], stack: ExitStack) -> None:
    """As the epoch begins."""
    sampler = _innermost_sampler(loader)
    generators = {"own": getattr(sampler, "generator", None), "global": torch.default_generator}
    for name, generator in generators.items():
        if name in state and isinstance(generator, torch.Generator):
            data = bytearray(zlib.decompress(base64.b64decode(state[name])))
            generator.set_state(torch.frombuffer(data, dtype=torch.uint8).clone())
    epochs = [int(state["epoch"])] if "epoch" in state and hasattr(sampler, "set_epoch") else []

    def pin_epoch(original: Callable[[Any], Any], which: Any) -> Any:
        """The loader that skips batches may not pass the epoch's number on."""
        if which is sampler and epochs:
            sampler.set_epoch(epochs.pop())
        return original(which)

    if epochs:
        stack.enter_context(patched(patches.TRAINER_SAMPLER, pin_epoch, on=type(sampler)))
