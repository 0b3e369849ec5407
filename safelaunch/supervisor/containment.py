"""The job's memory: limited by a cgroup where we may make one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from safelaunch.host import processes
from safelaunch.host.budget import kernel_headrooms
from safelaunch.host.cgroups import Cgroup, own_cgroup
from safelaunch.host.job_cgroup import JobCgroup
from safelaunch.policy.budget import Budget, cgroup_limit
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.remedy import Adjustments
from safelaunch.policy.swap_usage import SwapUsage
from safelaunch.settings import Settings


@dataclass(frozen=True)
class OomCounter:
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
    ) -> None:
        self.budget = budget
        self.cap = cap
        self._environ = environ
        self._own_cgroup = own_cgroup()
        self.limit = cgroup_limit(kernel_headrooms(environ), cap, used_bytes=0) or budget
        self._cgroup: JobCgroup | None = None
        try:
            self._cgroup = JobCgroup.create(name, self.limit.bytes)
            self.summary = "a cgroup holds the job to it"
        except OSError as error:
            self.limit = budget
            action = "enforces it by watching" if cap else "only watches"
            self.summary = f"with no cgroup ({error.strerror}), safelaunch {action}"

    def join(self) -> None:
        """Called in the launcher's process, before it starts."""
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.join()

    @property
    def group(self) -> Cgroup | None:
        """The cgroup that holds the job and nothing else, and enforces `limit`."""
        return self._cgroup.group if self._cgroup else None

    def begin_attempt(self, adjustments: Adjustments) -> None:
        """Called while no process of the job runs."""

    def review(self, used_bytes: int) -> None:
        """A limit that we chose must not kill a job that would have fitted."""
        limit = cgroup_limit(kernel_headrooms(self._environ), self.cap, used_bytes)
        if self._cgroup and limit and limit.bytes > self.limit.bytes:
            with suppress(OSError):
                self._cgroup.set_limit(limit.bytes)
                self.limit = limit

    def swap_room_bytes(self) -> int:
        """How much more of the job the kernel would swap out before it kills."""
        return 0

    def swap_usage(self) -> SwapUsage:
        return SwapUsage()

    def swap_advice(self, outcome: Outcome) -> list[str]:
        """For a job that ran out of memory, once we have nothing left to try."""
        return []

    def oom_counter(self) -> OomCounter:
        if self._cgroup and (kills := self._cgroup.group.oom_kills()) is not None:
            return OomCounter(kills, counts_only_this_job=True)
        kills = self._own_cgroup.oom_kills() if self._own_cgroup else None
        if kills is None:
            kills = processes.host_oom_kills()
        return OomCounter(kills or 0, counts_only_this_job=False)

    def close(self) -> None:
        if self._cgroup:
            self._cgroup.remove()
