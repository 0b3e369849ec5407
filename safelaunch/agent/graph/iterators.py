"""Iterators as state: generators, Python's built-in ones, and passes over a loader."""

import inspect
import itertools
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from safelaunch.agent.data import passes
from safelaunch.agent.state import frames
from safelaunch.agent.state.source import Line, source_of
from safelaunch.protocol.debug import suppress

LOADER, MAKER, ARGUMENTS, STATE = ".<loader>", ".<maker>", ".<arguments>", ".<state>"
_MODULES = ("builtins", "itertools")
_MOST_YIELDS = 8  # in search of the one at which a generator stood


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and type(value) not in weakref.ProxyTypes


def is_suspended(value: Any) -> bool:
    """A generator that has yet to begin counts too."""
    return type(value) is types.GeneratorType and bool(value.gi_frame) and not value.gi_running


def frame_of(generator: Any) -> frames.FrameSlots:
    loops = enumerate(frames.iterators_in(generator))
    held = {f"<loop {index + 1}>": each for index, each in loops}
    if generator.gi_yieldfrom is not None:
        held["<yield from>"] = generator.gi_yieldfrom
    return frames.FrameSlots(generator.gi_frame, ".", held)


def _parameters_of(code: types.CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _generator_slots(generator: Any) -> dict[str, Any]:
    live = frames.live_names(generator.gi_frame)
    wanted = (live or frozenset()).union(_parameters_of(generator.gi_code))
    variables = frames.locals_of(generator.gi_frame).items()
    found = {f".{x}": y for x, y in variables if x.isidentifier() and (live is None or x in wanted)}
    if not has_begun(generator):  # a generator expression is given its iterator as `.0`
        found |= {f".{x}": y for x, y in variables if not x.isidentifier()}
    return found | frame_of(generator).iterators()


def _built_in_slots(iterator: Any) -> dict[str, Any] | None:
    """From Python 3.14, itertools' own show nothing."""
    if type(iterator) is itertools.count and re.fullmatch(r"count\([-\d, ]*\)", repr(iterator)):
        numbers = tuple(map(int, re.findall(r"-?\d+", repr(iterator))))
        return {MAKER: itertools.count, ARGUMENTS: numbers, STATE: None}
    with warnings.catch_warnings(), suppress(TypeError):
        warnings.simplefilter("ignore")
        return dict(zip((MAKER, ARGUMENTS, STATE), [*iterator.__reduce__(), None], strict=False))
    return None


def slots_of(value: Any) -> dict[str, Any] | None:
    """None unless it is an iterator that we can bring to its place again."""
    if type(value) is types.GeneratorType:
        return _generator_slots(value) if is_suspended(value) else None if value.gi_frame else {}
    if (loader := passes.loader_of(value)) is not None:
        return {LOADER: loader}
    is_built_in = type(value).__module__ in _MODULES and is_iterator(value)
    return _built_in_slots(value) if is_built_in else None


def built_in(maker: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    if maker not in (iter, reversed) and not (
        maker.__module__ in _MODULES and hasattr(maker, "__next__")
    ):
        raise TypeError(f"{maker} makes no iterator")
    iterator = maker(*arguments)
    if state is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            iterator.__setstate__(state)
    return iterator


def has_begun(generator: Any) -> bool:
    return inspect.getgeneratorstate(generator) != inspect.GEN_CREATED


def line_of(generator: Any) -> Line | None:
    """Where it has yielded. Raises OSError if it has no source."""
    if not has_begun(generator):
        return None
    return source_of(generator.gi_code.co_filename).statement_line(generator.gi_frame.f_lineno)


def function_of(generator: Any) -> list[str]:
    return [str(generator.gi_frame.f_globals.get("__name__")), generator.__qualname__]


def make_generator(function: list[str], value_of: Callable[[str], Any]) -> Any:
    """Calling a generator's function runs none of its code."""
    found: Any = sys.modules[function[0]]
    for name in function[1].split("."):
        found = inspect.getattr_static(found, name)
    found = inspect.unwrap(getattr(found, "__func__", found))
    if not inspect.isgeneratorfunction(found):
        raise TypeError(f"{function[1]} is no generator")
    signature = inspect.signature(found)
    arguments: Any = {name: value_of(f".{name}") for name in signature.parameters}
    bound = inspect.BoundArguments(signature, arguments)
    return found(*bound.args, **bound.kwargs)


def _end_its_loops(generator: Any) -> None:
    frame = frame_of(generator)
    for key, value in _generator_slots(generator).items():
        if key in frame.iterators() or passes.loader_of(value) is not None:
            frame.set(key, iter(()))


def run_to(generator: Any, line: Line | None) -> bool:
    """Until it yields there. One that hands out its last item elsewhere has its loops cut short."""
    for count in range(2 * _MOST_YIELDS):
        if not is_suspended(generator) or line_of(generator) == line:
            break
        if count in (1, _MOST_YIELDS):
            _end_its_loops(generator)
        next(generator, None)
    return is_suspended(generator) and line_of(generator) == line
