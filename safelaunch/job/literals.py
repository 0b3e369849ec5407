"""The value of an expression in a script, where that can be had without running anything."""

import ast
import operator
import posixpath
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from safelaunch.job.options import UNKNOWN, Options, normal_key
from safelaunch.protocol.debug import log_swallowed

_MAX_STEPS = 2000  # for one expression, names followed
_MAX_TEXT = 4096
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_COMPARISONS = {ast.Eq: True, ast.Is: True, ast.NotEq: False, ast.IsNot: False}
_PASS_THROUGH = ("str", "int", "float", "Path", "expanduser", "abspath", "field")


def called_name(call: ast.Call) -> str:
    """`train` for both `train()` and `trainer.train()`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _single_assignments(nodes: list[ast.AST]) -> dict[str, ast.expr]:
    """Names that get a value once, and are not changed in place afterwards."""
    values: dict[str, ast.expr] = {}
    changes: Counter[str] = Counter()
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    values[target.id] = node.value
        changed: ast.AST | None = None
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed = node
        elif isinstance(node, ast.Attribute) and node.attr in ("update", "pop", "append"):
            changed = node.value
        elif isinstance(node, ast.arg):
            changes[node.arg] += 1
        while isinstance(changed, ast.Subscript):
            changed = changed.value
        if isinstance(changed, ast.Name):
            changes[changed.id] += 1
    return {name: value for name, value in values.items() if changes[name] == 1}


class Literals:
    """`args.name` is looked up among the options that the script was given, or their defaults."""

    def __init__(self, nodes: list[ast.AST], options: Options, environ: Mapping[str, str]) -> None:
        self._assigned = _single_assignments(nodes)
        self._options = options
        self._environ = environ
        self._steps = 0
        self.defaults: dict[str, object] = {}

    def value(self, node: ast.AST) -> object:
        self._steps = 0
        try:
            return self._value(node)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
            log_swallowed()
            return UNKNOWN

    def truth(self, node: ast.AST) -> bool | None:
        value = self.value(node)
        return None if value is UNKNOWN else _is_true(value)

    def keywords(self, call: ast.Call) -> dict[str, object]:
        """`**` that we cannot see into gives the key "**"."""
        self._steps = 0
        keywords: dict[str, object] = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            spread = keyword.arg is None and isinstance(value, dict)
            keywords |= (
                value if spread and isinstance(value, dict) else {keyword.arg or "**": value}
            )
        return keywords

    def _known(self, node: ast.AST) -> Any:
        if (value := self._value(node)) is UNKNOWN:
            raise ValueError
        return value

    def _value(self, node: ast.AST) -> object:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise ValueError
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("__name__"):
                return "__main__"
            case ast.Name(name) if name in self._assigned:
                return self._value(self._assigned[name])
            case ast.Attribute(ast.Name("torch"), name):
                return name
            case ast.Attribute(_, name):
                given = self._options.raw(normal_key(name))
                return self.defaults.get(name, UNKNOWN) if given is None else given
            case ast.Subscript(ast.Attribute(_, "environ"), key):
                return self._environ.get(self._known(key), UNKNOWN)
            case ast.Subscript(container, key):
                return self._known(container)[self._known(key)]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [self._value(item) for item in items]
            case ast.Dict(keys, values) if None not in keys:
                return {
                    self._known(k): self._value(v) for k, v in zip(keys, values, strict=True) if k
                }
            case ast.JoinedStr(parts):
                return "".join(str(self._known(part))[:_MAX_TEXT] for part in parts)
            case ast.FormattedValue(value, _, None):
                return self._value(value)
            case ast.UnaryOp(ast.Not(), operand):
                return not _is_true(self._known(operand))
            case ast.IfExp(test, body, otherwise):
                return self._value(body if _is_true(self._known(test)) else otherwise)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                equal = str(self._known(left)) == str(self._known(right))
                return equal == _COMPARISONS[type(comparison)]
            case ast.BinOp(left, operation, right):
                return _combine(operation, self._known(left), self._known(right))
            case ast.Call():
                return self._call(node)
        return UNKNOWN

    def _call(self, call: ast.Call) -> object:
        name = called_name(call)
        if name == "dict" or (name.endswith("Config") and not call.args):
            return {keyword.arg or "**": self._value(keyword.value) for keyword in call.keywords}
        match call.func, call.args:
            case ast.Name("getattr"), [ast.Name("torch"), dtype]:
                return self._value(dtype)
            case ast.Attribute(_, "getenv") | ast.Attribute(ast.Attribute(_, "environ"), "get"), _:
                key, *default = call.args
                fallback = self._value(default[0]) if default else None
                return self._environ.get(self._known(key), fallback)
            case ast.Attribute(ast.Attribute(_, "path"), "join"), parts:
                return posixpath.join(*(self._known(part) for part in parts))
            case _, [argument] if name in _PASS_THROUGH:
                return self._value(argument)
        return UNKNOWN


def _is_true(value: object) -> bool:
    """A flag's value is still text here: the script's parser would make "False" false."""
    return bool(value) and str(value).lower() not in ("false", "no", "0")


def _combine(operation: ast.operator, left: Any, right: Any) -> object:
    if isinstance(left, str) and isinstance(right, str):
        if len(left) + len(right) < _MAX_TEXT and isinstance(operation, ast.Add | ast.Div):
            return left + right if isinstance(operation, ast.Add) else posixpath.join(left, right)
    elif all(isinstance(side, int | float) and abs(side) < 2**63 for side in (left, right)):
        return _ARITHMETIC[type(operation)](left, right)
    return UNKNOWN
