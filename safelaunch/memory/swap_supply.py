"""The swap that this machine has or could have, and how much of it the limits leave."""

import os
from collections.abc import Iterable
from pathlib import Path

from safelaunch.host.files import read_counters, read_text
from safelaunch.memory import swap_file
from safelaunch.memory.cgroups.reading import Cgroup, own_cgroup
from safelaunch.memory.policy.swap import Spike, SwapSituation, SwapSupply, hint_lines
from safelaunch.settings import Settings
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


def supply_here() -> SwapSupply:
    """Under the limits that we were started under."""
    own = own_cgroup()
    return swap_supply(own.lineage() if own else ())


def situation_here(settings: Settings, wanted_bytes: int) -> SwapSituation:
    own = own_cgroup()
    new_file = swap_file.suggested_path(wanted_bytes)
    return SwapSituation(
        supply=supply_here(),
        setting=settings.swap,
        swaps_at_its_limit=own is None or own.version == 1 or swaps_at_its_limit(own),
        new_file=str(new_file) if new_file else None,
        is_root=os.geteuid() == 0,
        has_swap_file=settings.swap_file is not None,
    )


def swap_hints(spike: Spike | None, settings: Settings) -> list[str]:
    if spike is None:
        return []
    is_here = not settings.assume_memory
    return hint_lines(spike, situation_here(settings, spike.swap_bytes) if is_here else None)
