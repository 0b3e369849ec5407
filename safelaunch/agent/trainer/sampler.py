"""The order of an epoch's data, given back to a resume.

`group_by_length`, weighted samplers and TRL's draw from a generator that no checkpoint holds. A
plain resume then shuffles the epoch anew, so that it repeats some rows and skips others.
"""

import base64
import functools
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.hooks import wrapped_for_now
from safelaunch.agent.trainer.describe import is_mid_epoch

# These draw only from torch's global generator, or from their own `generator`.
_REPLAYABLE = (
    "LengthGroupedSampler",
    "RandomSampler",
    "RepeatSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
)
_NEED_NO_REPLAY = ("SequentialSampler", "_InfiniteConstantSampler")
# Their batch samplers keep nothing between epochs. Another may, as one that packs samples does.
_STATELESS_WRAPPERS_FROM = ("torch.", "accelerate.")


def _samplers(loader: Any) -> list[Any]:
    """Each wraps the next."""
    from torch.utils.data import BatchSampler

    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, BatchSampler):
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = sampler if batch_sampler is None else batch_sampler
    chain = [sampler]
    while True:
        inner = (getattr(chain[-1], name, None) for name in ("batch_sampler", "sampler"))
        if (wrapped := next((each for each in inner if each is not None), None)) is None:
            return chain
        chain.append(wrapped)


class SamplerState:
    def __init__(self, trainer: Any, to_restore: dict[str, str], call_stack: ExitStack) -> None:
        self._trainer = trainer
        self._to_restore = to_restore
        self._at_epoch_begin: dict[str, str] = {}
        self._epoch_to_restore: str | None = None
        *wrappers, sampler = _samplers(trainer.callback_handler.train_dataloader)
        self._knows_wrappers = all(
            type(each).__module__.startswith(_STATELESS_WRAPPERS_FROM) for each in wrappers
        )
        goes_by_epoch = hasattr(sampler, "set_epoch")
        self._sampler = (
            None if goes_by_epoch or type(sampler).__name__ in _NEED_NO_REPLAY else sampler
        )
        if goes_by_epoch and isinstance(getattr(sampler, "epoch", None), int):
            pin = functools.partial(self._pin_epoch, sampler)
            call_stack.enter_context(wrapped_for_now(type(sampler), "__iter__", pin))

    def _pin_epoch(self, ours: Any, original: Callable[[Any], Any], sampler: Any) -> Any:
        """The loader that skips batches may not pass the epoch's number on."""
        if sampler is ours:
            if self._epoch_to_restore:
                sampler.set_epoch(int(self._epoch_to_restore))
                self._epoch_to_restore = None
            self._at_epoch_begin["epoch"] = str(sampler.epoch)
        return original(sampler)

    @property
    def is_replayable(self) -> bool:
        is_known = self._sampler is None or type(self._sampler).__name__ in _REPLAYABLE
        return is_known and self._knows_wrappers

    def _generators(self) -> dict[str, Any]:
        import torch

        if self._sampler is None:
            return {}
        own = getattr(self._sampler, "generator", None)
        return (
            {"own": own}
            if isinstance(own, torch.Generator)
            else {"global": torch.default_generator}
        )

    def _now(self) -> dict[str, str]:
        return {
            name: base64.b64encode(zlib.compress(generator.get_state().numpy().tobytes())).decode()
            for name, generator in self._generators().items()
        }

    def epoch_begins(self) -> None:
        import torch

        for name, generator in self._generators().items():
            if name in self._to_restore:
                state = bytearray(zlib.decompress(base64.b64decode(self._to_restore[name])))
                generator.set_state(torch.frombuffer(state, dtype=torch.uint8).clone())
        self._epoch_to_restore = self._to_restore.get("epoch")
        self._to_restore = {}
        self._at_epoch_begin = self._now()

    def capture(self) -> dict[str, str]:
        """What the epoch that a resume from here would begin with must find."""
        if self._to_restore:
            return self._to_restore
        if is_mid_epoch(self._trainer.state):
            return self._at_epoch_begin
        # Between epochs, the checkpoint's own random state is the global generator's.
        return {name: state for name, state in self._now().items() if name == "own"}
