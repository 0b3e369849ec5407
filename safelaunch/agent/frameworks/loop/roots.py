"""Where a loop's census begins: the variables and iterators of the calls that are under way."""

import ast
import inspect
import os
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safelaunch.agent.data import passes
from safelaunch.agent.state import frames, kinds, slots
from safelaunch.agent.state.process import global_generators
from safelaunch.agent.state.source import Loop, names_in, source_of


@dataclass
class Roots:
    used: dict[str, Any] = field(default_factory=global_generators)
    unused: dict[str, Any] = field(default_factory=dict)  # no later line of the script reads them
    modules: list[str] = field(default_factory=list)
    hidden: dict[int, Collection[str]] = field(default_factory=dict)
    _frames: dict[str, frames.FrameSlots] = field(default_factory=dict)  # by their keys' prefix
    _is_inside_a_loop: bool = False  # the next call that is added

    @property
    def all(self) -> dict[str, Any]:
        return self.used | self.unused

    def has_frame_for(self, key: str) -> bool:
        return key.partition(":")[0] + ":" in self._frames

    def set(self, key: str, value: Any) -> None:
        if self.has_frame_for(key):
            self._frames[key.partition(":")[0] + ":"].set(key, value)
        elif self.all.get(key) is not value:
            raise TypeError(f"{key} cannot be set")

    def add_accelerator(self, accelerator: Any) -> None:
        """It is no part of the census, but for what it counts."""
        holders = {
            "accelerator": (accelerator, ["step", "scaler"]),
            "accelerator.gradient_state": (accelerator.gradient_state, ["sync_gradients"]),
            "accelerator.project_configuration": (accelerator.project_configuration, ["iteration"]),
        }
        for label, (holder, names) in holders.items():
            for name in names:  # not `slots.variables`, which would keep its models alive for good
                self.used[f" accelerate:{label}.{name}"] = kinds.Variable(vars(holder), name)

    def add_call(
        self, frame: types.FrameType, loops: Sequence[Loop] = (), assigned: Collection[str] = ()
    ) -> None:
        """What the loop has `assigned` and will not read again, such as its logits, is left out."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        prefix = f" {len(self._frames)} {code.co_name}:"
        names = [_name_of(index, x) for index, x in enumerate(loops) if isinstance(x, ast.For)]
        iterators = dict(zip(names, frames.iterators_of(frame) if names else (), strict=False))
        self._frames[prefix] = found = frames.FrameSlots(frame, prefix, iterators)
        self.modules.append(module)
        live, replayed = frames.live_names(frame), set[str]()
        if loops:  # a resume runs those lines again
            replayed = names_in(source_of(code.co_filename).way_to(frame.f_lineno, loops[0]))
        if code.co_flags & inspect.CO_OPTIMIZED:
            variables = _own_variables(frame, assigned, self._is_inside_a_loop)
            if kinds.is_users(module):
                self._add_globals(frame, module)
        else:
            variables = {x.strip(): y for x, y in slots.variables(frame.f_globals).items()}
        for name, value in variables.items():
            if live is None or name in live:
                self.used[prefix + name] = passes.without_skipping(value)
            elif name in replayed or name not in assigned:
                self.unused[prefix + name] = passes.without_skipping(value)
        self.used |= found.iterators()
        self._is_inside_a_loop |= bool(loops)

    def _add_globals(self, frame: types.FrameType, module: str) -> None:
        read = slots.globals_read_by(frame.f_code, frame.f_globals)
        self.used |= {f" module {module}:{key.strip()}": x for key, x in read.items()}


def _name_of(index: int, loop: ast.For) -> str:
    header = f"for {ast.unparse(loop.target)} in {ast.unparse(loop.iter)}"
    return header.replace(":", ";") + " " * index


def _own_variables(
    frame: types.FrameType, assigned: Collection[str], is_inside_a_loop: bool
) -> Mapping[str, Any]:
    """Not the texts that a loop has called it with: a path may be another on a resume."""
    code = frame.f_code
    count = (code.co_argcount + code.co_kwonlyargcount) * is_inside_a_loop
    given = set(code.co_varnames[:count]).difference(assigned)
    return {
        name: value
        for name, value in frames.locals_of(frame).items()
        if name.isidentifier() and not (name in given and kinds.is_a(value, (str, os.PathLike)))
    }
