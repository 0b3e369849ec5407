"""The job's memory: limited by a cgroup where we may make one, and measured either way."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from safelaunch.host import processes
from safelaunch.host.budget import kernel_headrooms
from safelaunch.host.cgroups import own_cgroup
from safelaunch.host.job_cgroup import JobCgroup
from safelaunch.policy.budget import Budget, cgroup_limit
from safelaunch.supervisor.tree import ProcessTree

_LIMIT_REVIEW_EVERY_S = 1.0
# Without a cgroup, measuring walks every page table. These are the shares of a core that it gets:
# the larger one while the host's cheap total shows that something is moving.
_MEASURING_SHARE = 0.005
_MEASURING_SHARE_ON_CHANGE = 0.2
_CHANGE_WORTH_MEASURING = 0.02  # of what the job holds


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
        tree: ProcessTree,
        environ: Mapping[str, str],
    ) -> None:
        self.budget = budget
        self.used_bytes = 0
        self._cap = cap
        self._tree = tree
        self._environ = environ
        self._own_cgroup = own_cgroup()
        self._review_at_s = self._measured_s = self._measuring_cost_s = 0.0
        self._host_bytes_then = 0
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

    def measure(self, shared_file_bytes: int = 0) -> None:
        now_s = time.monotonic()
        if self._cgroup:
            self.used_bytes = self._cgroup.group.used_bytes()
            if now_s >= self._review_at_s:
                self._review_at_s = now_s + _LIMIT_REVIEW_EVERY_S
                self._follow_free_memory(self._cgroup)
            return
        host_bytes = processes.host_unreclaimable_bytes()
        change_bytes = abs(host_bytes - self._host_bytes_then)
        is_moving = change_bytes > self.used_bytes * _CHANGE_WORTH_MEASURING
        share = _MEASURING_SHARE_ON_CHANGE if is_moving else _MEASURING_SHARE
        if (now_s - self._measured_s) * share >= self._measuring_cost_s:
            started_cpu_s = time.process_time()
            usages = [processes.memory_of(process.pid) for process in self._tree.members()]
            # Shared files that the ranks map are in their shared memory too.
            shared_bytes = max(shared_file_bytes, sum(usage.shared_bytes for usage in usages))
            self.used_bytes = sum(usage.anonymous_bytes for usage in usages) + shared_bytes
            self._measuring_cost_s = time.process_time() - started_cpu_s
            self._measured_s, self._host_bytes_then = now_s, host_bytes

    def _follow_free_memory(self, cgroup: JobCgroup) -> None:
        """A limit that we chose must not kill a job that would have fitted."""
        limit = cgroup_limit(kernel_headrooms(self._environ), self._cap, self.used_bytes)
        if limit and limit.bytes > self.limit.bytes:
            with suppress(OSError):
                cgroup.set_limit(limit.bytes)
                self.limit = limit

    def headroom_bytes(self) -> int:
        if self._cgroup:
            self.used_bytes = self._cgroup.group.used_bytes()
        free = [headroom.bytes for headroom in kernel_headrooms(self._environ)]
        return max(0, min([self.budget.bytes - self.used_bytes, *free]))

    @property
    def is_over_cap(self) -> bool:
        """Whether it falls to us to end the attempt, with no cgroup to do it."""
        return self._cgroup is None and self._cap is not None and self.used_bytes > self._cap.bytes

    def forget_attempt(self) -> None:
        self.used_bytes = 0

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
