"""What the script's text says of a training: what it assigns, and whether another may follow."""

import ast
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from safelaunch.agent.frameworks.loop.route import Route, target_names
from safelaunch.agent.state import kinds
from safelaunch.agent.state.source import Loop, source_of, walk_scope
from safelaunch.protocol.debug import suppress

# A library calls these, so no call in the script names them.
_IMPLICIT = ("forward", "__call__", "__getitem__", "__iter__", "__next__")


def _called_names(node: ast.AST) -> Iterator[str]:
    """Also of a function that is only handed on."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute):
        is_a_mode = node.attr == "train" and re.search("model|net|module", ast.unparse(node.value))
        yield from [node.attr] * (not is_a_mode)


class Functions:
    """The script's own, by name. A file is parsed only once one of its names is called."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._files: dict[str, set[str]] = {}
        for each in objects:
            is_function = type(each) is types.FunctionType
            if is_function and kinds.is_users(each.__globals__.get("__name__")):
                self._files.setdefault(each.__name__, set()).add(each.__code__.co_filename)

    def names(self) -> list[str]:
        return [name for name in self._files if name != "__init__"]

    def reached(
        self, statements: list[ast.stmt], names: Iterable[str] = (), files: Iterable[str] = ()
    ) -> Iterator[ast.AST]:
        """The nodes of the functions that these may call, directly or not."""
        waiting = [*names, *(x for node in walk_scope(statements) for x in _called_names(node))]
        seen, everywhere = {"__init__"}, set(files)
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            for path in self._files.get(name, set()) | everywhere:
                with suppress(OSError, SyntaxError, ValueError):
                    for function in source_of(path).functions.get(name, ()):
                        nodes = list(ast.walk(function))
                        waiting += (x for node in nodes for x in _called_names(node))
                        yield from nodes


def _member_names(node: ast.AST) -> Iterator[str]:
    """A store into `counts[key]` is one into `counts`."""
    if isinstance(node, ast.Attribute):
        yield f".{node.attr}"
    elif isinstance(node, ast.Subscript):
        if isinstance(key := getattr(node.slice, "value", None), str):
            yield f".{key}"
        else:
            yield from _variable_or_member(node.value)


def _variable_or_member(node: ast.AST) -> Iterator[str]:
    yield from [node.id] if isinstance(node, ast.Name) else _member_names(node)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Variables by their names, and attributes and constant keys with a dot before theirs."""
    return {name for node in nodes if _is_stored(node) for name in _variable_or_member(node)}


def assigned_each_turn(loop: Loop, nodes: list[ast.AST]) -> set[str]:
    """By these nodes of its body: whatever happens, or by adding to what was there."""
    plain = [each for each in loop.body if each in nodes and not hasattr(each, "body")]
    counted = [each for each in nodes if isinstance(each, ast.AugAssign)]
    return assigned_in(walk_scope([*plain, *counted]))


def assigned_by_functions(nodes: Iterable[ast.AST]) -> set[str]:
    """Without their local variables."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif _is_stored(node):
            found.update(name for name in _member_names(node) if name[0] == ".")
    return found


def _statements_of(route: Route) -> list[ast.stmt]:
    """The outermost loop, and the functions that lead from there to the innermost."""
    statements: list[ast.stmt] = [route.calls[route.outermost].loops[0]]
    for call in route.calls[route.outermost + 1 :]:
        statements += next((block for block, _ in call.source.nesting(call.number)), [])
    return statements


def _files_of(route: Route) -> set[str]:
    return {call.code.co_filename for call in route.calls}


def assigned_by(route: Route, functions: Functions) -> set[str]:
    statements = _statements_of(route)
    called = functions.reached(statements, _IMPLICIT, _files_of(route))
    return assigned_in(walk_scope(statements)) | assigned_by_functions(called)


def offsets_in(route: Route) -> set[str]:
    """As `skipped` in `step + skipped`: it belongs to the count that the loop was saved with."""
    counters = {x for call in route.calls for loop in call.loops for x in target_names(loop)}
    found: set[str] = set()
    for node in walk_scope(_statements_of(route)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            terms = {name for each in (node.left, node.right) for name in _variable_or_member(each)}
            found |= terms if terms & counters else set()
    return found


def may_train_again(route: Route, functions: Functions) -> bool:
    """Whether the code after the outermost loop has a backward pass."""
    later: list[ast.stmt] = []
    for call in route.calls[: route.outermost + 1]:
        for block, statement in call.source.nesting(call.number):
            later += block[block.index(statement) + 1 :]
            if statement in call.loops:
                break
    nodes = (*walk_scope(later), *functions.reached(later, files=_files_of(route)))
    return any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)
