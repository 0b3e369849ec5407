"""Follows a Slurm job's end time, which can change, without ever blocking the attempt."""

import math
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from safelaunch.protocol import Phase
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.ranks.server import Rank
from safelaunch.settings import Settings
from safelaunch.slurm.controller import Controller, SlurmError, number_in, parse_job
from safelaunch.slurm.policy import (
    LAST_MOMENT_S,
    SlurmJob,
    finishes_in_time,
    notice_s,
    poll_interval_s,
    requeue_notice,
)

_QUERY_TIMEOUT_S = 60
_BETWEEN_STEPS = {Phase.TRAIN, Phase.EVALUATE, Phase.SAVE}


class TimeLimit:
    def __init__(
        self,
        controller: Controller,
        settings: Settings,
        environ: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        self._job: SlurmJob | None = None
        self._controller = controller
        self._end_s: float = number_in(environ, "SLURM_JOB_END_TIME") or math.inf
        self._was_told = self._end_s < math.inf
        self._began_s = self._asked_s = time.time()
        self._query: subprocess.Popen[str] | None = None
        self._can_ask = controller.has("squeue")
        self._has_scontrol = controller.has("scontrol")
        self._notice_s = 0.0
        self._boundaries = 0
        self._stepped_s = math.inf
        self._longest_step_s = 0.0  # with its evaluation and its save
        problem = "scontrol is not on PATH"
        try:
            self._take(controller.job())
        except SlurmError as error:
            log_swallowed()
            problem = str(error)
            if not self._was_told:
                say(f"there may be no save ahead of Slurm's time limit: {error}")
        if not settings.requeue or self._end_s == math.inf:
            return
        if not self.can_reach_slurm:
            say(f"the job cannot requeue itself, and runs until Slurm ends it: {problem}")
        elif self._job:
            appends = environ.get("SLURM_OPEN_MODE") == "a"
            if notice := requeue_notice(self._job, settings.max_requeues, appends_to_log=appends):
                say(notice)

    @property
    def can_reach_slurm(self) -> bool:
        """If not, as in many containers, a requeue is left to the batch script's own trap."""
        return self._has_scontrol and self._job is not None

    def tick(self, ranks: Sequence[Rank]) -> None:
        now_s = time.time()
        self._follow_end(now_s)
        boundaries = max((rank.boundaries for rank in ranks), default=0)
        if not {rank.phase for rank in ranks} <= _BETWEEN_STEPS or boundaries < self._boundaries:
            self._stepped_s = math.inf
        elif boundaries > self._boundaries:
            self._longest_step_s = max(self._longest_step_s, now_s - self._stepped_s)
            self._stepped_s = now_s
        self._boundaries = boundaries

    def must_save(self, save_s: float | None, loop_interval_s: float) -> bool:
        if self._job and self._job.is_preempted:
            return True
        until_a_save_s = self._longest_step_s + loop_interval_s
        launched_with_s = self._end_s - self._began_s
        self._notice_s = notice_s(save_s, until_a_save_s, launched_with_s)
        return self._end_s - time.time() < self._notice_s

    def leaves_time_for(self, steps_s: float, save_s: float) -> bool:
        return finishes_in_time(steps_s, self._longest_step_s, save_s, self._end_s - time.time())

    def is_last_moment_to_requeue(self) -> bool:
        is_allowed = self._job is not None and self._job.is_batch and self._job.allows_requeue
        return is_allowed and self._has_scontrol and self._end_s - time.time() < LAST_MOMENT_S

    def describe(self) -> str:
        if self._job and self._job.is_preempted:
            return "Slurm is preempting the job"
        return f"Slurm's time limit is {max(0, self._end_s - time.time()):.0f} s away"

    def _take(self, job: SlurmJob) -> None:
        self._job = job
        # scancel moves the end time too, and is no reason to hurry.
        self._end_s = job.end_s if job.end_s and job.state == "RUNNING" else math.inf

    def _follow_end(self, now_s: float) -> None:
        if query := self._query:
            if now_s - self._asked_s > _QUERY_TIMEOUT_S:
                query.kill()
            if query.poll() is not None:
                self._query = None
                with suppress(SlurmError):  # the last answer still stands
                    self._take(parse_job(query.communicate()[0]))
            return
        left_s = self._end_s - self._asked_s
        actions_s = left_s - self._notice_s, left_s - LAST_MOMENT_S
        interval_s = poll_interval_s(now_s - self._began_s, actions_s, was_told=self._was_told)
        if self._can_ask and now_s - self._asked_s > interval_s:
            self._asked_s = now_s
            with suppress(SlurmError):
                self._query = self._controller.start_job_query()

    def close(self) -> None:
        if self._query:
            self._query.kill()
            self._query.communicate()
