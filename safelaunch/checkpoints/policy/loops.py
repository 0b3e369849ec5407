"""Whether a hand-written loop goes on from checkpoints of ours, and what has changed since."""

from collections.abc import Sequence

from safelaunch.checkpoints.policy.resume import edits_since, launch_at
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import Saved

Copy = tuple[Saved, str]  # a save, and where a good copy of it lies


def choose(ours: Sequence[Copy], scripts: Copy | None, script_can_resume: bool) -> list[Copy]:
    """`ours` has each training's newest. They are used if they are at least as new."""
    in_order = sorted(ours, key=lambda copy: -copy[0].call)
    if in_order and scripts and script_can_resume and scripts[0].step > in_order[-1][0].step:
        return []
    return in_order


def changes_since(history: History, hints: ScriptHints, save: Saved) -> list[str]:
    then, now = launch_at(history, save.time_s), history.launches[-1]
    has_only_moved = bool(then.portable_key) and then.portable_key == now.portable_key
    has_other_command = then.key != now.key and not has_only_moved
    return [
        *["the command is another"] * has_other_command,
        *["a remedy of yours has changed the command"] * (history.own_remedy_s > save.time_s),
        *edits_since(history, hints, save),
    ]
