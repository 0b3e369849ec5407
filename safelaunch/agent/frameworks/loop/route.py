"""The calls and loops that lead from the script's top to an optimizer's step."""

import ast
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from safelaunch.agent.state import frames, kinds
from safelaunch.agent.state.source import Line, Loop, Source, names_in, source_of, spans
from safelaunch.protocol.debug import log_swallowed, suppress

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "safelaunch")
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")


def stack_from(frame: types.FrameType | None) -> list[types.FrameType]:
    """Outermost first."""
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_counted(frame: types.FrameType, packages: Collection[str]) -> bool:
    if frame.f_code.co_filename == "<string>":  # as in a process that `multiprocessing` starts
        return False
    return kinds.is_users(frame.f_globals.get("__name__")) or _package_of(frame) in packages


def _may_have_the_loop(frame: types.FrameType) -> bool:
    is_librarys = _package_of(frame) in (*kinds.CORE_LIBRARIES, *_FRAMEWORKS)
    return is_counted(frame, ()) or not (
        is_librarys or _package_of(frame) in sys.stdlib_module_names
    )


def target_names(loop: Loop) -> set[str]:
    return names_in(ast.walk(loop.target) if isinstance(loop, ast.For) else ())


@dataclass(frozen=True)
class Call:
    depth: int  # on the whole stack
    code: types.CodeType
    source: Source
    number: int  # of the line that it is at
    loops: tuple[Loop, ...]  # outermost first


@dataclass(frozen=True)
class Route:
    calls: tuple[Call, ...]  # the last one has the innermost loop
    packages: tuple[str, ...]
    step_line: Line

    @property
    def loop(self) -> Loop:
        return self.calls[-1].loops[-1]

    @cached_property
    def outermost(self) -> int:
        """Which call has the outermost loop."""
        return next(index for index, call in enumerate(self.calls) if call.loops)

    def _lines_to(self, index: int, loop: Loop) -> list[Line]:
        callers = (call.source.statement_line(call.number) for call in self.calls[:index])
        return [*callers, self.calls[index].source.line(loop.lineno)]

    @cached_property
    def lines(self) -> list[Line]:
        return self._lines_to(len(self.calls) - 1, self.loop)

    @cached_property
    def training(self) -> list[Line]:
        """All steps inside one outermost loop are one training."""
        return self._lines_to(self.outermost, self.calls[self.outermost].loops[0])


def _is_in_a_step(frame: types.FrameType, loop: Loop | None = None) -> bool:
    """Of an optimizer that wraps others, or of a loop over several."""
    variables = frames.locals_of(frame)
    names = target_names(loop) if loop else {"self"} & {*frame.f_code.co_varnames[:1]}
    return any(kinds.is_a(variables.get(name), torch.optim.Optimizer) for name in names)


def _call_at(depth: int, frame: types.FrameType) -> tuple[Call | None, bool]:
    """With the loops that we can resume into, and whether those of its callees are such too."""
    code, number = frame.f_code, frame.f_lineno
    if code.co_flags & _SUSPENDABLE or code.co_name in _COMPREHENSIONS or _is_in_a_step(frame):
        return None, False
    try:
        source = source_of(code.co_filename)
    except (OSError, SyntaxError, ValueError):
        log_swallowed()
        return None, False
    around = [] if code.co_name == "<lambda>" else source.loops_at(number)
    loops: list[Loop] = []
    for loop in around:
        is_on_own_lines = loop.body[0].lineno > (_header_of(loop).end_lineno or 0)
        if not (is_on_own_lines and spans(loop.body[0], loop.body[-1], number)):
            break
        if _is_in_a_step(frame, loop):
            break
        loops.append(loop)
    has_no_other = len(frames.iterators_of(frame)) == sum(type(x) is ast.For for x in loops)
    return Call(depth, code, source, number, tuple(loops)), loops == around and has_no_other


def _header_of(loop: Loop) -> ast.expr:
    return loop.iter if isinstance(loop, ast.For) else loop.test


def _calls_in(stack: list[types.FrameType], packages: Collection[str]) -> Iterator[Call]:
    for depth, frame in enumerate(stack):
        if is_counted(frame, packages):
            call, goes_on = _call_at(depth, frame)
            yield from filter(None, [call])
            if not goes_on:
                return


def _package_with_the_loop(stack: list[types.FrameType]) -> tuple[str, ...]:
    """An installed trainer's loop counts. That of a tool which only calls the script does not."""
    for frame in filter(_may_have_the_loop, reversed(stack)):
        with suppress(OSError, SyntaxError, ValueError):
            has_loop = source_of(frame.f_code.co_filename).loops_at(frame.f_lineno)
            if has_loop and not _is_in_a_step(frame):
                return () if is_counted(frame, ()) else (_package_of(frame),)
    return ()


def route_of(stack: list[types.FrameType]) -> Route | None:
    """None if no loop on this stack is one that we can resume into."""
    packages = _package_with_the_loop(stack)
    calls = list(_calls_in(stack, packages))
    step_line = calls[-1].source.statement_line(calls[-1].number) if calls else None
    while calls and not calls[-1].loops:
        calls.pop()
    return Route(tuple(calls), packages, step_line) if calls and step_line else None
