"""Messages about saving now, and then stopping."""

from signal import SIGHUP, SIGTERM, SIGURG, SIGUSR1, SIGUSR2

from safelaunch.protocol import Message

ENDING_SIGNALS = (SIGTERM, SIGHUP)  # these stop a script that has a handler for them too
SAVE_SIGNALS = (*ENDING_SIGNALS, SIGUSR1, SIGUSR2)
STACK_SIGNAL = SIGURG  # ignored by default, so it cannot end a process that lacks our handler
RUNS_PYTHON_LINE = "Python code is running\n"  # in a stack file, ahead of an answer
COLLECTIVES_PREFIX = "Collectives started: "  # there too, before a JSON object of counts by group
EMERGENCY_FEATURE = "rescue checkpoints"


def stack_file_name(pid: int | str) -> str:
    return f"stack-{pid}"


def stack_request_name(pid: int) -> str:
    """A FIFO beside that file. To open it for writing is to ask for the stack."""
    return f"{stack_file_name(pid)}.request"


class CanSave(Message):
    """This training can save at any boundary."""

    last_step: int | None  # None in a hand-written loop
    weights_bytes: int  # the most that a save may add to the rank's memory
    state_bytes: int


class AtTarget(Message):
    """Request, at the agreed boundary. Answer: EmergencyPlan."""

    has_checkpoint: bool


class EmergencyPlan(Message):
    folder: str | None
    most_growth_bytes: int | None = None  # if the memory is running out


class MayStop(Message):
    """Request: stopping here would lose nothing. Answer: Proceed, unless the attempt ends."""

    step: int
