"""Whether the predictions that an evaluation gathers fit in host RAM, and which disk takes them."""

from collections.abc import Mapping

from safelaunch.protocol.memory import Gathering
from safelaunch.sizes import MIB

# transformers joins each batch to a copy of the rest, and many a `compute_metrics` copies once.
_COPIES = 2
_BATCHES_UNDER_WAY = 3  # the logits, their softmax, and the last batch's
_MOST_SHARE_OF_HEADROOM = 0.85  # malloc keeps some of the ever larger blocks that are freed
_KEPT_FREE_BYTES = 64 * MIB


def peak_bytes(request: Gathering, ranks: int) -> int:
    """If transformers has its way. Each of the node's ranks holds all ranks' predictions."""
    return ranks * (_COPIES * request.projected_bytes + _BATCHES_UNDER_WAY * request.batch_bytes)


def room_bytes(request: Gathering, ranks: int, headroom_bytes: int) -> int:
    return headroom_bytes + ranks * request.held_bytes


def fits(request: Gathering, ranks: int, headroom_bytes: int) -> bool:
    usable_bytes = room_bytes(request, ranks, headroom_bytes) * _MOST_SHARE_OF_HEADROOM
    return peak_bytes(request, ranks) <= usable_bytes and not request.has_run_out


def folder_for(size_bytes: int, free_bytes_by_folder: Mapping[str, int]) -> str | None:
    """The first that has room."""
    needed_bytes = size_bytes + _KEPT_FREE_BYTES
    return next((name for name, free in free_bytes_by_folder.items() if free >= needed_bytes), None)
