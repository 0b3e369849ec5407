"""A census: a mark for each thing that can be reached from the roots, and the path to it.

It keeps no reference to what it has seen, so that the script frees its memory as it would have.
"""

import collections
import functools
import sys
import types
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.kinds import PLAIN, Kind, is_a, kind_of
from safelaunch.agent.state.summaries import Summariser
from safelaunch.protocol.debug import log_swallowed

# The bounds. A value's share of each is less by the number of items around it: its fan-out.
MOST_OBJECTS = 200_000
_MOST_ITEMS = 512  # a larger container is judged by its length and a sample
_FEWEST_ITEMS = 8
_SAMPLE_BUDGET = 16_384
_WHOLE_BYTES = 8 << 20  # a larger tensor or array is judged by a sample
_WHOLE_WEIGHT_BYTES = 64 << 10
_LONGEST_KEPT = 256  # of a text, or of a tuple that is compared by value
_OFTEN_ALIKE = (bool, int, str, type, types.NoneType)  # not float, where -0.0 equals 0.0
LISTS_OF_WEIGHTS = ("._modules", "._parameters", "['params']")

Identity = Any  # hashable


@dataclass
class Scope:
    """Where a census begins, and what the checkpoint holds already."""

    roots: list[dict[str, Any]]  # each group is searched whole before the next
    weights: dict[str, Any] = field(default_factory=dict)  # they go by name, not by identity
    held: Collection[str] = ()  # the names of those that the checkpoint has
    hidden: Mapping[int, Collection[str]] = field(
        default_factory=dict
    )  # keys, by their holder's id
    always: Collection[Any] = ()  # values that are saved whether or not they have changed
    stops_at: tuple[type, ...] = ()


class Node:
    __slots__ = ("content", "fan_out", "key", "kind", "marks", "parent")

    def __init__(self, kind: type, parent: "Node | None", key: str, fan_out: int) -> None:
        self.kind, self.parent, self.key, self.fan_out = kind, parent, key, fan_out
        self.marks: dict[str, Any] = {}  # by slot
        self.content: Hashable = None  # of what has no slot: bytes, a large container, a position

    @property
    def path(self) -> list[str]:
        keys, node = [self.key], self.parent
        while node:
            keys.append(node.key)
            node = node.parent
        return keys[::-1]

    def is_like(self, other: "Node") -> bool:
        is_in_place = self.parent is other.parent and self.key == other.key
        return is_in_place and self.marks is other.marks and self.content == other.content


def is_by_value(value: Any) -> bool:
    """Immutable, and made anew so often that its `id` says nothing."""
    if is_a(value, tuple):
        return tuple.__len__(value) <= _LONGEST_KEPT
    return type(value) in (types.MethodType, functools.partial)


def scalar_in(mark: Any) -> tuple[Any, ...]:
    """The value, if the mark is a scalar's and has all of it."""
    is_scalar = type(mark) is tuple and len(mark) == 2 and isinstance(mark[0], type)
    return mark[1:] if is_scalar else ()


def _are_same(marks: dict[str, Any], others: dict[str, Any]) -> bool:
    return marks is others or (marks == others and list(marks) == list(others))


@functools.lru_cache(maxsize=256)
def _first_equal(value: Any) -> Any:
    return value


def _compacted(marks: dict[str, Any], held: dict[str, Any]) -> dict[str, Any]:
    """Thousands of layers have the same keys, flags, sizes and classes."""
    return {
        _first_equal(key): _first_equal(mark) if type(held[key]) in _OFTEN_ALIKE else mark
        for key, mark in marks.items()
    }


def _storage_of(tensor: Any) -> int:
    return int(contents.local_part(tensor).untyped_storage().data_ptr())


class Census:
    def __init__(self, scope: Scope, earlier: "Census | None" = None) -> None:
        self.nodes: dict[Identity, Node] = {}
        self.objects: dict[Identity, Any] = {}  # until `let_go`
        self.unsearched: list[str] | None = None  # where it ran into its bound, or an error
        self.root_marks: dict[str, Identity] = {}
        self.scope = scope
        self.names = {id(weight): name for name, weight in scope.weights.items()}
        self._earlier = earlier.nodes if earlier else {}
        # The same for every census that is compared, or their summaries would differ.
        self._anchors: dict[Identity, Node] = earlier._anchors if earlier else self.nodes
        self._held_storages = {
            _storage_of(weight)
            for name, weight in scope.weights.items()
            if name in scope.held and contents.has_bytes(weight)
        }
        self._to_summarise: list[tuple[Node, Any]] = []
        for group in scope.roots:
            self._search(group)
        for node, value in self._to_summarise:  # last, when all the anchors are known
            self._summarise(node, value)
        self._to_summarise = []

    @property
    def summariser(self) -> Summariser:
        """Made anew: in a cycle with it, the script's values would wait for the collector."""
        return Summariser(self._place_of)

    def let_go(self) -> "Census":
        self.objects, self._earlier = {}, {}
        self.scope = Scope([], held=self.scope.held)
        return self

    def mark(self, value: Any) -> Identity:
        """A scalar's value, or what tells an object from all others while it lives."""
        kind = type(value)
        if kind in PLAIN or kind_of(kind) is Kind.SCALAR:
            is_long = kind in (str, bytes) and len(value) > _LONGEST_KEPT
            return (kind, len(value), hash(value)) if is_long else (kind, value)
        address = id(value)  # not for free: each call goes through the audit hooks
        if address in self.names:
            return self.names[address]
        if kind is torch.Tensor and contents.has_bytes(value):
            # accelerate shadows the method with a number, on the stand-ins that it gives FSDP2.
            return address, torch.Tensor.data_ptr(value), value.shape, value.dtype
        if kind is numpy.ndarray:
            return address, value.__array_interface__["data"], value.shape, value.dtype
        if kind is types.FunctionType:
            return address, id(value.__code__), kind
        if not is_by_value(value):
            return address, kind
        if kind is functools.partial:
            parts: Any = (value.func, value.args, *value.keywords, *value.keywords.values())
        else:
            is_method = kind is types.MethodType
            parts = (value.__self__, value.__func__) if is_method else tuple.__iter__(value)
        return "by value", kind, *map(self.mark, parts)

    def _place_of(self, value: Any) -> str | None:
        if kind_of(type(value)) is Kind.SCALAR or is_by_value(value):
            return None
        node = self._anchors.get(self.mark(value))
        return "".join(node.path) if node else None

    def is_large(self, container: Any, fan_out: int) -> bool:
        base = slots.base_of(type(container))
        most_items = max(_FEWEST_ITEMS, _MOST_ITEMS // fan_out) if fan_out else MOST_OBJECTS
        return base in (set, frozenset) or base.__len__(container) > most_items

    def slots_of(self, value: Any, with_items: bool = True) -> dict[str, Any]:
        kind = type(value)
        found = (
            {} if kind in kinds.CONTAINERS and not kind.__dictoffset__ else slots.slots_of(value)
        )
        if with_items and kind_of(kind) is Kind.CONTAINER:
            found |= slots.items_of(value, self.names)
        if (address := id(value)) in self.names:
            del found[".grad"]  # empty between steps, apart from an engine's own views
        if issubclass(kind, torch.nn.Module) and (earlier := self._earlier.get((address, kind))):
            # An empty table has no slot unless it was filled: its last hook has been removed.
            emptied = (key for key in earlier.marks if key not in found and key[1:] in vars(value))
            found |= {key: vars(value)[key[1:]] for key in emptied}
        for key in self.scope.hidden.get(address, ()):
            found.pop(key, None)
        return found

    def _search(self, roots: dict[str, Any]) -> None:
        queue: collections.deque[Identity] = collections.deque()
        marks = {sys.intern(key): mark for key, mark in self._marks_of(roots).items()}
        self.root_marks |= marks
        self._note(None, roots, marks, 1, queue)
        while queue:
            identity = queue.popleft()
            try:
                self._visit(identity, queue)
            except Exception:  # a value may be anything
                log_swallowed()
                self.unsearched = self.unsearched or self.nodes[identity].path

    def _visit(self, identity: Identity, queue: Any) -> None:
        node, value = self.nodes[identity], self.objects[identity]
        kind, fan_out, is_large = kind_of(node.kind), node.fan_out, False
        if kinds.is_quiet(value):
            return
        if kind is Kind.CONTAINER:
            # All layers and weights are looked at, each with the whole of the bounds.
            is_an_optimizers = node.parent and issubclass(node.parent.kind, torch.optim.Optimizer)
            are_layers = node.key in LISTS_OF_WEIGHTS or bool(is_an_optimizers)
            is_large = self.is_large(value, 0 if are_layers else fan_out)
            length = slots.base_of(node.kind).__len__(value)
            fan_out *= 1 if are_layers else max(1, length)
        elif kind is Kind.CONTENT:
            node.content = self._content_mark(value, fan_out)
        elif issubclass(node.kind, (torch.nn.Module, torch.optim.Optimizer, type, kinds.Variable)):
            fan_out = 1
        is_unseen = kind is Kind.OPAQUE or (kind is Kind.CONTENT and node.content is None)
        is_summarised = is_large or (is_unseen and not slots.uses_state_dict(value))
        if is_summarised:
            self._to_summarise.append((node, value))
        held, earlier = self.slots_of(value, not is_large), self._earlier.get(identity)
        marks = self._marks_of(held)
        is_unchanged = earlier and _are_same(earlier.marks, marks)
        node.marks = earlier.marks if earlier and is_unchanged else _compacted(marks, held)
        if earlier and not is_summarised and node.is_like(earlier):
            node = self.nodes[identity] = earlier  # so a later census takes little memory
        self._note(node, held, node.marks, fan_out, queue)

    def _marks_of(self, held: dict[str, Any]) -> dict[str, Any]:
        return {
            # A state_dict is made anew for each census, so it has no identity.
            key: (key, Summariser().of(value, _SAMPLE_BUDGET))
            if key == slots.STATE_DICT
            else self.mark(value)
            for key, value in held.items()
        }

    def _note(
        self,
        parent: Node | None,
        held: dict[str, Any],
        marks: dict[str, Any],
        fan_out: int,
        queue: Any,
    ) -> None:
        for key, mark in marks.items():
            kind = type(value := held[key])
            if kind in PLAIN or key == slots.STATE_DICT:
                continue
            if mark in self.nodes or kind_of(kind) is Kind.SCALAR:
                continue
            if issubclass(kind, self.scope.stops_at):
                continue
            if len(self.nodes) >= MOST_OBJECTS:
                self.unsearched = self.unsearched or [*(parent.path if parent else ()), key]
                continue
            known = self._earlier.get(mark)
            self.nodes[mark] = Node(kind, parent, key, known.fan_out if known else fan_out)
            self.objects[mark] = value
            queue.append(mark)

    def _content_mark(self, value: Any, fan_out: int) -> Hashable:
        if not contents.has_bytes(value):
            return None
        whole_bytes = _WHOLE_BYTES // fan_out
        if is_a(value, numpy.ndarray) and not value.flags.writeable:
            return "read-only"
        if not is_a(value, torch.Tensor):
            return contents.checksum(value, whole_bytes)
        if self.names.get(id(value)) in self.scope.held or (
            id(value) not in self.names and _storage_of(value) in self._held_storages
        ):
            return "held"
        if is_a(value, torch.nn.Parameter):
            whole_bytes = _WHOLE_WEIGHT_BYTES
        is_sampled = value.numel() * value.element_size() > whole_bytes
        counts_writes = is_sampled and id(value) not in self.names and not value.is_inference()
        return (
            value._version if counts_writes else 0,
            value.dtype,
            contents.checksum(value, whole_bytes),
        )

    def _summarise(self, node: Node, value: Any) -> None:
        try:
            if kind_of(node.kind) is Kind.OPAQUE:
                node.content = self.summariser.of_opaque(value)
            elif is_a(value, torch.Tensor):  # sparse, or of a subclass whose bytes we cannot read
                node.content = 0 if value.is_inference() else value._version
            else:
                node.content = self.summariser.of(value, max(16, _SAMPLE_BUDGET // node.fan_out))
        except Exception:
            log_swallowed()
            self.unsearched = self.unsearched or node.path


class Finder:
    """Follows paths as they were at this process's baseline, since pointers may have moved."""

    def __init__(self, baseline: Census, now: Census) -> None:
        self._baseline, self._now = baseline, now
        self._slots: dict[int, tuple[Any, dict[str, Any]]] = {}

    def slots_of(self, holder: Any) -> dict[str, Any]:
        if id(holder) not in self._slots:
            node = self._now.nodes.get(self._now.mark(holder))
            is_large = node is not None and node.content is not None
            self._slots[id(holder)] = holder, self._now.slots_of(holder, not is_large)
        return self._slots[id(holder)][1]

    def find(self, path: list[str], class_name: str) -> Any:
        """Raises LookupError if nothing of that class is there."""
        identity = self._baseline.root_marks[path[0]]
        for key in path[1:]:
            identity = self._baseline.nodes[identity].marks[key]
        if type(value := self._now.objects[identity]).__qualname__ != class_name:
            raise LookupError(f"{slots.shown(path)} is no {class_name}")
        return value
