"""The one place that reads YAML and JSON, within limits, however the file was saved."""

import codecs
import json
import re
import stat
from pathlib import Path
from typing import Any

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


def parse_yaml(text: str, name: str, as_text: bool = False) -> object:
    from safelaunch.job.yaml_loader import load

    return load(text, name, as_text)


def read_yaml(path: Path, as_text: bool = False) -> object:
    """Raises UsageError, naming file, line and cause. An empty file gives None."""
    return parse_yaml(read_text(path), str(path), as_text)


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
