"""Where ranks and loader workers find the supervisor's request to look at what grows.

Until there is one they read one word, and nothing else of this package is imported.
"""

import os
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.link import link
from safelaunch.protocol import RUNTIME_DIR_VARIABLE, encode
from safelaunch.protocol.leaks import WORKER_ANSWERS_NAME, Grown

# The rank's, which a forked worker keeps here when its link closes.
_step_state, _slot = None, None
_looks_done = 0


def _remember_rank() -> None:
    global _step_state, _slot
    if link.active:
        _step_state, _slot = link.step_state, link.slot


os.register_at_fork(before=_remember_rank)


def between_steps() -> None:
    _remember_rank()
    _look_if_asked(None, link.tell)


def fetch(original: Callable[..., Any], fetcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not link.active:
        _look_if_asked(fetcher, _append)
    return original(fetcher, *args, **kwargs)


def _look_if_asked(workers_fetcher: Any, answer: Callable[[Grown], None]) -> None:
    global _looks_done
    if _step_state is None or _slot is None or _step_state.looks == _looks_done:
        return
    _looks_done = _step_state.looks
    with best_effort(Feature.LEAKS):
        from safelaunch.agent.leaks import look

        if grown := look.take(_step_state, _slot.steps_plus_one - 1, workers_fetcher):
            answer(grown)


def _append(grown: Grown) -> None:
    path = os.path.join(os.environ[RUNTIME_DIR_VARIABLE], WORKER_ANSWERS_NAME)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, encode(grown))
    finally:
        os.close(descriptor)
