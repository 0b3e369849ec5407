"""The job's swap: how much it may use, and how much more it could be given."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from safelaunch.host.cgroup_v1 import forbids_swap
from safelaunch.host.job_cgroup import JobCgroup, home_cgroup
from safelaunch.host.swap import swap_supply, swaps_at_its_limit
from safelaunch.policy.budget import Budget
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.remedies.swap import SWAP
from safelaunch.policy.swap import (
    NEARLY_ALL,
    Spike,
    allowance_bytes,
    spike_of_kill,
    starting_swap_bytes,
)
from safelaunch.policy.swap_usage import SwapUsage
from safelaunch.protocol import Phase
from safelaunch.settings import Settings
from safelaunch.sizes import format_size
from safelaunch.supervisor import leftovers
from safelaunch.supervisor.limits.swap_paging import PagingWatch

if TYPE_CHECKING:
    from safelaunch.supervisor.limits.swap_file import OwnSwap


class JobSwap:
    def __init__(
        self,
        name: str,
        settings: Settings,
        cap: Budget | None,
        budget: Budget,
        cgroup: JobCgroup | None,
        foreseen: Spike | None,
        say: Callable[[str], None],
    ) -> None:
        self._settings, self._cgroup, self._foreseen = settings, cgroup, foreseen
        self._say = say
        self._is_capped = cap is not None
        is_wanted = SWAP not in settings.disable_remedies
        self._granted_bytes = foreseen.swap_bytes if foreseen and is_wanted else 0
        home = home_cgroup()
        self._above = list(home.lineage()) if home else []
        self._group = cgroup.group if cgroup else home
        self._paging = PagingWatch(say)
        self._own: OwnSwap | None = None
        if settings.swap_file:
            self._make_file(name, budget)
        self._supply = swap_supply(self._above)  # as it was when the attempt began
        self._attempt_bytes = self.room_bytes()

    def _make_file(self, name: str, budget: Budget) -> None:
        from safelaunch.host.swap_file import unasked_room_bytes
        from safelaunch.supervisor.limits.swap_file import OwnSwap, check_swap_file

        if path := check_swap_file(self._settings):
            size = self._settings.swap
            if not isinstance(size, int):
                wanted_bytes = self._granted_bytes or starting_swap_bytes(budget.bytes)
                size = min(wanted_bytes, unasked_room_bytes(path.parent))
            leftovers.note(name, leftovers.SWAP_FILE_NOTE, path)
            self._own = OwnSwap(path, size, self._say)
            self._granted_bytes = size

    @property
    def allowance_bytes(self) -> int | None:
        if self._settings.swap == "auto" and not self._supply.total_bytes:
            return None
        return allowance_bytes(
            self._settings.swap, is_capped=self._is_capped, granted_bytes=self._granted_bytes
        )

    @cached_property
    def _can_swap(self) -> bool:
        if self._cgroup and self._cgroup.group.version == 1:  # its swappiness is ours to set
            return not forbids_swap(self._above[0])
        if self._is_capped:  # with no cgroup, the kernel knows of no limit to swap at
            return self._cgroup is not None and swaps_at_its_limit(self._cgroup.group)
        limited = (group for group in self._above if group.limit_bytes() is not None)
        return all(map(swaps_at_its_limit, limited))

    @property
    def summary(self) -> str:
        if not self._supply.total_bytes:
            return "; this machine has no swap" if isinstance(self._settings.swap, int) else ""
        is_enforced = self._cgroup is not None and self._cgroup.can_limit_swap
        if self._settings.swap != "auto" and not is_enforced:
            return "; the kernel does not enforce --swap here"
        if not self._attempt_bytes:
            return "; it cannot use the swap file: see `safelaunch doctor`" if self._own else ""
        where = f", from {self._settings.swap_file}" if self._own else ""
        return f"; {format_size(self._attempt_bytes)} of swap is open to it{where}"

    def grant(self, size_bytes: int) -> None:
        """Before an attempt, with what the remedies have decided."""
        self._supply = swap_supply(self._above)
        if self._settings.swap == "auto" and size_bytes > self._granted_bytes:
            self._granted_bytes = size_bytes
            if self._own and size_bytes > self._supply.free_bytes:
                self._own.grow_by(size_bytes - self._supply.free_bytes)
                self._supply = swap_supply(self._above)
        self._attempt_bytes = self.room_bytes()
        if self._attempt_bytes < size_bytes * NEARLY_ALL:
            self._say(f"only {format_size(self._attempt_bytes)} of that swap is open to it now")

    def review(self) -> None:
        if self._supply.total_bytes and self._group:
            self._paging.look_at(self._group)

    def room_bytes(self) -> int:
        if not self._supply.total_bytes or not self._can_swap:
            return 0
        room_bytes = swap_supply(self._above).room_bytes
        if (allowed_bytes := self.allowance_bytes) is None:
            return room_bytes
        swapped_bytes = self._group.swapped_bytes() if self._group else 0
        return max(0, min(room_bytes, allowed_bytes - swapped_bytes))

    def usage(self, limit: Budget) -> SwapUsage:
        reachable_bytes = self._attempt_bytes
        is_too_pinned = self._foreseen is not None and self._foreseen.is_too_pinned
        if self._settings.swap == "auto" and self._can_swap and not is_too_pinned:
            growth_bytes = self._own.growth_bytes() if self._own else 0
            reachable_bytes = self._supply.within_limits(self._supply.free_bytes + growth_bytes)
        return SwapUsage(self._attempt_bytes, reachable_bytes, limit.bytes)

    def advice(self, outcome: Outcome) -> list[str]:
        from safelaunch.supervisor.limits.swap_hints import swap_hints

        blamed = outcome.diagnosis.blamed
        spike = spike_of_kill(
            blamed.phase if blamed else Phase.DATA,
            outcome.usage.shortfall_bytes,
            outcome.usage.swap,
            self._foreseen,
        )
        return swap_hints(spike, self._settings)

    def close(self) -> None:
        if self._own:
            self._own.remove()
