"""Which recorded `train()` call a retry's call is, where it starts, and whether to save its end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from safelaunch.causes import MEMORY_CAUSES
from safelaunch.checkpoints.policy.safety import fatal_evaluations
from safelaunch.host.policy import Budget
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import without_stamps
from safelaunch.journal.policy.records import LOOP_CALL, CallEnded, Saved
from safelaunch.protocol import Phase
from safelaunch.protocol.training import TrainPlan, Trait, state_file_name

# The script's own final save, or a merged model, must still find room on the disk.
_DISK_NEEDED_PER_STATE = 3
_GROWTH_SHARE = 0.02  # of the limit. A rank's state that grew by less did not use the memory up.


@dataclass(frozen=True)
class CallStart:
    """Decided when the first rank asks, and then the same for all."""

    started_from: str | None  # on the call's first attempt
    checkpoint: str | None
    save: Saved | None = None  # only one that the run wrote
    ended: CallEnded | None = None
    best_checkpoint: str | None = None
    takes_no_step: bool = False
    was_paused: bool = False
    settings_changed: bool = False  # since the call's last attempt
    is_retry: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        """What must be the same on every node, whose paths may differ."""
        where = self.save.mark if self.save else self.checkpoint and PurePath(self.checkpoint).name
        has_best = self.best_checkpoint is not None
        return where, self.ended is not None, has_best, self.takes_no_step, self.was_paused


def _has_ended(history: History, call: int) -> bool:
    is_last = any(save.is_last for save in history.candidates(call)[:1])
    return is_last or call in history.ended_calls or max(history.calls) > call


def identify_call(
    history: History, calls_so_far: Sequence[int], output_folder: str, trains_repeatedly: bool
) -> int:
    """By order, unless the folders show that the script has skipped what it had finished."""
    in_order = calls_so_far[-1] + 1 if calls_so_far else 0
    recorded = {
        call: history.first_record(call).output_folder or ""
        for call in sorted(history.calls)
        if call != LOOP_CALL and call >= in_order
    }
    for normalise in (str, without_stamps):
        for call, folder in recorded.items():
            if normalise(folder) == normalise(output_folder):
                return call
    if in_order not in recorded or not (trains_repeatedly or len(history.calls) > 1):
        return in_order
    # An unknown folder must not be given another call's finished weights.
    return max(recorded) + 1 if _has_ended(history, in_order) else in_order


def was_paused(history: History, save: Saved) -> bool:
    """A callback that stops for a time limit or a signal expects a later launch to go on."""
    stopped = save.is_last or save.call in history.ended_calls
    is_from_earlier_launch = save.time_s < history.launches[-1].time_s
    is_latest_call = save.call == max(history.calls)
    return (
        stopped and Trait.SHORT_OF_END in save.traits and is_from_earlier_launch and is_latest_call
    )


def growth_allowance_bytes(limit_bytes: int) -> int:
    return int(limit_bytes * _GROWTH_SHARE)


def _most_growth_bytes(history: History, save: Saved) -> int | None:
    """State that has grown would bring back the shortage that it may have caused."""
    limits_bytes = [
        each.limit_bytes
        for each in history.endings
        if each.time_s > save.time_s
        and each.cause in MEMORY_CAUSES
        and each.phase not in (Phase.DATA, Phase.LOAD, Phase.SETUP)
    ]
    return growth_allowance_bytes(limits_bytes[-1]) if limits_bytes else None


def has_census(save: Saved, ranks: Iterable[int]) -> bool:
    """It decides how the ranks wind their data on together, so it is for all of them or none."""
    return all(state_file_name(rank) in save.files for rank in ranks)


def train_plan(
    history: History,
    start: CallStart,
    rank: int,
    *,
    asked_checkpoint: str | None,
    steps_file: str,
    uses_census: bool,
) -> TrainPlan:
    save, ended = start.save, start.ended
    if save is None:
        return TrainPlan(
            overrides=start.checkpoint != asked_checkpoint,
            checkpoint=start.checkpoint,
            settings_changed=start.settings_changed,
            steps_file=steps_file,
            is_retry=start.is_retry,
            ran_out_evaluating=bool(fatal_evaluations(history)),
        )
    names = [state_file_name(rank), state_file_name(rank, is_addition=True)] * uses_census
    # A save that ended training in mid-epoch has that epoch's end still to come; a resume has not.
    is_at_epoch_end = start.takes_no_step or Trait.MID_EPOCH not in save.traits
    return TrainPlan(
        overrides=True,
        checkpoint=start.checkpoint,
        is_ours=True,
        takes_no_step=start.takes_no_step,
        epoch_end_pending=save.epoch_end_pending and is_at_epoch_end and not ended,
        state_files=[f"{start.checkpoint}/{name}" for name in names if name in save.files],
        was_paused=start.was_paused,
        most_growth_bytes=_most_growth_bytes(history, save),
        settings_changed=start.settings_changed,
        steps_file=steps_file,
        is_retry=True,
        ran_out_evaluating=bool(fatal_evaluations(history)),
        # The callback that paused the training would remember to stop it again.
        callbacks={} if start.was_paused else (ended or save).callbacks.get(rank, {}),
        sampler=save.samplers.get(rank, {}),
        end_folder=ended.end_folder if ended else None,
        best_checkpoint=start.best_checkpoint,
        result=ended.results[rank] if ended else {},
    )


def is_memory_tight(peak_bytes: int, budget: Budget, ran_out_before: bool) -> bool:
    """A merge or a final save can hold a second copy of everything."""
    return ran_out_before or 2 * peak_bytes > budget.bytes


def can_save_end_state(
    *, rank_can: bool, died_saving_it: bool, state_bytes: int, free_disk_bytes: int
) -> bool:
    has_room = free_disk_bytes >= _DISK_NEEDED_PER_STATE * state_bytes
    return has_room and rank_can and not died_saving_it
