"""The attempt loop."""

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.policy import records, remedies
from safelaunch.policy.continuation import DELIBERATE_ENDINGS
from safelaunch.policy.diagnose import Cause, cause_of_stop
from safelaunch.policy.outcome import Outcome, advice, explain
from safelaunch.policy.records import LOOP_CALL, Saved
from safelaunch.policy.remedy import Adjustments
from safelaunch.policy.restart import obstacle_to_restart
from safelaunch.policy.retry import RETRIED_CAUSES, Decision, Situation, decide
from safelaunch.policy.script import with_resume_flag
from safelaunch.settings import DEFAULT_RETRIES
from safelaunch.supervisor.attempt import Attempt, Machinery
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.invocation import job_environment, launcher_argv
from safelaunch.supervisor.settling import Settler
from safelaunch.supervisor.unseen import record_unseen_saves
from safelaunch.supervisor.vault import shown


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
        self._retries_without_progress = 0

    def supervise(self, planned: Adjustments) -> int:
        """Run attempts until one ends the launch. Returns the exit status."""
        adjustments = remedies.merged(planned, self._history.adjustments)
        changes = remedies.describe(adjustments)
        if self._history.attempts:
            self._take_over()
        while True:
            progress_before = self._history.progress()
            outcome = self._attempt(adjustments, changes)
            lines = explain(outcome)
            if outcome.diagnosis.cause != Cause.SUCCESS:
                lines += self._settle()
            adjustments = remedies.merged(adjustments, self._machinery.planner.late_adjustments)
            decision = self._decide(
                outcome, adjustments, self._history.progress() > progress_before
            )
            changes = [decision.change.text] if decision.change else []
            adjustments = self._record_end(outcome, adjustments, decision)
            if not decision.retry:
                return self._finish(outcome, decision, lines)
            self._run.report("\n".join(lines + self._clear()))
            if stop_signal := self._machinery.signals.pending_stop():
                return self._stop_between_attempts(stop_signal)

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
        start = f"resumes from {shown(latest[1])}" if latest else "starts from the beginning"
        if latest and latest[0].is_private:
            start = "resumes from the state in which train() ended"
        if number > 1:
            run.say(", ".join([f"attempt {number} {start}", *changes]))
        elif changes:
            run.say(f"to make it fit: {', '.join(changes)}")
        checkpoint = latest[1] if latest else None
        run.journal.append(records.AttemptBegan(adjustments, changes, checkpoint))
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
        newest = map(self._run.vault.newest_good, self._history.calls_with_saves())
        folders = [save.path for save, _ in filter(None, newest) if not save.is_private]
        return self._run.outputs.clear_leftovers(folders)

    def _decide(self, outcome: Outcome, adjustments: dict[str, int], progressed: bool) -> Decision:
        if outcome.diagnosis.cause not in RETRIED_CAUSES:  # spares verifying the checkpoints
            return Decision(retry=False)
        run = self._run
        self._retries_without_progress = 0 if progressed else self._retries_without_progress
        retries = run.settings.retries
        if retries is None and str(self._command.options.get("max_restarts")).isdecimal():
            retries = int(self._command.options["max_restarts"])
        obstacle = obstacle_to_restart(
            self._history,
            run.hints,
            is_in_view=outcome.is_in_view,
            has_unrecorded_checkpoint=run.outputs.has_unrecorded_checkpoint(),
            has_good_checkpoint=run.vault.latest_good() is not None,
            has_checkpoint_dir=run.settings.checkpoint_dir is not None,
            retries_were_asked_for=retries is not None,
        )
        decision = decide(
            Situation(
                cause=outcome.diagnosis.cause,
                phases=outcome.phases,
                usage=outcome.usage,
                adjustments=adjustments,
                made_progress=progressed,
                retries_without_progress=self._retries_without_progress,
                retries_allowed=DEFAULT_RETRIES if retries is None else retries,
                obstacle=obstacle,
            )
        )
        self._retries_without_progress += 1
        return decision

    def _record_end(
        self, outcome: Outcome, adjustments: dict[str, int], decision: Decision
    ) -> dict[str, int]:
        """Returns the adjustments for the next attempt, of this launch or a later one."""
        change, blamed = decision.change, outcome.diagnosis.blamed
        upcoming = adjustments | ({change.name: change.value} if change else {})
        record = records.AttemptEnded(
            cause=outcome.diagnosis.cause,
            phase=blamed.phase if blamed else None,
            rank=blamed.rank if blamed else None,
            step=blamed.step if blamed else None,
            peak_bytes_by_phase=dict(outcome.peak_bytes_by_phase),
            adjustments=adjustments
            | ({remedies.SHARE_WEIGHTS: 1} if outcome.shared_weights else {}),
            next_adjustments=upcoming,
        )
        self._run.journal.append(record)
        return upcoming

    def _finish(self, outcome: Outcome, decision: Decision, lines: list[str]) -> int:
        run, cause = self._run, outcome.diagnosis.cause
        if cause == Cause.SUCCESS:
            run.vault.release_all()
            if self._history.attempts > 1:
                where = (
                    f"; the final model is in {shown(outcome.model_folder)}"
                    if outcome.model_folder
                    else ""
                )
                lines.append(f"finished in attempt {self._history.attempts}{where}")
        else:
            if decision.reason:
                lines.append(f"not retrying: {decision.reason}")
            if cause == Cause.OUT_OF_MEMORY:
                lines.append(advice(outcome))
                lines += self._machinery.containment.swap_advice(outcome)
            if cause != Cause.DIFFERENT_JOB and (latest := self._own(run.vault.latest_good())):
                how = "--resume" if cause in DELIBERATE_ENDINGS else "the same command"
                lines.append(f"{how} continues from {shown(latest[1])}")
            run.vault.release_spare_twins()
        run.journal.append(records.LaunchEnded(cause))
        if lines:
            run.report("\n".join(lines))
        return outcome.exit_status

    def _stop_between_attempts(self, stop_signal: int) -> int:
        self._run.vault.release_spare_twins()
        self._run.journal.append(records.LaunchEnded(cause_of_stop(stop_signal)))
        return 128 + stop_signal
