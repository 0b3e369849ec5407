"""Mends two things that libraries get wrong as they load a checkpoint."""

import codecs
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.link import link
from safelaunch.protocol import Phase


def _parts_of_a_random_state() -> list[Any]:
    import numpy

    rebuild_array = numpy.empty(0).__reduce__()[0]
    return [rebuild_array, numpy.ndarray, numpy.dtype, type(numpy.dtype("uint32")), codecs.encode]


def load_random_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From 2.6, `torch.load` refuses numpy's arrays unless they are allowed.

    Without this, transformers before 4.47 fails, and accelerate before 1.1 silently goes on with
    another random state. Their later versions allow the same types.
    """
    with ExitStack() as stack:
        with best_effort(Feature.RANDOM_STATES):
            serialization = sys.modules["torch"].serialization
            if hasattr(serialization, "safe_globals"):
                allowed = serialization.get_safe_globals()  # and they must stay so afterwards
                missing = [each for each in _parts_of_a_random_state() if each not in allowed]
                stack.enter_context(serialization.safe_globals(missing))
        return original(*args, **kwargs)


def adapter_device(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    """PEFT says "cuda", which safetensors takes for GPU 0, so every rank would load it there."""
    device, cuda = original(*args, **kwargs), sys.modules["torch"].cuda
    if device == "cuda" and link.phase == Phase.RESUME and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"
    return device
