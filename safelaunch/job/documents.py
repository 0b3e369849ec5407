"""The one place that reads YAML and JSON, within limits, however the file was saved."""

import codecs
import json
import re
import stat
from pathlib import Path
from typing import Any

import yaml

from safelaunch.errors import UsageError
from safelaunch.sizes import KIB

# Each is far above what a config written for a launcher or a trainer needs.
MAX_CONFIG_BYTES = 256 * KIB
MAX_DEPTH = 32
MAX_ALIASES = 200
MAX_YAML_VALUES = 50_000  # with every alias spelled out

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[\[\]{}]')


class LimitError(UsageError):
    """Past one of our own limits. The file may be sound, and the launcher may read it."""


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        # Reading a pipe would take its contents away from the job.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"{path}: not a regular file")
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > limit_bytes:
        raise LimitError(f"{path}: larger than our limit of {limit_bytes // KIB:,} KiB")
    return data


def read_text(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> str:
    data = read_bytes(path, limit_bytes)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not {encoding.upper()} text") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class _LimitedLoader(yaml.SafeLoader):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self._name = name
        self._depth = self._aliases = self._values = 0
        self._values_by_node: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        where = f"{self._name}, line {event.start_mark.line + 1}"
        values_before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise LimitError(f"{where}: nested deeper than our limit of {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._aliases += 1
            if id(node) not in self._values_by_node:
                raise LimitError(f"{where}: the alias *{event.anchor} contains itself")
            self._values += self._values_by_node[id(node)]
        else:
            self._values += 1
            self._values_by_node[id(node)] = self._values - values_before
        if self._aliases > MAX_ALIASES:
            raise LimitError(f"{where}: more than our limit of {MAX_ALIASES} aliases")
        if self._values > MAX_YAML_VALUES:
            raise LimitError(f"{where}: expands past our limit of {MAX_YAML_VALUES:,} values")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # as for 2024-13-45
            kind = node.tag.rpartition(":")[2]
            where = f"{self._name}, line {node.start_mark.line + 1}"
            raise UsageError(f"{where}: {node.value!r:.60} is not a valid {kind}") from None


def parse_yaml(text: str, name: str) -> object:
    try:
        return _LimitedLoader(text, name).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{name}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{name}, line {line}: control character {error.character:#04x}") from None
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise UsageError(f"{name}: {error}") from None


def read_yaml(path: Path) -> object:
    """Raises UsageError, naming file, line and cause. An empty file gives None."""
    return parse_yaml(read_text(path), str(path))


def _check_json_depth(text: str, name: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            line = text.count("\n", 0, token.start()) + 1
            cause = f"nested deeper than our limit of {MAX_DEPTH} levels"
            raise LimitError(f"{name}, line {line}: {cause}")


def parse_json(text: str, name: str) -> object:
    _check_json_depth(text, name)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{name}, line {error.lineno}: {error.msg}") from None
    except ValueError as error:  # a number of thousands of digits
        raise LimitError(f"{name}: {error}") from None


def read_json(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> object:
    return parse_json(read_text(path, limit_bytes), str(path))


def parse_hjson(text: str, name: str) -> object:
    """JSON with comments and trailing commas, which DeepSpeed reads with the same library."""
    try:
        return parse_json(text, name)
    except LimitError:
        raise
    except UsageError as strict_error:
        try:
            import hjson  # type: ignore[import-untyped]

            return hjson.loads(text) or None  # it takes an empty file for an empty object
        except (ImportError, ValueError, LookupError, OverflowError, RecursionError):
            # Hjson takes most slips for unquoted text, and complains lines later.
            raise strict_error from None


def as_mapping(document: object, name: str | Path) -> dict[Any, Any]:
    if isinstance(document, dict):
        return document
    found = "nothing" if document is None else "a list" if isinstance(document, list) else "a value"
    raise UsageError(f"{name}, line 1: expected keys with values, found {found}")
