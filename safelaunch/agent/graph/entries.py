"""What a saved graph has for each object, and the terms in which both its sides speak of one."""

import types
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.state import kinds
from safelaunch.agent.state.kinds import is_a
from safelaunch.agent.state.summaries import Summariser

ROOT = 0  # the entry whose slots are the census's roots
_SUMMARY_BUDGET = 4096


@dataclass
class Entry:
    """Stored with these names. Slots go by their keys, and other entries by their numbers."""

    label: str
    edges: dict[str, int] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # of the slots that are no mere edges
    items: Any = None
    moved: list[str] = field(default_factory=list)  # since the baseline
    assigned: list[str] = field(default_factory=list)  # by the loop's code, if only once
    deleted: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # by key: why it has no value
    is_old: bool = False  # the baseline had it in the same place
    is_whole: bool = False  # the loop made it, so all of it is to be set
    in_place: bool = True  # or else it is made anew, and its holders are pointed at that
    is_checked: bool = True  # the script may yet use it
    is_trained: bool = False
    is_quiet: bool = False
    recipe: dict[str, Any] = field(default_factory=dict)  # how to make it
    layout: dict[str, Any] | None = None  # with a blob, if its bytes are saved
    summary: int | None = None
    loss: str | None = None


def label_of(value: Any) -> str:
    """What an object must have in common with the one that it stands for."""
    if type(value) is types.FunctionType and value.__name__ == "<lambda>":
        code = value.__code__
        constants = [each for each in code.co_consts if type(each) in kinds.PLAIN]
        checksum = zlib.crc32(repr((code.co_code, code.co_names, constants)).encode())
        return f"function {value.__qualname__} {checksum}"
    if type(value) in (types.FunctionType, types.GeneratorType) or is_a(value, type):
        return f"{type(value).__name__} {value.__qualname__}"
    return type(value).__qualname__


def name_of(holder: Any, key: str) -> str:
    """As the source has it: a variable's, or with a dot an attribute's or a constant key's."""
    if type(holder) is kinds.Variable:
        return holder.name
    return key.rpartition(":")[2].strip() if key[:1] == " " else "." + key.strip(".[]'")


def summary_of(value: Any) -> int:
    return Summariser().of(value, _SUMMARY_BUDGET)


def wraps_own_methods(kind: type) -> bool:
    """Its `__setstate__` makes the wrappers again."""
    return issubclass(kind, torch.optim.Optimizer) or kinds.is_from(kind, ("torchmetrics.metric.",))
