"""Messages about the checkpoints that we make of a hand-written loop, or of a Lightning fit."""

from safelaunch.protocol import Message
from safelaunch.protocol.training import DataCheck

LOOP_FEATURE = "checkpoints of a hand-written loop"
LOOP_FILE_PREFIX = "safelaunch_loop_"


def loop_file_names(rank: int | str) -> tuple[str, str]:
    """In such a checkpoint: the rank's position in the script, and its state."""
    return f"{LOOP_FILE_PREFIX}{rank}.json", f"{LOOP_FILE_PREFIX}{rank}.zip"


class CannotSave(Message):
    """Takes `CanSave` back: only the script can decide to save."""


class LoopLength(Message):
    """The step at which this training seems to end. It is only shown, and decides nothing."""

    last_step: int | None


class LoopEnds(Message):
    """Request: another training may follow, and a resume will need this one's end.

    Answer: EmergencyPlan, once every rank has asked.
    """

    training: int
    state_bytes: int


class LoopResumes(Message):
    """Request, at the saved position and before any state is put back. Answer: Proceed."""

    training: int
    description: dict[str, str]
    traits: list[str]
    data_check: str = DataCheck.NOT_COMPARED


class LoopGivesWay(Message):
    """The script has loaded a newer checkpoint than ours, whose save we did not see."""

    path: str


class LoopMisfits(Message):
    """Request: the script cannot go on from this checkpoint. The attempt ends, with no answer."""

    reason: str
