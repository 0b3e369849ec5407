"""Settings from a script's arguments, files and code, read as the type that is asked for."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from safelaunch.documents import as_mapping, parse_yaml, read_bytes, read_json, read_yaml
from safelaunch.errors import UsageError
from safelaunch.protocol.debug import suppress

_TRUE = {"true", "t", "yes", "y", "on", "1"}
_FALSE = {"false", "f", "no", "n", "off", "0", "none"}
_LARGEST_NUMBER = 10**18
_CONFIG_FLAGS = ("config", "config_file", "config_path", "cfg")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# Flags that take several words. After any other, a second word is a positional argument.
_LIST_ENDINGS = ("modules", "modules_to_save", "target", "targets", "fsdp", "files")
_SWITCHES = ("use_peft", "use_cpu", "bf16", "fp16", "do_train")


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


class _Layer(Struct, frozen=True):
    values: dict[str, object]
    origin: str | Path  # for messages
    strict: bool
    holds_defaults: bool = False


class _Found(Struct, frozen=True):
    key: str
    value: object
    layer: _Layer

    @property
    def place(self) -> str:
        if isinstance(origin := self.layer.origin, Path):
            with suppress(UsageError):
                # Keys and line ends are ASCII, which UTF-16 only pads with zeros.
                text, position = read_bytes(origin).replace(b"\0", b"").decode("latin-1"), 0
                for part in self.key.split("."):
                    key = re.compile(rf"\b{re.escape(part)}[\"']?\s*[:=]", re.IGNORECASE)
                    position = match.start() if (match := key.search(text, position)) else position
                line = text.count("\n", 0, position) + 1
                return f"{origin}, line {line}"
        return str(origin)


class Options:
    """Nested keys are joined by dots. A getter takes synonyms, and gives None for no value.

    A value of the wrong type counts as none, and adds a line to `problems`.
    """

    def __init__(self, problems: list[str]) -> None:
        self.problems = problems
        self._layers: list[_Layer] = []

    def add(
        self, values: Mapping[Any, Any], origin: str | Path, *, strict: bool = True
    ) -> "Options":
        """Not `strict` where a name may mean something else, as in a script's flags."""
        self._layers.append(_Layer(dict(_flattened(values)), origin, strict))
        return self

    def add_defaults(self, values: Mapping[Any, Any], origin: str) -> None:
        self._layers.insert(
            0, _Layer(dict(_flattened(values)), origin, strict=False, holds_defaults=True)
        )

    def _find(self, keys: tuple[str, ...]) -> _Found | None:
        for layer in reversed(self._layers):
            for key in keys:
                if key in layer.values and layer.values[key] is not UNKNOWN:
                    return _Found(key, layer.values[key], layer)
        return None

    def _complain(self, found: _Found, expected: str) -> None:
        if not found.layer.strict or isinstance(found.value, dict) or "${" in str(found.value):
            return  # a section of another schema, or OmegaConf's interpolation
        problem = f"{found.place}: {found.key} is {found.value!r:.60}, not {expected}"
        if problem not in self.problems:
            self.problems.append(problem)

    def reject(self, *keys: str, expected: str) -> None:
        if found := self._find(keys):
            self._complain(found, expected)

    def is_computed(self, *keys: str) -> bool:
        return any(layer.values.get(key) is UNKNOWN for layer in self._layers for key in keys)

    def names(self) -> list[str]:
        return list(dict.fromkeys(key for layer in self._layers for key in layer.values))

    def has(self, *keys: str) -> bool:
        return self._find(keys) is not None

    def is_default(self, *keys: str) -> bool:
        """Whether the value is only the default of one of the script's flags."""
        return (found := self._find(keys)) is not None and found.layer.holds_defaults

    def is_from_yaml(self, *keys: str) -> bool:
        origin = found.layer.origin if (found := self._find(keys)) else None
        return isinstance(origin, Path) and origin.suffix.lower() in (".yaml", ".yml")

    def origin(self, *keys: str) -> str:
        """Where the value comes from, in words for the user."""
        return str(found.layer.origin) if (found := self._find(keys)) else ""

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


def _takes(key: str, word: str, taken: int) -> bool:
    if key in _SWITCHES and word.lower().endswith((".yaml", ".yml")):
        return False
    return not taken or key.endswith(_LIST_ENDINGS)


def split_arguments(words: Sequence[str]) -> tuple[dict[str, object], list[str]]:
    """Flags and `key=value` overrides by name, and the positional arguments."""
    given: dict[str, list[str]] = {}
    positional: list[str] = []
    key = ""
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            key = normal_key(name[2:])
            given[key] = [value] if equals else []
        elif key and _takes(key, word, len(given[key])) and not (equals and given[key]):
            given[key].append(word)
        elif equals and name.replace(".", "_").isidentifier():
            key, given[normal_key(name)] = "", [value]
        else:
            positional.append(word)
    values: dict[str, object] = {}
    for key, texts in given.items():
        values[key] = True if not texts else texts[0] if len(texts) == 1 else texts
        if len(texts) == 1 and texts[0].startswith("["):
            with suppress(UsageError):
                values[key] = parse_yaml(texts[0], key)
    # lm-evaluation-harness: --model_args pretrained=NAME,dtype=bfloat16
    for pair in ",".join(given.get("model_args", [])).split(","):
        name, equals, value = pair.partition("=")
        if equals:
            values.setdefault(name, value)
    return values, positional


def trainer_config_path(values: dict[str, object], positional: list[str], cwd: Path) -> Path | None:
    """A name that is no file here may mean something else, as it does to Hydra."""
    for word in (*(values.get(flag) for flag in _CONFIG_FLAGS), *positional):
        is_config = isinstance(word, str) and word.lower().endswith(_CONFIG_SUFFIXES)
        if is_config and os.path.isfile(cwd / str(word)):
            return cwd / str(word)
    return None


def read_trainer_config(path: Path) -> dict[str, object]:
    return as_mapping(read_json(path) if path.suffix.lower() == ".json" else read_yaml(path), path)
