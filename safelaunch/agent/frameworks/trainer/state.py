"""What is kept of one `train()` call from its start, to tell later what training has changed."""

import os
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.frameworks.trainer.passes import Passes
from safelaunch.agent.frameworks.trainer.scope import Scopes
from safelaunch.agent.state.buckets import Buckets
from safelaunch.agent.state.census import Census
from safelaunch.agent.state.changes import Baseline, Differences, Loss, leave_out
from safelaunch.agent.state.file import Part
from safelaunch.agent.state.process import torchs_settings
from safelaunch.protocol.training import state_file_name

TRAINING, PASS = "training", "pass"  # the parts of a state file
_MOST_BYTES_OF_A_PASS = 256 << 20  # they are kept in memory until the pass ends


class BeforeStartUp:
    """Take this just before `on_train_begin`."""

    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.census = Census(scopes.of_training()).let_go()
        self.data_baseline = Baseline.take(scopes.of_data())
        self.settings = torchs_settings()


class TrainingState:
    """Make this just after `on_train_begin`, before anything is put back."""

    def __init__(self, trainer: Any, before: BeforeStartUp, stack: ExitStack) -> None:
        self.trainer, self.scopes = trainer, before.scopes
        self.baseline = Baseline.take(self.scopes.of_training(), before.census)
        self.data_baseline = before.data_baseline
        self.passes = Passes(trainer, stack, self._note_beginning_of_pass)
        self.pass_beginning: Part | None = None
        self.buckets: Buckets | None = None
        # What a resume from the newest save would have, with that save's step and weights.
        self.latest: tuple[Baseline, int, dict[str, int]] | None = None
        self._settings_at_start = before.settings

    def batching(self) -> list[int]:
        arguments = self.trainer.args
        size = arguments.per_device_train_batch_size
        return [arguments.world_size, size, arguments.gradient_accumulation_steps]

    def changed_settings(self) -> dict[str, str]:
        return dict(torchs_settings().items() - self._settings_at_start.items())

    def path_in(self, folder: str, is_addition: bool = False) -> str:
        return os.path.join(folder, state_file_name(self.trainer.args.process_index, is_addition))

    def note_latest(self, census: Census, weights: dict[str, int]) -> None:
        self.latest = Baseline(census.let_go()), self.trainer.state.global_step, weights

    def _note_beginning_of_pass(self) -> None:
        self.pass_beginning = None
        with best_effort(Feature.CENSUS):
            found = Differences(self.data_baseline, self.scopes.of_data())
            leave_out(found.changes, _MOST_BYTES_OF_A_PASS, Loss.TOO_LARGE)
            self.pass_beginning = Part(found.changes, found.table).frozen()
