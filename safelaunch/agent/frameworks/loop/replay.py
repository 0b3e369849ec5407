"""Steers a resumed script through the gates of `gates.py`, to the position of its checkpoint.

Each outer loop on the way makes one turn, with its saved variables. At the innermost one all state
is put back, the loops' iterators included. A training that had ended is passed over.
"""

import types
from dataclasses import dataclass

from safelaunch.agent.frameworks.loop import code
from safelaunch.agent.frameworks.loop.driver import Driver
from safelaunch.agent.frameworks.loop.keeper import Keeper
from safelaunch.agent.frameworks.loop.position import Position
from safelaunch.agent.frameworks.loop.resumption import misfit
from safelaunch.agent.frameworks.loop.roots import Roots
from safelaunch.agent.frameworks.loop.route import is_counted, stack_from, target_names
from safelaunch.agent.frameworks.loop.training import Training
from safelaunch.agent.graph.matching import MisfitError
from safelaunch.agent.state.source import Line, Loop, Source, names_in, source_of
from safelaunch.protocol.debug import log_swallowed, suppress


@dataclass
class _Entered:
    """A loop on the way."""

    frame_id: int
    loop: Loop
    next_number: int  # of the line in it that leads on
    is_innermost: bool
    has_turned: bool = False


def _source(frame: types.FrameType) -> Source:
    return source_of(frame.f_code.co_filename)


class Replay:
    def __init__(self, keeper: Keeper, driver: Driver) -> None:
        self._keeper, self._driver = keeper, driver
        self._entered: list[_Entered] = []
        self._training: Training | None = None
        self._training_lines: list[Line] = []
        self._returns_at: Line | None = None

    def _frames(self, frame: types.FrameType, position: Position) -> list[types.FrameType]:
        return [each for each in stack_from(frame) if is_counted(each, position.packages)]

    def _on_the_way(
        self, frame: types.FrameType, number: int, position: Position
    ) -> _Entered | None:
        callers = self._frames(frame, position)
        if not callers or callers.pop() is not frame or len(callers) >= len(position.stack):
            return None
        with suppress(OSError, SyntaxError, ValueError):
            lines = [_source(each).statement_line(each.f_lineno) for each in callers]
            target = _source(frame).number_of(position.stack[len(callers)])
            loops = _source(frame).loops_at(target) if target else []
            found = [each for each in loops if each.lineno == number]
            if target and found and lines == position.stack[: len(callers)]:
                is_innermost = len(callers) + 1 == len(position.stack) and target == number
                inner = loops[loops.index(found[0]) + 1 :]
                return _Entered(
                    id(frame), found[0], inner[0].lineno if inner else target, is_innermost
                )
        return None

    def _roots(self, frame: types.FrameType, position: Position) -> Roots:
        roots = self._keeper.roots()
        for each in self._frames(frame, position):
            loops = [x.loop for x in self._entered if x.frame_id == id(each) and x.has_turned]
            roots.add_call(each, loops)
        return roots

    def _latest(self, frame: types.FrameType, number: int) -> _Entered | None:
        found = (x for x in self._entered if (x.frame_id, x.loop.lineno) == (id(frame), number))
        return next(found, None)

    def enters(self, frame: types.FrameType, number: int, position: Position) -> bool:
        if (entered := self._on_the_way(frame, number, position)) is None:
            return True
        if not self._entered:
            if not self._keeper.begin_replay():
                return True
            self._training = Training(position.training, self._roots(frame, position))
            callers = position.stack[: len(self._frames(frame, position)) - 1]
            self._training_lines = [*callers, _source(frame).line(number)]
            self._driver.take_up(self._training_lines, frame, position.steps_at)
        self._entered.append(entered)
        return not position.is_end

    def is_entering(self, frame: types.FrameType, number: int, _: Position) -> bool:
        entered = self._latest(frame, number)
        return bool(entered and not entered.has_turned)

    def top(self, frame: types.FrameType, number: int, position: Position) -> None:
        if (entered := self._latest(frame, number)) is None:
            return
        if entered.has_turned:
            self._miss(position)
        entered.has_turned = True
        if entered.is_innermost:
            self._arrive(frame, position)
            return
        assert self._training and self._keeper.resumption and self._keeper.resumption.next
        nodes = _source(frame).way_to(entered.next_number, entered.loop)
        again = code.assigned_each_turn(entered.loop, nodes)
        needed = (names_in(nodes) - again) | target_names(entered.loop)
        folder, roots = self._keeper.resumption.next[0], self._roots(frame, position)
        try:
            self._training.restore_early(
                folder, position, roots, needed, again, self._keeper.settings_changed
            )
        except MisfitError as error:
            log_swallowed()
            misfit(str(error))

    def left(self, frame: types.FrameType, number: int, position: Position) -> None:
        if self._latest(frame, number):
            if not position.is_end:
                self._miss(position)
            self._returns_at = position.returns_at
            self._arrive(frame, position)

    def returns_at(self, frame: types.FrameType, number: int) -> bool:
        if not (self._returns_at and self._returns_at == _source(frame).line(number)):
            return False
        self._returns_at = None
        return True

    def _arrive(self, frame: types.FrameType, position: Position) -> None:
        assert self._training
        self._keeper.restore(self._training, self._roots(frame, position))
        self._entered, self._training = [], None

    @staticmethod
    def _miss(position: Position) -> None:
        name, text, _ = position.stack[-1]
        misfit(f"the script goes past `{text}` in {name}, where it was saved")
