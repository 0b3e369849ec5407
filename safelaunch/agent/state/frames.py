"""What a call that is under way holds: its variables, and the iterators of its `for` loops.

Python shows those iterators nowhere. They lie on the frame's value stack, at depths that follow
from the bytecode. The stack is only read, and only once a probe has found known iterators there.
"""

import bisect
import contextlib
import ctypes
import dis
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import Any

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_NEWEST_PYTHON = (3, 14)  # whose frame we know: Include/internal/pycore_frame.h
_HEADER_WORDS = (9, 10)  # of an interpreter's frame, before its variables; 10 from Python 3.14
_TAG_BITS = 3  # of a reference on the stack, from Python 3.14
_ENDS_A_BLOCK = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD", "RAISE_", "RERAISE")
_RETURNS = ("RETURN_CONST", "RETURN_VALUE")
_STORES = ("STORE_FAST", "STORE_FAST_STORE_FAST", "STORE_NAME")
_READ_ANY_VARIABLE = frozenset(("eval", "exec", "globals", "locals", "vars"))


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, asking leaves a copy in the frame, which would keep the values alive."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    is_traced = frame.f_trace and sys.gettrace()  # then Python copies it back
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and not is_traced:
        snapshot.clear()
    return found


def set_local(frame: types.FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        locals_of(frame)


@dataclass
class _Point:
    instruction: dis.Instruction
    successors: list[int]
    loops: tuple[int, ...]  # the stack's slots with their iterators, outermost first


class _Flow:
    def __init__(self, code: types.CodeType) -> None:
        self._instructions = {each.offset: each for each in dis.get_instructions(code)}
        self._offsets = list(self._instructions)
        self.points: dict[int, _Point] = {}
        self._follow(0, 0, ())
        entries = getattr(dis.Bytecode(code), "exception_entries", ())
        for entry in entries:
            covered = self.points.get(entry.start)
            loops = tuple(slot for slot in covered.loops if slot < entry.depth) if covered else ()
            self._follow(entry.target, entry.depth + 1 + entry.lasti, loops)
        set_ups = (x for x in self._instructions.values() if x.opname.startswith("SETUP_"))
        self.handlers = {x.target for x in entries} | {x.argval for x in set_ups if x.arg}

    def _edges(self, instruction: dis.Instruction) -> Iterator[tuple[int, bool]]:
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            yield instruction.argval, True
        if not instruction.opname.startswith((*_ENDS_A_BLOCK, *_RETURNS)):
            index = bisect.bisect(self._offsets, instruction.offset)
            yield from ((offset, False) for offset in self._offsets[index : index + 1])

    def _follow(self, offset: int, depth: int, loops: tuple[int, ...]) -> None:
        waiting = [(offset, depth, loops)]
        while waiting:
            offset, depth, loops = waiting.pop()
            if offset in self.points:
                continue
            instruction = self._instructions[offset]
            point = self.points[offset] = _Point(instruction, [], loops)
            for target, jumps in self._edges(instruction):
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
                after = max(0, depth + effect)  # a generator first drops a value that it was sent
                inside = tuple(slot for slot in loops if slot < after)
                if instruction.opname == "FOR_ITER" and not jumps:
                    inside += (depth - 1,)
                point.successors.append(target)
                waiting.append((target, after, inside))

    def offset_at(self, last_instruction: int) -> int:
        return self._offsets[max(0, bisect.bisect(self._offsets, last_instruction) - 1)]

    @functools.cached_property
    def live(self) -> dict[int, frozenset[str]]:
        """By offset, the names that may be read from there on before they are assigned."""
        live: dict[int, frozenset[str]] = dict.fromkeys(self.points, frozenset())
        has_grown = True
        while has_grown:
            has_grown = False
            for offset in sorted(self.points, reverse=True):
                point = self.points[offset]
                after = [live[each] for each in point.successors] or [frozenset()]
                found = _before(point.instruction, functools.reduce(frozenset.union, after))
                has_grown |= len(found) > len(live[offset])
                live[offset] = found
        return live


def _before(instruction: dis.Instruction, live: frozenset[str]) -> frozenset[str]:
    name = instruction.opname
    if not any(word in name for word in ("_FAST", "_NAME", "LOAD_GLOBAL")):
        return live
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    if name == "STORE_FAST_LOAD_FAST":
        return live.union(names[1:]).difference(names[:1])
    return live.difference(names) if name in _STORES else live.union(names)


_flow_of = functools.lru_cache(maxsize=64)(_Flow)


def _names_inside(code: types.CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from (*inner.co_names, *_names_inside(inner))


def live_names(frame: types.FrameType) -> frozenset[str] | None:
    """The variables whose present values may yet be read. None if any may."""
    code = frame.f_code
    flow = _flow_of(code)
    here = flow.live[flow.offset_at(frame.f_lasti)]
    if here & _READ_ANY_VARIABLE:
        return None
    shared = (*code.co_cellvars, *code.co_freevars)
    if code.co_name == "<module>":
        shared = tuple(_names_inside(code))
    return here.union(shared, *(flow.live.get(each, ()) for each in flow.handlers))


def _word_at(address: int) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(address)


def _words(frame: types.FrameType, last_instruction: int, header_words: int) -> list[Any]:
    """The stack's slots that hold the loops' iterators."""
    code = frame.f_code
    if sys.version_info < (3, 11):
        stack = _word_at(id(frame) + 8 * _WORD_BYTES).value  # f_valuestack
    else:
        variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        stack = _word_at(id(frame) + 3 * _WORD_BYTES).value
        stack += (header_words + variables) * _WORD_BYTES
    flow = _flow_of(code)
    slots = flow.points[flow.offset_at(last_instruction)].loops
    return [_word_at(stack + slot * _WORD_BYTES) for slot in slots]


@functools.cache
def _header_words() -> int:
    is_known = sys.implementation.name == "cpython" and sys.version_info[:2] <= _NEWEST_PYTHON
    if is_known and object.__basicsize__ == 2 * _WORD_BYTES:  # larger without the GIL
        outer, inner, frame = iter([None]), iter(_HEADER_WORDS), sys._getframe()
        for _ in outer:
            with contextlib.nullcontext():
                for count in inner:
                    words = _words(frame, frame.f_lasti, count)
                    if [word.value & ~_TAG_BITS for word in words] == [id(outer), id(inner)]:
                        del frame  # or it would keep its callers' frames, and their values
                        return count
    raise NotImplementedError("we cannot find a loop's position in this build of Python")


def _reference_at(address: int) -> Any:
    return ctypes.py_object.from_buffer(ctypes.c_size_t(address & ~_TAG_BITS))


def iterators_of(frame: types.FrameType) -> list[Any]:
    """Outermost first. The frame must be on this thread's stack."""
    words = _words(frame, frame.f_lasti, _header_words())
    return [_reference_at(word.value).value for word in words]


def iterators_in(generator: Any) -> list[Any]:
    """Of a suspended one. Fewer, if another thread moves it on meanwhile."""
    frame, found = generator.gi_frame, list[Any]()
    look = attrgetter("generator.gi_running", "frame.f_lasti", "word.value")
    for word in _words(frame, last := frame.f_lasti, _header_words()):
        expected = False, last, word.value
        places = [types.SimpleNamespace(generator=generator, frame=frame, word=word)]
        is_still = map(expected.__eq__, map(look, places))
        # One call into C checks and takes it, so that no thread can free it in between.
        found += map(attrgetter("value"), compress([_reference_at(expected[2])], is_still))
    return found


class Swappable:
    """A resumed script's loop goes through this, so that its iterator can be replaced."""

    def __init__(self, iterator: Iterator[Any], first: tuple[Any, ...] = ()) -> None:
        self.iterator, self._first = iterator, list(first)

    def __iter__(self) -> "Swappable":
        return self

    def __next__(self) -> Any:
        return self._first.pop() if self._first else next(self.iterator)


class FrameSlots:
    """A frame's variables and iterators, each under a key, to be read and set."""

    def __init__(self, frame: types.FrameType, prefix: str, iterators: Mapping[str, Any]) -> None:
        self._frame, self._prefix = frame, prefix
        self._iterators = {prefix + name: each for name, each in iterators.items()}

    def iterators(self) -> dict[str, Any]:
        found = self._iterators.items()
        return {key: x.iterator if type(x) is Swappable else x for key, x in found}

    def set(self, key: str, value: Any) -> None:
        """Raises TypeError for a loop that was compiled without a `Swappable`."""
        if key not in self._iterators:
            set_local(self._frame, key.removeprefix(self._prefix), value)
        elif type(self._iterators[key]) is Swappable:
            self._iterators[key].iterator = value
        elif self._iterators[key] is not value:
            raise TypeError("this loop's iterator cannot be replaced")
