"""transformers' Trainer and its subclasses: steps, saves, and resuming an unchanged script."""

import inspect
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, wrap
from safelaunch.agent.link import link
from safelaunch.protocol import Phase

_NEEDED = (
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "_save_rng_state",
)
_running: list[object] = []


def is_running() -> bool:
    return bool(_running)


def _train(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safelaunch.agent.trainer.call import TrainCall

    try:
        bound = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        return original(*args, **kwargs)
    # A hyperparameter search has state of its own, which no checkpoint holds.
    if _running or bound.arguments.get("trial") is not None:
        return original(*args, **kwargs)
    _running.append(args[0])
    try:
        return TrainCall(args[0], bound).run(original)
    finally:
        _running.clear()


def _evaluate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if link.phase == Phase.FINAL:
        return original(*args, **kwargs)
    link.claim_rank()
    with link.during(Phase.EVALUATE):
        return original(*args, **kwargs)


def _beat(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    link.beat()
    return original(*args, **kwargs)


def _hook(module: Any) -> None:
    for name in _NEEDED:
        getattr(module.Trainer, name)  # an unknown version fails here, before anything is patched
    wrap(module.Trainer, "train", _train)
    wrap(module.Trainer, "evaluate", _evaluate)
    wrap(module.CallbackHandler, "on_prediction_step", _beat)


def install() -> None:
    on_import("transformers.trainer", _hook)
