"""Setting a group's limits on cgroup v1, through cgroupspy."""

import errno
import os
from typing import Any

from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.protocol.debug import suppress

# Drop page cache before swapping the job out: every step touches the weights and optimizer state.
SWAPPINESS = 10
_NO_LIMIT = -1


def _controller(group: Cgroup) -> Any:
    from cgroupspy.controllers import MemoryController
    from cgroupspy.nodes import Node

    return MemoryController(Node(os.fsencode(group.path)))


def check_parent(parent: Cgroup) -> None:
    if not parent.read("memory.stat"):  # as under gVisor, which takes a limit and ignores it
        raise OSError(errno.ENOTSUP, "the memory controller here keeps no statistics")
    if parent.read("memory.use_hierarchy") == "0" and parent.limit_bytes() is not None:
        raise OSError(errno.EPERM, f"a child of {parent.name} would escape its limit")


def accounts_for_swap(group: Cgroup) -> bool:
    return (group.path / "memory.memsw.limit_in_bytes").exists()


def forbids_swap(group: Cgroup) -> bool:
    """Where the kernel does not account for swap, this is how Slurm and Docker forbid it."""
    is_zero = group.read("memory.swappiness") == "0"
    return (
        is_zero
        and not accounts_for_swap(group)
        and any(each.limit_bytes() for each in group.lineage())
    )


def set_limits(group: Cgroup, limit_bytes: int, swap_bytes: int | None) -> None:
    controller = _controller(group)
    # The limit on RAM and swap together may never be below the one on RAM.
    if group.swap_limit_bytes() is not None:
        controller.memsw_limit_in_bytes = _NO_LIMIT
    controller.limit_in_bytes = limit_bytes
    if swap_bytes is not None and accounts_for_swap(group):
        controller.memsw_limit_in_bytes = limit_bytes + swap_bytes
    parent = Cgroup(group.version, group.mount, group.path.parent)
    is_off = (swap_bytes == 0 and not accounts_for_swap(group)) or forbids_swap(parent)
    with suppress(OSError):  # a sandbox's imitation of cgroups may have the limit alone
        controller.swappiness = 0 if is_off else SWAPPINESS
