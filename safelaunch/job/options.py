"""Settings from several sources, the later ones winning, read as the type that is asked for."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safelaunch.errors import UsageError
from safelaunch.job.documents import read_text

_TRUE = {"true", "t", "yes", "y", "on", "1"}
_FALSE = {"false", "f", "no", "n", "off", "0", "none"}
_LARGEST_NUMBER = 10**18


class Unknown:
    """Stands for a value that a script sets, but works out only when it runs."""


UNKNOWN = Unknown()


def normal_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if value is not None and value != "":
            yield prefix + normal_key(key), value
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{normal_key(key)}.")


@dataclass(frozen=True)
class _Found:
    key: str
    value: object
    origin: str | Path
    strict: bool

    @property
    def place(self) -> str:
        if isinstance(self.origin, Path):
            with suppress(UsageError):
                text, position = read_text(self.origin), 0
                for part in self.key.split("."):
                    key = re.compile(rf"\b{re.escape(part)}[\"']?\s*[:=]", re.IGNORECASE)
                    position = match.start() if (match := key.search(text, position)) else position
                line = text.count("\n", 0, position) + 1
                return f"{self.origin}, line {line}"
        return str(self.origin)


class Options:
    """Nested keys are joined by dots. A getter takes synonyms, and gives None for no value.

    A value of the wrong type counts as none, and adds a line to `problems`.
    """

    def __init__(self, problems: list[str]) -> None:
        self.problems = problems
        self._layers: list[tuple[dict[str, object], str | Path, bool]] = []

    def add(
        self, values: Mapping[Any, Any], origin: str | Path, *, strict: bool = True
    ) -> "Options":
        """Not `strict` where a name may mean something else, as in a script's flags."""
        self._layers.append((dict(_flattened(values)), origin, strict))
        return self

    def add_weakest(self, values: Mapping[Any, Any], origin: str) -> None:
        self._layers.insert(0, (dict(_flattened(values)), origin, False))

    def _find(self, keys: tuple[str, ...]) -> _Found | None:
        for values, origin, strict in reversed(self._layers):
            for key in keys:
                if key in values and values[key] is not UNKNOWN:
                    return _Found(key, values[key], origin, strict)
        return None

    def _complain(self, found: _Found, expected: str) -> None:
        if not found.strict or isinstance(found.value, dict) or "${" in str(found.value):
            return  # a section of another schema, or OmegaConf's interpolation
        problem = f"{found.place}: {found.key} is {found.value!r:.60}, not {expected}"
        if problem not in self.problems:
            self.problems.append(problem)

    def reject(self, *keys: str, expected: str) -> None:
        if found := self._find(keys):
            self._complain(found, expected)

    def is_computed(self, *keys: str) -> bool:
        return any(values.get(key) is UNKNOWN for values, *_ in self._layers for key in keys)

    def origin(self, *keys: str) -> str:
        return str(found.origin) if (found := self._find(keys)) else ""

    def raw(self, *keys: str) -> object:
        return found.value if (found := self._find(keys)) else None

    def text(self, *keys: str) -> str | None:
        value = self.raw(*keys)
        if isinstance(value, bool):  # YAML reads an unquoted `no` as false
            return "yes" if value else "no"
        return str(value).strip() if isinstance(value, str | int | float) else None

    def word(self, *keys: str) -> str | None:
        return text.lower() if (text := self.text(*keys)) else None

    def words(self, *keys: str) -> tuple[str, ...]:
        value = self.raw(*keys)
        items = value if isinstance(value, list | tuple) else [value]
        texts = (item for item in items if isinstance(item, str))
        return tuple(word for text in texts for word in re.findall(r"[^\s,]+", text))

    def choice(self, *keys: str, among: tuple[str, ...]) -> str | None:
        word = self.word(*keys)
        if word in among or word == "auto":
            return word if word in among else None
        self.reject(*keys, expected=f"one of {', '.join(among)}")
        return None

    def flag(self, *keys: str) -> bool | None:
        word = self.word(*keys)
        if word in _TRUE or word in _FALSE:
            return word in _TRUE
        if word != "auto":
            self.reject(*keys, expected="true or false")
        return None

    def number(self, *keys: str) -> float | None:
        word = self.word(*keys)
        with suppress(ValueError):
            if math.isfinite(number := float(word or "")) and abs(number) < _LARGEST_NUMBER:
                return number
        if word not in ("auto", "none", "null"):
            self.reject(*keys, expected="a number")
        return None

    def count(self, *keys: str, least: int = 0) -> int | None:
        number = self.number(*keys)
        if number is not None and (number < least or not number.is_integer()):
            self.reject(*keys, expected=f"a whole number of at least {least}")
            return None
        return None if number is None else int(number)
