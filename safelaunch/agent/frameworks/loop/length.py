"""At which step a hand-written loop will end, for `status` alone. A `break` is not foreseen."""

import ast
import math
import operator
import sys
import types
import weakref
from typing import Any

from safelaunch.agent.frameworks.loop.code import assigned_in
from safelaunch.agent.frameworks.loop.route import Route
from safelaunch.agent.state import frames, kinds
from safelaunch.agent.state.source import walk_scope

_RANGE_ITERATOR = type(iter(range(0)))


def _range_under(iterator: Any) -> Any:
    """Also behind `tqdm(range(...))`. No other iterator is kept, since it may hold data."""
    if type(iterator) is frames.Swappable:
        return _range_under(iterator.iterator)
    if type(iterator) is types.GeneratorType and iterator.gi_frame:
        return _range_under(next(iter(frames.iterators_in(iterator)), None))
    return iterator if type(iterator) is _RANGE_ITERATOR else None


class Length:
    """By a progress bar that moves with each step, or else by the outermost loop's range."""

    def __init__(self, route: Route, frame: types.FrameType, is_first_training: bool) -> None:
        """`frame` has the outermost loop."""
        loop = route.calls[route.outermost].loops[0]
        self._range = _range_under(frames.iterators_of(frame)[0]) if type(loop) is ast.For else None
        self._turns_left: int | None = None
        self._first_turn: tuple[int, int] | None = None  # its first step, and the turns after it
        self._last_step: int | None = None
        self._bars: list[tuple[weakref.ref[Any], int | None]] = []  # with its count minus the step
        if is_first_training and (tqdm := sys.modules.get("tqdm")):
            per_epoch = assigned_in(walk_scope([loop]))
            self._bars = [
                (weakref.ref(value), None)
                for name, value in frames.locals_of(frame).items()
                if kinds.is_a(value, tqdm.tqdm) and name not in per_epoch
            ]

    def last_step(self, step: int, is_at_the_start: bool) -> int | None:
        """Call it after each step. A resumed training is not at its start, nor at a turn's."""
        by_range = self._by_range(step, is_at_the_start) if self._range else None
        return (self._by_bar(step) if self._bars else None) or by_range

    def _by_bar(self, step: int) -> int | None:
        total, following = None, list[tuple[weakref.ref[Any], int | None]]()
        for reference, lead in self._bars:
            if (bar := reference()) is not None and lead in (None, bar.n - step):
                following.append((reference, bar.n - step))
                if lead is not None and isinstance(bar.total, int) and bar.total >= step:
                    total = bar.total
        self._bars = following
        return total

    def _by_range(self, step: int, is_at_the_start: bool) -> int | None:
        before, left = self._turns_left, operator.length_hint(self._range)
        self._turns_left = left
        if left == before or (before is None and not is_at_the_start):
            return self._last_step
        if self._first_turn is None:
            self._first_turn = step, left
        else:
            first_step, first_left = self._first_turn
            steps_to_come = (left + 1) * (step - first_step) / (first_left - left)
            self._last_step = step - 1 + math.ceil(steps_to_come)
        return self._last_step
