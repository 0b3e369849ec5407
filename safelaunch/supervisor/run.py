"""The attempt loop."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safelaunch.errors import EXIT_USAGE
from safelaunch.job.command import Command
from safelaunch.policy import records, remedies
from safelaunch.policy.continuation import DELIBERATE_ENDINGS
from safelaunch.policy.diagnose import Cause, cause_of_stop
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import LOOP_CALL, Saved
from safelaunch.policy.remedy import Adjustments
from safelaunch.policy.retry import Decision
from safelaunch.policy.script import with_resume_flag
from safelaunch.policy.slurm import is_slurms
from safelaunch.policy.verdicts import advice, explain, signal_name
from safelaunch.supervisor.attempt import Attempt
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.invocation import job_environment, launcher_argv, with_remedies
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.nodes import Ending, LaunchOverError
from safelaunch.supervisor.retrying import Retrier
from safelaunch.supervisor.settling import Settler
from safelaunch.supervisor.unseen import record_unseen_saves
from safelaunch.supervisor.vault import shown, shown_save


class Supervisor:
    def __init__(
        self,
        run: RunContext,
        machinery: Machinery,
        command: Command,
        environ: Mapping[str, str],
    ) -> None:
        self._run = run
        self._history = run.history
        self._machinery = machinery
        self._command = command
        self._environ = environ
        self._table = run.settings.remedy_table
        self._retrier = Retrier(run, machinery.signals)
        self._first_progress = run.history.progress()
        self._estimated = machinery.planner.estimated_bytes_by_phase

    def supervise(self, planned: Adjustments) -> Ending:
        """Run attempts until one ends the launch."""
        try:
            ending = self._make_attempts(planned)
        except LaunchOverError as error:
            ending = self._give_up(error.ending)
        has_progressed = self._history.progress() > self._first_progress
        is_resumable = not self._history.stood_back
        return replace(ending, has_progressed=has_progressed, is_resumable=is_resumable)

    def _make_attempts(self, planned: Adjustments) -> Ending:
        nodes = self._run.nodes
        adjustments = self._table.permitted(remedies.merged(planned, self._history.adjustments))
        changes = self._table.describe(adjustments)
        self._take_over()
        while True:
            progress_before = self._history.progress()
            number, agreed = nodes.agree_on_start(self._history.attempts + 1, adjustments)
            changes += self._table.describe(dict(agreed.items() - adjustments.items()))
            outcome = self._attempt(number, agreed, changes)
            outcome, ending = nodes.agree_on_end(outcome, self._ending_of(outcome))
            self._report(ending.lines, self._settle() if not ending.is_clean else [])
            adjustments = remedies.merged(agreed, self._machinery.planner.late_adjustments)
            has_progressed = self._history.progress() > progress_before
            decision = self._retrier.decide(outcome, adjustments, has_progressed, ending.is_ours)
            ending = self._with_advice(ending, outcome, decision, adjustments)
            decision, ending = nodes.agree_on_next(decision, ending)
            changes = [change.text for change in decision.changes]
            adjustments = self._record_end(outcome, adjustments, decision)
            if not decision.retry:
                return self._finish(outcome, decision, ending)
            if stop_signal := self._prepare_retry(ending.cause, decision.delay_s):
                return self._stop_between_attempts(stop_signal)

    def _say(self, text: str) -> None:
        """What every node would say."""
        if self._run.nodes.speaks:
            self._run.say(text)

    def _report(self, verdict: Sequence[str], done_here: Sequence[str] = ()) -> None:
        if lines := [*(verdict if self._run.nodes.speaks else ()), *done_here]:
            self._run.report("\n".join(lines))

    @staticmethod
    def _ending_of(outcome: Outcome) -> Ending:
        cause, stop_signal = outcome.diagnosis.cause, outcome.diagnosis.signal
        is_clean = cause == Cause.SUCCESS and not outcome.evidence.failures
        lines = tuple(explain(outcome))
        return Ending(cause, outcome.exit_status, lines, stop_signal, is_clean=is_clean)

    def _prepare_retry(self, cause: str, delay_s: float) -> int | None:
        """Returns a signal that has told us to stop instead."""
        # The checkpoint before the one that would not load must be good on every node too.
        for line in (self._settle() if cause == Cause.BAD_CHECKPOINT else []) + self._clear():
            self._run.say(line)
        if delay_s:
            self._say(f"failures are coming fast: waiting {delay_s:g} s")
        return self._retrier.wait(delay_s)

    def _take_over(self) -> None:
        """Tidy up after an earlier launch, whose supervisor may have been killed."""
        if not self._history.attempts:
            self._run.nodes.settle(list)  # another node may have begun one that this node did not
            return
        self._run.vault.forget_deleted_folders()
        lines = self._settle()
        if self._history.has_passed_over and not self._own(self._run.vault.latest_good()):
            # Most likely a node's own disk is missing, and can still be brought back.
            refusal = "not resuming: no checkpoint of this run is good on every node"
            ending = Ending(
                Cause.DIFFERENT_JOB, EXIT_USAGE, (refusal, *lines, "--fresh starts anew")
            )
            self._run.nodes.leave(ending)
            raise LaunchOverError(ending)
        lines += self._clear()
        self._first_progress = self._history.progress()
        if lines or self._run.nodes.speaks:
            self._run.say("\n".join(["continuing the last run of this command", *lines]))

    def _attempt(self, number: int, adjustments: dict[str, int], changes: list[str]) -> Outcome:
        run, history = self._run, self._history
        latest = self._own(run.vault.latest_good())
        handed = self._own(run.vault.newest_good(LOOP_CALL))
        start = f"resumes from {shown_save(*latest)}" if latest else "starts from the beginning"
        if number > 1:
            self._say(", ".join([f"attempt {number} {start}", *changes]))
        elif changes:
            self._say(f"to make it fit: {', '.join(changes)}")
        checkpoint = latest[1] if latest else None
        run.journal.append(
            records.AttemptBegan(
                adjustments, changes, checkpoint, number, latest[0].step if latest else None
            )
        )
        script_args = list(self._command.script_args)
        if handed:
            run.vault.keep(handed[0])
            script_args = with_resume_flag(script_args, run.hints, handed[1])
        argv = (
            launcher_argv(self._command, restarts_are_ours=not self._history.stood_back)
            + script_args
        )
        seed = history.opened.seed if history.opened else 0
        runtime_folder = self._machinery.runtime.folder
        environ = job_environment(self._environ, runtime_folder, number, seed, checkpoint)
        argv, environ = with_remedies(argv, environ, adjustments, self._table.own)
        self._machinery.containment.begin_attempt(adjustments)
        return Attempt(run, self._machinery, adjustments, handed).run(argv, environ)

    @staticmethod
    def _own(found: tuple[Saved, str] | None) -> tuple[Saved, str] | None:
        return None if found is None or found[0].is_adopted else found

    def _settle(self) -> list[str]:
        run = self._run
        if (folder := run.settings.checkpoint_dir) and run.nodes.count == 1:
            record_unseen_saves(run.journal, Path(os.path.realpath(folder)))
        elif folder and not (run.hints.saves_state or set(self._history.calls) - {LOOP_CALL}):
            run.stand_back("on several nodes, we cannot judge saves by --checkpoint-dir alone")
        return run.nodes.settle(Settler(run.journal, run.vault).settle)

    def _clear(self) -> list[str]:
        if self._history.stood_back:
            return []
        newest = list(
            filter(None, map(self._run.vault.newest_good, self._history.calls_with_saves()))
        )
        folders = [save.path for save, _ in newest if not save.is_private]
        if any(
            save.is_rescue for save, _ in newest
        ):  # beside it may lie saves of the weights alone
            folders += filter(
                os.path.exists,
                (each.path for each in self._history.saves.values() if not each.is_private),
            )
        return self._run.outputs.clear_leftovers(folders)

    def _record_end(
        self, outcome: Outcome, adjustments: dict[str, int], decision: Decision
    ) -> dict[str, int]:
        """Returns the adjustments for the next attempt, of this launch or a later one."""
        blamed, unloadable = outcome.diagnosis.blamed, self._retrier.unloadable_save(outcome)
        upcoming = adjustments | {change.name: change.value for change in decision.changes}
        record = records.AttemptEnded(
            cause=outcome.diagnosis.cause,
            phase=blamed.phase if blamed else None,
            rank=blamed.rank if blamed else None,
            step=blamed.step if blamed else None,
            peak_bytes_by_phase=dict(outcome.peak_bytes_by_phase),
            adjustments=adjustments
            | ({remedies.SHARE_WEIGHTS: 1} if outcome.shared_weights else {}),
            next_adjustments=upcoming,
            sign=outcome.diagnosis.sign,
            limit_bytes=outcome.limit.bytes,
            limit_source=outcome.limit.source,
            shortfall_bytes=outcome.usage.shortfall_bytes,
            last_step=max(filter(None, outcome.step_by_rank.values()), default=None),
            unloadable_save=unloadable.serial if unloadable and decision.retry else None,
        )
        self._run.journal.append(record)
        if (peaks_bytes := self._machinery.planner.estimated_bytes_by_phase) != self._estimated:
            self._estimated = peaks_bytes  # the ranks have shown a model that we could not find
            self._run.journal.append(records.Estimated(peaks_bytes))
        return upcoming

    def _with_advice(
        self, ending: Ending, outcome: Outcome, decision: Decision, adjustments: Adjustments
    ) -> Ending:
        cause = ending.cause
        if decision.retry or cause == Cause.SUCCESS or not ending.is_ours:
            return ending
        lines = advice(outcome)
        lines += self._table.offers(cause, outcome.phases, outcome.usage, adjustments)
        if cause == Cause.OUT_OF_MEMORY:
            lines += self._machinery.containment.swap_advice(outcome)
        needs_more = cause in (Cause.OUT_OF_MEMORY, Cause.RESCUED) and is_slurms(outcome.limit)
        shortfall_bytes = outcome.usage.shortfall_bytes if needs_more else None
        return replace(ending, advice=tuple(lines), shortfall_bytes=shortfall_bytes)

    def _finish(self, outcome: Outcome, decision: Decision, ending: Ending) -> Ending:
        run, cause = self._run, ending.cause
        lines = []
        if cause == Cause.SUCCESS:
            run.vault.release_all(keep_rescue=not ending.is_clean)
            if self._history.attempts > 1:
                folder = outcome.model_folder
                where = f"; the final model is in {shown(folder)}" if folder else ""
                lines.append(f"finished in attempt {self._history.attempts}{where}")
        else:
            if decision.reason:
                lines.append(f"not retrying: {decision.reason}")
            lines += ending.advice
            is_continuable = cause not in (Cause.DIFFERENT_JOB, Cause.BAD_CHECKPOINT)
            if is_continuable and (latest := self._own(run.vault.latest_good())):
                how = "--resume" if cause in DELIBERATE_ENDINGS else "the same command"
                lines.append(f"{how} continues from {shown_save(*latest)}")
            run.vault.release_spare_twins()
        run.journal.append(records.LaunchEnded(cause))
        if lines and run.nodes.speaks:
            (run.report if cause == Cause.SUCCESS else run.say)("\n".join(lines))
        return ending

    def _stop_between_attempts(self, stop_signal: int) -> Ending:
        lines = (f"stopped by {signal_name(stop_signal)}",)
        ending = Ending(cause_of_stop(stop_signal), 128 + stop_signal, lines, stop_signal)
        self._run.nodes.leave(ending)
        self._run.vault.release_spare_twins()
        self._run.journal.append(records.LaunchEnded(ending.cause))
        return ending

    def _give_up(self, ending: Ending) -> Ending:
        """Another node's ranks may still be writing, so the files wait for the next launch."""
        history, journal = self._history, self._run.journal
        if history.attempt_ended_s == math.inf:
            journal.append(
                records.AttemptEnded(ending.cause, history.adjustments, history.adjustments)
            )
        journal.append(records.LaunchEnded(ending.cause))
        can_continue = (
            ending.cause in (Cause.NODE_LOST, Cause.TERMINATED) and not history.stood_back
        )
        lines = [
            *ending.lines,
            *["the same command on every node continues the run"] * can_continue,
        ]
        if self._run.nodes.speaks or ending.cause == Cause.NODE_LOST:  # it may be node 0 that is
            self._run.report("\n".join(lines))
        return ending
