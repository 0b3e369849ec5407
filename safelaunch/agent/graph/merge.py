"""Sets a saved graph's state in this process's objects, and makes those that it lacks.

What the loop never changed stays as this process has it: a setting, a path, or a number that the
script's own resume code has set. All values are rebuilt before any is set, as in `restore.py`.
"""

import argparse
import functools
import os
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from safelaunch.agent.graph import iterators
from safelaunch.agent.graph.entries import (
    ROOT,
    Entry,
    name_of,
    summary_of,
)
from safelaunch.agent.graph.matching import MisfitError
from safelaunch.agent.graph.rebuild import Rebuilder, SavedGraph, Target, TooEarlyError
from safelaunch.agent.state import kinds, slots, volatile
from safelaunch.agent.state.census import is_by_value
from safelaunch.agent.state.changes import CONTENT, ITEMS, Loss, is_passing
from safelaunch.agent.state.encoding import UnrebuildableError
from safelaunch.agent.state.kinds import is_a
from safelaunch.agent.state.restore import Outcome
from safelaunch.agent.state.slots import ABSENT
from safelaunch.protocol.debug import log_swallowed

# A remedy may have changed these.
_LOADERS_OWN = frozenset(
    (".num_workers", ".prefetch_factor", ".pin_memory", ".persistent_workers", "._iterator",
     "._DataLoader__multiprocessing_context")
)  # fmt: skip
_PLACES = (kinds.Variable.__name__, types.CellType.__name__)  # only their values are set
_REFILLED_BYTES = 1 << 20  # winding the data on may change such a tensor, and no weight


@dataclass
class _Step:
    number: int
    key: str
    value: Any = None


@dataclass
class Merged:
    outcome: Outcome = field(default_factory=Outcome)
    doubts: list[str] = field(default_factory=list)
    has_position: bool = True


class Merge(Rebuilder):
    def __init__(self, saved: SavedGraph, target: Target, is_early: bool = False) -> None:
        super().__init__(saved, target, is_early)
        self._result = Merged()
        self._steps: list[_Step] = []
        self._postponed: list[tuple[int, str]] = []
        self._has_lost_code = False
        self._guards: set[str] = set()

    def _holder(self, number: int) -> Any:
        """None for the roots."""
        return self._match.live.get(number)

    def _lose(self, number: int, key: str, loss: str) -> None:
        if self._entries[number].is_checked:
            self._result.outcome.lost[self._match.name(number, key)] = loss
            self._has_lost_code |= loss == Loss.UNREBUILDABLE

    def _is_made_anew(self, number: int) -> bool:
        entry = self._entries[number]
        if entry.in_place or entry.recipe:
            return not entry.in_place
        return any(map(self._is_made_anew, entry.edges.values()))  # a tuple is as its items are

    def _names_output(self, encoded: Any, current: Any) -> bool:
        """Whether it is a path that the training has written to, and this process has another.

        As with a timestamp. The script will look there for its best model so far.
        """
        tag = encoded[0] if type(encoded) is list else None
        if self._target.settings_changed or not is_a(current, (str, os.PathLike)):
            return False
        saved = self.value(encoded) if tag in (None, "passing", "text") else None
        if not is_a(saved, (str, os.PathLike)) or saved == current or "\0" in str(saved):
            return False
        return os.path.realpath(str(saved)) in self._target.written

    def _is_outputs(self, number: int, key: str) -> bool:
        encoded = self._entries[number].values.get(key)
        if not self._names_output(encoded, self._match.slots[number].get(key)):
            return False
        if not (is_there := os.path.exists(self.value(encoded))):
            name = self._match.name(number, key)
            self._result.doubts.append(f"what the training wrote to `{name}` is gone")
        return is_there

    def _is_wanted(self, number: int, key: str) -> bool:
        entry, holder = self._entries[number], self._holder(number)
        if is_a(holder, torch.utils.data.DataLoader) and key in _LOADERS_OWN:
            return False
        if key == ".self" and "generator" in entry.recipe:
            return False
        if entry.is_whole or key in entry.moved or key in entry.assigned:
            return True
        if self._is_outputs(number, key):
            return True
        if key in entry.edges and self._is_made_anew(entry.edges[key]):
            return True
        current = self._match.slots[number].get(key, ABSENT)
        is_a_setting = number == ROOT or is_a(holder, (kinds.Variable, argparse.Namespace))
        if current is ABSENT or (current is None and not is_a_setting):  # the first step made it
            return entry.is_checked and key not in entry.lost
        if self._target.settings_changed or type(entry.values.get(key)) not in (bool, int, float):
            return False
        # The script's own resume code may have loaded it from an older checkpoint.
        is_loaded = hasattr(type(holder), "load_state_dict") or is_a(holder, torch.Tensor)
        return is_loaded or name_of(holder, key) in self._target.offsets

    def _output_keys(self, number: int) -> list[str]:
        items, holder = self._entries[number].items, self._holder(number)
        pairs = zip(items[::2], items[1::2], strict=True) if is_a(holder, dict) else ()
        named = ((key, x) for key, x in pairs if type(key) is str)
        return [f"[{key!r}]" for key, x in named if self._names_output(x, dict.get(holder, key))]

    def _wants_items(self, number: int) -> bool:
        entry, holder = self._entries[number], self._match.live[number]
        if entry.items is None or is_a(holder, (tuple, frozenset)):
            return False
        touched = (*entry.moved, *entry.assigned, *entry.deleted)
        if entry.is_whole or any(key[:1] in "[<" for key in touched):
            return True
        if any(map(self._is_made_anew, entry.edges.values())) or self._output_keys(number):
            return True
        length = len(entry.items) // (1 + is_a(holder, dict)) if type(entry.items) is list else 0
        is_short = slots.base_of(type(holder)).__len__(holder) < length
        is_unset = any(self._match.slots[number].get(key) is None for key in entry.edges)
        return (is_short or is_unset) and entry.is_checked and not self._target.settings_changed

    def _items_for(self, number: int) -> list[Any]:
        entry, holder = self._entries[number], self._match.live[number]
        items = self.items(entry.items, type(holder), holder)
        if entry.is_whole or not is_a(holder, dict) or CONTENT in entry.moved:
            return items
        changed = {*entry.moved, *entry.assigned, *entry.edges, *self._output_keys(number)}
        own = {x: y for x, y in dict.items(holder) if type(x) is str and f"[{x!r}]" not in changed}
        return [(x, own.get(x, y) if type(x) is str else y) for x, y in items]

    def _plan_slot(self, number: int, key: str) -> None:
        entry, holder = self._entries[number], self._holder(number)
        current = self._match.slots[number].get(key, ABSENT)
        encoded: Any = None if key == ITEMS or key in entry.lost else self._encoded(entry, key)
        is_unset = current is None or current is ABSENT
        if is_passing(encoded) or self._is_missing_quiet(encoded):
            if not (is_unset or self._is_outputs(number, key)):
                return  # this process keeps its own
            if encoded[0] in ("at", "quiet"):
                name = name_of(holder, key).lstrip(".")
                self._guards.update(volatile.guards_of(name, ("__main__", type(holder).__module__)))
                return
        try:
            if key == ITEMS:
                value = self.attempt(functools.partial(self._items_for, number))
            else:
                value = self.attempt(functools.partial(self._slot, entry, key))
        except UnrebuildableError as error:
            log_swallowed()
            if isinstance(error.__cause__, TooEarlyError):
                self._postponed.append((number, key))
            elif self._has_changed(number, key):
                child = self._entries.get(entry.edges.get(key, -1))
                self._lose(
                    number, key * (key != ITEMS), (child and child.loss) or Loss.UNREBUILDABLE
                )
            return
        self._steps.append(_Step(number, key, value))

    def _has_changed(self, number: int, key: str) -> bool:
        """Or else it only was not there: a cache that the first step makes again."""
        entry = self._entries[number]
        child = self._entries.get(entry.edges.get(key, -1))
        touched = key in entry.moved or key in entry.assigned or key == ITEMS
        return entry.is_whole or touched or bool(child and not child.in_place)

    def _keys_of(self, entry: Entry) -> list[str]:
        """Those that are set one by one."""
        edges = (x for x, y in entry.edges.items() if self._entries[y].label not in _PLACES)
        return [x for x in dict.fromkeys((*edges, *entry.values, *entry.lost)) if x[:1] != "["]

    def _plan(self, number: int) -> None:
        entry, holder = self._entries[number], self._holder(number)
        is_as_saved = entry.summary is not None and entry.summary == summary_of(holder)
        if entry.loss and not (is_as_saved and not iterators.is_iterator(holder)):
            self._lose(number, "", entry.loss)
        elif CONTENT in entry.assigned:
            self._steps.append(_Step(number, CONTENT))
        elif entry.summary is not None and not is_as_saved and entry.is_checked:
            self._result.doubts.append(f"`{self._match.name(number)}` is not what it was")
        if "seek" in entry.recipe and not holder.closed:
            holder.seek(entry.recipe["seek"])
        if "hooks" in entry.recipe:
            if not entry.recipe["hooks"]:
                self._steps.append(_Step(number, ITEMS, []))
            elif entry.recipe["hooks"] != len(self._match.slots[number]):
                self._lose(number, "", Loss.UNREBUILDABLE)
            return
        if number != ROOT and self._wants_items(number):
            self._plan_slot(number, ITEMS)
        for key in self._keys_of(entry):
            if self._is_wanted(number, key):
                self._plan_slot(number, key)
        for key in entry.deleted:
            if key[:1] in ("", ".") and "generator" not in entry.recipe:
                self._steps += [_Step(number, key, ABSENT)] * (key in self._match.slots[number])

    def _is_withheld(self, step: _Step, has_lost_code: bool) -> bool:
        """A flag that says "done" must not come back without what was done."""
        entry, holder = self._entries[step.number], self._holder(step.number)
        current = self._match.slots[step.number].get(step.key)
        if type(step.value) is not bool or current is step.value or type(current) is not bool:
            return False
        is_scripts = step.number == ROOT or is_a(holder, (kinds.Variable, types.CellType))
        if not (is_scripts or kinds.is_users(type(holder).__module__)) or step.key == ".training":
            return False
        if has_lost_code and entry.is_old:
            self._result.outcome.withheld.append(self._match.name(step.number, step.key))
            return True
        return name_of(holder, step.key).lstrip(".") in self._guards

    def _apply(self, step: _Step) -> None:
        entry, holder = self._entries[step.number], self._holder(step.number)
        key, value, viewer = step.key, step.value, self._target.viewer
        try:
            if step.number == ROOT:
                self._target.set_root(key, value)
            elif key == CONTENT and entry.layout:
                self.fill(holder, entry.layout)
            elif key == ITEMS:
                slots.set_items(holder, value)
            elif "generator" in entry.recipe:
                iterators.frame_of(holder).set(key, value)
            elif slots.can_set(holder, key):
                slots.set_slot(holder, key, value, {})
            elif viewer.mark(value) != viewer.mark(self._match.slots[step.number].get(key)):
                raise TypeError(f"{key} cannot be set")
        except TypeError:
            log_swallowed()
            self._lose(step.number, key * (key not in (CONTENT, ITEMS)), Loss.MOVED)

    def _check_nothing_is_left(self) -> None:
        for number, entry in self._entries.items():
            is_found = number in self._match.live or f"@{number}" in self._made
            if number == ROOT or not entry.is_checked:
                continue
            if entry.is_trained and not is_found:
                raise MisfitError(f"the script has no `{self._match.name(number)}` like the saved")
            has_state = entry.in_place and (entry.moved or entry.summary is not None)
            if entry.is_old and has_state and not is_found:
                self._lose(number, "", Loss.MOVED)
            is_new_weight = entry.is_trained and entry.label == "Parameter"
            if is_new_weight and number not in self._match.live and has_peers():
                self._result.doubts.append(
                    f"`{self._match.name(number)}` was made anew, and the ranks may not share it"
                )

    def _in_place(self) -> list[int]:
        live = self._match.live
        found = (x for x in live if self._entries[x].in_place and not is_by_value(live[x]))
        return [ROOT, *found]

    def run(self, is_true_of_any_rank: Callable[[bool], bool]) -> Merged:
        """Raises MisfitError."""
        self._run_generators()
        for number in self._in_place():
            self._plan(number)
        has_lost_code = is_true_of_any_rank(self._has_lost_code)
        steps = [step for step in self._steps if not self._is_withheld(step, has_lost_code)]
        steps.sort(key=lambda step: step.key == slots.STATE_DICT)
        for step in steps:
            self._apply(step)
        self._makes_iterators, self._steps = True, []
        for number, key in self._postponed:
            self._plan_slot(number, key)
        for step in (*steps, *self._steps):  # winding on has drawn numbers, and counted
            layout = self._entries[step.number].layout if step.key == CONTENT else None
            if self._postponed and not (layout and layout["bytes"] > _REFILLED_BYTES):
                self._apply(step)
        self._check_nothing_is_left()
        self._result.has_position = self._has_position
        return self._result

    def run_early(self, needed: Collection[str], not_these: Collection[str]) -> None:
        """Ahead of an outer loop's body: the variables that it names, and what may steer it."""
        for number in self._in_place():
            entry, holder = self._entries[number], self._holder(number)
            is_variable = number == ROOT or type(holder) is kinds.Variable
            if not (is_variable or kinds.is_users(type(holder).__module__)):
                continue
            for key in self._keys_of(entry):
                name, child = name_of(holder, key), entry.edges.get(key, ROOT)
                is_a_count = (
                    type(entry.values.get(key)) in (int, float, str) and name not in not_these
                )
                is_changed = key in entry.moved or key in entry.assigned or entry.is_whole
                if number == ROOT and not self._target.has_frame_for(key):
                    continue
                if (is_changed and (is_a_count or name in needed)) or self._is_outputs(number, key):
                    self._plan_slot(number, key)
                is_kept = child in self._match.live and self._entries[child].in_place
                if name in needed and is_kept and self._wants_items(child):
                    self._plan_slot(child, ITEMS)
        for step in self._steps:
            self._apply(step)


def has_peers() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_initialized() and distributed.get_world_size() > 1)
