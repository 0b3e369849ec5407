"""Messages about saving now, and then stopping."""

from signal import SIGTERM, SIGURG, SIGUSR1, SIGUSR2

from safelaunch.protocol import Message

SAVE_SIGNALS = (SIGTERM, SIGUSR1, SIGUSR2)
STACK_SIGNAL = SIGURG  # ignored by default, so it cannot end a process that lacks our handler
RUNS_PYTHON_LINE = "Python code is running\n"  # in a stack file, ahead of an answer
RESCUE_FEATURE = "rescue checkpoints"


def stack_file_name(pid: int | str) -> str:
    return f"stack-{pid}"


def stack_bell_name(pid: int) -> str:
    """A FIFO beside that file. To open it for writing is to ask for the stack."""
    return f"{stack_file_name(pid)}.bell"


class CanSave(Message):
    """This `train()` call can save at any boundary."""

    last_step: int
    weights_bytes: int
    state_bytes: int


class AtTarget(Message):
    """Request, at the agreed boundary. Answer: RescuePlan."""

    has_checkpoint: bool


class RescuePlan(Message):
    folder: str | None


class MayStop(Message):
    """Request: stopping here would lose nothing. Answer: Proceed, unless the attempt ends."""

    step: int
