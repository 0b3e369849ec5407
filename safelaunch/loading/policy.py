"""Whether ranks share one copy of the weights, where it lies, and who may load when."""

import math
from collections.abc import Sequence

from msgspec import Struct

# Set-up needs about as much again as the weights (casts, flattening, broadcast buffers).
COMFORTABLE_SHARE_OF_HEADROOM = 0.5
# The rest is for what ranks allocate between two looks at the headroom.
USABLE_SHARE_OF_HEADROOM = 0.85
# The job's checkpoints may go to the same disk, and its loader workers use shared memory.
USABLE_SHARE_OF_FREE_SPACE = 0.5
# A load's peak is sampled, so its very top can be missed.
MEASURED_COST_MARGIN = 1.25
# Longer than a pause between two files, and far shorter than any collective's timeout.
IDLE_TURN_S = 3.0
# An idle holder may only be waiting for its own workers. Where one more copy would be fatal,
# patience costs nothing.
IDLE_TURN_WITHOUT_ROOM_S = 60.0
# For a rank that waits by spinning. Half of NCCL's default timeout.
LONGEST_TURN_AFTER_LOAD_S = 300.0
_SHARE_OF_TIMEOUT = 0.5


class Place(Struct, frozen=True):
    """A node-local file system that could hold shared weights."""

    folder: str
    in_memory: bool
    free_bytes: int
    our_bytes: int  # already there, from an earlier load or attempt


class Demand(Struct, frozen=True):
    """One model, as the first rank to load it finds things."""

    copy_bytes: int
    ranks: int
    headroom_bytes: int

    @property
    def is_comfortable(self) -> bool:
        return self.ranks * self.copy_bytes <= self.headroom_bytes * COMFORTABLE_SHARE_OF_HEADROOM


def wants_sharing(setting: str, forced_by_remedy: bool, demand: Demand) -> bool:
    if setting != "auto":
        return setting == "on"
    if demand.ranks == 1:
        # Nobody to share with, but the kernel can reclaim a copy that lies in a file.
        return demand.copy_bytes > demand.headroom_bytes * USABLE_SHARE_OF_HEADROOM
    return forced_by_remedy or not demand.is_comfortable


def choose_places(places: Sequence[Place], demand: Demand) -> dict[str, int]:
    """Folders in the order to fill them, with the bytes to leave free. Empty: no room."""
    keep_free_bytes_by_folder = {}
    total_room_bytes = 0
    memory_left_bytes = max(0, int(demand.headroom_bytes * USABLE_SHARE_OF_HEADROOM))
    for place in sorted(places, key=lambda place: place.in_memory):
        allowed_bytes = int((place.free_bytes + place.our_bytes) * USABLE_SHARE_OF_FREE_SPACE)
        new_bytes = max(0, allowed_bytes - place.our_bytes)
        if place.in_memory:
            new_bytes = min(new_bytes, memory_left_bytes)
            memory_left_bytes -= new_bytes
        if new_bytes or place.our_bytes:
            keep_free_bytes_by_folder[place.folder] = place.free_bytes - new_bytes
            total_room_bytes += new_bytes + place.our_bytes
    return keep_free_bytes_by_folder if total_room_bytes >= demand.copy_bytes else {}


def load_cost_bytes(copy_bytes: int, measured_bytes: int | None) -> int:
    """A load straight to a GPU costs far less than a copy, which the first rank's turn shows."""
    return copy_bytes if measured_bytes is None else int(measured_bytes * MEASURED_COST_MARGIN)


def may_start_turn(
    cost_bytes: int, holders_to_come_bytes: Sequence[int], headroom_bytes: int, cap: int | None
) -> bool:
    """`holders_to_come_bytes` is what each holder of a turn has yet to allocate."""
    if not holders_to_come_bytes:
        return True  # waiting would free nothing
    if cap is not None and len(holders_to_come_bytes) >= cap:
        return False
    return cost_bytes + sum(holders_to_come_bytes) <= headroom_bytes * USABLE_SHARE_OF_HEADROOM


def is_turn_stale(
    idle_s: float, since_load_s: float, next_load_fits: bool, collective_timeout_s: float = 0
) -> bool:
    """Whether the holder may be waiting, in a way that we cannot see, for a rank in the queue."""
    longest_idle_s = IDLE_TURN_S if next_load_fits else IDLE_TURN_WITHOUT_ROOM_S
    longest_s = min(LONGEST_TURN_AFTER_LOAD_S, collective_timeout_s * _SHARE_OF_TIMEOUT or math.inf)
    return idle_s >= longest_idle_s or since_load_s >= longest_s


def positions_equal_everywhere(contents_by_rank: Sequence[Sequence[str]]) -> list[int]:
    if len({len(contents) for contents in contents_by_rank}) != 1:
        return []
    columns = enumerate(zip(*contents_by_rank, strict=True))
    return [position for position, names in columns if names[0] and len(set(names)) == 1]


def is_crowded(place: Place, demand: Demand) -> bool:
    """Whether the job's checkpoints may need the disk more than a retry needs the files."""
    return not place.in_memory and demand.copy_bytes * 10 > place.free_bytes
