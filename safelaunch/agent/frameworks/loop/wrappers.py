"""Where loaders and Lightning lead into the loop's adapter. What needs torch is imported late."""

import functools
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.frameworks.adapter import is_a_framework_running
from safelaunch.agent.frameworks.loop.adapter import loop
from safelaunch.agent.link import link
from safelaunch.protocol import Phase


@functools.cache
def _passes() -> Any:
    from safelaunch.agent.data import passes

    return passes


def _follows_passes() -> bool:
    return loop.saves_loops and not is_a_framework_running()


def begin_pass(original: Callable[[Any], Any], loader: Any) -> Any:
    return _passes().begin(original, loader) if _follows_passes() else original(loader)


def next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
    batch = original(iterator)
    if _follows_passes():
        _passes().note_batch(iterator, batch)
    return batch


def skip_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    loader = original(dataloader, num_batches)
    if _follows_passes():
        with best_effort(Feature.LOOP_CHECKPOINTS):
            _passes().note_skipping(loader, dataloader, num_batches)
    return loader


def run_lightning(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if loop.fit or trainer.state.fn != "fit" or not loop.saves_loops:
        return original(trainer, *args, **kwargs)
    from safelaunch.agent.frameworks.loop.lightning import Fit

    loop.fit = Fit(loop.keeper, trainer)
    loop.count_any_optimizer()
    try:
        result = loop.fit.run(original, trainer, *args, **kwargs)
    finally:
        loop.fit = None
    link.enter(Phase.FINAL)
    return result


def run_stage(original: Callable[[Any], Any], trainer: Any) -> Any:
    if loop.fit and loop.fit.trainer is trainer:
        loop.fit.is_training = True
    return original(trainer)


def advance(original: Callable[..., Any], epoch_loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    if loop.fit and loop.fit.is_training and loop.fit.trainer is epoch_loop.trainer:
        loop.fit.before_batch()
    return original(epoch_loop, *args, **kwargs)
