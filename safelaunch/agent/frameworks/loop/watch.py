"""Follows the script's lines from a step to the top of the loop's body, or to the loop's end."""

import ast
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, cast

from safelaunch.agent.frameworks.loop.route import Route, is_counted, stack_from
from safelaunch.agent.state.frames import locals_of
from safelaunch.agent.state.source import Line, Loop, Source, spans

Frames = list[types.FrameType]


def seen(*_: object) -> None:
    """As a frame's `f_trace`, where it does nothing, it shows that we know this very call."""


@functools.cache
def _returns_in(loop: Loop, source: Source) -> dict[int, Line]:
    """Those that are alone on their lines."""
    numbers = (each.lineno for each in ast.walk(loop) if isinstance(each, ast.Return))
    lines = {number: source.line(number) for number in numbers}
    return {number: line for number, line in lines.items() if line[1].startswith("return")}


class Watch:
    """Both callbacks get the frames of the route's calls. `at_end` also gets a `return`'s line."""

    def __init__(
        self,
        route: Route,
        at_top: Callable[[Frames], None] | None,
        at_end: Callable[[Frames, Line | None], None],
    ) -> None:
        self._route, self._at_top, self._at_end = route, at_top, at_end
        self._inner, self._outer = route.calls[-1], route.calls[route.outermost]
        self._before = sys.gettrace()
        self._is_on, self._has_stopped = True, False
        self._was_in_header = self._is_raising = False

    def start(self, stack: Frames) -> "Watch":
        for call in (self._outer, self._inner):
            stack[call.depth].f_trace = self._on_event
        # Only the present frames matter for the end. `getattr` answers each call with None, in C.
        sys.settrace(self._on_call if self._at_top else cast(Any, getattr))
        return self

    def stop(self) -> None:
        """Not from one of the traced frames' own events."""
        self._is_on = False
        if not self._has_stopped:
            self._has_stopped = True
            sys.settrace(self._before)
            for frame in stack_from(sys._getframe(1)):
                if frame.f_trace == self._on_event:
                    locals_of(frame)  # drops the copy of its variables, which keeps them alive

    def _stop_at_next_call(self) -> None:
        sys.settrace(lambda *_: self.stop())

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        return self._on_event if frame.f_code is self._inner.code else None

    def _frames(self, frame: types.FrameType, index: int) -> Frames | None:
        """If this frame has been called as the route's call of that index was."""
        route = self._route
        found = [each for each in stack_from(frame) if is_counted(each, route.packages)]
        codes = [call.code for call in route.calls[: index + 1]]
        if [each.f_code for each in found] != codes:
            return None
        calls = zip(route.calls, found[:-1], strict=False)
        lines = [call.source.statement_line(each.f_lineno) for call, each in calls]
        return found if lines == route.lines[:index] else None

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if not self._is_on:
            return self._before
        if event == "exception":
            self._is_raising = not issubclass(argument[0], StopIteration)
            return None
        if frame.f_code is self._outer.code:
            self._look_for_end(frame, event)
        if event == "line":
            self._is_raising = False
            if self._is_on and frame.f_code is self._inner.code:
                self._look_for_top(frame)
        return None

    def _look_for_end(self, frame: types.FrameType, event: str) -> None:
        loop, source, number = self._outer.loops[0], self._outer.source, frame.f_lineno
        is_inside = spans(loop, loop, number)
        line = _returns_in(loop, source).get(number) if is_inside else None
        if event == "line" and is_inside and not line:
            return
        if found := self._frames(frame, self._route.outermost):
            try:
                has_returned = event == "return" and "return" in source.line(number)[1]
                if not (self._is_raising or has_returned):
                    self._at_end(found, line)
            finally:
                self._is_on = False
                self._stop_at_next_call()

    def _look_for_top(self, frame: types.FrameType) -> None:
        """A `with` line is run again as its block ends, so the header must have come first."""
        loop, number = self._route.loop, frame.f_lineno
        is_at_top = self._was_in_header and spans(loop.body[0], loop.body[-1], number)
        self._was_in_header = loop.lineno <= number < loop.body[0].lineno
        if not is_at_top:
            return
        if self._at_top is None:  # a `break` at the very top comes before the next call
            self._stop_at_next_call()
        elif found := self._frames(frame, len(self._route.calls) - 1):
            try:
                self._at_top(found)
            finally:
                self._is_on = False
                self._stop_at_next_call()
