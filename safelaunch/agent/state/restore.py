"""Puts saved changes back, without doing harm of its own.

All values are rebuilt before any is set, since one that is lost decides about others: a flag that
says "done" must not come back without what was done.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.census import Finder, Scope, scalar_in
from safelaunch.agent.state.changes import (
    CONTENT,
    ITEMS,
    Baseline,
    Change,
    Differences,
    Loss,
    is_passing,
    summary_of,
)
from safelaunch.agent.state.encoding import Decoder, UnrebuildableError
from safelaunch.agent.state.kinds import is_a
from safelaunch.agent.state.slots import ABSENT
from safelaunch.protocol.debug import log_swallowed

_MOST_NAMES = 3
_UNSET = (None, 0, -1, "", math.inf)
_BECAUSE = {
    Loss.TOO_LARGE: ", since that would have taken too long to save",
    Loss.NO_ROOM: ", since the disk had no room for it",
    Loss.GROWTH: ", since its growth used up the memory",
}


@dataclass
class Saved:
    changes: list[Change]
    objects: dict[str, dict[str, Any]]
    open_blob: Callable[[str], IO[bytes]]


class _PathDecoder(Decoder):
    def __init__(self, saved: Saved, finder: Finder) -> None:
        super().__init__(saved.objects, saved.open_blob)
        self._at = finder.find


@dataclass
class Outcome:
    lost: dict[str, str] = field(default_factory=dict)  # the kind of loss, by name
    withheld: list[str] = field(default_factory=list)

    def reasons(self) -> list[str]:
        by_cause: dict[str, list[str]] = {}
        for name, loss in self.lost.items():
            by_cause.setdefault(_BECAUSE.get(loss, ""), []).append(name)
        found = [
            f"{_listed(names)} changed and {_was(names)} not restored{because}"
            for because, names in by_cause.items()
        ]
        if names := list(dict.fromkeys(self.withheld)):
            found.append(f"{_listed(names)} {_was(names)} not put back, in case that would do harm")
        return found


def _was(names: list[str]) -> str:
    return "were" if names[1:] else "was"


def _listed(names: list[str]) -> str:
    words = [f"`{name}`" for name in names[:_MOST_NAMES]]
    words += [f"{len(names) - _MOST_NAMES} more"] * (len(names) > _MOST_NAMES)
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _adds_hooks(value: Any, current: Any) -> bool:
    is_pairs = type(value) is list and is_a(current, dict)
    numbers = dict(value) if is_pairs else value if is_a(value, dict) else {}
    return any(type(x) is int and not (is_a(current, dict) and x in current) for x in numbers)


@dataclass
class _Step:
    change: Change
    holder: Any
    value: Any
    current: Any

    @property
    def is_derived(self) -> bool:
        """A number or a text that start-up code may have worked out from the settings."""
        values = self.value if self.change.key == ITEMS else [self.value]
        values = [each[1] if type(each) is tuple else each for each in values]
        is_plain = all(type(each) in (int, float, str) for each in values)
        return self.change.is_from_start_up and is_plain and bool(values)

    @property
    def may_be_a_guard(self) -> bool:
        """Not if it is plainly a quantity, or the business of a library that has no hooks."""
        if self.change.key == CONTENT:
            return False
        if is_a(self.holder, (torch.nn.Module, torch.Tensor)):
            return not (is_a(self.value, torch.Tensor) and is_a(self.current, torch.Tensor))
        library = type(self.holder).__module__.partition(".")[0]
        if library in kinds.CORE_LIBRARIES and not self.change.class_name.endswith("Config"):
            return self.change.class_name.endswith(("Trainer", "Arguments"))
        is_quantity = is_a(self.value, (float, torch.Tensor))
        return not (is_quantity and type(self.value) is type(self.current))


@dataclass
class Doubts:
    """What keeps flags from being put back."""

    has_lost_code: bool = False
    owners: set[tuple[str, ...]] = field(default_factory=set)  # of what is lost
    guards: set[str] = field(default_factory=set)  # of what this process must make for itself


class Restorer:
    def __init__(self, baseline: Baseline, scope: Scope, saved: Saved, outcome: Outcome) -> None:
        self._saved, self._outcome = saved, outcome
        # This process has run some of the script's code since its start, such as `on_epoch_begin`.
        self._here = Differences(baseline, scope)
        self._finder = Finder(baseline.census, self._here.now)
        self.decoder = _PathDecoder(saved, self._finder)
        self._doubts = Doubts()

    def run(
        self,
        withholds_flags: bool = False,
        settings_changed: bool = False,
        gather: Callable[[Doubts], list[Doubts]] = lambda own: [own],
    ) -> None:
        """`gather` gives all ranks' doubts: a counter may decide about a collective."""
        steps = [step for change in self._saved.changes if (step := self._prepare(change))]
        steps += self._reversals()
        everyones = gather(self._doubts)
        has_lost_code = withholds_flags or any(each.has_lost_code for each in everyones)
        owners = set().union(*(each.owners for each in everyones))
        guards = set().union(*(each.guards for each in everyones))
        for step in sorted(steps, key=lambda each: each.change.key == slots.STATE_DICT):
            change = step.change
            name = change.name.rpartition(".")[2].rpartition("[")[2].strip("']")
            is_a_guard = name in guards and change.key != CONTENT
            is_in_doubt = has_lost_code or tuple(change.path[: change.owner]) in owners
            is_outdated = settings_changed and step.is_derived
            if not (is_a_guard or is_outdated or (is_in_doubt and step.may_be_a_guard)):
                self._apply(step)
            elif not (withholds_flags or (is_a_guard and type(step.value) is bool)):
                self._outcome.withheld.append(change.name)

    def _lose(self, change: Change, loss: str) -> None:
        self._outcome.lost[change.name] = loss
        self._doubts.has_lost_code |= loss == Loss.UNREBUILDABLE
        self._doubts.owners.add(tuple(change.path[: change.owner]))

    def _prepare(self, change: Change) -> _Step | None:
        try:
            step: _Step | None = self.decoder.attempt(functools.partial(self._rebuild, change))
        except UnrebuildableError:
            log_swallowed()
            if not is_passing(change.value):
                self._lose(change, change.loss or Loss.UNREBUILDABLE)
            return None
        return step

    def _rebuild(self, change: Change) -> _Step | None:
        """None if there is nothing to do."""
        holder, key = self._finder.find(change.path, change.class_name), change.key
        is_whole = key in (CONTENT, ITEMS)
        current = holder if is_whole else self._finder.slots_of(holder).get(key, ABSENT)
        if change.loss:
            if change.summary != summary_of(self._here.now, current):
                self._lose(change, change.loss)
            return None
        if key == CONTENT:
            self._check_fits(holder, change.value)
            return _Step(change, holder, None, current)
        if key == ITEMS:
            value = self.decoder.items(change.value, type(holder), holder)
            if self._has_items(holder, value):
                return None
        elif is_passing(change.value):
            return self._renew(change, holder, current)
        else:
            value = ABSENT if change.is_deleted else self.decoder.value(change.value)
            if self._here.now.mark(value) == self._here.now.mark(current):
                return None
        if change.name.endswith("_hooks") and _adds_hooks(value, current):
            raise TypeError("its number would be given out again, and its handle is lost")
        if not slots.can_set(holder, key) or (key.startswith("[") and current is ABSENT):
            raise TypeError(f"{change.name} cannot be set")
        return _Step(change, holder, value, current)

    def _has_items(self, container: Any, items: list[Any]) -> bool:
        base, mark = slots.base_of(type(container)), self._here.now.mark
        present = base.items(container) if issubclass(base, dict) else base.__iter__(container)
        is_as_long = base.__len__(container) == len(items)
        return is_as_long and all(mark(a) == mark(b) for a, b in zip(present, items, strict=True))

    def _check_fits(self, holder: Any, layout: contents.Layout) -> None:
        if "shape" in layout:
            here = contents.layout_of(holder)
            if (here["shape"], here["dtype"]) != (layout["shape"], layout["dtype"]):
                raise TypeError("it has another shape or type now")

    def _renew(self, change: Change, holder: Any, current: Any) -> _Step | None:
        """This process keeps its own. If it has none, the restored state must not expect one."""
        is_unset = current is ABSENT or (type(current) in kinds.PLAIN and current in _UNSET)
        if not is_unset:
            return None
        tag, *parts = change.value
        is_duration = tag == "passing" and type(parts[0]) is float
        if (tag == "clock" and parts[1] is None) or is_duration:
            value = 0.0 if is_duration else self.decoder.value(change.value)
            if current is None or current is ABSENT or not is_duration:
                slots.set_slot(holder, change.key, value, self._here.now.names)
        else:
            self._doubts.guards.update(change.guards)
        return None

    def _reversals(self) -> list[_Step]:
        """For what has changed here, and had not when it was saved."""
        saved = {change.place for change in self._saved.changes}
        replaced = {each.place for each in self._saved.changes if not each.is_from_start_up}
        replaced |= {place[:-1] for place in saved if place[-1] == ITEMS}
        steps = []
        for change in self._here.changes:
            place = change.place
            is_expected = place in saved or any(place[:n] in replaced for n in range(len(place)))
            if is_expected or change.is_from_start_up or is_passing(change.value):
                continue
            old = self._here.old_marks.get(place)
            if scalar := scalar_in(old):
                holder = self._finder.find(change.path, change.class_name)
                current = self._finder.slots_of(holder).get(change.key, ABSENT)
                steps.append(_Step(change, holder, scalar[0], current))
            elif old is not None or change.key.endswith((CONTENT, ITEMS, "_hooks")):
                self._outcome.lost[change.name] = Loss.MOVED
        return steps

    def _apply(self, step: _Step) -> None:
        key = step.change.key
        if key == CONTENT:
            self.decoder.fill(step.holder, step.change.value)
        elif key == ITEMS:
            slots.set_items(step.holder, step.value)
        else:
            slots.set_slot(step.holder, key, step.value, self._here.now.names)
