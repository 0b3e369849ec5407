"""How much swap there is, and how much of it the limits above a group let it have."""

from collections.abc import Iterable
from pathlib import Path

from safelaunch.host.cgroups import Cgroup, read_counters, read_text
from safelaunch.policy.swap import SwapSupply
from safelaunch.sizes import KIB


def swap_supply(groups: Iterable[Cgroup], root: Path = Path("/")) -> SwapSupply:
    meminfo = read_counters(root / "proc/meminfo")
    rooms = [
        (max(0, limit_bytes - group.swapped_bytes()), group)
        for group in groups
        if (limit_bytes := group.swap_limit_bytes()) is not None
    ]
    allowed_bytes, tightest = min(rooms, key=lambda room: room[0], default=(None, None))
    return SwapSupply(
        total_bytes=meminfo.get("SwapTotal", 0) * KIB,
        free_bytes=meminfo.get("SwapFree", 0) * KIB,
        allowed_bytes=allowed_bytes,
        limit_file=str(_limit_file(tightest)) if tightest else "",
    )


def _limit_file(group: Cgroup) -> Path:
    return group.path / ("memory.swap.max" if group.version == 2 else "memory.memsw.limit_in_bytes")


def swaps_at_its_limit(group: Cgroup, root: Path = Path("/")) -> bool:
    """With a swappiness of 0, the kernel kills in a full cgroup where it could have swapped."""
    path = (
        group.path / "memory.swappiness" if group.version == 1 else root / "proc/sys/vm/swappiness"
    )
    return read_text(path).strip() != "0"
