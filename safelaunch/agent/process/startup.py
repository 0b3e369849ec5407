"""The state in which a process starts: its garbage collector and its random generators."""

import gc
from collections.abc import Callable
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.hooks import apply, patched
from safelaunch.agent.link import link

_OBJECTS_BETWEEN_COLLECTIONS = 10_000_000  # not off, should the imports' end never be seen


def spare_the_collector() -> None:
    """Speeds the launcher's start and exit, which every attempt waits for.

    It imports torch and transformers only to start the ranks. Python's collector would walk those
    million objects again and again, to free about 1 MiB. So it rests until the launcher parses its
    flags, which is before any of the user's code runs.
    """
    usual = [gc.get_threshold()]
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if usual:
            gc.freeze()
            gc.set_threshold(*usual.pop())
        return original(*args, **kwargs)

    apply(patches.PARSE_FLAGS, parse)


def seed(set_seed: Callable[[int], object]) -> None:
    """The same initial random state on every attempt of a run.

    The seed is random, and differs by run and process, so an unseeded script is as random as ever.
    """
    set_seed(link.seed)


def seed_torch(set_seed: Callable[[int], object]) -> None:
    """When CUDA starts, a queued seed goes last, and would undo the script's `set_rng_state`.

    So ours is queued as an ordinary call, which keeps its place.
    """
    with patched(patches.QUEUE_FOR_CUDA, lambda queue, call, **_: queue(call)):
        seed(set_seed)


def seed_numpy(set_seed: Callable[[list[int]], None]) -> None:
    import random

    entropy = random.Random(f"numpy {link.seed}")
    set_seed([entropy.getrandbits(32) for _ in range(4)])
    # This is where an unseeded `default_rng()` gets its entropy.
    apply(patches.NUMPY_ENTROPY, lambda _, bits: entropy.getrandbits(bits))
