"""The job's RAM and swap: limited by a cgroup where we may make one."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from msgspec import Struct

from safelaunch.host import held, processes
from safelaunch.host.files import read_counters
from safelaunch.host.policy import (
    Budget,
    LimitKind,
    cgroup_limit,
    next_limit,
    standing_cap,
)
from safelaunch.memory.budget import kernel_headrooms, unenforced_allocation
from safelaunch.memory.cgroups.job import choose, home_cgroup
from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.policy.swap import Spike
from safelaunch.memory.swap import JobSwap
from safelaunch.memory.swap_supply import swaps_at_its_limit
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.remedies.row import EARLY_STOP_OFF, Adjustments, SwapUsage, Usage
from safelaunch.remedies.tuning import SWAP
from safelaunch.settings import Settings


class OomCounter(Struct, frozen=True):
    kills: int
    counts_only_this_job: bool


class Containment:
    def __init__(
        self,
        name: str,
        budget: Budget,
        cap: Budget | None,
        settings: Settings,
        environ: Mapping[str, str],
        say: Callable[[str], None],
        foreseen: Spike | None = None,
    ) -> None:
        """Raises UsageError if the swap file that the user asks for cannot be made."""
        self.budget = self.limit = budget
        allocation = unenforced_allocation(environ)
        self._may_exceed_budget = (
            settings.force and allocation is not None and budget.kind is LimitKind.SLURM
        )
        caps = (cap or standing_cap(settings.memory_limit), None if settings.force else allocation)
        self.cap = min(filter(None, caps), key=lambda each: each.bytes, default=None)
        self._environ, self._say = environ, say
        self._has_watchdog = settings.watchdog
        first_limit = cgroup_limit(kernel_headrooms(environ), self.cap, used_bytes=0) or budget
        self._choice = choose(name, first_limit.bytes, environ)
        self._cgroup = self._choice.cgroup
        home = home_cgroup()
        self._above = list(home.lineage()) if home else []
        self.parent_kills_all = any(group.kills_as_a_group() for group in self._above)
        try:
            self._swap = JobSwap(name, settings, cap, budget, self._cgroup, foreseen, say)
        except BaseException:
            if self._cgroup:
                self._cgroup.remove()
            raise
        if self._cgroup:
            self.limit = first_limit
            held.note(name, held.CGROUP_NOTE, self._cgroup.group.path)
            self._set_limits(first_limit)
            # Under `none` the command may be a shell script that deals with a kill by itself.
            if settings.launcher != "none":
                with suppress(OSError):
                    self._cgroup.kill_as_a_group()

    @property
    def summary(self) -> str:
        if self._may_exceed_budget:
            return f"--force lets the job exceed it{self._swap.summary}"
        if self._cgroup:
            where = " in a systemd scope" if self._choice.kind == "scope" else ""
            return f"a cgroup{where} holds the job to it{self._swap.summary}"
        action = "enforces it by watching" if self.cap or self._has_watchdog else "only watches"
        return f"with no cgroup ({self._choice.obstacle}), safelaunch {action}{self._swap.summary}"

    def join(self) -> None:
        """Called in the launcher's process, before it starts."""
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.join()

    @property
    def group(self) -> Cgroup | None:
        """The cgroup that holds the job and nothing else, and enforces `limit`."""
        return self._cgroup.group if self._cgroup else None

    @property
    def kills_whole_job(self) -> bool:
        """Whether an OOM kill takes every rank at once, so that their order shows nothing."""
        return self.group is not None and self.group.kills_as_a_group()

    def kill_one_by_one(self) -> None:
        """As under the plain launcher, where a training can outlive a child that ran away."""
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.kill_as_a_group(False)

    def begin_attempt(self, adjustments: Adjustments) -> None:
        """Called while no process of the job runs."""
        self._swap.grant(adjustments.get(SWAP, 0))
        if EARLY_STOP_OFF in adjustments:
            self.kill_one_by_one()
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.clear()
            self._set_limits(self._next_limit(self._cgroup.group.used_bytes()))

    def review(self, used_bytes: int) -> None:
        self._swap.review()
        if self._cgroup and (limit := self._next_limit(used_bytes)) != self.limit:
            self._set_limits(limit)

    def _next_limit(self, used_bytes: int) -> Budget:
        headrooms = kernel_headrooms(self._environ)
        if self.group and not swaps_at_its_limit(self.group):
            # A full host would swap the job out, where a full cgroup would kill it.
            swap_bytes = self._swap.room_bytes()
            headrooms = [
                replace(free, bytes=free.bytes + swap_bytes * (free.kind is LimitKind.HOST))
                for free in headrooms
            ]
        fitting = cgroup_limit(headrooms, self.cap, used_bytes) or self.limit
        return next_limit(self.limit, fitting, used_bytes, parent_kills_all=self.parent_kills_all)

    def _set_limits(self, limit: Budget) -> None:
        if self._cgroup:
            try:
                self._cgroup.set_limits(limit.bytes, self._swap.allowance_bytes)
                self.limit = limit
            except OSError as error:
                log_swallowed()
                self._say(f"going on without a change to the cgroup's limits: {error.strerror}")

    def swap_room_bytes(self) -> int:
        """How much more of the job the kernel would swap out before it kills."""
        return self._swap.room_bytes()

    def swap_usage(self) -> SwapUsage:
        return self._swap.usage(self.limit)

    def swap_advice(self, phase: str, usage: Usage) -> list[str]:
        """For a job that ran out of memory, once we have nothing left to try."""
        return self._swap.advice(phase, usage)

    def oom_counter(self) -> OomCounter:
        if group := self.group:
            # The count of processes would make one group kill look like many.
            group_kills = read_counters(group.path / "memory.events").get("oom_group_kill")
            if (kills := group.oom_kills()) is not None:
                return OomCounter(group_kills or kills, counts_only_this_job=True)
        counts = (group.oom_kills() for group in self._above)
        kills = next((count for count in counts if count is not None), None)
        if kills is None:
            kills = processes.host_oom_kills()
        return OomCounter(kills or 0, counts_only_this_job=False)

    def close(self) -> None:
        if self._cgroup:
            self._cgroup.remove()
        self._swap.close()
