"""Puts back the state that a Trainer's checkpoint lacks, and reports what is left in doubt.

Between epochs that happens after `on_train_begin`. Inside one it waits until the data is wound on.
"""

import os
from contextlib import ExitStack, closing
from typing import Any

import torch

from safelaunch.agent import patches
from safelaunch.agent.data.position import Pass, Place
from safelaunch.agent.features import Feature, all_or_none, is_off
from safelaunch.agent.frameworks.trainer.passes import Target
from safelaunch.agent.frameworks.trainer.resume import Resume
from safelaunch.agent.frameworks.trainer.state import PASS, TRAINING, TrainingState
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.state import buckets
from safelaunch.agent.state.census import Census
from safelaunch.agent.state.changes import Baseline, Loss, leave_out_growth
from safelaunch.agent.state.encoding import UnrebuildableError
from safelaunch.agent.state.file import StateFile
from safelaunch.agent.state.process import set_torchs_settings
from safelaunch.agent.state.redone import is_deterministic
from safelaunch.agent.state.restore import Doubts, Outcome, Restorer
from safelaunch.protocol import Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.training import StateRestored, TrainPlan


def open_state_file(plan: TrainPlan, stack: ExitStack) -> StateFile | None:
    if not plan.state_files or is_off(Feature.CENSUS):
        return None
    with all_or_none(Feature.CENSUS):
        return stack.enter_context(closing(StateFile(plan.state_files[0])))


def report_no_census(trainer: Any) -> None:
    link.ask(StateRestored([], False, False, is_deterministic(trainer.args.device)), Proceed)


class StateResume:
    def __init__(self, file: StateFile, plan: TrainPlan, resume: Resume, stack: ExitStack) -> None:
        """Before the Trainer wraps the model."""
        self.is_restored = self._is_reported = self._has_position = False
        self._file, self._plan, self._resume = file, plan, resume
        self._outcome, self._reasons = Outcome(), list[str]()
        self._assigner = buckets.Assigner(file.facts["buckets"] or [])
        if file.facts["buckets"]:
            stack.enter_context(patched(patches.ASSIGN_BUCKETS, self._assigner))

    def begin(self, state: TrainingState) -> None:
        """After `on_train_begin`."""
        self._state, facts = state, self._file.facts
        self._loaded_optimizer = state.scopes.optimizer_checksum()
        state.buckets = facts["buckets"]
        goes_on = not (self._plan.takes_no_step or state.trainer.args.ignore_data_skip)
        if goes_on:
            self._resume.keep_from_winding_on()
        if goes_on and facts["place"]:
            place, is_comparable = Place(**facts["place"]), facts["batching"] == state.batching()
            target = Target(
                place, is_comparable, facts["is_random"], self._restore_pass, self._arrive
            )
            state.passes.resume(facts["pass"], target)
        elif not (goes_on and facts["is_inside"]):
            if goes_on:
                state.passes.resume(facts["pass"], None)
            self._has_position = True
            self._restore()
            if not self._plan.end_folder:
                self.finish()

    def _restore_pass(self) -> None:
        """What this cannot put back shows in the batches."""
        with all_or_none(Feature.CENSUS):
            state, saved = self._state, self._file.saved(PASS)
            Restorer(state.data_baseline, state.scopes.of_data(), saved, Outcome()).run()

    def _arrive(self, found: Pass, place: Place, has_arrived: bool) -> None:
        again = list(found.latest)[-place.ahead :] if place.ahead else []
        is_alike = not again or found.place().batch_checksum == place.batch_checksum
        saved_batches = self._restore()[: place.ahead]
        found.hand_over_again(saved_batches or again)
        self._has_position = has_arrived and bool(saved_batches or is_alike)
        self.finish()

    def _restore(self) -> list[Any]:
        """Returns the batches that the loader had read ahead, if they could be saved."""
        self.is_restored, batches = True, None
        self._resume.load_random_state()
        with all_or_none(Feature.CENSUS):
            restorer = self._restorer(self._file, self._state.baseline)
            with suppress(UnrebuildableError):
                decoder = restorer.decoder
                batches = decoder.attempt(lambda: decoder.value(self._file.extra(TRAINING)))
            restorer.run(self._plan.was_paused, self._plan.settings_changed, self._gather)
            self._note_doubts(facts := self._file.facts)
            for path in self._plan.state_files[1:]:
                facts = self._restore_addition(path)
            self._check_weights(facts)
        return batches or []

    def _restorer(self, file: StateFile, baseline: Baseline) -> Restorer:
        saved = file.saved(TRAINING)
        leave_out_growth(saved.changes, self._plan.most_growth_bytes)
        set_torchs_settings(file.facts["settings"])
        return Restorer(baseline, self._state.scopes.of_training(), saved, self._outcome)

    def _gather(self, own: Doubts) -> list[Doubts]:
        if not (torch.distributed.is_initialized() and self._state.trainer.args.world_size > 1):
            return [own]
        found = [own] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(found, own)
        return found

    def _census_now(self) -> Census:
        return Census(self._state.scopes.of_training(), self._state.baseline.census)

    def _restore_addition(self, path: str) -> dict[str, Any]:
        with closing(StateFile(path)) as file:
            restorer = self._restorer(file, Baseline(self._census_now().let_go()))
            restorer.run(self._plan.was_paused or bool(self._outcome.withheld))
            return file.facts

    def _note_doubts(self, facts: dict[str, Any]) -> None:
        model = self._state.trainer.model_wrapped
        sums_again = buckets.does_order_matter(model) and not self._plan.takes_no_step
        doubts = {
            f"we could not search `{facts['unsearched']}` for state": facts["unsearched"],
            "the script has changed the optimizer's state since it was loaded": (
                self._state.scopes.optimizer_checksum() != self._loaded_optimizer
            ),
            "what the script does after each save had not finished": (
                facts["has_addition"] and not self._plan.state_files[1:]
            ),
            buckets.DOUBT: sums_again and not self._assigner.has_assigned,
        }
        self._reasons += [reason for reason, holds in doubts.items() if holds]

    def _check_weights(self, facts: dict[str, Any]) -> None:
        """Whether those that we left to the checkpoint have come back."""
        state = self._state
        weights = state.scopes.weight_checksums(state.scopes.of_training())
        if self._file.facts["batching"][0] == state.batching()[0]:  # or the shards are others
            for name, checksum in facts["weights"].items():
                if weights.get(name) != checksum:
                    self._outcome.lost[f"model.{name}"] = Loss.MOVED
        if self._plan.takes_no_step:
            state.note_latest(self._census_now(), weights)

    def finish(self) -> None:
        """At the latest as a step begins or the call ends: a subclass may have its own loop."""
        if self._is_reported:
            return
        if not self.is_restored:
            self._restore()
        end_folder = self._plan.end_folder
        if end_folder and os.path.exists(path := self._state.path_in(end_folder)):
            with all_or_none(Feature.CENSUS):
                self._check_weights(self._restore_addition(path))
        self._is_reported, reasons = True, self._outcome.reasons() + self._reasons
        is_sure = is_deterministic(self._state.trainer.args.device)
        link.ask(StateRestored(reasons, True, self._has_position, is_sure), Proceed)
