"""Messages about a process's life."""

from typing import Any

from safelaunch.protocol import Message

FEATURE_OFF_PREFIX = "without:"  # before a feature's name, in the adjustments
BUILD_LOCK_PREFIX = "build-lock-"  # of a link in the runtime folder, to a lock that a rank holds


class Hello(Message):
    """Request, from every Python process of the job that no rank started. Answer: Welcome."""

    pid: int
    parent_pid: int
    local_rank: int | None


class Welcome(Message):
    seed: int
    adjustments: dict[str, int]
    lifeline: str | None  # a FIFO whose only writer is the supervisor
    slot: int | None = None  # on the shared step state
    is_launcher: bool = False  # accelerate, torchrun or deepspeed, as we started it
    checkpoint_folders: list[str] = []  # where the job may read one
    file_saves_in: str | None = None  # where a plain `torch.save` may be a checkpoint
    saves_loops: bool = False
    loop_checkpoints: list[str] = []  # of ours, that a hand-written loop is to go on from
    settings_changed: bool = False  # since those were made
    run_folder: str = ""


class RankInfo(Message):
    """This process is a rank. A single process counts as one once it loads or trains."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int


class Raised(Message):
    """An exception reached the top of the script."""

    type_name: str
    text: str
    was_loading_checkpoint: bool = False
    chain: list[dict[str, Any]] = []  # itself, and then its causes


class CollectiveError:
    """The names in torch's `ErrorType`."""

    TIMEOUT = "TIMEOUT"
    FAULT = "COMM_ERROR"


class CollectiveFailed(Message):
    """NCCL's watchdog has found an error. It will end the process with no exception."""

    error: str


class FeatureFailed(Message):
    """One of our hooks failed where it could not be skipped."""

    feature: str
    error: str


class Uses(Message):
    """How much the rank now uses of things that a remedy can change, by `Usage`'s field names."""

    amounts: dict[str, int]


class Prepares(Message):
    """The process is in `datasets.map`, at this line of the script. With no line, it has left."""

    place: str
    processes: int
    shards_at_once: int


class Goodbye(Message):
    """The process is exiting of its own accord. One that is killed never says this."""


class ChildExited(Message):
    """From a launcher, which alone learns how a rank ended. A negative status is a signal."""

    pid: int
    status: int
    rank: int | None = None  # if it was started as one
