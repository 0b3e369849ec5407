"""When starting a job again would do harm, or throw work away unasked."""

from safelaunch.policy.history import History
from safelaunch.policy.records import LOOP_CALL
from safelaunch.policy.script import ScriptHints


def why_loop_cannot_resume(
    history: History, hints: ScriptHints, has_checkpoint_dir: bool
) -> str | None:
    if set(history.calls) != {LOOP_CALL} or has_checkpoint_dir:
        return None
    if not (hints.saves_state or history.saves):
        return "it uses neither the Trainer nor save_state, and --checkpoint-dir is not set"
    if not hints.loop_can_resume:
        return "the script has no resume flag that we know; name one with --resume-flag=FLAG"
    return None


def has_second_chance(
    history: History, hints: ScriptHints, has_checkpoint_dir: bool, retries: int | None
) -> bool:
    """Whether an attempt that we ended now could be followed by one that resumes it."""
    is_lost_loop = why_loop_cannot_resume(history, hints, has_checkpoint_dir)
    return not (history.stood_back or is_lost_loop or retries == 0)


def obstacle_to_restart(
    history: History,
    hints: ScriptHints,
    *,
    is_in_view: bool,
    has_unrecorded_checkpoint: bool,
    has_good_checkpoint: bool,
    has_checkpoint_dir: bool,
    retries_were_asked_for: bool,
) -> str | None:
    if history.stood_back:
        return history.stood_back
    if retries_were_asked_for:
        return None
    reason = why_loop_cannot_resume(history, hints, has_checkpoint_dir)
    if not is_in_view and not has_checkpoint_dir:
        reason = "no rank reported in"
    elif has_unrecorded_checkpoint and not history.calls and not has_checkpoint_dir:
        reason = "it has saved checkpoints, in a training that we did not see"
    elif not has_good_checkpoint:
        warned = {
            call
            for call, ranks in history.calls.items()
            if any(r.cannot_resume for r in ranks.values())
        }
        problems = (save.problem for save in history.saves.values() if save.call not in warned)
        if problem := next(filter(None, problems), None):
            reason = f"its checkpoints cannot be resumed ({problem})"
    return reason and f"{reason}; --retries N would start it again from step 0"
