"""The attempt loop."""

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.policy import records, remedies
from safelaunch.policy.continuation import DELIBERATE_ENDINGS
from safelaunch.policy.diagnose import Cause, cause_of_stop
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import LOOP_CALL, Saved
from safelaunch.policy.remedy import Adjustments
from safelaunch.policy.retry import Decision
from safelaunch.policy.script import with_resume_flag
from safelaunch.policy.verdicts import advice, explain
from safelaunch.supervisor.attempt import Attempt
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.invocation import job_environment, launcher_argv, with_remedies
from safelaunch.supervisor.machinery import Machinery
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
        self._retrier = Retrier(run, command, machinery.signals)

    def supervise(self, planned: Adjustments) -> int:
        """Run attempts until one ends the launch. Returns the exit status."""
        adjustments = self._table.permitted(remedies.merged(planned, self._history.adjustments))
        changes = self._table.describe(adjustments)
        if self._history.attempts:
            self._take_over()
        while True:
            progress_before = self._history.progress()
            outcome = self._attempt(adjustments, changes)
            settled = self._settle() if outcome.diagnosis.cause != Cause.SUCCESS else []
            if lines := explain(outcome) + settled:
                self._run.report("\n".join(lines))
            adjustments = remedies.merged(adjustments, self._machinery.planner.late_adjustments)
            has_progressed = self._history.progress() > progress_before
            decision = self._retrier.decide(outcome, adjustments, has_progressed)
            changes = [change.text for change in decision.changes]
            adjustments = self._record_end(outcome, adjustments, decision)
            if not decision.retry:
                return self._finish(outcome, decision, adjustments)
            if stop_signal := self._prepare_retry(decision.delay_s):
                return self._stop_between_attempts(stop_signal)

    def _prepare_retry(self, delay_s: float) -> int | None:
        """Returns a signal that has told us to stop instead."""
        for line in self._clear():
            self._run.say(line)
        if delay_s:
            self._run.say(f"failures are coming fast: waiting {delay_s:g} s")
        return self._retrier.wait(delay_s)

    def _take_over(self) -> None:
        """Tidy up after an earlier launch, whose supervisor may have been killed."""
        self._run.vault.forget_deleted_folders()
        lines = self._settle() + self._clear()
        self._run.say("\n".join(["continuing the last run of this command", *lines]))

    def _attempt(self, adjustments: dict[str, int], changes: list[str]) -> Outcome:
        run, history = self._run, self._history
        latest = self._own(run.vault.latest_good())
        handed = self._own(run.vault.newest_good(LOOP_CALL))
        number = history.attempts + 1
        start = f"resumes from {shown_save(*latest)}" if latest else "starts from the beginning"
        if number > 1:
            run.say(", ".join([f"attempt {number} {start}", *changes]))
        elif changes:
            run.say(f"to make it fit: {', '.join(changes)}")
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
        if folder := self._run.settings.checkpoint_dir:
            record_unseen_saves(self._run.journal, Path(os.path.realpath(folder)))
        return Settler(self._run.journal, self._run.vault).settle()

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
        return upcoming

    def _finish(self, outcome: Outcome, decision: Decision, adjustments: Adjustments) -> int:
        run, cause = self._run, outcome.diagnosis.cause
        lines = []
        if cause == Cause.SUCCESS:
            run.vault.release_all()
            if self._history.attempts > 1:
                folder = outcome.model_folder
                where = f"; the final model is in {shown(folder)}" if folder else ""
                lines.append(f"finished in attempt {self._history.attempts}{where}")
        else:
            if decision.reason:
                lines.append(f"not retrying: {decision.reason}")
            lines += advice(outcome) + self._table.offers(
                cause, outcome.phases, outcome.usage, adjustments
            )
            if cause == Cause.OUT_OF_MEMORY:
                lines += self._machinery.containment.swap_advice(outcome)
            is_continuable = cause not in (Cause.DIFFERENT_JOB, Cause.BAD_CHECKPOINT)
            if is_continuable and (latest := self._own(run.vault.latest_good())):
                how = "--resume" if cause in DELIBERATE_ENDINGS else "the same command"
                lines.append(f"{how} continues from {shown_save(*latest)}")
            run.vault.release_spare_twins()
        run.journal.append(records.LaunchEnded(cause))
        if lines:
            (run.report if cause == Cause.SUCCESS else run.say)("\n".join(lines))
        return outcome.exit_status

    def _stop_between_attempts(self, stop_signal: int) -> int:
        self._run.vault.release_spare_twins()
        self._run.journal.append(records.LaunchEnded(cause_of_stop(stop_signal)))
        return 128 + stop_signal
