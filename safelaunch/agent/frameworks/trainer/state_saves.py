"""Writes the state that a Trainer's checkpoint lacks. If that fails, the save goes on without."""

import functools
import os
from pathlib import Path
from typing import Any

import transformers

from safelaunch.agent.features import Feature, best_effort, is_off
from safelaunch.agent.frameworks.trainer.resume import state_bytes
from safelaunch.agent.frameworks.trainer.state import PASS, TRAINING, TrainingState
from safelaunch.agent.link import link
from safelaunch.agent.state import buckets, file
from safelaunch.agent.state.changes import Differences, Loss, leave_out, leave_out_growth
from safelaunch.agent.state.encoding import Origin, UnrebuildableError
from safelaunch.agent.state.file import Part
from safelaunch.agent.state.slots import shown
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.disk import room_on_disk_bytes

_LEAST_ROOM_BYTES = 1 << 20  # beyond that, a checkpoint of the script's own must still fit


def _overrides(value: Any, base: type, name: str) -> bool:
    return getattr(type(value), name, None) is not getattr(base, name)


def _has_code_after_save(trainer: Any, is_private: bool) -> bool:
    callbacks = [] if is_private else trainer.callback_handler.callbacks
    return _overrides(trainer, transformers.Trainer, "_save_checkpoint") or any(
        _overrides(each, transformers.TrainerCallback, "on_save")
        for each in callbacks
        if not type(each).__module__.startswith("transformers.")
    )


class StateSaver:
    def __init__(self, state: TrainingState) -> None:
        self._state, self._trainer = state, state.trainer
        self._sizes_bytes: dict[tuple[str, ...], int] = {}  # when they were last measured
        self._growing: set[str] = set()
        self._expects_addition = False

    @property
    def has_saved(self) -> bool:
        """At the latest call of `save`."""
        return self._state.latest is not None

    def after_first_step(self) -> None:
        """What has grown from here to a save may be a leak."""
        with best_effort(Feature.CENSUS):
            self._differences()

    def _differences(self) -> Differences:
        found = Differences(self._state.baseline, self._state.scopes.of_training())
        before, self._sizes_bytes = (
            self._sizes_bytes,
            {x.place: x.size_bytes for x in found.changes},
        )
        for change in found.changes if before else ():
            change.is_growing = change.size_bytes > before.get(change.place, 0)
        self._growing = {change.name for change in found.changes if change.is_growing}
        return found

    def save(self, folder: str, is_private: bool, most_growth_bytes: int | None) -> None:
        state = self._state
        state.latest, self._expects_addition = None, _has_code_after_save(self._trainer, is_private)
        if state.passes.current and not state.pass_beginning:  # the ranks would resume out of step
            return
        found = self._differences()
        leave_out_growth(found.changes, most_growth_bytes)
        parts = {TRAINING: Part(found.changes, found.table)}
        facts = self._add_place(found, parts) | {
            "batching": state.batching(),
            "buckets": self._regrouped_buckets(),
            "has_addition": self._expects_addition,
        }
        self._write(state.path_in(folder), found, facts, parts)

    def _add_place(self, found: Differences, parts: dict[str, Part]) -> dict[str, Any]:
        passes, beginning = self._state.passes, self._state.pass_beginning
        facts = {"pass": passes.next_number(), "is_inside": passes.is_inside(), "place": None}
        if not (passes.is_inside() and passes.current and beginning):
            return facts
        parts[PASS], encoder = beginning, found.encoder
        with suppress(UnrebuildableError, RecursionError):  # then fetching it again has to do
            ahead = functools.partial(encoder.value, passes.current.ahead(), Origin(modules=()))
            parts[TRAINING].extra, _ = encoder.measured(ahead)
        return facts | {"place": vars(passes.current.place()), "is_random": passes.is_random()}

    def _regrouped_buckets(self) -> buckets.Buckets | None:
        with best_effort(Feature.DDP_BUCKETS):
            model = self._trainer.model_wrapped
            if buckets.does_order_matter(model) and not is_off(Feature.DDP_BUCKETS):
                self._state.buckets = buckets.regrouped(model) or self._state.buckets
        return self._state.buckets

    def _write(
        self, path: str, found: Differences, facts: dict[str, Any], parts: dict[str, Part]
    ) -> None:
        ranks_here = link.rank_info.local_world_size if link.rank_info else 1
        free_bytes = room_on_disk_bytes(Path(path))
        room_bytes = (free_bytes - state_bytes(self._trainer.model)) // ranks_here
        leave_out(found.changes, max(room_bytes, _LEAST_ROOM_BYTES), Loss.NO_ROOM)
        facts |= {
            "weights": self._state.scopes.weight_checksums(found.now.scope),
            "settings": self._state.changed_settings(),
            "unsearched": found.now.unsearched and shown(found.now.unsearched),
        }
        file.write(path, facts, parts)
        self._state.note_latest(found.now, facts["weights"])

    def add_to_save(self, folder: str | None, is_by_a_callback: bool) -> None:
        """The script's code may have run since the save, and a resume will not run it again."""
        if folder and os.path.isdir(folder) and (self._expects_addition or is_by_a_callback):
            self._write_addition(self._state.path_in(folder, True), self._expects_addition)

    def save_end(self, end_folder: str) -> None:
        """What has changed since the last save, for a retry that finds this call finished."""
        with best_effort(Feature.CENSUS):
            os.makedirs(end_folder, exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(self._state.path_in(end_folder))
            if self._trainer.is_fsdp_enabled:  # an evaluation leaves the root's weights gathered
                for module in self._trainer.model.modules():
                    if hasattr(type(module), "reshard"):
                        module.reshard()
        self._write_addition(self._state.path_in(end_folder))

    def _write_addition(self, path: str, even_if_empty: bool = False) -> None:
        baseline, step, weights = self._state.latest or (None, None, None)
        if baseline is None or step != self._trainer.state.global_step:
            return
        with best_effort(Feature.CENSUS):
            found = Differences(baseline, scope := self._state.scopes.of_training())
            for change in found.changes:
                change.is_growing = change.name in self._growing
            has_other_weights = self._state.scopes.weight_checksums(scope) != weights
            if found.changes or has_other_weights or even_if_empty:
                self._write(path, found, {}, {TRAINING: Part(found.changes, found.table)})
