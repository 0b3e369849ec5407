"""Compiles a resumed script with calls to us around the loops that lead to the saved position.

    if enters(7):
        for epoch in over(7, None, range(3)):
            top(7)
            ...
    left(7)

They bear the header's line number, so tracebacks and debuggers see the script's own lines.
"""

import ast
import builtins
import os
import signal
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.frameworks.loop.resumption import Resumption
from safelaunch.agent.hooks import apply
from safelaunch.agent.state.frames import Swappable
from safelaunch.agent.state.source import Line, Loop, Source, source_of, walk_scope
from safelaunch.protocol.debug import log_swallowed, suppress

_NAME = "__safelaunch__"


def _at(line: ast.stmt | ast.expr, node: Any) -> Any:
    """Places what has no place yet at the start of that line."""
    number, column = line.lineno, line.col_offset
    for each in ast.walk(node):
        if not hasattr(each, "lineno") and "lineno" in each._attributes:
            vars(each).update(lineno=number, end_lineno=number)
            vars(each).update(col_offset=column, end_col_offset=column)
    return node


def _call(gate: str, number: int, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(_NAME, ast.Load()), gate, ast.Load())
    return ast.Call(function, [ast.Constant(number), *arguments], [])


def _placeholder(target: ast.expr) -> Any:
    """What the loop's first turn unpacks. Its variables are then set from the checkpoint."""
    parts = getattr(target, "elts", None)
    return parts and tuple(_placeholder(each) for each in parts)


class _Gating(ast.NodeTransformer):
    def __init__(self, loops: Collection[int], yields: Collection[int]) -> None:
        self._loops, self._yields = loops, yields

    def _gated(self, loop: Loop) -> Any:
        self.generic_visit(loop)
        if (number := loop.lineno) not in self._loops:
            return loop
        returns = [
            ast.If(_call("returns_at", each.lineno), [each], [])
            for each in walk_scope([loop])
            if isinstance(each, ast.Return)
        ]
        if isinstance(loop, ast.For):
            placeholder = ast.Constant(_placeholder(loop.target))
            loop.iter = _call("over", number, placeholder, loop.iter)
        else:
            loop.test = ast.BoolOp(ast.Or(), [_call("is_entering", number), loop.test])
        loop.body.insert(0, ast.Expr(_call("top", number)))
        gated = [ast.If(_call("enters", number), [loop], []), ast.Expr(_call("left", number))]
        return [_at(loop, each) for each in (*gated, *returns)]

    def visit_For(self, node: ast.For) -> Any:
        return self._gated(node)

    def visit_While(self, node: ast.While) -> Any:
        return self._gated(node)

    def _over(self, iterable: ast.expr) -> Any:
        return _at(iterable, _call("over", 0, ast.Constant(None), iterable))

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        if node.lineno in self._yields:
            node.value = self._over(node.value)
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        for each in node.generators if node.lineno in self._yields else ():
            each.iter = self._over(each.iter)
        return node


def compile_gated(path: str, lines: Collection[Line]) -> types.CodeType | None:
    """None if it has none of these lines."""
    try:
        source: Source = source_of(path)
    except (OSError, SyntaxError, ValueError):  # Python reports that
        log_swallowed()
        return None
    if not (numbers := {number for number in map(source.number_of, lines) if number}):
        return None
    loops = {loop.lineno for number in numbers for loop in source.loops_at(number)}
    statements = [source.nesting(number)[-1][1] for number in numbers if source.nesting(number)]
    simple = (each for each in statements if not hasattr(each, "body"))
    yields = {x for each in simple for x in range(each.lineno, (each.end_lineno or 0) + 1)}
    tree = _Gating(loops, yields).visit(ast.parse(source.text, path))
    code: types.CodeType = compile(tree, path, "exec", dont_inherit=True)
    return code


def _run_as_main(path: str, code: types.CodeType) -> None:
    """In place of Python's own run of the script, which no import hook sees."""
    from importlib.machinery import SourceFileLoader

    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    try:
        exec(code, namespace)
    except (Exception, KeyboardInterrupt) as error:
        log_swallowed()
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1 if isinstance(error, Exception) else 128 + signal.SIGINT)
    sys.exit()


class Gates:
    """What the compiled calls call. `replay` is asked for only at a gate, since it needs torch."""

    def __init__(self, resumption: Resumption, replay: Callable[[], Any]) -> None:
        self._resumption, self._replay = resumption, replay

    def _pass(self, gate: str, number: int) -> Any:
        """None once there is no checkpoint left to go to."""
        if (found := self._resumption.next) is None:
            return None
        return getattr(self._replay(), gate)(sys._getframe(2), number, found[1])

    def enters(self, number: int) -> bool:
        return self._pass("enters", number) is not False

    def is_entering(self, number: int) -> bool:
        return bool(self._pass("is_entering", number))

    def over(self, number: int, placeholder: Any, iterable: Any) -> Any:
        if self._resumption.next is None:
            return iterable
        return Swappable(iter(iterable), (placeholder,) * bool(self._pass("is_entering", number)))

    def top(self, number: int) -> None:
        self._pass("top", number)

    def left(self, number: int) -> None:
        self._pass("left", number)

    def returns_at(self, number: int) -> bool:
        return bool(self._replay().returns_at(sys._getframe(1), number))


def install(resumption: Resumption, replay: Callable[[], Any]) -> None:
    import runpy  # noqa: F401 (`multiprocessing` runs the script again with it)

    lines = resumption.lines
    names = {line[0] for line in lines}
    vars(builtins)[_NAME] = Gates(resumption, replay)

    def gated(path: Any) -> types.CodeType | None:
        is_named = isinstance(path, str) and os.path.basename(path) in names
        return compile_gated(path, lines) if is_named else None

    def get_code(original: Callable[..., Any], loader: Any, name: str) -> Any:
        return gated(loader.path) or original(loader, name)

    def get_code_of_path(original: Callable[..., Any], /, *args: Any) -> Any:
        found = original(*args)
        if (code := gated(args[-1])) is None:
            return found
        return (code, *found[1:]) if type(found) is tuple else code  # a pair before Python 3.12

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "cpython.run_file" and (code := gated(arguments[0])):
            _run_as_main(arguments[0], code)

    apply(patches.MODULE_CODE, get_code)
    apply(patches.SCRIPT_CODE, get_code_of_path)
    if names & set(map(os.path.basename, sys.orig_argv)):
        vars(audit)["__cantrace__"] = True  # or no debugger, and none of our saves, would work
        with suppress(RuntimeError):
            sys.addaudithook(audit)
