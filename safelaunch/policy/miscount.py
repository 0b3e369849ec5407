"""Loops that lose count when they resume, and then name their saves after an earlier step.

accelerate's own example does: it takes up its count from the step within the epoch. It also reads
its position from the folder's name, so a resume from such a save would train whole epochs again.
"""

import re
from pathlib import PurePath

from safelaunch.policy.history import History
from safelaunch.policy.records import LOOP_CALL, Saved

_NAMED_BY_STEP = re.compile(r"(.*step\D?)(\d+)", re.IGNORECASE)
_MOST_STEPS_REPEATED = 1  # by a loop that counts from 0, and resumes at the saved step
_MOST_COUNTED_PER_STEP = 1.25  # a loop also counts the steps that fp16's scaler skips


def _name_parts(save: Saved) -> tuple[str, int] | None:
    match = _NAMED_BY_STEP.fullmatch(PurePath(save.path).name)
    return (match[1], int(match[2])) if match else None


def _is_count_of(steps: int, number: int) -> bool:
    return steps - _MOST_STEPS_REPEATED <= number <= steps * _MOST_COUNTED_PER_STEP


def why_misnamed(history: History, save: Saved) -> str | None:
    """Only where the names had been the steps, and went back just after a resume."""
    parts = _name_parts(save)
    if save.call != LOOP_CALL or parts is None:
        return None
    prefix, number = parts
    earlier = (each for each in history.candidates(LOOP_CALL) if each.serial != save.serial)
    resumed = next(earlier, None)
    if resumed is None or resumed.time_s >= history.attempt_began_s:
        return None
    resumed_prefix, resumed_number = _name_parts(resumed) or ("", 0)
    were_steps = _is_count_of(resumed.step, resumed_number)
    if resumed_prefix != prefix or not were_steps or save.step - number <= _MOST_STEPS_REPEATED:
        return None
    if resumed.is_adopted and _is_count_of(save.step - resumed.step, number):
        return None  # a new training, which starts from another's state
    problem = (
        f"since it resumed from {PurePath(resumed.path).name}, the script names them after steps "
        f"that it had passed; a retry goes back to step {resumed.step}"
    )
    has_gone_back = number <= resumed_number or any(
        each.problem == problem for each in history.saves.values()
    )
    return problem if has_gone_back else None
