"""How much memory the job holds, and how much more it could take."""

import time
from collections.abc import Mapping

from safelaunch.host import processes
from safelaunch.host.budget import kernel_headrooms
from safelaunch.supervisor.containment import Containment
from safelaunch.supervisor.tree import ProcessTree

_LIMIT_REVIEW_EVERY_S = 1.0
# Without a cgroup, measuring walks every page table. These are the shares of a core that it gets:
# the larger one while the host's cheap total shows that something is moving.
_MEASURING_SHARE = 0.005
_MEASURING_SHARE_ON_CHANGE = 0.2
_CHANGE_WORTH_MEASURING = 0.02  # of what the job holds


class Gauge:
    def __init__(
        self, containment: Containment, tree: ProcessTree, environ: Mapping[str, str]
    ) -> None:
        self.used_bytes = 0
        self._containment = containment
        self._tree = tree
        self._environ = environ
        self._review_at_s = self._measured_s = self._measuring_cost_s = 0.0
        self._host_bytes_then = 0

    def measure(self, shared_file_bytes: int = 0) -> None:
        now_s = time.monotonic()
        if group := self._containment.group:
            self.used_bytes = group.used_bytes()
            if now_s >= self._review_at_s:
                self._review_at_s = now_s + _LIMIT_REVIEW_EVERY_S
                self._containment.review(self.used_bytes)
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

    def headroom_bytes(self) -> int:
        if group := self._containment.group:
            self.used_bytes = group.used_bytes()
        free = [headroom.bytes for headroom in kernel_headrooms(self._environ)]
        return max(0, min([self._containment.budget.bytes - self.used_bytes, *free]))

    @property
    def is_over_cap(self) -> bool:
        """Whether it falls to us to end the attempt, with no cgroup to do it."""
        cap = self._containment.cap
        return not self._containment.group and cap is not None and self.used_bytes > cap.bytes
