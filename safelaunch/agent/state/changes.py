"""What training has changed: the difference between a census and the one from its start."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.state import contents, slots, volatile
from safelaunch.agent.state.census import Census, Identity, Node, Scope, is_by_value, scalar_in
from safelaunch.agent.state.encoding import (
    QUIET,
    Encoder,
    Origin,
    Table,
    TooLargeError,
    UnrebuildableError,
)
from safelaunch.agent.state.kinds import Kind, is_a, kind_of
from safelaunch.protocol.debug import log_swallowed

CONTENT, ITEMS = "<content>", "<items>"  # in the place of a slot's key
_SUMMARY_BUDGET = 4096
_LEAST_LARGE_ELEMENTS = 1 << 18


class Loss:
    """Why a change is not in the file. These are stored."""

    UNREBUILDABLE = "unrebuildable"  # a hook, a function, an object with native parts
    MOVED = "moved"  # an iterator
    TOO_LARGE = "too_large"
    NO_ROOM = "no_room"
    GROWTH = "growth"


@dataclass
class Change:
    """Stored with these names."""

    path: list[str]  # of the holder
    class_name: str
    key: str
    owner: int  # how many keys of the path lead to the object whose state this is
    value: Any = None
    is_deleted: bool = False
    size_bytes: int = 0
    loss: str | None = None
    summary: int | None = None  # of a lost value: the next attempt may have come by the same
    guards: list[str] = field(default_factory=list)
    is_from_start_up: bool = False
    is_growing: bool = False

    @property
    def place(self) -> tuple[str, ...]:
        return *self.path, self.key

    @property
    def name(self) -> str:
        return slots.shown([*self.path, *[self.key] * (self.key not in (CONTENT, ITEMS))])


@dataclass
class Baseline:
    """A census, and its places that are saved even if they stay as they are.

    What start-up code works out from the weights or the step comes out differently on a resume.
    """

    census: Census
    always: dict[Identity, set[str]] = field(default_factory=dict)
    only_checked: set[Identity] = field(default_factory=set)  # while they stay as they are

    @classmethod
    def take(cls, scope: Scope, before_start_up: Census | None = None) -> "Baseline":
        census = Census(scope, before_start_up)
        always = _from_start_up(before_start_up, census) if before_start_up else {}
        # A sample could miss the rows of a weight that training changes.
        trained = (
            x for name, x in scope.weights.items() if x.requires_grad and name not in scope.held
        )
        for value in (*trained, *scope.always):
            always.setdefault(census.mark(value), set()).add(CONTENT)
        loaded = (
            _loaded_at_start_up(census, always.keys() - before_start_up.nodes.keys())
            if before_start_up
            else set()
        )
        return cls(census.let_go(), always, loaded)


def _loaded_at_start_up(census: Census, new: set[Identity]) -> set[Identity]:
    """Large tensors that are no copy of a weight, as a teacher's are: a resume loads them again."""
    tensors = {x: y for x, y in census.objects.items() if x in new and is_a(y, torch.Tensor)}
    large = {each: x for each, x in tensors.items() if x.numel() > _LEAST_LARGE_ELEMENTS}
    weights = census.scope.weights.values() if large else ()
    of_weights = {summary_of(census, each) for each in weights if each.requires_grad}
    return {each for each, x in large.items() if summary_of(census, x) not in of_weights}


def _from_start_up(before: Census, after: Census) -> dict[Identity, set[str]]:
    found = {}
    for identity, node in after.nodes.items():
        if earlier := before.nodes.get(identity):
            found[identity] = set(_differing(earlier, node))
            continue
        # That a new object is there again is checked at its first holder, and by its own changes.
        homes = {x.key for x in map(after.nodes.get, node.marks.values()) if x and x.parent is node}
        is_whole = kind_of(node.kind) in (Kind.CONTENT, Kind.CONTAINER)
        found[identity] = {*node.marks, *[CONTENT] * is_whole} - homes
    return {identity: keys for identity, keys in found.items() if keys}


def _items_in(node: Node) -> list[str]:
    return [key for key in node.marks if key.startswith("[")]


def _differing(old: Node, new: Node) -> Iterator[str]:
    if old.content != new.content:
        yield CONTENT
    is_container = kind_of(new.kind) is Kind.CONTAINER
    if is_container and _items_in(old) != _items_in(new):
        yield ITEMS
    if old.marks != new.marks:
        keys = {**old.marks, **new.marks}
        yield from (key for key in keys if old.marks.get(key) != new.marks.get(key))


class Differences:
    """Holds on to the changed values, so it is for one save only."""

    def __init__(self, baseline: Baseline, scope: Scope) -> None:
        self.now = Census(scope, baseline.census)
        self.encoder = Encoder(baseline.census, self.now)
        self.changes: list[Change] = []
        self.old_marks: dict[tuple[str, ...], Any] = {}
        self._objects_by_node: dict[int, Any] = {}
        self._only_checked = baseline.only_checked
        for identity, new in self.now.nodes.items():
            if (old := baseline.census.nodes.get(identity)) is None:
                continue
            is_same = old.marks is new.marks and old.content == new.content
            if is_same and identity not in baseline.always:
                continue
            differing = list(_differing(old, new))
            always = sorted(baseline.always.get(identity, set()).difference(differing))
            if (differing or always) and not is_by_value(holder := self.now.objects[identity]):
                self._add(holder, old, new, differing, always)

    @property
    def table(self) -> Table:
        return self.encoder.table

    def _origin(self, node: Node) -> Origin:
        """Of the values in this node."""
        if not self._objects_by_node:
            now = self.now
            self._objects_by_node = {id(now.nodes[x]): now.objects[x] for x in now.nodes}
        chain = [node]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        origin = Origin()
        for each in reversed(chain):
            origin = origin.inside(self._objects_by_node.get(id(each.parent)), each.key)
        return origin

    def _add(self, holder: Any, old: Node, new: Node, keys: list[str], always: list[str]) -> None:
        owner = old
        while owner.parent and kind_of(owner.kind) is not Kind.OBJECT:
            owner = owner.parent
        make = functools.partial(Change, old.path, old.kind.__qualname__, owner=len(owner.path))
        origin, encoder = self._origin(new), self.encoder
        is_from_start_up, keys = not keys, keys + always
        if slots.STATE_DICT in (*keys, *new.marks):  # it stands for all of the attributes
            keys = [key for key in keys if key in new.marks]
        is_container = kind_of(new.kind) is Kind.CONTAINER
        if is_a(holder, (tuple, frozenset)):
            keys = [CONTENT]
        elif is_container and any(key in (CONTENT, ITEMS) or key.endswith("].key") for key in keys):
            unchanged = {key for key, mark in new.marks.items() if scalar_in(mark)}.difference(keys)
            change = make(ITEMS, is_from_start_up=is_from_start_up)
            self._encode(change, holder, lambda: encoder.items(holder, origin, unchanged))
            keys = [key for key in keys if key.startswith(".")]
        held = self.now.slots_of(holder, new.content is None) if set(keys) - {CONTENT} else {}
        for key in keys:
            change = make(key, is_from_start_up=key in always)
            self.old_marks[change.place] = old.marks.get(key)
            if key == CONTENT:
                self._add_content(change, holder, new)
            elif key not in held:
                change.is_deleted = True
                self.changes.append(change)
            else:
                inner = origin.inside(holder, key)
                self._encode(change, held[key], functools.partial(encoder.value, held[key], inner))
                if is_passing(change.value):
                    change.guards = volatile.guards_of(inner.name, inner.modules)

    def _add_content(self, change: Change, holder: Any, node: Node) -> None:
        has_bytes = kind_of(node.kind) is Kind.CONTENT and contents.has_bytes(holder)
        is_loaded = change.is_from_start_up and self.now.mark(holder) in self._only_checked
        if has_bytes and not is_loaded and node.content not in ("held", "read-only"):
            self._encode(change, holder, lambda: self.encoder.content(holder))
        elif node.content != "held":
            change.loss, change.summary = Loss.MOVED, summary_of(self.now, holder)
            self.changes.append(change)

    def _encode(self, change: Change, value: Any, encode: Callable[[], Any]) -> None:
        try:
            change.value, change.size_bytes = self.encoder.measured(encode)
        except (UnrebuildableError, RecursionError) as error:
            log_swallowed()
            is_iterator = hasattr(type(value), "__next__")
            change.loss = Loss.MOVED if is_iterator else Loss.UNREBUILDABLE
            if isinstance(error, TooLargeError):
                change.loss = Loss.TOO_LARGE
            elif not is_a(value, torch.Tensor):
                change.summary = summary_of(self.now, value)
        self.changes.append(change)


def summary_of(census: Census, value: Any) -> int:
    return census.summariser.of(value, _SUMMARY_BUDGET)


def is_passing(encoded: Any) -> bool:
    """Whether the value belongs to the process that saved it."""
    return type(encoded) is list and encoded[:1] in (QUIET, ["clock"], ["passing"])


def leave_out(changes: list[Change], most_bytes: int, loss: str) -> None:
    """The largest first, until the rest take at most `most_bytes`."""
    kept = [change for change in changes if not change.loss]
    excess_bytes = sum(change.size_bytes for change in kept) - most_bytes
    for change in sorted(kept, key=lambda each: (each.is_growing, each.size_bytes), reverse=True):
        if excess_bytes > 0 and change.size_bytes:
            change.value, change.loss = None, loss
            excess_bytes -= change.size_bytes


def leave_out_growth(changes: list[Change], most_bytes: int | None) -> None:
    if most_bytes is not None:
        leave_out([each for each in changes if each.is_growing], most_bytes, Loss.GROWTH)
