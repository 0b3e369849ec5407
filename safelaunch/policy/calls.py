"""Which recorded `train()` call a retry's call is, whether it had ended, and where it starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from safelaunch.policy.history import History
from safelaunch.policy.records import LOOP_CALL, CallEnded, Saved
from safelaunch.policy.stamps import without_stamps
from safelaunch.protocol.training import TrainPlan, Trait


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


def train_plan(start: CallStart, rank: int, asked_checkpoint: str | None) -> TrainPlan:
    save, ended = start.save, start.ended
    if save is None:
        return TrainPlan(
            overrides=start.checkpoint != asked_checkpoint, checkpoint=start.checkpoint
        )
    # A save that ended training in mid-epoch has that epoch's end still to come; a resume has not.
    is_at_epoch_end = start.takes_no_step or Trait.MID_EPOCH not in save.traits
    return TrainPlan(
        overrides=True,
        checkpoint=start.checkpoint,
        is_ours=True,
        takes_no_step=start.takes_no_step,
        epoch_end_pending=save.epoch_end_pending and is_at_epoch_end and not ended,
        # The callback that paused the training would remember to stop it again.
        callbacks={} if start.was_paused else (ended or save).callbacks.get(rank, {}),
        sampler=save.samplers.get(rank, {}),
        end_folder=ended.end_folder if ended else None,
        best_checkpoint=start.best_checkpoint,
        result=ended.results[rank] if ended else {},
    )
