"""Messages about host RAM outside the training step."""

from safelaunch.protocol import Message


class AskHeadroom(Message):
    """Request. Answer: Headroom."""


class Headroom(Message):
    free_bytes: int  # what this node's part of the job could still take


class MayHelp(Message):
    """What the user could change if RAM ran out in the work that the rank is now doing.

    It replaces the rank's last one. The likeliest comes first, and none says that the work is over.
    """

    advice: list[str]


class Gathering(Message):
    """Request, as an evaluation's predictions grow. Answer: GatherInFile, or Proceed."""

    projected_bytes: int  # of one rank's arrays, at the evaluation's end
    held_bytes: int  # of those, what is in host RAM already
    batch_bytes: int
    output_folder: str
    has_run_out: bool  # in an earlier attempt's evaluation


class GatherInFile(Message):
    folder: str | None  # None: no disk has room, so leave out only the second copy
    notice: str | None  # for the user, with the attempt's first such answer
