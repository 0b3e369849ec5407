"""How much each of the script's values holds: the census's slots and paths, with sizes for marks.

It goes further than the census in one way, into what that leaves out as quiet or opaque, since a
logger or a queue can leak too. It keeps numbers only, and no reference to what it has seen.
"""

import collections
import functools
import gc
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from safelaunch.agent.leaks import sizes
from safelaunch.agent.leaks.bounds import Bounds
from safelaunch.agent.state import frames, kinds, slots, summaries
from safelaunch.agent.state.kinds import Kind, Variable, is_a, is_users, kind_of
from safelaunch.protocol.debug import log_swallowed

_MOST_OBJECTS = 50_000
# A larger container is judged by a sample. The bound is less by the number of items around it.
_MOST_ITEMS = 256
_FEWEST_ITEMS = 8
_GRAPHS_OF_A_PLACE = 4
_LONGEST_KEY = 60
_LONGEST_PATH = 24
_REMEMBERED_FROM_BYTES = 64 << 10
_CODE = (
    type, types.ModuleType, types.CellType, Variable, *kinds.CALLABLES, *kinds.DESCRIPTORS
)  # fmt: skip
_EMPTIABLE = frozenset((collections.OrderedDict, dict, set))
_CACHED_FUNCTION = type(functools.cache(len))

Held = Iterator[tuple[str | None, Any]]  # with None where a key would not last until the next look


class Node:
    """After `Tally` is made, the amounts include all that was first reached through it."""

    __slots__ = (
        "children", "contents", "depth", "fan_out", "file", "graph_nodes", "has_long_graph", "key",
        "left_out", "name", "object_bytes", "path", "place", "size_bytes", "unsized",
    )  # fmt: skip

    def __init__(self, parent: "Node | None", key: str | None) -> None:
        self.key = key
        self.children: list[Node] = []
        self.depth: int = parent.depth + 1 if parent else 0
        # Hashes. `path` finds it again at the next look, and `place` is the same for all items.
        is_lasting = key is not None and (parent is None or parent.path is not None)
        is_lasting &= self.depth < _LONGEST_PATH
        self.path: int | None = hash((parent and parent.path, key)) if is_lasting else None
        self.place: int = hash((parent and parent.place, key and key[0] != "[" and key))
        self.name: tuple[str, ...] = ()  # as `slots.shown` takes it; empty without a path
        if parent and is_lasting:
            self.name = (*parent.name, key) if key else parent.name
        self.file: str = parent.file if parent else ""
        self.fan_out: int = parent.fan_out if parent else 1
        self.contents = ""
        self.left_out = 0.0  # how many items there are for each that was sampled, less one
        self.size_bytes = self.object_bytes = self.unsized = self.graph_nodes = 0.0
        self.has_long_graph = False


def _file_of(namespace: dict[str, Any]) -> str:
    return os.path.basename(str(namespace.get("__file__") or "the script"))


def stack_roots() -> list[list[tuple[str, str, Any]]]:
    """Files, keys and values: the script's variables, and then those of the libraries' calls."""
    main = vars(sys.modules["__main__"])
    scripts = [(_file_of(main), *each) for each in slots.variables(main).items()]
    libraries: list[tuple[str, str, Any]] = []
    calls, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        calls.append(frame)
    for call in reversed(calls):
        module, file = str(call.f_globals.get("__name__")), _file_of(call.f_globals)
        is_scripts = is_users(module)
        if is_scripts:
            scripts += ((file, *each) for each in slots.variables(call.f_globals).items())
        if call.f_code.co_flags & inspect.CO_OPTIMIZED and not module.startswith("safelaunch."):
            for name, value in frames.locals_of(call).items():
                key = f" {call.f_code.co_name}:{name}"
                (scripts if is_scripts else libraries).append((file, key, value))
    return [scripts, libraries]


def _noun_for(item: Any) -> str:
    if is_a(item, torch.Tensor):
        return "tensor"
    return "array" if is_a(item, numpy.ndarray) else "item"


def _items_of(node: Node, container: Any) -> Held:
    base = slots.base_of(type(container))
    length, is_dict = base.__len__(container), issubclass(base, dict)
    most_items = max(_FEWEST_ITEMS, _MOST_ITEMS // node.fan_out)
    sample = summaries.sampled(container, most_items)
    values = sample[1::2] if is_dict else sample
    nouns = set(map(_noun_for, values))
    node.contents = f"{length:,} {nouns.pop() if len(nouns) == 1 else 'item'}{'s' * (length != 1)}"
    node.left_out = length / len(values) - 1 if values else 0
    # All layers are looked at, each with the whole of the bounds.
    node.fan_out *= 1 if node.key == "._modules" else max(1, len(values))
    if length > most_items or base in (set, frozenset):
        return ((None, each) for each in sample)
    if not is_dict:  # the sample has them from the last on
        in_order = values[::-1] if base in (list, tuple) else values
        return ((f"[{index}]", each) for index, each in enumerate(in_order))
    keys = (_item_key(each) for each in sample[::2])
    return iter([*zip(keys, values, strict=True), *((None, each) for each in sample[::2])])


def _item_key(key: Any) -> str | None:
    is_short = type(key) is str and len(key) <= _LONGEST_KEY
    return f"[{key!r}]" if is_short or (type(key) is int and key.bit_length() <= 64) else None


def _held_by(node: Node, value: Any) -> Held:
    kind = type(value)
    if issubclass(kind, _CODE):
        yield from slots.slots_of(value).items()
    elif issubclass(kind, numpy.ndarray):
        yield None, numpy.ndarray.base.__get__(value)
    elif not (_is_ours(kind) or slots.is_a_namespace(value)):
        attributes = slots.attributes_of(value)
        node.size_bytes += sys.getsizeof(attributes) if attributes else 0
        for name, each in attributes.items():
            if type(each) not in _EMPTIABLE or each:  # as most of a layer's are
                yield f".{name}", each
        if is_users(kind.__module__):
            yield ".__class__", kind
        if issubclass(kind, kinds.CONTAINERS):
            yield from _items_of(node, value)
        elif issubclass(kind, torch.Tensor):
            yield ".grad", value.grad if value._base is None and value.is_leaf else None
        elif kind is _CACHED_FUNCTION or not attributes:  # what C code holds
            referents = _without_code(gc.get_referents(value))
            yield from ((None, each) for _, each in _items_of(node, referents))
            node.contents = ""


def _without_code(referents: list[Any]) -> list[Any]:
    return [each for each in referents if not is_a(each, (type, types.ModuleType))]


@kinds.per_type
def _is_scalar(kind: type) -> bool:
    return kind_of(kind) is Kind.SCALAR


@kinds.per_type
def _is_ours(kind: type) -> bool:
    return kinds.is_from(kind, ("safelaunch.",))


class Tally:
    def __init__(
        self, groups: list[list[tuple[str, str, Any]]], bounds: Bounds, with_graphs: bool
    ) -> None:
        """Each group of roots is searched whole before the next."""
        self._bounds, self._sizer = bounds, sizes.Sizer()
        self._seen: dict[int, Any] = {}  # held meanwhile, so that no other gets the same id
        self._nodes: list[Node] = []
        self._graphs: dict[int, list[tuple[Node, Any]]] = collections.defaultdict(list)
        self.groups = [self._search(group) for group in groups]
        for tensors in self._graphs.values() if with_graphs else ():
            self._follow_graphs(tensors)
        for node in reversed(self._nodes):
            _add_up(node)
        del self._seen, self._graphs, self._sizer

    def amounts_by_path(self) -> dict[int, tuple[float, float]]:
        """Bytes, and things of unknown size."""
        large = (x for x in self._nodes if x.unsized or x.size_bytes >= _REMEMBERED_FROM_BYTES)
        return {x.path: (x.size_bytes, x.unsized) for x in large if x.path is not None}

    def _search(self, roots: list[tuple[str, str, Any]]) -> list[Node]:
        queue: collections.deque[tuple[Node, Any]] = collections.deque()
        found = []
        for file, key, value in roots:
            if id(value) not in self._seen and (node := self._note(None, f"{file}{key}", value)):
                node.name, node.file = (key,), file
                queue.append((node, value))
                found.append(node)
        while queue and self._bounds.allows():
            node, value = queue.popleft()
            try:
                queue += self._visit(node, value)
            except Exception:  # a value may be anything, and another thread may change it
                log_swallowed()
        return found

    def _note(self, parent: Node | None, key: str | None, value: Any) -> Node | None:
        if len(self._nodes) >= _MOST_OBJECTS:
            return None
        self._seen[id(value)] = value
        self._nodes.append(node := Node(parent, key))
        if parent:
            parent.children.append(node)
        return node

    def _visit(self, node: Node, value: Any) -> list[tuple[Node, Any]]:
        _rename(node, value)
        node.size_bytes = self._sizer.bytes_of(value)
        if is_a(value, torch.Tensor):
            node.unsized = sizes.is_unsized_tensor(value)
            if sizes.graph_of(value) is not None:
                self._graphs[node.place].append((node, value))
        else:
            node.unsized = sizes.is_unsized(type(value))
            node.object_bytes = 0 if is_a(value, numpy.ndarray) else node.size_bytes
        found, scalar_bytes = [], 0
        for key, each in () if _is_scalar(type(value)) else _held_by(node, value):
            if not self._bounds.allows():
                break
            if _is_scalar(type(each)):
                scalar_bytes += self._sizer.scalar_bytes(each)
            elif id(each) not in self._seen and (child := self._note(node, key, each)):
                found.append((child, each))
        node.size_bytes += scalar_bytes * (1 + node.left_out)
        node.object_bytes += scalar_bytes * (1 + node.left_out)
        return found

    def _follow_graphs(self, tensors: list[tuple[Node, Any]]) -> None:
        """A few stand for all, but for the first, which is charged with whatever they share."""
        followed = []
        for node, tensor in tensors[:_GRAPHS_OF_A_PLACE]:
            try:
                size_bytes, count, is_whole = self._sizer.of_graph(tensor, self._bounds)
            except Exception:  # torch refuses to show some
                log_swallowed()
                size_bytes, count, is_whole = 0, 1, True
            node.has_long_graph = not is_whole
            followed.append((size_bytes, count))
        others = followed[1:] or followed
        usual = [sum(each) / len(others) for each in zip(*others, strict=True)]
        for index, (node, _) in enumerate(tensors):
            saved_bytes, node.graph_nodes = followed[index] if index < len(followed) else usual
            node.size_bytes += saved_bytes
            node.unsized += node.graph_nodes


def _rename(node: Node, value: Any) -> None:
    """From the last variable on, or from the script's own class where none leads right there."""
    kind = type(value)
    if not node.name:
        return
    if kind is Variable:
        node.name, node.file = node.name[-1:], _file_of(value.namespace)
    elif kind is types.FunctionType and is_users(value.__globals__.get("__name__")):
        node.name, node.file = (f" {value.__name__}",), _file_of(value.__globals__)
    elif not issubclass(kind, _CODE) and is_users(kind.__module__):
        is_direct = len(node.name) == 1 and not node.name[0].endswith((":self", ":dataset"))
        if not is_direct:
            module = sys.modules.get(kind.__module__)
            node.name = (f" {kind.__name__}",)
            node.file = _file_of(vars(module)) if module else node.file


def _add_up(node: Node) -> None:
    items = [each for each in node.children if each.key is None][1:] if node.left_out else []
    # The first item is charged with whatever they share, so the others stand for the rest.
    more = node.left_out * (len(items) + 1) / len(items) if items else 0
    for amount in ("size_bytes", "object_bytes", "unsized", "graph_nodes"):
        seen = sum(getattr(each, amount) for each in node.children)
        unseen = more * sum(getattr(each, amount) for each in items)
        setattr(node, amount, getattr(node, amount) + seen + unseen)
    node.has_long_graph |= any(each.has_long_graph for each in node.children)
