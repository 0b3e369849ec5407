"""Messages about loading models: turns, shared weights, and the first broadcast."""

from safelaunch.protocol import Message


class WantToLoad(Message):
    """Request. Answer: Share or Turn, which may be long in coming."""

    name: str
    copy_bytes: int  # one private copy, in the dtype that the script asked for
    shareable: bool


class Share(Message):
    """Map the weights from the first of these folders that has them, or has room for them."""

    keep_free_bytes_by_folder: dict[str, int]


class Turn(Message):
    """Load a private copy now."""

    outlasts_load: bool  # memory is tight: keep the turn until the copy has left host RAM


class WroteShared(Message):
    size_bytes: int


class Loaded(Message):
    """The call that loads has returned or raised."""


class TurnOver(Message):
    """The rank's copy has left host RAM, or the rank is about to wait for another."""


class AboutToWait(Message):
    """Request, before the first collective after a turn. Answer: Proceed, once no rank is queued.

    The collective's timeout would otherwise run through all the other ranks' turns.
    """


class AboutToBroadcast(Message):
    """Request, from each member of a group that is about to even out its weights.

    Answer: SkipInBroadcast, the same for every member.
    """

    group_ranks: list[int]
    ordinal: int  # how many such broadcasts this group has had before
    contents: list[str]  # for each tensor, a name for its bytes, or "" if it is private


class SkipInBroadcast(Message):
    positions: list[int]
