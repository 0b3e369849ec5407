"""What the agent and the supervisor say to each other: one JSON object a line, on a Unix socket.

Standard library only. A message is a frozen dataclass of JSON values (lists, not tuples). A
request is a message that the sender blocks on until the supervisor answers with another.
"""

import json
from dataclasses import dataclass
from typing import ClassVar

RUNTIME_DIR_VARIABLE = "SAFELAUNCH_RUNTIME_DIR"
CHECKPOINT_VARIABLE = "SAFELAUNCH_CHECKPOINT"
ATTEMPT_VARIABLE = "SAFELAUNCH_ATTEMPT"
# Set by a rank, so that the agent stays out of the programs that the rank starts.
RANK_VARIABLE = "SAFELAUNCH_RANK_PROCESS"
SOCKET_NAME = "socket"
REQUEST_MARK = b"?"  # begins the line of a request, so that even an unexpected one gets an answer


class Phase:
    """Where a rank is. The names appear in the journal and in JSON output."""

    DATA = "data"  # imports and data preparation: everything before the first load
    LOAD = "load"
    SETUP = "setup"
    RESUME = "resume"
    TRAIN = "train"
    EVALUATE = "evaluate"
    SAVE = "save"
    FINAL = "final"  # after train(): the final save, merge or evaluation


class Message:
    by_name: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.by_name[cls.__name__] = cls


@dataclass(frozen=True)
class Proceed(Message):
    """Go on: the answer to a request that only had to be recorded, or that we cannot help with."""


@dataclass(frozen=True)
class Notice(Message):
    """A line for the user. The supervisor prints each distinct text once."""

    text: str


@dataclass(frozen=True)
class Progress(Message):
    phase: str
    step: int | None = None


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything that is not a message."""
    try:
        name, fields = json.loads(line)
        return Message.by_name[name](**fields)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a message: {line[:80]!r}") from error
