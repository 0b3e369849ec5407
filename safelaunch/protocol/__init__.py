"""What the agent and the supervisor say to each other: one JSON object a line, on a Unix socket.

Standard library only. A message is a record of JSON values (lists, not tuples). A
request is a message that the sender blocks on until the supervisor answers with another.
Several may be open at once, from threads and signal handlers, so each has a number:

    a message   <LINE_START>["Notice", {"text": "..."}]
    a request   <LINE_START>?7 TrainPlan ["TrainBegins", {...}]
    its answer  <LINE_START>7 ["TrainPlan", {...}]
"""

import copy
import json
from typing import TYPE_CHECKING, ClassVar

RUNTIME_DIR_VARIABLE = "SAFELAUNCH_RUNTIME_DIR"
CHECKPOINT_VARIABLE = "SAFELAUNCH_CHECKPOINT"
ATTEMPT_VARIABLE = "SAFELAUNCH_ATTEMPT"
# Set by a rank, so that the agent stays out of the programs that the rank starts.
RANK_VARIABLE = "SAFELAUNCH_RANK_PROCESS"
SOCKET_NAME = "socket"
# Never part of JSON. It shows where a signal handler's line has cut into another.
LINE_START = b"\x1e"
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


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Message:
    """Subclasses read like frozen dataclasses, which would cost every process 1 ms a class."""

    by_name: ClassVar[dict[str, type["Message"]]] = {}
    _names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        Message.by_name[cls.__name__] = cls
        cls._names = tuple(cls.__annotations__)

    def __init__(self, *args: object, **kwargs: object) -> None:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        defaults = {name: value for name, value in vars(type(self)).items() if name in self._names}
        values = {name: copy.copy(value) for name, value in defaults.items()} | given
        if values.keys() != set(self._names) or len(given) != len(args) + len(kwargs):
            raise TypeError(f"{type(self).__name__} takes {', '.join(self._names)}")
        vars(self).update({name: values[name] for name in self._names})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Proceed(Message):
    """Go on: the answer to a request that only had to be recorded, or that we cannot help with."""


class Notice(Message):
    """A line for the user. The supervisor prints each distinct text once."""

    text: str


class Progress(Message):
    phase: str
    step: int | None = None


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def request_heading(number: int, answer_type: type[Message]) -> bytes:
    return b"%s%s%d %s " % (LINE_START, REQUEST_MARK, number, answer_type.__name__.encode())


def answer_heading(number: int) -> bytes:
    return b"%s%d " % (LINE_START, number)


def decode(line: bytes) -> Message:
    """Raises ValueError for anything that is not a message."""
    try:
        name, fields = json.loads(line)
        return Message.by_name[name](**fields)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a message: {line[:80]!r}") from error
