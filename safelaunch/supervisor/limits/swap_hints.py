"""The swap that this machine has or could have, for the hints."""

import os

from safelaunch.host import swap_file
from safelaunch.host.cgroups import own_cgroup
from safelaunch.host.swap import swap_supply, swaps_at_its_limit
from safelaunch.policy.swap import Spike, SwapSupply
from safelaunch.policy.swap_hints import SwapSituation, hint_lines
from safelaunch.settings import Settings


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
