"""Which recorded `train()` call a retry's call is, and whether it had really ended."""

from collections.abc import Sequence

from safelaunch.policy.history import History
from safelaunch.policy.records import LOOP_CALL, Saved
from safelaunch.policy.stamps import without_stamps
from safelaunch.protocol.training import Trait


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
