"""Values as JSON and raw bytes, and back. docs/architecture.md has the format.

Decoding imports nothing and runs no constructor: it finds classes that are loaded, and sets their
instances' attributes.
"""

import array
import collections
import datetime
import enum
import functools
import itertools
import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy
import torch

from safelaunch.agent.state import contents, kinds, slots, volatile
from safelaunch.agent.state.census import Census, Identity, is_by_value
from safelaunch.agent.state.kinds import Kind, is_a, kind_of
from safelaunch.protocol.debug import suppress

MOST_VALUES = 200_000  # in one change, not counting the numbers in arrays or in long lists
_BYTES_PER_VALUE = 64
_LEAST_PACKED = 32  # numbers of one type, from which a list is stored as an array
_LEAST_ADDRESS = 1 << 32
_PACKED_AT_ONCE = 1 << 16
QUIET = ["quiet"]
KEEP = ["keep"]

Blob = Callable[[], Iterator[Any]]


class UnrebuildableError(Exception):
    pass


class TooLargeError(UnrebuildableError):
    pass


@dataclass(frozen=True)
class Origin:
    """The nearest name of a value, and the modules whose code may have assigned it."""

    name: str = ""
    modules: tuple[str, ...] = ("__main__",)

    def inside(self, holder: Any, key: str) -> "Origin":
        name = key.strip(" .[]'") if key[:2] == "['" or key[:1] in (" ", ".") else self.name
        if type(holder) is kinds.Variable:
            return Origin(holder.name, (str(holder.namespace.get("__name__")),))
        if type(holder) is types.FunctionType:
            return Origin(name, (holder.__module__,))
        if key[:1] != ".":
            return replace(self, name=name)
        classes = (holder if is_a(holder, type) else type(holder)).__mro__
        return Origin(name, tuple({"__main__", *self.modules, *(x.__module__ for x in classes)}))


@dataclass
class Table:
    """The objects that training has made. Several changes may share one."""

    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    blobs: dict[str, Blob] = field(default_factory=dict)

    def used_by(self, encoded: Any) -> "Table":
        found, waiting = Table(), [encoded]
        while waiting:
            item = waiting.pop()
            if type(item) is dict:
                waiting += item.values()
                if (name := item.get("blob")) in self.blobs:
                    found.blobs[name] = self.blobs[name]
            elif type(item) is list:
                waiting += (each for each in item if type(each) in (list, dict))
                is_new = item[:1] == ["new"] and type(item[-1]) is str  # or a list of words
                if is_new and item[-1] in self.objects and item[-1] not in found.objects:
                    waiting.append(found.objects.setdefault(item[-1], self.objects[item[-1]]))
        return found


def _by_name(module_name: str, qualified_name: str) -> Any:
    value: Any = sys.modules[module_name]
    for name in filter(None, qualified_name.split(".")):
        value = vars(value)[name] if name in vars(value) else getattr(value, name)
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def _packed(numbers: Any, code: str) -> Iterator[Any]:
    iterator = iter(numbers)
    while chunk := array.array(code, itertools.islice(iterator, _PACKED_AT_ONCE)):
        yield chunk


def bare(kind: type) -> Any:
    """An instance with nothing in it. Raises TypeError if it would need its constructor."""
    if hasattr(kind, "__del__") or issubclass(kind, (type, *kinds.CALLABLES, *kinds.DESCRIPTORS)):
        raise TypeError(kind)
    if kind is types.SimpleNamespace:
        return kind()
    return (slots.base_of(kind) if kind_of(kind) is Kind.CONTAINER else object).__new__(kind)


class Encoder:
    def __init__(self, baseline: Census, now: Census) -> None:
        self.table = Table()
        self.size_bytes = 0
        self._baseline, self._now = baseline, now
        self._numbers: dict[int, tuple[str, Any]] = {}
        self._counter = itertools.count()
        self._values = 0

    def measured(self, encode: Callable[[], Any]) -> tuple[Any, int]:
        """One change, with about the memory that it takes. One that fails leaves nothing behind."""
        self.size_bytes, self._values, count = 0, 0, len(self._numbers)
        try:
            return encode(), self.size_bytes + self._values * _BYTES_PER_VALUE
        except BaseException:
            while len(self._numbers) > count:
                self._numbers.popitem()
            raise

    def value(self, value: Any, origin: Origin) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise TooLargeError
        kind = kind_of(type(value))
        if kind is Kind.SCALAR:
            passing = volatile.judge(value, origin.name, origin.modules)
            if passing and passing[0] == "clock":
                return passing
            return [*passing, self._scalar(value)] if passing else self._scalar(value)
        if is_by_value(value):
            return self._immutable(value, origin)
        if reference := self._reference(self._now.mark(value)):
            return reference
        if is_a(value, logging.Logger):  # so that an object which keeps one can be rebuilt
            return ["logger", value.name]
        if kinds.is_quiet(value) or self._holds_only_quiet(value):
            return QUIET
        if is_a(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
            return self._named(value)
        if is_a(value, (tuple, frozenset)):
            return self._immutable(value, origin)
        if id(value) not in self._numbers:
            number = str(next(self._counter))
            self._numbers[id(value)] = number, value
            self.table.objects[number] = self._object(value, kind, origin)
        return ["new", self._numbers[id(value)][0]]

    def _reference(self, identity: Identity) -> list[Any] | None:
        """Only to what is still looked at: its own changes must be saved too."""
        node = self._baseline.nodes.get(identity)
        if node and (identity in self._now.nodes or kind_of(node.kind) is Kind.QUIET):
            return ["at", node.path, node.kind.__qualname__]
        return None

    def _holds_only_quiet(self, value: Any) -> bool:
        if type(value) not in kinds.CONTAINERS or not value:
            return False
        return all(map(kinds.is_quiet, value.values() if is_a(value, dict) else value))

    def _scalar(self, value: Any) -> Any:
        kind = type(value)
        if kind is int and value >= _LEAST_ADDRESS and value in self._by_address:
            return ["id", self._reference(self._by_address[value])]
        if kind in kinds.PLAIN:
            self.size_bytes += len(value) if kind is str else 0
            return value
        if kind is bytes:
            return ["bytes", self.content(value)]
        if kind is datetime.datetime:
            return ["date", value.isoformat()]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if issubclass(kind, numpy.generic):
            return ["number", value.dtype.str, value.tobytes().hex()]
        if kind is torch.dtype:
            return ["name", "torch", str(value).removeprefix("torch.")]
        if issubclass(kind, enum.Enum):
            return ["member", self.value(kind, Origin()), value.name]
        if kind in (complex, torch.device) or kind.__module__.startswith(kinds.TEXTUAL):
            return ["text", self._named(kind), str(value)]
        raise UnrebuildableError

    @functools.cached_property
    def _by_address(self) -> dict[int, Identity]:
        objects = self._now.objects
        return {id(objects[each]): each for each in objects if each in self._baseline.nodes}

    @functools.cached_property
    def _by_storage(self) -> dict[tuple[int, Any], Identity]:
        known = ((each, self._now.objects[each]) for each in self._by_address.values())
        return {
            (x.untyped_storage().data_ptr(), x.dtype): identity
            for identity, x in known
            if type(x) in (torch.Tensor, torch.nn.Parameter) and contents.has_bytes(x) and x.numel()
        }

    def _named(self, value: Any) -> list[Any]:
        is_module = is_a(value, types.ModuleType)
        module_name = value.__name__ if is_module else value.__module__
        for name in [""] if is_module else [value.__qualname__, value.__name__]:
            with suppress(KeyError, AttributeError, TypeError):
                if _by_name(module_name, name) is value:
                    return ["name", module_name, name]
        raise UnrebuildableError

    def _immutable(self, value: Any, origin: Origin) -> list[Any]:
        if type(value) is types.MethodType:
            return [
                "method",
                self.value(value.__func__, origin),
                self.value(value.__self__, origin),
            ]
        if type(value) is functools.partial:
            parts = (value.func, value.args, dict(value.keywords))
            return ["partial", *(self.value(each, origin) for each in parts)]
        return ["tuple", self.value(type(value), origin), self.items(value, origin)]

    def _blob(self, blob: Blob, layout: contents.Layout) -> contents.Layout:
        name = str(next(self._counter))
        self.table.blobs[name] = blob
        self.size_bytes += layout["bytes"]
        return layout | {"blob": name}

    def content(self, value: Any) -> contents.Layout:
        if not contents.has_bytes(value):
            raise UnrebuildableError
        return self._blob(functools.partial(contents.chunks_of, value), contents.layout_of(value))

    def _numbers_in(self, items: Any, origin: Origin) -> contents.Layout | None:
        if len(items) < _LEAST_PACKED or type(first := next(iter(items))) not in (int, float):
            return None
        if set(map(type, items)) != {type(first)} or self.value(first, origin) is not first:
            return None
        if type(first) is int and not -(1 << 63) <= min(items) <= max(items) < 1 << 63:
            return None
        code = "q" if type(first) is int else "d"
        layout = {"dtype": code, "bytes": 8 * len(items)}
        return self._blob(functools.partial(_packed, items, code), layout)

    def items(self, container: Any, origin: Origin, unchanged: Any = ()) -> Any:
        """A dictionary's keys and values alternate. `unchanged` are slots' keys."""
        base = slots.base_of(type(container))
        is_sequence = type(container) is base and not issubclass(base, dict)
        if is_sequence and (packed := self._numbers_in(container, origin)):
            return packed
        if base.__len__(container) > MOST_VALUES:
            raise TooLargeError
        if not issubclass(base, dict):
            return [self.value(each, origin) for each in list(base.__iter__(container))]
        found, keys = [], slots.item_keys(container, self._now.names)
        for key, (real_key, item) in zip(keys, list(base.items(container)), strict=False):
            if not kinds.is_quiet(item):
                is_plain = type(real_key) is str
                found.append(real_key if is_plain else self.value(real_key, Origin(modules=())))
                inner = origin.inside(container, key)
                found.append(KEEP if key in unchanged else self.value(item, inner))
        return found

    def _tensor(self, tensor: Any) -> dict[str, Any]:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not (is_plain and contents.has_bytes(tensor)) or id(tensor) in self._now.names:
            raise UnrebuildableError
        base = self._by_storage.get((tensor.untyped_storage().data_ptr(), tensor.dtype))
        if base is None or type(tensor) is not torch.Tensor:
            return {"content": self.content(tensor)}
        offset = tensor.storage_offset() - self._now.objects[base].storage_offset()
        return {"view": [self._reference(base), list(tensor.shape), list(tensor.stride()), offset]}

    def _object(self, value: Any, kind: Kind, origin: Origin) -> dict[str, Any]:
        if kind is Kind.OPAQUE:
            raise UnrebuildableError
        found = {"class": self.value(type(value), origin)}
        if is_a(value, torch.Tensor):
            found |= self._tensor(value)
        elif kind is Kind.CONTENT:
            return found | {"content": self.content(value)}
        else:
            try:
                bare(type(value))
            except TypeError as error:
                raise UnrebuildableError from error
        if kind is Kind.CONTAINER:
            found["items"] = self.items(value, origin)
        if is_a(value, collections.deque):
            found["most_items"] = value.maxlen
        if is_a(value, torch.Tensor):
            held = {key[1:]: x for key, x in slots.slots_of(value).items()}
        else:
            held = slots.attributes_of(value)
        attributes = [[x, self.value(held[x], origin.inside(value, f".{x}"))] for x in held]
        if any(encoded is QUIET for _, encoded in attributes):
            raise UnrebuildableError
        return found | {"attributes": [{"name": name, "value": x} for name, x in attributes]}


class Decoder:
    """A subclass says in `_at` what a reference to one of the script's objects stands for."""

    def __init__(
        self,
        objects: dict[str, dict[str, Any]],
        open_blob: Callable[[str], AbstractContextManager[IO[bytes]]],
    ) -> None:
        self._objects, self._open_blob = objects, open_blob
        self._made: dict[str, Any] = {}

    def attempt(self, decode: Callable[[], Any]) -> Any:
        """Raises UnrebuildableError if this process lacks something. Nothing stays half made."""
        count = len(self._made)
        try:
            return decode()
        except (LookupError, AttributeError, TypeError, RecursionError) as error:
            while len(self._made) > count:
                self._made.popitem()
            raise UnrebuildableError from error

    def fill(self, value: Any, layout: contents.Layout) -> None:
        with self._open_blob(layout["blob"]) as blob:
            contents.fill(value, layout, blob.read)

    def value(self, encoded: Any) -> Any:
        if type(encoded) is not list:
            return encoded
        tag, *parts = encoded
        return getattr(self, f"_{tag}")(*parts)

    def items(self, encoded: Any, kind: type, current: Any = None) -> list[Any]:
        """For a dictionary, pairs."""
        if type(encoded) is dict:
            self.fill(numbers := array.array(encoded["dtype"]), encoded)
            return list(numbers)
        if not issubclass(kind, dict):
            return [self.value(each) for each in encoded if each != QUIET]
        pairs = []
        for key, item in zip(map(self.value, encoded[::2]), encoded[1::2], strict=True):
            if item not in (KEEP, QUIET):
                pairs.append((key, self.value(item)))
            elif current is not None and dict.__contains__(current, key):
                pairs.append((key, dict.__getitem__(current, key)))
        return pairs

    def view(self, base: Any, shape: list[int], strides: list[int], offset: int) -> Any:
        base = self.value(base).detach()
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    _name = staticmethod(_by_name)
    _range = range
    _logger = staticmethod(logging.getLogger)
    _date = staticmethod(datetime.datetime.fromisoformat)
    _clock = staticmethod(volatile.read_clock)

    def _passing(self, encoded: Any) -> Any:
        return self.value(encoded)

    def _id(self, reference: Any) -> int:
        return id(self.value(reference))

    def _bytes(self, layout: contents.Layout) -> bytes:
        with self._open_blob(layout["blob"]) as blob:
            return blob.read()

    def _number(self, dtype: str, digits: str) -> Any:
        return numpy.frombuffer(bytes.fromhex(digits), dtype)[0]

    def _member(self, kind: Any, name: str) -> Any:
        return self.value(kind).__members__[name]

    def _text(self, encoded: Any, text: str) -> Any:
        if kind_of(kind := self.value(encoded)) is not Kind.SCALAR:
            raise TypeError(kind)
        return kind(text)

    def _method(self, function: Any, instance: Any) -> Any:
        """One object for all that held it: Lightning's copies go by its identity."""
        method = types.MethodType(self.value(function), self.value(instance))
        return self._made.setdefault(f"{id(method.__func__)} {id(method.__self__)}", method)

    def _partial(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return functools.partial(
            self.value(function), *self.value(arguments), **self.value(keywords)
        )

    def _tuple(self, encoded: Any, items: Any) -> Any:
        kind = self.value(encoded)
        if type(items) is list and QUIET in items:
            raise TypeError("a tuple would lose an item")
        found = self.items(items, kind)
        return torch.Size(found) if kind is torch.Size else slots.base_of(kind).__new__(kind, found)

    def _new(self, number: str) -> Any:
        if number in self._made:
            return self._made[number]
        encoded = self._objects[number]
        kind = self.value(encoded["class"])
        if "view" in encoded:
            value = self.view(*encoded["view"])
        elif "content" in encoded:
            self.fill(value := contents.empty(kind, encoded["content"]), encoded["content"])
        else:
            value = bare(kind)
        self._made[number] = value
        if "most_items" in encoded:
            collections.deque.__init__(value, (), encoded["most_items"])
        for attribute in encoded.get("attributes", ()):
            slots.set_slot(value, "." + attribute["name"], self.value(attribute["value"]), {})
        if "items" in encoded:
            slots.set_items(value, self.items(encoded["items"], kind))
        return value
