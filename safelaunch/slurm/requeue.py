"""Puts a Slurm job back in the queue: for more time, or as the last remedy for more memory."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol

from safelaunch.causes import Cause
from safelaunch.host.policy import Budget
from safelaunch.journal.runs import has_live_launch
from safelaunch.protocol.debug import log_swallowed
from safelaunch.settings import Settings
from safelaunch.slurm import policy as slurm
from safelaunch.slurm.controller import Controller, SlurmError
from safelaunch.slurm.policy import SlurmJob

_BY_HAND = "submit it again to continue"


class LaunchEnding(Protocol):
    @property
    def cause(self) -> str: ...
    @property
    def signal(self) -> int | None: ...
    @property
    def shortfall_bytes(self) -> int | None: ...
    @property
    def has_progressed(self) -> bool: ...
    @property
    def is_resumable(self) -> bool: ...


class Requeuer:
    def __init__(
        self,
        controller: Controller,
        settings: Settings,
        environ: Mapping[str, str],
        allocation: Callable[[], Budget | None],
    ) -> None:
        self.has_requeued = False
        self._controller = controller
        self._settings = settings
        self._environ = environ
        self._allocation = allocation
        self._name = f"Slurm job {controller.job_id}"

    def after(self, ending: LaunchEnding, *, is_whole_job: bool) -> list[str]:
        """Returns the lines to print. Call it last: Slurm ends a job that it requeues."""
        obstacle = None
        if not ending.is_resumable:
            obstacle = "it could only start again from the beginning"
        elif not is_whole_job:
            obstacle = "srun's other tasks are jobs of their own, which a requeue would cut short"
        elif has_live_launch(self._settings.state_dir, self._environ["SLURM_JOB_ID"]):
            obstacle = "another launch in it is still running"
        if ending.shortfall_bytes is not None:
            return self._for_more_memory(ending.shortfall_bytes, obstacle)
        if ending.cause in (Cause.TIME_LIMIT, Cause.TERMINATED):
            return self._for_more_time(ending, obstacle)
        return []

    def _for_more_time(self, ending: LaunchEnding, obstacle: str | None) -> list[str]:
        try:
            job = self._controller.job()
            why = slurm.why_it_was_stopped(job, ending.signal, time.time())
            if why is None and ending.cause != Cause.TIME_LIMIT:
                return []
            subject = f"{self._name} {why or 'is near its time limit'}"
            obstacle = obstacle or slurm.obstacle_to_requeue(job, self._settings.max_requeues)
            obstacle = obstacle or slurm.obstacle_to_more_time(job, ending.has_progressed)
            if not self._settings.requeue:
                obstacle = "--requeue is off"
            if obstacle:
                return [f"{subject}, and is not requeued: {obstacle}"]
            self._controller.requeue()
            self.has_requeued = True
        except SlurmError as error:
            log_swallowed()
            return [f"cannot requeue {self._name}: {error}; {_BY_HAND}"]
        return [f"{subject}: requeued, {self._count(job)}"]

    def _for_more_memory(self, shortfall_bytes: int, obstacle: str | None) -> list[str]:
        if (allocation := self._allocation()) is None:
            return []
        wanted_bytes = slurm.memory_to_ask_for(allocation.bytes, shortfall_bytes)
        advice = f"ask Slurm for {slurm.mem_flag(wanted_bytes)}"
        if (cap_bytes := self._settings.requeue_memory) is None:
            return [f"{advice}; with --requeue-memory SIZE, the job would do so itself"]
        if "SLURM_MEM_PER_GPU" in self._environ:  # the job keeps it, and srun refuses to have both
            obstacle = obstacle or "a requeue cannot replace its --mem-per-gpu"
        controller = self._controller
        try:
            job = controller.job()
            most = slurm.largest_request(
                cap_bytes,
                controller.node_sizes_bytes(job.partition),
                controller.partition_limit_bytes(job.partition),
                job,
            )
            obstacle = obstacle or slurm.obstacle_to_requeue(job, self._settings.max_requeues)
            obstacle = obstacle or slurm.obstacle_to_growth(
                job, allocation.bytes, shortfall_bytes, most
            )
            if obstacle:
                return [f"{self._name} is not requeued with more memory: {obstacle}", advice]
            controller.requeue()
            self.has_requeued = True
        except SlurmError as error:
            log_swallowed()
            return [f"cannot requeue {self._name}: {error}", advice]
        return self._grow(job, allocation.bytes, min(wanted_bytes, most.bytes))

    def _grow(self, job: SlurmJob, before_bytes: int, after_bytes: int) -> list[str]:
        flag = slurm.mem_flag(after_bytes)
        try:
            self._controller.set_memory(after_bytes)
        except SlurmError as error:
            log_swallowed()
            return self._hold_back(f"{self._name} is requeued, but cannot have {flag}: {error}")
        before = slurm.mem_flag(before_bytes)
        return [f"{self._name} is requeued with {flag} in place of {before}, {self._count(job)}"]

    def _hold_back(self, problem: str) -> list[str]:
        """With the same memory it would only fail again, at the user's expense."""
        try:
            self._controller.hold()
        except SlurmError as error:
            log_swallowed()
            return [problem, f"it will run again with the same memory, since {error}"]
        return [problem, f"it is held: `scontrol release {self._controller.job_id}` lets it run"]

    def _count(self, job: SlurmJob) -> str:
        return f"{job.restarts + 1} of at most {self._settings.max_requeues} times"
