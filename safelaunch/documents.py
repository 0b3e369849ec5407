"""The one place that reads YAML and JSON, within limits. The parsers decode the bytes.

PyYAML is imported on demand, since it would cost every launch 25 ms.
"""

import functools
import io
import json
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safelaunch.errors import UsageError
from safelaunch.protocol.debug import suppress
from safelaunch.sizes import KIB

if TYPE_CHECKING:
    import yaml

# Each is far above what a config written for a launcher or a trainer needs.
MAX_CONFIG_BYTES = 256 * KIB
MAX_DEPTH = 32
MAX_ALIASES = 200
MAX_YAML_VALUES = 50_000  # with every alias spelled out

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[\[\]{}]')


class LimitError(UsageError):
    """Past one of our own limits. The file may be sound, and the launcher may read it."""


def read_bytes(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> bytes:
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


def _line_at(text: str, position: int) -> int:
    return len(re.findall(r"\r\n?|\n", text[:position])) + 1


def _not_text(name: str | Path, data: bytes, position: int, encoding: str) -> UsageError:
    line = _line_at(data[:position].decode(encoding, "replace"), position)
    return UsageError(f"{name}, line {line}: not {encoding.upper()} text")


def read_text(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> str:
    """For a file that its own tool reads as UTF-8."""
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_text(path, error.object, error.start, error.encoding) from None


@functools.cache
def _yaml_loader() -> "Callable[[str | bytes, str, bool], yaml.SafeLoader]":
    import yaml

    class LimitedLoader(yaml.SafeLoader):
        def __init__(self, data: str | bytes, name: str, as_text: bool) -> None:
            self._name, self._as_text = name, as_text
            super().__init__(data)
            self._depth = self._aliases = self._values = 0
            self._values_by_node: dict[int, int] = {}

        def check_printable(self, data: str) -> None:
            if found := self.NON_PRINTABLE.search(data):
                where = f"{self._name}, line {_line_at(data, found.start())}"
                raise UsageError(f"{where}: control character {ord(found[0]):#04x}")

        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            tag = super().resolve(kind, value, implicit)
            is_typed = tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp")
            return self.DEFAULT_SCALAR_TAG if is_typed and self._as_text else tag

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
                cause = f"expands past our limit of {MAX_YAML_VALUES:,} values"
                raise LimitError(f"{where}: {cause}")
            return node

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, OverflowError):  # as for 2024-13-45
                kind = node.tag.rpartition(":")[2]
                where = f"{self._name}, line {node.start_mark.line + 1}"
                raise UsageError(f"{where}: {node.value!r:.60} is not a valid {kind}") from None

    return LimitedLoader


def parse_yaml(data: str | bytes, name: str, as_text: bool = False) -> object:
    """`as_text` leaves `007`, `1.10` and `on` as they were typed."""
    import yaml

    try:
        return _yaml_loader()(data, name, as_text).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{name}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except yaml.reader.ReaderError as error:
        assert isinstance(data, bytes)  # only decoding raises it
        raise _not_text(name, data, error.position, error.encoding) from None
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise UsageError(f"{name}: {error}") from None


def read_yaml(path: Path, as_text: bool = False) -> object:
    """Raises UsageError, naming file, line and cause. An empty file gives None."""
    return parse_yaml(read_bytes(path), str(path), as_text)


class _LimitedDecoder(json.JSONDecoder):
    def __init__(self, name: str, allows_hjson: bool) -> None:
        super().__init__()
        self._name, self._allows_hjson = name, allows_hjson

    def decode(self, text: str, *_: Any) -> Any:
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if depth > MAX_DEPTH:
                where = f"{self._name}, line {_line_at(text, token.start())}"
                raise LimitError(f"{where}: nested deeper than our limit of {MAX_DEPTH} levels")
        try:
            return super().decode(text)
        except json.JSONDecodeError:
            if self._allows_hjson:
                with suppress(ImportError, ValueError, LookupError, OverflowError, RecursionError):
                    import hjson  # type: ignore[import-untyped]

                    # It takes an empty file for an empty object.
                    return hjson.load(io.StringIO(text, newline=None)) or None
            raise  # Hjson takes most slips for unquoted text, and complains lines later


def parse_json(data: str | bytes, name: str, allows_hjson: bool = False) -> object:
    try:
        return json.loads(data, cls=_LimitedDecoder, name=name, allows_hjson=allows_hjson)
    except json.JSONDecodeError as error:
        raise UsageError(f"{name}, line {_line_at(error.doc, error.pos)}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise _not_text(name, error.object, error.start, error.encoding) from None
    except ValueError as error:  # a number of thousands of digits
        raise LimitError(f"{name}: {error}") from None


def read_json(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> object:
    return parse_json(read_bytes(path, limit_bytes), str(path))


def parse_hjson(data: str | bytes, name: str) -> object:
    """JSON with comments and trailing commas, which DeepSpeed reads with the same library."""
    return parse_json(data, name, allows_hjson=True)


def as_mapping(document: object, name: str | Path) -> dict[Any, Any]:
    if isinstance(document, dict):
        return document
    found = "nothing" if document is None else "a list" if isinstance(document, list) else "a value"
    raise UsageError(f"{name}, line 1: expected keys with values, found {found}")
