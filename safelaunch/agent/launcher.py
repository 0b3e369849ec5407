"""Speeds the launcher's start and exit, which every attempt waits for.

A launcher imports torch, and accelerate's transformers too, only to start the ranks. Python's
collector would walk those million objects again and again, to free about 1 MiB.
"""

import gc
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, wrap

_OBJECTS_BETWEEN_COLLECTIONS = 10_000_000  # not off, should the imports' end never be seen


def spare_the_collector() -> None:
    """Until the launcher parses its flags, which is before any of the user's code runs."""
    usual = [gc.get_threshold()]
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if usual:
            gc.freeze()
            gc.set_threshold(*usual.pop())
        return original(*args, **kwargs)

    on_import("argparse", lambda module: wrap(module.ArgumentParser, "parse_known_args", parse))
