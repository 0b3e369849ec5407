"""Finds this process's object for each entry of a saved graph, by walking both from their roots."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from safelaunch.agent.graph import iterators
from safelaunch.agent.graph.census import GraphCensus
from safelaunch.agent.graph.entries import (
    ROOT,
    Entry,
    label_of,
)
from safelaunch.agent.state import contents, slots
from safelaunch.agent.state.census import LISTS_OF_WEIGHTS, MOST_OBJECTS, is_by_value
from safelaunch.agent.state.kinds import Kind, is_a, kind_of


class MisfitError(Exception):
    """The resumed script is not the one that was saved. The text says how, to the user."""


class Matching:
    def __init__(
        self,
        entries: Mapping[int, Entry],
        roots: Mapping[str, Any],
        viewer: GraphCensus,
        is_early: bool,
    ) -> None:
        self.live: dict[int, Any] = {}
        self.slots: dict[int, Mapping[str, Any]] = {ROOT: roots}
        self.generators: collections.deque[int] = collections.deque()  # yet to be looked inside
        self._entries, self._viewer, self._is_early = entries, viewer, is_early
        self._claimed: set[int] = set()
        # A pointer that training has moved may lead to another object here, so those come last.
        self._still: collections.deque[tuple[int, str]] = collections.deque()
        self._moved: collections.deque[tuple[int, str]] = collections.deque()
        self._paths: dict[int, list[str]] = {ROOT: []}
        numbers = [ROOT]
        for number in numbers:
            for key, child in entries[number].edges.items():
                if child not in self._paths:
                    self._paths[child] = [*self._paths[number], key]
                    numbers.append(child)
        self._queue_edges(ROOT)

    def path(self, number: int) -> list[str]:
        return self._paths.get(number) or [" an object"]

    def name(self, number: int, key: str = "") -> str:
        return slots.shown([key] if number == ROOT else [*self.path(number), key])

    def _queue_edges(self, number: int) -> None:
        entry = self._entries[number]
        for key in entry.edges:
            is_still = not (entry.is_whole or key in entry.moved or key in entry.assigned)
            (self._still if is_still else self._moved).append((number, key))

    def claim(self, number: int, value: Any) -> None:
        self.live[number] = value
        self._claimed.add(id(value))
        if "generator" in self._entries[number].recipe:
            self.generators.append(number)
        else:
            self.look_inside(number)

    def look_inside(self, number: int) -> None:
        entry, value = self._entries[number], self.live[number]
        is_container = kind_of(type(value)) is Kind.CONTAINER
        length = slots.base_of(type(value)).__len__(value) if is_container else 0
        has_items = bool(entry.edges) or "hooks" in entry.recipe
        found = self._viewer.view(value, has_items and length <= MOST_OBJECTS)
        if "hooks" in entry.recipe:
            found = {f"[{index}]": each for index, each in enumerate(found.values())}
        is_as_set_up = entry.is_old and not (entry.moved or entry.deleted or self._is_early)
        if is_as_set_up and self.path(number)[-1] in LISTS_OF_WEIGHTS:
            saved = {*entry.edges, *(key for key, each in found.items() if each is None)}
            if entry.edges and (more := [key for key in found if key not in saved]):
                raise MisfitError(f"the checkpoint has no `{self.name(number, more[0])}`")
        self.slots[number] = found
        self._queue_edges(number)

    def _fits(self, number: int, value: Any) -> bool:
        entry = self._entries[number]
        if label_of(value) != entry.label or (id(value) in self._claimed and entry.in_place):
            return False
        if not entry.in_place:
            return is_by_value(value) or iterators.is_iterator(value) or bool(entry.edges)
        if not (entry.layout and is_a(value, (torch.Tensor, numpy.ndarray))):
            return True
        here = contents.layout_of(value) if contents.has_bytes(value) else {}
        was, now = (f"{x.get('dtype')} {x.get('shape')}" for x in (entry.layout, here))
        if was != now and entry.is_trained and entry.is_old and not self._is_early:
            raise MisfitError(f"`{self.name(number)}` was {was} and is now {now}")
        return was == now

    def run(self, find_named: Callable[[Entry], Any] | None = None) -> None:
        """`find_named` gives a class or a function by its name, or `ABSENT`."""
        for number, entry in self._entries.items() if find_named else ():
            if find_named and (value := find_named(entry)) is not slots.ABSENT:
                self.claim(number, value)
        while self._still or self._moved:
            number, key = (self._still or self._moved).popleft()
            child, value = self._entries[number].edges[key], self.slots[number].get(key)
            if child not in self.live and value is not None and self._fits(child, value):
                self.claim(child, value)
