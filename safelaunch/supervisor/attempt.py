"""One run of the user's launcher, from its start until no process of it is left."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from safelaunch.host import processes
from safelaunch.policy.diagnose import Cause, Diagnosis, Evidence, Failure, diagnose, was_killed
from safelaunch.policy.ending import is_memory_tight
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import Saved
from safelaunch.policy.remedy import Adjustments
from safelaunch.policy.retry import RETRIED_CAUSES
from safelaunch.protocol import SOCKET_NAME, Phase
from safelaunch.supervisor.containment import Containment
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks import Desks
from safelaunch.supervisor.gauge import Gauge
from safelaunch.supervisor.guard import DifferentJobError
from safelaunch.supervisor.leftovers import Runtime
from safelaunch.supervisor.lifelines import Lifelines
from safelaunch.supervisor.loading import LoadDesk
from safelaunch.supervisor.planning import Planner
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Server
from safelaunch.supervisor.signals import STOP_SIGNALS, Signals
from safelaunch.supervisor.tree import ProcessTree

_TICK_S = 0.05
_EXIT_POLL_S = 0.005
_SILENCE_WORTH_A_LINE_S = 120
# A job that has shown no rank for this long may be training where the agent cannot see it.
_MOST_STARTUP_S = 600
_INTERRUPT_LAPSES_AFTER_S = 60  # launchers give their ranks 30 s
# What outlives the launcher gets time to end by itself, as a `tee` or an upload does, and then
# SIGTERM and time for a save.
_STRAGGLER_FLUSH_S = 0.5
_STRAGGLER_GRACE_AFTER_SUCCESS_S = 10
_STRAGGLER_GRACE_S = 30


@dataclass(frozen=True)
class Machinery:
    runtime: Runtime
    tree: ProcessTree
    signals: Signals
    containment: Containment
    planner: Planner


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
        self._containment = machinery.containment
        self._memory = Gauge(machinery.containment, machinery.tree, os.environ)
        self._tree = machinery.tree
        seed = run.history.opened.seed if run.history.opened else 0
        self._lifelines = Lifelines(machinery.runtime.folder)
        self._roster = Roster(seed, adjustments, run.settings.launcher == "none", self._lifelines)
        loads = LoadDesk(
            share_weights=run.settings.share_weights,
            adjustments=adjustments,
            scratch_name=machinery.runtime.scratch_name,
            headroom_bytes=self._memory.headroom_bytes,
            say=run.say,
        )
        self._desks = Desks(
            run,
            adjustments,
            handed,
            loads,
            self._is_tight,
            self._roster,
            machinery.planner,
            self._memory.headroom_bytes,
        )
        self._oom_kills_before = self._containment.oom_counter().kills
        self._oom_kills = 0
        self._last_oom_kill_s: float | None = None
        self._stop_signal: int | None = None
        self._is_impatient = False
        self._interrupt_lapses_s = 0.0
        self._peak_bytes_by_phase: dict[str, int] = {}
        self._began_s = self._tick_at_s = time.monotonic()

    def run(self, argv: Sequence[str], environ: Mapping[str, str]) -> Outcome:
        with closing(Server(self._machinery.runtime.folder / SOCKET_NAME)) as server:
            self._roster.launcher_pid = self._tree.start(argv, environ, self._containment.join)
            try:
                while (evidence := self._evidence_of_end(server)) is None:
                    self._listen(
                        server, _EXIT_POLL_S if self._roster.launcher_is_exiting() else _TICK_S
                    )
                outcome = self._outcome(diagnose(evidence), evidence)
                if outcome.diagnosis.cause not in RETRIED_CAUSES:
                    self._let_stragglers_finish(server, outcome.diagnosis.cause == Cause.SUCCESS)
                return outcome
            except DifferentJobError as error:
                evidence = self._evidence(launcher_status=0)
                return self._outcome(Diagnosis(Cause.DIFFERENT_JOB), evidence, str(error))
            finally:
                self._tree.kill()
                self._lifelines.close()

    def _listen(self, server: Server, timeout_s: float) -> bool:
        """Whether anything arrived."""
        heard = False
        for rank, message in server.receive(timeout_s):
            heard = True
            if message is None:
                self._roster.drop(rank)
                self._desks.loads.drop(rank)
                self._desks.engines.drop(rank)
            else:
                self._desks.handle(rank, message)
        if (now_s := time.monotonic()) >= self._tick_at_s:
            self._tick_at_s = now_s + _TICK_S
            self._tick(now_s)
        return heard

    def _tick(self, now_s: float) -> None:
        self._take_signals()
        self._run.journal.beat()
        self._count_oom_kills()
        try:
            self._desks.loads.tick(now_s)
            self._memory.measure(self._desks.loads.shared_memory_bytes)
        except Exception as error:  # a failure of ours must not end a healthy job
            self._run.say(f"going on without a measurement: {type(error).__name__}: {error}")
        ranks = self._roster.ranks()
        for phase in {rank.phase for rank in ranks}:
            peak_bytes = self._peak_bytes_by_phase.get(phase, 0)
            self._peak_bytes_by_phase[phase] = max(peak_bytes, self._memory.used_bytes)
        if not ranks and now_s - self._began_s > _SILENCE_WORTH_A_LINE_S:
            self._run.say("no rank has reported in, so we cannot see this job's steps or saves")

    def _count_oom_kills(self) -> None:
        kills = self._containment.oom_counter().kills - self._oom_kills_before
        if kills > self._oom_kills:
            self._oom_kills, self._last_oom_kill_s = kills, time.monotonic()

    def _take_signals(self) -> None:
        if self._stop_signal == signal.SIGINT and time.monotonic() > self._interrupt_lapses_s:
            self._stop_signal = None  # the script, or its debugger, dealt with it
        for received in self._machinery.signals.take():
            if received.number in STOP_SIGNALS:
                self._interrupt_lapses_s = time.monotonic() + _INTERRUPT_LAPSES_AFTER_S
                # Slurm and `timeout` may send SIGTERM twice; only a person repeats Ctrl-C.
                self._is_impatient = bool(self._stop_signal) and received.number == signal.SIGINT
                self._stop_signal = self._stop_signal or received.number
            if received.from_terminal:
                continue
            if received.number == signal.SIGINT:
                self._tree.send(signal.SIGINT, only_our_group=True)
            elif self._roster.launcher_pid not in self._tree.statuses:
                with suppress(OSError):
                    os.kill(self._roster.launcher_pid, received.number)

    def _evidence_of_end(self, server: Server) -> Evidence | None:
        """None while the attempt should go on."""
        self._tree.reap()
        if (status := self._tree.statuses.get(self._roster.launcher_pid)) is not None:
            for _ in range(100):  # last words
                if not self._listen(server, 0):
                    break
            self._take_signals()
            return self._evidence(status)
        if self._is_impatient:
            return self._evidence(-signal.SIGKILL)
        if self._memory.is_over_cap:
            return self._evidence(-signal.SIGKILL, over_limit=self._largest_rank())
        # Waiting for the launcher would cost seconds, and bury the cause under its traceback.
        # Under `none` the command may be a shell script that deals with the failure itself.
        may_cut_short = self._run.settings.launcher != "none" and not self._run.history.stood_back
        if may_cut_short and any(map(was_killed, self._roster.failures())):
            evidence = self._evidence(launcher_status=1)
            if diagnose(evidence).cause in RETRIED_CAUSES:
                return evidence
        return None

    def _largest_rank(self) -> Failure:
        ranks = self._roster.ranks()
        if not ranks:
            return Failure(time.monotonic(), None, Phase.DATA, None)
        largest = max(ranks, key=lambda rank: processes.memory_of(rank.pid).anonymous_bytes)
        return self._roster.as_failure(largest)

    def _evidence(self, launcher_status: int, over_limit: Failure | None = None) -> Evidence:
        self._count_oom_kills()
        self._roster.statuses |= self._tree.statuses
        return Evidence(
            launcher_status=launcher_status,
            ended_s=time.monotonic(),
            failures=self._roster.failures(),
            other_statuses=self._roster.other_statuses(),
            stop_signal=self._stop_signal,
            oom_kills=self._oom_kills,
            last_oom_kill_s=self._last_oom_kill_s,
            counts_only_this_job=self._containment.oom_counter().counts_only_this_job,
            over_limit=over_limit,
        )

    def _let_stragglers_finish(self, server: Server, after_success: bool) -> None:
        wait_s = _STRAGGLER_GRACE_AFTER_SUCCESS_S if after_success else _STRAGGLER_FLUSH_S
        if self._empties_within(server, wait_s):
            return
        if after_success:
            self._run.say(f"ending what the job left running: {', '.join(self._tree.names())}")
        self._tree.send(signal.SIGTERM)
        self._empties_within(server, _STRAGGLER_GRACE_S)

    def _empties_within(self, server: Server, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        self._tree.reap()
        while self._tree.members():
            if self._is_impatient or time.monotonic() > deadline_s:
                return False
            self._listen(server, 0.01)
            self._tree.reap()
        return True

    def _is_tight(self) -> bool:
        ran_out = any(each.cause == Cause.OUT_OF_MEMORY for each in self._run.history.endings)
        peak_bytes = max(self._peak_bytes_by_phase.values(), default=0)
        return is_memory_tight(peak_bytes, self._containment.budget, ran_out)

    def _outcome(self, diagnosis: Diagnosis, evidence: Evidence, refusal: str = "") -> Outcome:
        ranks = self._roster.ranks()
        is_starting = time.monotonic() - self._began_s < _MOST_STARTUP_S
        return Outcome(
            diagnosis=diagnosis,
            evidence=evidence,
            phases=frozenset(rank.phase for rank in ranks),
            is_in_view=any(rank.info or is_starting for rank in ranks),
            shared_weights=self._desks.loads.has_shared,
            usage=replace(self._desks.usage(), swap=self._containment.swap_usage()),
            peak_bytes_by_phase=dict(self._peak_bytes_by_phase),
            limit=self._containment.limit,
            model_folder=self._desks.notes.model_folder,
            refusal=refusal,
        )
