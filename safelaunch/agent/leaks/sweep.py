"""The size of all Python objects, whoever holds them. Only what is left over is called native."""

import collections
import gc
import sys
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import numpy
import torch

from safelaunch.agent.leaks import sizes
from safelaunch.agent.leaks.bounds import Bounds
from safelaunch.agent.state import kinds, slots, summaries
from safelaunch.protocol.debug import log_swallowed

_MOST_ITEMS = 256  # a larger container is judged by a sample
_POINTER_BYTES = 8
# To list the objects writes to each, and so copies every page of them that a fork shares.
_COPIED_BYTES_PER_BLOCK = 128
_FROZEN_AT_START = 1000  # Python 3.12 freezes some hundreds of its own
_DEEPEST = 8  # of containers that the collector does not track, inside each other
_AT_A_TIME = 512


@dataclass
class Swept:
    size_bytes: float = 0.0
    unsized: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))


class _Sweep:
    """It takes many values at a time, which leaves most of the work to C."""

    def __init__(self, bounds: Bounds) -> None:
        self.found = Swept()
        self._bounds, self._sizer = bounds, sizes.Sizer()

    def add(self, values: list[Any], weight: float = 1.0, depth: int = 0) -> None:
        found = self.found
        for start in range(0, len(values), _AT_A_TIME):
            if not self._bounds.allows(_AT_A_TIME):
                return
            by_kind: dict[type, list[Any]] = collections.defaultdict(list)
            for each in values[start : start + _AT_A_TIME]:
                by_kind[type(each)].append(each)
            held = []
            for kind, alike in by_kind.items():
                found.size_bytes += weight * self._sizer.bytes_of_all(alike)
                if count := _count_unsized(kind, alike):
                    found.unsized[kind.__name__] += weight * count
                held += self._held_by(kind, alike, weight, depth)
            self._add_untracked(held, weight, depth)

    def _held_by(self, kind: type, alike: list[Any], weight: float, depth: int) -> list[Any]:
        if kind is numpy.ndarray:
            return [each.base for each in alike]
        if not issubclass(kind, kinds.CONTAINERS):
            return gc.get_referents(*alike)
        base, small = slots.base_of(kind), []
        for each, length in zip(alike, map(base.__len__, alike), strict=True):
            if length <= _MOST_ITEMS:
                small.append(each)
            elif sample := summaries.sampled(each, _MOST_ITEMS):
                share = len(sample) / (length * (1 + issubclass(base, dict)))
                self._add_untracked(sample, weight / share, depth)
        return gc.get_referents(*small)

    def _add_untracked(self, held: list[Any], weight: float, depth: int) -> None:
        """The others have a turn of their own."""
        if depth < _DEEPEST:
            self.add(list(filterfalse(gc.is_tracked, held)), weight, depth + 1)


def _count_unsized(kind: type, alike: list[Any]) -> int:
    if kind is numpy.ndarray:
        return sum(each.dtype.hasobject for each in alike)
    if issubclass(kind, torch.Tensor):
        return sum(bool(sizes.graph_of(x)) or sizes.is_unsized_tensor(x) for x in alike)
    return len(alike) * sizes.is_unsized(kind)


def sweep(bounds: Bounds, shares_pages: bool) -> Swept | None:
    """None unless all were seen within the bounds."""
    per_block = _POINTER_BYTES + _COPIED_BYTES_PER_BLOCK * shares_pages
    blocks = sys.getallocatedblocks()  # 0 if Python's own allocator is switched off
    is_affordable = 0 < blocks * per_block <= bounds.most_bytes
    if not is_affordable or gc.get_freeze_count() > _FROZEN_AT_START:
        return None
    everything = _Sweep(bounds)
    try:
        everything.add(gc.get_objects())
    except Exception:  # an object may be anything, even half made
        log_swallowed()
        return None
    return None if bounds.is_spent else everything.found
