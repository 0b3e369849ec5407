"""What a save is made of, whether an unsealed one is whole, and whether its name tells its step.

accelerate's own example does: it takes up its count from the step within the epoch. It also reads
its position from the folder's name, so a resume from such a save would train whole epochs again.
"""

import functools
import operator
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, Saved
from safelaunch.protocol.files import Holds

_SAVES_COMPARED = 3
_STATE_NAME = re.compile(r".*(\d|last|latest|checkpoint|ckpt|state|snapshot).*", re.IGNORECASE)

_NAMED_BY_STEP = re.compile(r"(.*step\D?)(\d+)", re.IGNORECASE)
_MOST_STEPS_REPEATED = 1  # by a loop that counts from 0, and resumes at the saved step
_MOST_COUNTED_PER_STEP = 1.25  # a loop also counts the steps that fp16's scaler skips


def series_of(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _earlier(history: History, save: Saved) -> list[Saved]:
    """Of its own series, if it has begun one."""
    saves = (each for each in history.candidates(save.call) if each.serial < save.serial)
    whole = [x for x in saves if x.written and x.sealed and not x.is_private]
    series = series_of(save.location)
    return ([x for x in whole if series_of(x.location) == series] or whole)[:_SAVES_COMPARED]


def _shape(save: Saved, with_added: bool) -> Counter[str]:
    """A Trainer's own files come and go with its settings, and are judged by its layout."""
    names = [*save.added * with_added, *save.written * bool(save.holds)]
    return Counter(series_of(name) for name in names if save.files.get(name, (0, 0))[0])


def lacks_usual_files(history: History, save: Saved) -> bool:
    """Those that each of the saves before had, or that the last one has left in its folder."""
    earlier = _earlier(history, save)
    if not earlier or lacks_usual_rename(history, save):
        return False
    shapes = [_shape(each, each.entry == ".") for each in earlier]
    is_in_place = earlier[0].location == save.location
    usual = shapes[0] if is_in_place else functools.reduce(operator.and_, shapes)
    return bool(usual - _shape(save, with_added=True))


def lacks_usual_rename(history: History, save: Saved) -> bool:
    earlier = _earlier(history, save)
    return bool(earlier) and not save.was_renamed and all(each.was_renamed for each in earlier)


def is_named_as_state(name: str) -> bool:
    return bool(_STATE_NAME.fullmatch(name))


def is_resume_point(name: str, holds: Collection[str]) -> bool:
    """Weights alone are an export, such as `best.pt`, unless the name gives their place."""
    has_more = bool(set(holds) - {Holds.WEIGHTS, Holds.TRAINED})
    return has_more or (bool(holds) and is_named_as_state(name))


def is_before_training(history: History, save: Saved) -> bool:
    """A restarted script's save of its first state must not take the place of real progress."""
    has_later = any(each.step > 0 and not each.is_adopted for each in history.candidates(LOOP_CALL))
    return save.call == LOOP_CALL and save.step == 0 and has_later


def entry_of(
    holds: Mapping[str, Collection[str]], is_numbered_folder: bool, loads_from_folder: bool | None
) -> str:
    """What a script that has saved these files expects to be handed: one, or `.` for them all."""

    def strength(name: str) -> tuple[bool, ...]:
        kinds = holds[name]
        has = (kind in kinds for kind in (Holds.WEIGHTS, Holds.OPTIMIZER, Holds.TRAINED))
        return is_resume_point(name, kinds), *has, series_of(name) != name, is_named_as_state(name)

    name = max(holds, key=strength)  # of equals, the first that was written
    if is_numbered_folder and (len(holds) > 1 or loads_from_folder is None):
        return "."
    has_own_number = series_of(PurePath(name).stem) != PurePath(name).stem
    return "." if loads_from_folder and not has_own_number else name


def members_of(holds: Mapping[str, Collection[str]], entry: str) -> list[str]:
    """Beside a file with the whole state, others of another series are not needed."""
    if entry == "." or not {Holds.WEIGHTS, Holds.OPTIMIZER} <= set(holds[entry]):
        return sorted(holds)
    exports = (name for name in holds if not is_resume_point(name, holds[name]))
    return sorted(holds.keys() - set(exports))


def lacks_part(history: History, save: Saved) -> bool:
    """Of a save of files, when a further one at its step is torn. That may be just an export."""
    has_all = {Holds.WEIGHTS, Holds.OPTIMIZER} <= set(save.holds) and save.entry != "."
    is_first = not _earlier(history, save)
    return lacks_usual_files(history, save) or (is_first and not has_all)


def _name_parts(save: Saved) -> tuple[str, int] | None:
    match = _NAMED_BY_STEP.fullmatch(PurePath(save.location).name)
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
        f"since it resumed from {PurePath(resumed.location).name}, the script names them after "
        f"steps that it had passed; a retry goes back to step {resumed.step}"
    )
    has_gone_back = number <= resumed_number or any(
        each.problem == problem for each in history.saves.values()
    )
    return problem if has_gone_back else None


def has_counted_back(before: Mapping[str, int], now: Mapping[str, int]) -> bool:
    """Of the counters in two saves. A step within its epoch may go down, if the epoch goes up."""
    return before.keys() == now.keys() and before != now and all(now[x] <= before[x] for x in now)


def has_lost_count(earlier_paths: Sequence[str], path: str) -> bool:
    """Whether the numbers in a series had only gone up before a resume, and now do not."""

    def numbers(each: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", each)))

    series = [numbers(each) for each in earlier_paths if series_of(each) == series_of(path)]
    is_numbered = series_of(name := PurePath(path).name) != name
    has_risen = all(before < after for before, after in pairwise(series))
    return is_numbered and bool(series) and has_risen and numbers(path) <= series[-1]
