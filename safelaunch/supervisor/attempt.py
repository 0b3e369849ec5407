"""One run of the user's launcher, from its start until no process of it is left."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from safelaunch.policy.causes import MEMORY_CAUSES, Cause
from safelaunch.policy.diagnose import Diagnosis, Evidence, diagnose, was_killed
from safelaunch.policy.end_state import is_memory_tight
from safelaunch.policy.ending import has_last_words
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import Saved
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.protocol import SOCKET_NAME, Progress
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.guard import DifferentJobError
from safelaunch.supervisor.desks.loading import LoadDesk
from safelaunch.supervisor.desks.routing import Desks
from safelaunch.supervisor.leftovers import release_build_locks
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.outside import Outside
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Server
from safelaunch.supervisor.stopping import Stopper
from safelaunch.supervisor.watch.gauge import Gauge
from safelaunch.supervisor.watch.inquest import Inquest
from safelaunch.supervisor.watch.monitor import Monitor

_EXIT_POLL_S = 0.005
_SILENCE_WORTH_A_LINE_S = 120
# What outlives the launcher gets time to end by itself, as a `tee` or an upload does, and then
# SIGTERM and time for a save.
_STRAGGLER_FLUSH_S = 0.5
_STRAGGLER_GRACE_AFTER_SUCCESS_S = 10
_STRAGGLER_GRACE_S = 30


class Attempt:
    def __init__(
        self,
        run: RunContext,
        machinery: Machinery,
        adjustments: Adjustments,
        handed: tuple[Saved, str] | None,
    ) -> None:
        self._run = run
        self._machinery = machinery
        self._tree = tree = machinery.tree
        gauge = Gauge(machinery.containment, tree, os.environ)
        seed = run.history.opened.seed if run.history.opened else 0
        self._roster = roster = Roster(
            seed, adjustments, run.settings.launcher == "none", machinery.runtime.folder
        )
        loads = LoadDesk(
            share_weights=run.settings.share_weights,
            adjustments=adjustments,
            scratch_name=machinery.runtime.scratch_name,
            headroom_bytes=gauge.headroom_bytes,
            say=run.say,
        )
        self._desks = desks = Desks(
            run,
            adjustments,
            handed,
            loads,
            self._is_tight,
            roster,
            machinery.planner,
            gauge.headroom_bytes,
        )
        self._monitor = monitor = Monitor(run, machinery, gauge, roster, desks, adjustments)
        self._stopper = Stopper(
            run,
            machinery.signals,
            tree,
            roster,
            desks.rescue,
            monitor.pulse,
            monitor.witness.oom_killer,
        )
        self._inquest = Inquest(run, machinery, roster, desks, monitor, self._stopper)
        self._outside = Outside(run, machinery, roster, desks.rescue, monitor, self._stopper)
        self._tick_at_s = 0.0
        self._is_over = False

    def run(self, argv: Sequence[str], environ: Mapping[str, str]) -> Outcome:
        with (
            closing(Server(self._machinery.runtime.folder / SOCKET_NAME)) as server,
            closing(self._roster),
        ):
            server.wake_on(self._run.nodes.wake_descriptor())
            self._roster.launcher_pid = self._tree.start(
                argv, environ, self._machinery.containment.join
            )
            try:
                while (evidence := self._evidence_of_end(server)) is None:
                    wait_s = max(0.0, self._tick_at_s - time.monotonic())
                    self._listen(
                        server,
                        min(wait_s, _EXIT_POLL_S) if self._roster.launcher_is_exiting() else wait_s,
                    )
                self._is_over = True
                outcome = self._inquest.outcome(diagnose(evidence), evidence)
                if outcome.diagnosis.cause != Cause.SUCCESS:
                    self._run.nodes.raise_alarm()
                if has_last_words(outcome, self._run.nodes.count):
                    self._let_stragglers_finish(server, outcome.diagnosis.cause == Cause.SUCCESS)
                return outcome
            except DifferentJobError as error:
                evidence = self._inquest.evidence(launcher_status=0)
                return self._inquest.outcome(Diagnosis(Cause.DIFFERENT_JOB), evidence, str(error))
            finally:
                self._tree.kill()
                release_build_locks(self._machinery.runtime.folder)
                self._monitor.timeline.flush()

    def _listen(self, server: Server, timeout_s: float) -> bool:
        """Whether anything arrived."""
        heard = has_new_phase = False
        for rank, message in server.receive(timeout_s):
            heard = True
            self._roster.read_board()
            has_new_phase |= isinstance(message, Progress)
            if message is None:
                self._roster.drop(rank)
                self._desks.loads.drop(rank)
                self._desks.engines.drop(rank)
            else:
                self._desks.handle(rank, message)
        self._run.nodes.tick()
        if (now_s := time.monotonic()) >= self._tick_at_s or has_new_phase:
            self._tick(now_s)
            self._tick_at_s = now_s + self._monitor.watchdog.sample_every_s()
        return heard

    def _tick(self, now_s: float) -> None:
        self._roster.read_board()
        try:
            if not self._is_over:
                self._monitor.tick(now_s)
                self._outside.tick()
            self._desks.loads.tick(now_s)
            self._desks.rescue.tick()
            self._run.journal.beat()
        except Exception as error:  # a failure of ours must not end a healthy job
            self._run.say(f"going on without a measurement: {type(error).__name__}: {error}")
        self._stopper.tick(now_s)
        if (
            not self._roster.ranks()
            and now_s - self._monitor.first.time_s > _SILENCE_WORTH_A_LINE_S
        ):
            self._run.say("no rank has reported in, so we cannot see this job's steps or saves")

    def _evidence_of_end(self, server: Server) -> Evidence | None:
        """None while the attempt should go on."""
        self._tree.reap()
        rescue, stopper = self._desks.rescue, self._stopper
        if stopper.must_end_now or self._monitor.intervention:
            return self._inquest.evidence(-signal.SIGKILL, self._monitor.intervention)
        if rescue.saved_step is not None and stopper.signal is None:
            return self._inquest.evidence(-signal.SIGKILL, rescue.reason)
        if (status := self._tree.statuses.get(self._roster.launcher_pid)) is not None:
            self._hear_last_words(server)
            stopper.launcher_has_ended(status)
            stopper.tick(time.monotonic())
            return None if stopper.is_saving else self._inquest.evidence(status)
        if self._outside.has_ended_elsewhere():
            self._hear_last_words(server)
            self._tick(time.monotonic())  # all nodes learn of a hang at once, and it may be ours
            bystander = None if self._roster.failures() else Diagnosis(Cause.NODE_LOST)
            return self._inquest.evidence(1, self._monitor.intervention or bystander)
        # Waiting for the launcher would cost seconds, and bury the cause under its traceback.
        # Under `none` the command may be a shell script that deals with the failure itself.
        may_cut_short = self._run.settings.launcher != "none" and not self._run.history.stood_back
        if may_cut_short and any(map(was_killed, self._roster.failures())):
            evidence = self._inquest.evidence(launcher_status=1)
            if diagnose(evidence).cause in (Cause.OUT_OF_MEMORY, Cause.KILLED):
                return evidence
        return None

    def _hear_last_words(self, server: Server) -> None:
        for _ in range(100):
            if not self._listen(server, 0):
                break

    def _let_stragglers_finish(self, server: Server, after_success: bool) -> None:
        wait_s = _STRAGGLER_GRACE_AFTER_SUCCESS_S if after_success else _STRAGGLER_FLUSH_S
        if self._empties_within(server, wait_s):
            return
        if after_success:
            self._run.say(f"ending what the job left running: {', '.join(self._tree.names())}")
        self._stopper.lower_shields()
        self._tree.send(signal.SIGTERM)
        self._empties_within(server, _STRAGGLER_GRACE_S)

    def _empties_within(self, server: Server, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        self._tree.reap()
        while self._tree.members():
            if self._stopper.must_end_now or time.monotonic() > deadline_s:
                return False
            self._listen(server, 0.01)
            self._tree.reap()
        return True

    def _is_tight(self) -> bool:
        causes = {each.cause for each in self._run.history.endings}
        peak_bytes = max(self._monitor.timeline.peak_bytes_by_phase.values(), default=0)
        ran_out = not causes.isdisjoint(MEMORY_CAUSES)
        return is_memory_tight(peak_bytes, self._machinery.containment.budget, ran_out)
