"""A census as a graph that stands alone, for a process that has built other objects than ours.

A hand-written loop has no moment at which training begins, and makes objects anew in each epoch or
fold. So each object gets an entry that says how to recognise it, what to set in it, and how to make
it if it is missing. `merge.py` reads them. docs/architecture.md has the format.
"""

import collections
import functools
import io
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from safelaunch.agent.data import passes
from safelaunch.agent.graph import iterators
from safelaunch.agent.graph.census import GraphCensus
from safelaunch.agent.graph.entries import (
    ROOT,
    Entry,
    label_of,
    name_of,
    summary_of,
)
from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.census import Census, Identity, Node, is_by_value
from safelaunch.agent.state.changes import CONTENT, ITEMS, Loss
from safelaunch.agent.state.encoding import Encoder, Origin, TooLargeError, UnrebuildableError
from safelaunch.agent.state.kinds import Kind, is_a, kind_of
from safelaunch.protocol.debug import log_swallowed, suppress

_SMALL_BYTES = 64 << 10  # such a tensor is saved even if it stays as it is
_CACHE_BYTES = 16 << 20  # and such a one of a layer's, which its first forward pass may have made
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Graph(Encoder):
    """`assigned` are the names that the loop's code assigns: it may have, before the baseline."""

    def __init__(
        self, baseline: Census, now: GraphCensus, assigned: Collection[str], modules: list[str]
    ) -> None:
        super().__init__(now, now)
        self.entries: dict[int, Entry] = {}
        self.paths_by_blob: dict[str, str] = {}  # of tensors, which other ranks may have too
        self.generators: list[Any] = []  # whose loops a resume must be able to set
        self._before, self._census, self._assigned = baseline, now, assigned
        self._numbering = {identity: number for number, identity in enumerate(now.nodes, 1)}
        self._sizes_bytes: collections.Counter[Node] = collections.Counter()
        self._old = self._reach(lambda holder, key: True)
        self._settled = self._reach(
            lambda holder, key: (
                name_of(holder, key) not in assigned and not is_a(holder, torch.optim.Optimizer)
            )
        )
        origin = Origin(modules=("__main__", *modules))
        roots = {key: value for group in now.scope.roots for key, value in group.items()}
        self.entries[ROOT] = root = Entry("roots", is_old=True)
        self._add_slots(root, None, roots, now.root_marks, baseline.root_marks, origin)
        places: dict[Node | None, tuple[Any, Origin, bool]] = {None: (None, origin, True)}
        for identity, node in now.nodes.items():
            holder, outer, is_checked = places[node.parent]
            is_checked &= bool(node.parent) or node.key in now.scope.roots[0]
            value, inner = now.objects[identity], self._inside(outer, holder, node.key)
            places[node] = value, inner, is_checked
            entry = self.entries[self._numbering[identity]] = self._entry(identity, node, inner)
            entry.is_checked = is_checked

    @staticmethod
    def _inside(origin: Origin, holder: Any, key: str) -> Origin:
        if holder is None:
            return Origin(name_of(None, key), origin.modules)
        return origin.inside(holder, key)

    def _reach(self, follows: Callable[[Any, str], bool]) -> set[Identity]:
        """What lies where it lay at the baseline."""
        now, before = self._census, self._before
        found: set[Identity] = set()
        waiting = [(None, now.root_marks, before.root_marks)]
        while waiting:
            holder, marks, old_marks = waiting.pop()
            for key, mark in marks.items():
                is_known = mark in now.nodes and mark in before.nodes and mark not in found
                if is_known and old_marks.get(key) == mark and follows(holder, key):
                    found.add(mark)
                    inner = now.nodes[mark].marks, before.nodes[mark].marks
                    waiting.append((now.objects[mark], *inner))
        return found

    def _reference(self, identity: Identity) -> list[Any] | None:
        return ["at", self._numbering[identity]] if identity in self._numbering else None

    @functools.cached_property
    def _by_storage(self) -> dict[tuple[int, Any], Identity]:
        """The tensors that a resume fills or finds, and that others may be views of."""
        found: dict[tuple[int, Any], Identity] = {}
        for identity, each in self._census.objects.items():
            is_weight = type(each) is torch.nn.Parameter and id(each) not in self._census.held
            is_base = is_weight or (type(each) is torch.Tensor and identity in self._settled)
            if is_base and contents.has_bytes(each) and each.numel():
                storage = each.untyped_storage()
                key = storage.data_ptr(), each.dtype
                if each.nbytes == storage.nbytes() and (is_weight or key not in found):
                    found[key] = identity
        return found

    def _entry(self, identity: Identity, node: Node, origin: Origin) -> Entry:
        value, kind = self._census.objects[identity], kind_of(node.kind)
        is_old = identity in self._old
        entry = Entry(label_of(value), is_old=is_old, is_whole=identity not in self._settled)
        earlier = self._before.nodes[identity] if is_old else None
        held = self._census.slots.get(id(value), {}) if node.marks else {}  # or its search failed
        if earlier and earlier.content != node.content:
            entry.moved.append(CONTENT)
        self._add_slots(entry, value, held, node.marks, earlier.marks if earlier else {}, origin)

        def add_rest() -> None:
            if id(value) in self._census.held:
                entry.is_trained = value.requires_grad
            elif kinds.is_quiet(value):
                self._add_quiet(entry, value)
            elif is_a(value, _NAMED):
                with suppress(UnrebuildableError):
                    entry.recipe = {"name": self._named(value)}
            elif is_by_value(value):
                entry.in_place = False
            elif kind is Kind.CONTENT:
                self._add_content(entry, identity, node)
            elif kind is Kind.CONTAINER:
                self._add_container(entry, value, node, origin)
            elif kind is Kind.OBJECT:
                self._add_object(entry, value)
            elif iterators.is_iterator(value):
                self._add_iterator(entry, value, held)
            elif slots.STATE_DICT not in held and (entry.moved or not is_old):
                entry.loss, entry.summary = Loss.MOVED, summary_of(value)

        try:
            _, size_bytes = self.measured(add_rest)
        except (UnrebuildableError, RecursionError, OSError) as error:
            log_swallowed()
            entry.loss = Loss.TOO_LARGE if isinstance(error, TooLargeError) else Loss.MOVED
            entry.in_place, entry.recipe, entry.summary = True, {}, summary_of(value)
        else:
            self._sizes_bytes[node] += size_bytes
        return entry

    def _add_slots(
        self,
        entry: Entry,
        holder: Any,
        held: Mapping[str, Any],
        marks: Mapping[str, Any],
        old_marks: Mapping[str, Any],
        origin: Origin,
    ) -> None:
        for key, value in held.items():
            if number := self._numbering.get(marks[key]):
                entry.edges[key] = number
            if entry.is_old and old_marks.get(key, slots.ABSENT) != marks[key]:
                entry.moved.append(key)
            elif not entry.is_whole and name_of(holder, key) in self._assigned:
                entry.assigned.append(key)
            if key[:1] != "[" and (not number or is_by_value(value)):
                encode = functools.partial(self.value, value, self._inside(origin, holder, key))
                try:
                    entry.values[key] = self.measured(encode)[0]
                except (UnrebuildableError, RecursionError):
                    log_swallowed()
                    entry.lost[key] = Loss.UNREBUILDABLE
        if holder is not None:
            entry.deleted = [key for key in old_marks if key not in marks]

    def _add_quiet(self, entry: Entry, value: Any) -> None:
        """A file that is being read is data, and has a position."""
        entry.is_quiet = True
        if is_a(value, io.IOBase) and not value.closed and not value.writable():
            if value.seekable():
                entry.recipe = {"seek": value.tell()}  # raises while lines are being read
        elif kinds.is_from(type(value), ("logging.Logger",)):
            entry.recipe = {"name": ["logger", value.name]}
        elif iterators.is_iterator(value) and not is_a(value, io.IOBase):
            entry.loss = Loss.MOVED

    def _add_content(self, entry: Entry, identity: Identity, node: Node) -> None:
        value = self._census.objects[identity]
        is_weight = is_a(value, torch.nn.Parameter)
        entry.is_trained = is_a(value, torch.Tensor) and value.is_leaf and value.requires_grad
        is_changed = CONTENT in entry.moved or not entry.is_old
        if not contents.has_bytes(value):
            if is_changed or entry.is_trained:
                raise UnrebuildableError
            return
        is_generator = is_a(value, kinds.GENERATORS)
        is_in_use = is_weight or is_generator or entry.is_trained
        entry.in_place = is_in_use or (entry.is_old and (is_changed or not entry.is_whole))
        entry.recipe = {"class": self.value(type(value), Origin())}
        entry.layout = layout = contents.layout_of(value)
        if type(value) is torch.Tensor and value.numel() and not entry.is_trained:
            base = self._by_storage.get((value.untyped_storage().data_ptr(), value.dtype))
            if base not in (None, identity):
                entry.recipe |= self._tensor(value)
                return
        is_wanted = is_changed or is_generator or entry.is_trained
        is_wanted |= entry.is_whole and not is_weight
        is_a_buffer = bool(node.parent and node.parent.key == "._buffers")
        is_a_layers = is_a_buffer or bool(node.parent and issubclass(node.parent.kind, Module))
        may_be_a_cache = is_a_layers and is_a(value, torch.Tensor) and value.is_floating_point()
        if is_wanted or layout["bytes"] <= (_CACHE_BYTES if may_be_a_cache else _SMALL_BYTES):
            entry.layout = self.content(value)
            self.paths_by_blob[entry.layout["blob"]] = "".join(node.path)
        if is_wanted or (is_a_buffer and "blob" in entry.layout):
            entry.assigned.append(CONTENT)
        else:
            entry.summary = summary_of(value)

    def _add_container(self, entry: Entry, value: Any, node: Node, origin: Origin) -> None:
        if node.key.endswith("_hooks") and is_a(value, dict):  # their numbers differ each time
            entry.recipe = {"hooks": len(entry.edges)}
            entry.edges = {f"[{index}]": x for index, x in enumerate(entry.edges.values())}
            return
        is_fixed = is_a(value, (tuple, frozenset))
        entry.in_place = entry.is_old and not (is_fixed and CONTENT in entry.moved)
        if node.content is not None:  # a large one, whose items have no entries
            if CONTENT not in entry.moved and not entry.is_whole:
                return
            entry.assigned.append(ITEMS)
        entry.recipe = {"class": self.value(type(value), origin)}
        if is_a(value, collections.deque):
            entry.recipe["most_items"] = value.maxlen
        entry.items = self.items(value, origin)

    def _add_object(self, entry: Entry, value: Any) -> None:
        kind = type(value)
        entry.is_trained = is_a(value, torch.optim.Optimizer)
        if kind is kinds.Variable and "__name__" in value.namespace:
            entry.recipe = {"name": ["variable", value.namespace["__name__"], value.name]}
        is_native = kind in (kinds.Variable, types.CellType, *kinds.DESCRIPTORS)
        if not (is_native or kinds.is_an_engines(kind) or slots.STATE_DICT in entry.values):
            with suppress(UnrebuildableError):
                entry.recipe = {"class": self.value(kind, Origin())}

    def _add_iterator(self, entry: Entry, value: Any, held: Mapping[str, Any]) -> None:
        entry.in_place = False
        if iterators.LOADER in held:
            place = self.value(vars(passes.place_of(value)), Origin(modules=()))
            entry.recipe = {"pass": place}
        elif iterators.MAKER in held:
            entry.recipe = {"built_in": True}
        elif iterators.is_suspended(value):
            entry.in_place, entry.is_whole = True, True
            function, line = iterators.function_of(value), iterators.line_of(value)
            entry.recipe = {"generator": function, "line": line}
            if iterators.frame_of(value).iterators():
                self.generators.append(line)
        elif type(value) is types.GeneratorType and not value.gi_frame:
            entry.recipe = {"ended": True}
        else:
            entry.in_place, entry.loss = True, Loss.MOVED

    def leave_out_growth(self, lengths: Mapping[tuple[str, ...], int], most_bytes: int) -> None:
        """The largest first, of what is longer than it was, until the rest take `most_bytes`."""
        now, sizes_bytes = self._census, self._sizes_bytes
        for node in reversed(now.nodes.values()):
            if node.parent:
                sizes_bytes[node.parent] += sizes_bytes[node]
        lengths_now = now.lengths()
        growing = [
            (sizes_bytes[node], self._numbering[identity])
            for identity, node in now.nodes.items()
            if lengths_now.get(path := tuple(node.path), 0) > lengths.get(path, 1 << 62)
            and not (node.parent and issubclass(node.parent.kind, torch.optim.Optimizer))
        ]
        excess_bytes = sum(size_bytes for size_bytes, _ in growing) - most_bytes
        for size_bytes, number in sorted(growing, reverse=True):
            if excess_bytes > 0:
                self.entries[number] = Entry(self.entries[number].label, loss=Loss.GROWTH)
                excess_bytes -= size_bytes

    def stored(self) -> dict[str, dict[str, Any]]:
        """The entries that can still be reached, without their defaults."""
        defaults, found = vars(Entry("")), dict[str, dict[str, Any]]()
        waiting: list[Any] = [["at", ROOT]]
        seen_objects: set[str] = set()
        while waiting:
            item = waiting.pop()
            if type(item) is dict:
                waiting += item.values()
            elif type(item) is list and item[:1] == ["at"] and type(item[-1]) is int:
                if str(item[1]) not in found and item[1] in self.entries:
                    entry = self.entries[item[1]]
                    fields = {x: y for x, y in vars(entry).items() if y != defaults[x]}
                    found[str(item[1])] = fields
                    waiting += [*(["at", x] for x in entry.edges.values()), fields]
            elif type(item) is list:
                waiting += (each for each in item if type(each) in (list, dict))
                is_new = item[:1] == ["new"] and type(item[-1]) is str
                if is_new and item[-1] in self.table.objects and item[-1] not in seen_objects:
                    seen_objects.add(item[-1])
                    waiting.append(self.table.objects[item[-1]])
        return found
