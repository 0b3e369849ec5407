"""The job's swap: how much it may use, and how much more it could be given."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from safelaunch.host import held
from safelaunch.host.policy import Budget
from safelaunch.memory import swap_file
from safelaunch.memory.cgroups.job import JobCgroup, home_cgroup
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.cgroups.v1 import forbids_swap
from safelaunch.memory.policy.swap import (
    NEARLY_ALL,
    PAGING_WINDOW_S,
    PagingSample,
    Spike,
    allowance_bytes,
    lives_in_swap,
    spike_of_kill,
    starting_swap_bytes,
)
from safelaunch.memory.swap_file import SwapFile
from safelaunch.memory.swap_supply import supply_here, swap_hints, swap_supply, swaps_at_its_limit
from safelaunch.protocol.debug import log_swallowed
from safelaunch.remedies.row import SwapUsage, Usage
from safelaunch.remedies.tuning import SWAP
from safelaunch.settings import Settings
from safelaunch.sizes import format_size

if TYPE_CHECKING:
    pass


class PagingWatch:
    """Says so, once, when a job keeps reading itself back from swap."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._samples: deque[PagingSample] = deque()
        self._has_said = False

    def look_at(self, group: Cgroup) -> None:
        samples = self._samples
        if self._has_said or not (swapped_bytes := group.swapped_bytes()):
            samples.clear()
            return
        samples.append(PagingSample(time.monotonic(), swapped_bytes, group.pages_read_back()))
        while len(samples) > 1 and samples[-1].time_s - samples[1].time_s >= PAGING_WINDOW_S:
            samples.popleft()
        if lives_in_swap(samples):
            self._has_said = True
            size = format_size(swapped_bytes)
            self._say(
                f"the job is living in swap: {size} is there, and it has been paging for"
                f" {PAGING_WINDOW_S} s\na load or a save gets through that, but steady training is"
                f" many times slower: give it up to {size} more RAM"
            )


def check_swap_file(settings: Settings) -> Path | None:
    """Where `--swap-file` goes. Raises UsageError if it cannot be made, or would be of no use."""
    if (named := settings.swap_file) is None:
        return None
    if settings.swap == "off":
        raise swap_file.refusal(named, "--swap is off")
    path = swap_file.check_place(named, settings.swap if isinstance(settings.swap, int) else None)
    if (supply := supply_here()).allowed_bytes == 0:
        raise swap_file.refusal(named, f"{supply.limit_file} allows this job no swap")
    return path


class OwnSwap:
    def __init__(self, path: Path, size_bytes: int, say: Callable[[str], None]) -> None:
        self._path, self._say = path, say
        try:
            self._file: SwapFile | None = SwapFile(path, size_bytes)
        except OSError as error:
            raise swap_file.refusal(path, str(error.strerror)) from error

    @property
    def size_bytes(self) -> int:
        return self._file.size_bytes if self._file else 0

    def growth_bytes(self) -> int:
        return swap_file.unasked_room_bytes(self._path.parent, self.size_bytes) if self._file else 0

    def grow_by(self, more_bytes: int) -> None:
        """Between attempts only: the kernel cannot resize a file that is in use."""
        if not (more_bytes := min(more_bytes, self.growth_bytes())):
            return
        size_bytes = self.size_bytes + more_bytes
        if self.remove():
            try:
                self._file = SwapFile(self._path, size_bytes)
            except OSError as error:
                log_swallowed()
                self._say(f"going on without the swap file {self._path}: {error.strerror}")

    def remove(self) -> bool:
        file, self._file = self._file, None
        try:
            if file:
                file.remove()
        except OSError as error:
            log_swallowed()
            word = shlex.quote(str(self._path))
            self._say(
                f"could not remove the swap file: {error.strerror}\n"
                f"remove it with: swapoff {word} && rm {word}"
            )
            return False
        return True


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
        from safelaunch.memory.swap_file import unasked_room_bytes

        if path := check_swap_file(self._settings):
            size = self._settings.swap
            if not isinstance(size, int):
                wanted_bytes = self._granted_bytes or starting_swap_bytes(budget.bytes)
                size = min(wanted_bytes, unasked_room_bytes(path.parent))
            held.note(name, held.SWAP_FILE_NOTE, path)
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

    def advice(self, phase: str, usage: Usage) -> list[str]:
        spike = spike_of_kill(phase, usage.shortfall_bytes, usage.swap, self._foreseen)
        return swap_hints(spike, self._settings)

    def close(self) -> None:
        if self._own:
            self._own.remove()
