"""A checksum of a value and of a sample of what it holds, the same in every process."""

import gc
import itertools
import marshal
import operator
import types
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch

from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.kinds import Kind, full_name, is_a, kind_of
from safelaunch.protocol.debug import suppress

_MOST_ITEMS = 1024  # of one container
_NUMBERS_PER_VALUE = 16  # that are read at the cost of one value of the budget
_BYTES_PER_VALUE = 256
_NUMBERS = {int, float, bool, type(None)}
_ITERATORS_BUDGET = 256

# The place of an object that is looked at by itself, or None.
Anchor = Callable[[Any], str | None]


def sampled(container: Any, count: int) -> list[Any]:
    """To walk all of a dictionary or a set would copy each page that a loader worker shares."""
    base = slots.base_of(type(container))
    if base in (list, tuple):
        step = -(-base.__len__(container) // count) or 1
        return list(base.__getitem__(container, slice(None, None, -step)))
    view = base.items(container) if issubclass(base, dict) else base.__iter__(container)
    if base.__len__(container) <= count or base in (set, frozenset):
        found = list(itertools.islice(view, count))
    else:
        last = reversed(view) if issubclass(base, dict) else base.__reversed__(container)
        found = [*itertools.islice(view, count // 2), *itertools.islice(last, count // 2)]
    return list(itertools.chain.from_iterable(found)) if issubclass(base, dict) else found


def _numbers_in(container: Any, count: int) -> list[Any] | None:
    """One item is tried first: so large a sample of texts would copy all pages that they lie on."""
    first = sampled(container, 2)[: 2 if is_a(container, dict) else 1]
    if not set(map(type, first)) <= _NUMBERS:
        return None
    found = sampled(container, count)
    return found if set(map(type, found)) <= _NUMBERS else None


def _position(value: Any) -> list[Any]:
    """What can be seen of an opaque value's state, with no effect on it."""
    kind = type(value)
    if kinds.is_from(kind, ("torch.utils.data.dataloader._",)):
        return [vars(value).get("_num_yielded")]
    if kinds.is_from(kind, ("queue.Queue",)):
        return [len(value.queue), value.unfinished_tasks]
    if kinds.is_from(kind, ("pandas.core.generic.NDFrame",)):
        return [value.shape, str(value.iloc[:: len(value) // _MOST_ITEMS + 1].to_numpy().tolist())]
    if kind in (itertools.count, numpy.random.SeedSequence):
        return [repr(value)]
    if not (hasattr(kind, "__next__") or kind is types.FrameType):
        return []
    found: list[Any] = [operator.length_hint(value, -1)]
    if kind is types.GeneratorType:
        found.append(value.gi_frame and value.gi_frame.f_lasti)
    elif kind is itertools.cycle:
        with warnings.catch_warnings(), suppress(TypeError):
            warnings.simplefilter("ignore")
            found.append(value.__reduce__()[1:])
    return found + [each for each in gc.get_referents(value) if not slots.is_a_namespace(each)]


class Summariser:
    def __init__(self, anchor: Anchor = lambda _: None, reads_devices: bool = True) -> None:
        self._anchor, self._reads_devices = anchor, reads_devices

    def of(self, value: Any, budget: int) -> int:
        """It looks at about `budget` values."""
        kind = kind_of(type(value))
        if kind is Kind.CONTENT:
            return self._of_content(value, budget)
        if kind is Kind.SCALAR:
            whole = value if is_a(value, (str, bytes)) else repr(value)
            start = whole[: budget * _BYTES_PER_VALUE]
            data = start.encode(errors="replace") if isinstance(start, str) else start
            return zlib.crc32(data, len(whole))
        found = zlib.crc32(self._label(value).encode())
        if kind is Kind.CONTAINER:
            found += slots.base_of(type(value)).__len__(value)
            numbers = _numbers_in(value, max(2, budget * _NUMBERS_PER_VALUE))
            if numbers is not None:
                return zlib.crc32(marshal.dumps(numbers, 2), found)
        if budget < 2 or kind is Kind.QUIET or is_a(value, (type, types.ModuleType)):
            return found
        parts = self._parts(value, kind, budget)
        for part in parts:
            place = None if type(part) in kinds.PLAIN else self._anchor(part)
            each = self.of(place or part, max(1, budget // max(2, len(parts))))
            found = zlib.crc32(each.to_bytes(8, "little"), found)
        return found

    def of_opaque(self, value: Any) -> int:
        return self.of(value, _ITERATORS_BUDGET)

    def _label(self, value: Any) -> str:
        if type(value) is types.FunctionType:
            return f"{value.__qualname__}:{value.__code__.co_firstlineno}"
        return full_name(value if is_a(value, type) else type(value))

    def _parts(self, value: Any, kind: Kind, budget: int) -> list[Any]:
        if kind is Kind.CONTAINER:
            return sampled(value, min(budget, _MOST_ITEMS))
        if kind is Kind.OPAQUE:
            return _position(value)
        held = slots.slots_of(value)
        return [
            x for key, x in held.items() if type(x) is not kinds.Variable and key != ".__class__"
        ]

    def _of_content(self, value: Any, budget: int) -> int:
        if is_a(value, numpy.ndarray):
            value = numpy.asarray(value)
            if value.dtype.hasobject:
                return self.of(value.flat[:: value.size // _MOST_ITEMS + 1].tolist(), budget)
            return contents.checksum(value, budget * _BYTES_PER_VALUE)
        is_in_reach = self._reads_devices or not is_a(value, torch.Tensor) or value.is_cpu
        if not (is_in_reach and contents.has_bytes(value)):
            return 0
        return contents.checksum(value, budget * _BYTES_PER_VALUE)
