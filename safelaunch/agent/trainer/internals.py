"""Calling into a Trainer whose private signatures differ between versions and subclasses."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def call_by_name(trainer: Any, method_name: str, **available: Any) -> Any:
    """Call a method with those of the arguments that the base Trainer's version of it takes."""
    from transformers import Trainer

    parameters = list(inspect.signature(getattr(Trainer, method_name)).parameters.values())[1:]
    required = (parameter for parameter in parameters if parameter.default is parameter.empty)
    return getattr(trainer, method_name)(*(available[parameter.name] for parameter in required))


def rotation_of(trainer: Any) -> tuple[Any, str]:
    """What holds the function that deletes old checkpoints, if anything does, and its name."""
    places = (
        (trainer, "_rotate_checkpoints"),
        (sys.modules["transformers.trainer"], "rotate_checkpoints"),
    )
    return next(((owner, name) for owner, name in places if hasattr(owner, name)), (None, ""))


@contextmanager
def set_for_now(owner: Any, **values: Any) -> Iterator[None]:
    """Attributes that this version lacks are left out."""
    before = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    for name in before:
        setattr(owner, name, values[name])
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
