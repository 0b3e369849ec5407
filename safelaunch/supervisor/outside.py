"""What stops an attempt from outside this node: the job's other nodes, and Slurm's clock."""

import signal
from typing import TYPE_CHECKING

from safelaunch.policy.causes import Cause
from safelaunch.policy.diagnose import Diagnosis
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.rescue import Rescue
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.stopping import Stopper
from safelaunch.supervisor.watch.monitor import Monitor

if TYPE_CHECKING:
    from safelaunch.supervisor.time_limit import TimeLimit

_RESCUES_END_WITHIN_S = 5  # of each other, on different nodes


class Outside:
    def __init__(
        self,
        run: RunContext,
        machinery: Machinery,
        roster: Roster,
        rescue: Rescue,
        monitor: Monitor,
        stopper: Stopper,
    ) -> None:
        self._run = run
        self._machinery = machinery
        self._roster = roster
        self._rescue = rescue
        self._monitor = monitor
        self._stopper = stopper

    def tick(self) -> None:
        if reason := self._run.nodes.asked_to_stop():
            if reason.signal and not self._stopper.signal:
                signal.raise_signal(reason.signal)  # it is blocked, and the stopper takes it
            elif not reason.signal and not self._rescue.reason:
                self._rescue.request(reason)
        if self._stopper.signal is None:
            self._mind_time_limit()

    def _mind_time_limit(self) -> None:
        run, rescue, limit = self._run, self._rescue, self._machinery.time_limit
        if limit is None:
            return
        limit.tick(self._roster.ranks())
        interval_s = rescue.loop_save_interval * (self._monitor.pulse.usual_gap_s or 0)
        is_due = limit.must_save(self._machinery.spikes.save_s, interval_s)
        is_due = is_due and not self._will_finish(limit)
        if (
            is_due
            and not rescue.reason
            and rescue.is_possible()
            and not self._roster.is_finishing()
        ):
            when = "at the next step" if rescue.can_save else "after the script's next save"
            run.say(f"{limit.describe()}: stopping {when}")
            rescue.request(Diagnosis(Cause.TIME_LIMIT))
        # Where no requeue could follow, the job keeps its last seconds.
        has_saves = run.history.saves or run.settings.checkpoint_dir
        can_go_on = has_saves and run.settings.requeue and not run.history.stood_back
        if can_go_on and limit.is_last_moment_to_requeue():
            self._monitor.intervention = self._monitor.intervention or Diagnosis(Cause.TIME_LIMIT)

    def _will_finish(self, limit: "TimeLimit") -> bool:
        can_save, step_s = self._rescue.can_save, self._monitor.pulse.usual_gap_s
        if can_save is None or step_s is None or self._run.hints.trains_repeatedly:
            return False
        steps_left = can_save.last_step - min(rank.step or 0 for rank in self._roster.ranks())
        return limit.leaves_time_for(steps_left * step_s, self._monitor.watchdog.save_s(can_save))

    def has_ended_elsewhere(self) -> bool:
        if (since_s := self._run.nodes.alarmed_for_s()) is None:
            return False
        if self._rescue.saved_step is not None:  # a script's own handler may be tidying up
            return False
        return self._rescue.reason is None or since_s > _RESCUES_END_WITHIN_S
