"""What `safelaunch clean` may remove."""

from enum import Enum, auto


class Kind(Enum):
    CHECKPOINT = auto()  # ours, its link, or the backup of the script's
    TORN = auto()
    MOVED = auto()  # we did not see it written, or it may still be of use, so it is the user's


class RunState(Enum):
    FINISHED = auto()
    UNFINISHED = auto()
    LIVE = auto()
    ANOTHER_USERS = auto()


def removable(state: RunState, is_named: bool, has_emergency_save: bool) -> set[Kind]:
    """A finished run keeps an emergency save only if a rank failed, so its end is in doubt."""
    if state in (RunState.LIVE, RunState.ANOTHER_USERS):
        return set()
    if is_named or (state is RunState.FINISHED and not has_emergency_save):
        return {Kind.CHECKPOINT, Kind.TORN}
    return {Kind.TORN} if state is RunState.FINISHED else set()
