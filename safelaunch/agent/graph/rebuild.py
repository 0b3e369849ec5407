"""Gives the object for each entry of a saved graph: this process's own, or one made anew."""

import collections
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch

from safelaunch.agent.data import passes
from safelaunch.agent.graph import iterators
from safelaunch.agent.graph.census import GraphCensus
from safelaunch.agent.graph.entries import Entry, wraps_own_methods
from safelaunch.agent.graph.matching import Matching, MisfitError
from safelaunch.agent.state import contents, slots
from safelaunch.agent.state.encoding import Decoder, UnrebuildableError, bare
from safelaunch.agent.state.kinds import is_a
from safelaunch.agent.state.slots import ABSENT
from safelaunch.protocol.debug import suppress


@dataclass
class SavedGraph:
    entries: dict[int, Entry]
    objects: dict[str, dict[str, Any]]
    open_blob: Callable[[str], IO[bytes]]


@dataclass
class Target:
    """The resumed process's side."""

    roots: Mapping[str, Any]
    set_root: Callable[[str, Any], None]
    has_frame_for: Callable[[str], bool]  # whether that root is a variable of a call under way
    viewer: GraphCensus
    written: Collection[str]  # the real paths of the training's files, and of their folders
    settings_changed: bool = False
    offsets: Collection[str] = ()  # names that the loop adds to its own counters


class TooEarlyError(LookupError):
    """An iterator is made only once all else has been set: its data may have changed."""


class Rebuilder(Decoder):
    def __init__(self, saved: SavedGraph, target: Target, is_early: bool = False) -> None:
        """Raises MisfitError. `is_early`: the script has yet to make objects."""
        super().__init__(saved.objects, saved.open_blob)
        self._entries, self._target = saved.entries, target
        self._match = Matching(saved.entries, target.roots, target.viewer, is_early)
        self._match.run(self._find_named)
        self._makes_iterators, self._has_position = False, True

    def _find_named(self, entry: Entry) -> Any:
        with suppress(LookupError, AttributeError):
            return self.value(entry.recipe["name"]) if "name" in entry.recipe else ABSENT
        return ABSENT

    def loaders(self) -> list[tuple[Any, passes.Place]]:
        """Those of this process's own that a pass is under way on."""
        return [
            (self._match.live[number], self._place_in(entry))
            for entry in self._entries.values()
            if (number := entry.edges.get(iterators.LOADER)) in self._match.live
            and self._entries[number].is_old
            and "pass" in entry.recipe
        ]

    def _place_in(self, entry: Entry) -> passes.Place:
        return passes.Place(**self.value(entry.recipe["pass"]))

    def _encoded(self, entry: Entry, key: str) -> Any:
        return entry.values[key] if key in entry.values else ["at", entry.edges[key]]

    def _slot(self, entry: Entry, key: str) -> Any:
        return self.value(self._encoded(entry, key))

    def _is_missing_quiet(self, encoded: Any) -> bool:
        is_entry = type(encoded) is list and encoded[:1] == ["at"]
        return (
            is_entry and self._entries[encoded[1]].is_quiet and encoded[1] not in self._match.live
        )

    def items(self, encoded: Any, kind: type, current: Any = None) -> list[Any]:
        if type(encoded) is list and not issubclass(kind, (dict, tuple)):
            encoded = [each for each in encoded if not self._is_missing_quiet(each)]
        return super().items(encoded, kind, current)

    def _variable(self, module_name: str, name: str) -> Any:
        """It is a place even while the module has no such name."""
        return slots.variables(vars(sys.modules[module_name]), [name])[f" {name}"]

    def _at(self, number: int) -> Any:
        entry = self._entries[number]
        if entry.in_place and number in self._match.live:
            return self._match.live[number]
        if (name := f"@{number}") not in self._made:
            is_iterator = not entry.recipe.keys().isdisjoint(("pass", "built_in", "ended"))
            self._made[name] = self._iterator(number) if is_iterator else self._object(number)
        return self._made[name]

    def _object(self, number: int) -> Any:
        entry = self._entries[number]
        if entry.recipe.get("hooks") == 0:
            return collections.OrderedDict()
        if "class" not in entry.recipe:
            raise LookupError(f"we make no {entry.label}, as at {self._match.name(number)}")
        kind = self.value(entry.recipe["class"])
        if issubclass(kind, (tuple, frozenset)):
            return slots.base_of(kind).__new__(kind, self.items(entry.items, kind))
        if "view" in entry.recipe:
            value = self.view(*entry.recipe["view"])
        elif entry.layout:
            self.fill(value := contents.empty(kind, entry.layout), entry.layout)
        else:
            value = bare(kind)
        self._made[f"@{number}"] = value
        if is_a(value, torch.nn.Module):  # its empty tables of hooks are no slots
            torch.nn.Module.__init__(value)
        elif is_a(value, torch.utils.data.DataLoader):
            vars(value)["_iterator"] = None
        elif "most_items" in entry.recipe:
            collections.deque.__init__(value, (), entry.recipe["most_items"])
        for key in (*entry.edges, *entry.values, *entry.lost):
            if key[:1] == "." and slots.can_set(value, key):
                slots.set_slot(value, key, self._slot(entry, key), {})
        if entry.items is not None:
            slots.set_items(value, self.items(entry.items, kind))
        if wraps_own_methods(kind):
            value.__setstate__({})
        return value

    def _iterator(self, number: int) -> Any:
        entry, live = self._entries[number], self._match.live.get(number)
        if "ended" in entry.recipe:
            return iter(())
        if not self._makes_iterators:
            raise TooEarlyError
        if "pass" in entry.recipe:
            passes.end(live)
            return self._pass(self._slot(entry, iterators.LOADER), self._place_in(entry))
        maker, arguments, state = (
            self._slot(entry, key)
            for key in (iterators.MAKER, iterators.ARGUMENTS, iterators.STATE)
        )
        own = self._match.slots.get(number, {}).get(iterators.ARGUMENTS, ())
        is_of_ranges = [type(each) for each in (*arguments, *own)] == [range, range]
        if is_of_ranges and self._target.settings_changed:  # the user may have asked for more
            arguments = (range(arguments[0].start, own[0].stop, arguments[0].step),)
        return iterators.built_in(maker, arguments, state)

    def _pass(self, loader: Any, place: passes.Place) -> Any:
        if differences := passes.differences(loader, place):
            raise MisfitError(differences[0])
        iterator, has_arrived = passes.wind_on(loader, place)
        self._has_position &= has_arrived
        return iterator

    def _is_the_saved_one(self, number: int) -> bool:
        entry, generator = self._entries[number], self._match.live[number]
        own = self._target.viewer.view(generator).get(".self")
        is_of_another = self._match.live.get(entry.edges.get(".self", -1), own) is not own
        is_too_far = entry.recipe["line"] is None and iterators.has_begun(generator)
        return iterators.is_suspended(generator) and not (is_of_another or is_too_far)

    def _make_generator(self, number: int) -> Any:
        entry = self._entries[number]

        def value_of(key: str) -> Any:
            """It only has to get to its `yield`, and then its variables are set."""
            edge = entry.edges.get(key, -1)
            is_iterator = edge in self._entries and "class" not in self._entries[edge].recipe
            return (
                self._match.live[edge]
                if is_iterator and edge in self._match.live
                else (self._slot(entry, key))
            )

        with suppress(UnrebuildableError):
            make = functools.partial(iterators.make_generator, entry.recipe["generator"], value_of)
            return self.attempt(make)
        return None

    def _run_generators(self) -> None:
        """Each goes to the `yield` at which it was saved, and may begin others on its way."""
        match = self._match
        unmade = [number for number, x in self._entries.items() if "generator" in x.recipe]
        unmade.sort(reverse=True)
        while match.generators or unmade:
            if not match.generators:
                number = unmade.pop()
                if number not in match.live and (generator := self._make_generator(number)):
                    match.claim(number, generator)
                continue
            number = match.generators.popleft()
            if not self._is_the_saved_one(number):
                match.live[number] = self._make_generator(number) or match.live[number]
            line = self._entries[number].recipe["line"]
            if not iterators.run_to(match.live[number], line and tuple(line)):
                raise MisfitError(f"`{match.name(number)}` does not get to where it was saved")
            match.look_inside(number)
            match.run()
