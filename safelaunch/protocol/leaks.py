"""What a process answers when it is asked, through the shared step state, what grows in it."""

from typing import Any

from safelaunch.protocol import Message

LOOKS_COMPARED = 3  # so that what was allocated once is not taken for a leak
# In the runtime folder. A loader worker has no connection, so it appends its answers there.
WORKER_ANSWERS_NAME = "worker-growth"


class Holder(Message):
    """One of the script's values. It travels inside `Grown`."""

    name: str
    file: str
    contents: str  # "540 tensors", or empty
    bytes_per_step: float = 0.0
    unsized_per_step: float = 0.0  # objects whose size cannot be read, and nodes of graphs
    has_graphs: bool = False
    has_unread_graph: bool = False  # whose saved tensors were not all sized


class Grown(Message):
    """Since an earlier look of this process's. Each rate counts only if it was steady."""

    pid: int
    look: int  # the number of the request that this answers
    own_bytes_per_step: float  # resident or swapped
    copied_bytes_per_step: float = 0.0  # once shared with its rank, and now a worker's own
    malloc_used_bytes_per_step: float | None = None  # None without glibc 2.33
    malloc_free_bytes_per_step: float | None = None
    holders: list[dict[str, Any]] = []
    most_objects_in: dict[str, Any] | None = None  # a holder, among what a worker's data set holds
    # Of all Python objects, wherever they are held. None unless all of them were examined.
    python_bytes_per_step: float | None = None
    unsized_type: str | None = None  # the most growing one among those whose size cannot be read
