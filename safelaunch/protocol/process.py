"""Messages about a process's life."""

from dataclasses import dataclass

from safelaunch.protocol import Message


@dataclass(frozen=True)
class Hello(Message):
    """Request, from every Python process of the job that no rank started. Answer: Welcome."""

    pid: int
    parent_pid: int
    local_rank: int | None


@dataclass(frozen=True)
class Welcome(Message):
    seed: int
    adjustments: dict[str, int]
    lifeline: str | None  # a FIFO whose only writer is the supervisor


@dataclass(frozen=True)
class RankInfo(Message):
    """This process is a rank. A single process counts as one once it loads or trains."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int


@dataclass(frozen=True)
class Raised(Message):
    """An exception reached the top of the script."""

    type_name: str
    text: str


@dataclass(frozen=True)
class Goodbye(Message):
    """The process is exiting of its own accord. One that is killed never says this."""


@dataclass(frozen=True)
class ChildExited(Message):
    """From a launcher, which alone learns how a rank ended. A negative status is a signal."""

    pid: int
    status: int
