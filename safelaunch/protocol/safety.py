"""Messages about safety checkpoints: all ranks save at one step, and go on."""

from safelaunch.protocol import Message

SAFETY_FEATURE = "safety checkpoints"


class AtSafetyPoint(Message):
    """Request, where the save would begin. Answer: SafetyPlan, once every rank has asked."""

    boundary: int  # the one that was agreed
    step: int
    can_save: bool = True
    doubt: str | None = None  # why a resume from it would be less exact than the script's own


class SafetyPlan(Message):
    folder: str
    must_be_exact: bool


class SafetySaveEnded(Message):
    """Request. Answer: Proceed, once every rank has asked, so that none is left in a collective."""

    problem: str | None
    must_restart: bool = False  # the script's code was cut short, and may have left things undone


class EvaluationAhead(Message):
    """Request, at the boundary a step before one. Answer: Proceed, once a save there is settled."""

    step: int  # after which it comes
    need_bytes: int  # a guess, for this rank; 0 after the first one of a `train()` call
    headroom_bytes: int
