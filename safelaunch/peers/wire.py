"""What a supervisor and its store process say to each other: one JSON value a line."""

from typing import Literal

from msgspec import Struct


class Meeting(Struct, frozen=True):
    """The first line, to the store process. Each later one is a message to send."""

    host: str
    port: int
    node: int
    nodes: int
    job: str  # the same on this job's nodes, and on no other job's
    secret: str | None
    secret_files: list[str]  # used where no secret is given
    timeout_s: float


class Event(Struct, frozen=True):
    """A line from the store process."""

    kind: Literal["up", "joined", "message", "stranger", "lost", "failed"]
    node: int
    text: str
    time_s: float  # on the monotonic clock, which the processes of a machine share
