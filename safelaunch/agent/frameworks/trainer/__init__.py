"""transformers' Trainer and its subclasses: steps, saves, and resuming an unchanged script."""

import inspect
from collections.abc import Callable
from typing import Any

from safelaunch.agent.frameworks.adapter import is_a_framework_running
from safelaunch.agent.link import link
from safelaunch.protocol import Phase
from safelaunch.protocol.debug import log_swallowed


def train(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safelaunch.agent.frameworks.trainer.call import TrainerAdapter

    try:
        bound = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        log_swallowed()
        return original(*args, **kwargs)
    # A hyperparameter search has state of its own, which no checkpoint holds.
    if is_a_framework_running() or bound.arguments.get("trial") is not None:
        return original(*args, **kwargs)
    return TrainerAdapter(args[0], bound).run(original)


def evaluate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if link.phase == Phase.FINAL:
        return original(*args, **kwargs)
    link.claim_rank()
    with link.during(Phase.EVALUATE):
        return original(*args, **kwargs)


def beat(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    link.beat()
    return original(*args, **kwargs)
