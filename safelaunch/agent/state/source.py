"""A module's text and syntax tree, with names for its lines that outlast edits elsewhere in it."""

import ast
import functools
import os
import tokenize
from collections.abc import Iterable, Iterator

Line = tuple[str, str, int]  # the file's name, the line's text, and how many like it come before
Loop = ast.For | ast.While
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for _, value in ast.iter_fields(node):
        for each in value if isinstance(value, list) else ():
            if isinstance(each, ast.stmt):
                yield value
                break
            if isinstance(each, ast.ExceptHandler | ast.match_case):
                yield each.body


def spans(first: ast.stmt, last: ast.stmt, number: int) -> bool:
    return first.lineno <= number <= (last.end_lineno or 0)


def walk_scope(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Without the functions and classes that they define."""
    waiting: list[ast.AST] = list(statements)
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, SCOPES):
            waiting += ast.iter_child_nodes(node)


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for each in nodes if isinstance(each, ast.Name)}


class Source:
    def __init__(self, path: str) -> None:
        """Raises OSError or SyntaxError if there is no Python text at that path."""
        self.name = os.path.basename(path)
        with tokenize.open(path) as file:
            self.text = file.read()
        self._lines = [line.strip() for line in self.text.split("\n")]
        self.tree = ast.parse(self.text, path)

    def line(self, number: int) -> Line:
        text = self._lines[number - 1]
        return self.name, text, self._lines[: number - 1].count(text)

    def number_of(self, line: Line) -> int | None:
        name, text, earlier = line
        numbers = [number for number, each in enumerate(self._lines, 1) if each == text]
        return numbers[earlier] if name == self.name and earlier < len(numbers) else None

    def nesting(self, number: int) -> list[tuple[list[ast.stmt], ast.stmt]]:
        """The statements around this line in its function, outermost first, with their blocks."""
        found: list[tuple[list[ast.stmt], ast.stmt]] = []
        node: ast.AST = self.tree
        while True:
            inner = ((x, y) for x in blocks_of(node) for y in x if spans(y, y, number))
            if (pair := next(inner, None)) is None:
                return found
            found = [pair] if isinstance(node, SCOPES) else [*found, pair]
            node = pair[1]

    def statement_line(self, number: int) -> Line:
        """Python's versions differ in which line of a long statement they give."""
        nesting = self.nesting(number)
        return self.line(nesting[-1][1].lineno if nesting else number)

    def loops_at(self, number: int) -> list[Loop]:
        """Those with this line in their header or their body, outermost first."""
        loops = (node for _, node in self.nesting(number) if isinstance(node, Loop))
        return [loop for loop in loops if spans(loop, loop.body[-1], number)]

    def way_to(self, number: int, loop: Loop) -> list[ast.AST]:
        """The nodes of the loop that a turn may pass on its way to this line, and the line's."""
        statement = self.nesting(number)[-1][1]
        body = getattr(statement, "body", None)
        last = body[0].lineno - 1 if body else statement.end_lineno or number
        return [each for each in walk_scope([loop]) if 0 < getattr(each, "lineno", 0) <= last]

    @functools.cached_property
    def functions(self) -> dict[str, list[ast.FunctionDef]]:
        found: dict[str, list[ast.FunctionDef]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, []).append(node)
        return found


source_of = functools.cache(Source)  # as it was at first: the user may edit it during the run
