"""Values that belong to one process and one moment: clock readings, pids and temporary paths.

A wall-clock reading and a temporary path show in the value. For the rest, the source code tells:
a name is tainted if what is assigned to it is worked out from a clock or a pid.
"""

import ast
import datetime
import functools
import linecache
import os
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safelaunch.agent.state.kinds import CORE_LIBRARIES
from safelaunch.protocol.debug import suppress

_MONOTONIC = frozenset(("monotonic", "perf_counter", "default_timer"))
_SOURCES = _MONOTONIC | frozenset(
    ("time", "time_ns", "monotonic_ns", "perf_counter_ns", "process_time", "now", "utcnow",
     "elapsed_time", "getpid", "getppid", "mkdtemp", "mkstemp", "mktemp")
)  # fmt: skip
_PASS_ON = frozenset(
    ("int", "float", "round", "max", "min", "abs", "sum", "str", "Path", "join", "timestamp",
     "total_seconds")
)  # fmt: skip
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.JoinedStr, ast.FormattedValue)
CLOCKS = {"wall": time.time, "monotonic": time.monotonic}
_LONGEST_DEADLINE_S = 60 * 86_400
_SHORTEST_WORD = 5  # a shorter one could be in any path


def _process_age_s() -> float:
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


_STARTED_S = {name: read() - _process_age_s() - 1 for name, read in CLOCKS.items()}


@dataclass
class Source:
    """What a module's text says of the names in it."""

    tainted: set[str] = field(default_factory=set)  # by some assignment
    monotonic: set[str] = field(default_factory=set)  # of those, by a clock that starts at boot
    also_untainted: set[str] = field(default_factory=set)  # by another, which is no constant
    guards: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
        return key if isinstance(key, str) else _name(node.value)
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _is_tainted(node: ast.AST, tainted: set[str], sources: frozenset[str] = _SOURCES) -> bool:
    parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Call):
        if (name := _name(node.func)) not in _PASS_ON:
            return name in sources
        parts = [*node.args, *ast.iter_child_nodes(node.func)]
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif not isinstance(node, _ARITHMETIC):
        return _name(node) in tainted
    return any(_is_tainted(each, tainted, sources) for each in parts)


def _is_a_first_value(node: ast.AST) -> bool:
    text = ast.unparse(node) if not isinstance(node, ast.Constant) else "[]"
    return text.lstrip("-") in ("[]", "{}", "1", "math.inf", "float('inf')")


def _passed_by_name(node: ast.AST) -> Iterable[tuple[Any, ast.AST]]:
    if isinstance(node, ast.keyword):
        yield node.arg, node.value
    elif isinstance(node, ast.Dict):
        yield from zip((getattr(key, "value", None) for key in node.keys), node.values, strict=True)


def _assignments(node: ast.AST) -> Iterable[tuple[str | None, ast.AST]]:
    if isinstance(node, ast.Call) and _name(node.func) == "append" and node.args:
        yield _name(getattr(node.func, "value", node)), node.args[0]
    elif isinstance(node, ast.AugAssign):
        yield _name(node.target), ast.BinOp(ast.Constant(0), node.op, node.value)
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            targets = getattr(target, "elts", [target])
            values = getattr(node.value, "elts", None) if hasattr(target, "elts") else None
            yield from zip(map(_name, targets), values or [node.value] * len(targets), strict=False)


def read_source(text: str) -> Source:
    source, nodes = Source(), list(ast.walk(ast.parse(text)))
    assigned = [(name, x) for node in nodes for name, x in _assignments(node) if name]
    flows = assigned + [each for node in nodes for each in _passed_by_name(node)]
    for tainted, clocks in ((source.tainted, _SOURCES), (source.monotonic, _MONOTONIC)):
        while new := {name for name, x in flows if _is_tainted(x, tainted, clocks)} - tainted:
            tainted |= new
    for name, value in assigned:
        if name in source.tainted and not _is_tainted(value, source.tainted):
            source.also_untainted.update([name] * (not _is_a_first_value(value)))
    for node in nodes:
        if isinstance(node, ast.If):
            words = (_name(x) or getattr(x, "value", None) for x in ast.walk(node.test))
            tested = {each for each in words if isinstance(each, str)}
            inside = {x for inner in ast.walk(node) for x, _ in _assignments(inner) if x}
            for each in inside:  # a block that turns itself off must run again as a whole
                source.guards[each] |= tested | (inside if tested & inside else set())
    return source


@functools.cache
def _source_of(module_name: str) -> Source:
    is_known = module_name.partition(".")[0] in (*CORE_LIBRARIES, *sys.stdlib_module_names)
    with suppress(KeyError, SyntaxError, ValueError, RecursionError):
        if module_name == "__main__" or not is_known:
            path = vars(sys.modules[module_name])["__file__"]
            return read_source("".join(linecache.getlines(path)))
    return Source()


def guards_of(name: str, modules: Iterable[str]) -> list[str]:
    """The names that decide whether this one is assigned, or that are assigned once with it."""
    return sorted({x for module in modules for x in _source_of(module).guards.get(name, ())})


@functools.cache
def _jobs_own_words() -> tuple[str, ...]:
    words = (os.environ.get("SLURM_JOB_ID", ""), socket.gethostname(), str(os.getpid()))
    return tuple(word for word in words if len(word) >= _SHORTEST_WORD)


def _is_temporary(path: str) -> bool:
    """Not the project itself, which may lie in a temporary folder too."""
    top = tempfile.gettempdir() + os.sep
    if not path.startswith(top + tempfile.template):
        return path.startswith(os.sep) and any(word in path for word in _jobs_own_words())
    folder = top + path.removeprefix(top).partition(os.sep)[0] + os.sep
    return not f"{os.getcwd()}{os.sep}".startswith(folder)


def _as_clock(which: str, reading_s: float, may_be_a_deadline: bool) -> list[Any] | None:
    clock = which if which in CLOCKS else "wall"
    started_s, now_s = _STARTED_S[clock], CLOCKS[clock]()
    if started_s <= reading_s <= now_s:
        return ["clock", which, None]
    if may_be_a_deadline and now_s < reading_s < now_s + _LONGEST_DEADLINE_S:
        return ["clock", which, reading_s - started_s]
    return None


def judge(value: Any, name: str, modules: Iterable[str]) -> list[Any] | None:
    """`["clock", which, seconds or None]`, `["passing"]`, or None for a value that lasts.

    The seconds are a deadline's, from the start of the process.
    """
    if type(value) is datetime.datetime:
        return _as_clock("aware" if value.tzinfo else "naive", value.timestamp(), True)
    is_text = isinstance(value, str | os.PathLike)
    if not (is_text or type(value) in (int, float)):
        return None
    sources = [each for each in map(_source_of, modules) if name in each.tainted]
    is_only_tainted = bool(sources) and not any(name in each.also_untainted for each in sources)
    if is_text:
        return ["passing"] if is_only_tainted or _is_temporary(str(value)) else None
    found = _as_clock("wall", value, bool(sources)) if sources or type(value) is float else None
    if type(value) is float and any(name in each.monotonic for each in sources):
        found = found or _as_clock("monotonic", value, is_only_tainted)
    return found or (["passing"] if is_only_tainted or (sources and value == os.getpid()) else None)


def read_clock(which: str, deadline_s: float | None) -> Any:
    clock = which if which in CLOCKS else "wall"
    reading_s = CLOCKS[clock]() if deadline_s is None else _STARTED_S[clock] + deadline_s
    if which in CLOCKS:
        return reading_s
    zone = datetime.timezone.utc if which == "aware" else None
    return datetime.datetime.fromtimestamp(reading_s, zone)
