"""The attempt loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from safelaunch.errors import EXIT_USAGE
from safelaunch.job.command import Command
from safelaunch.policy import records
from safelaunch.policy.causes import Cause
from safelaunch.policy.ending import Ending, LaunchOverError, ending_of
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.records import LOOP_CALL
from safelaunch.policy.remedies import table
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.retry import Decision, for_a_new_launch
from safelaunch.policy.script import with_resume_flag
from safelaunch.supervisor import closing
from safelaunch.supervisor.attempt import Attempt
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.disk.tidying import clear, settle
from safelaunch.supervisor.disk.vault import own
from safelaunch.supervisor.invocation import job_environment, launcher_argv, with_remedies
from safelaunch.supervisor.machinery import Machinery
from safelaunch.supervisor.naming import shown_save
from safelaunch.supervisor.retrying import Retrier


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
            ending = closing.give_up(self._run, error.ending)
        has_progressed = self._history.progress() > self._first_progress
        is_resumable = not self._history.stood_back
        return replace(ending, has_progressed=has_progressed, is_resumable=is_resumable)

    def _make_attempts(self, planned: Adjustments) -> Ending:
        nodes, containment = self._run.nodes, self._machinery.containment
        history = self._history
        kept = for_a_new_launch(history.adjustments, history.endings, containment.limit.bytes)
        adjustments = self._table.permitted(table.merged(planned, kept))
        changes = self._table.describe(adjustments)
        self._take_over()
        while True:
            progress_before = self._history.progress()
            number, agreed = nodes.agree_on_start(self._history.attempts + 1, adjustments)
            changes += self._table.describe(dict(agreed.items() - adjustments.items()))
            outcome = self._attempt(number, agreed, changes)
            outcome, ending = nodes.agree_on_end(outcome, ending_of(outcome))
            self._report(ending.lines, settle(self._run) if not ending.is_clean else [])
            adjustments = table.merged(agreed, self._machinery.planner.late_adjustments)
            has_progressed = self._history.progress() > progress_before
            decision = self._retrier.decide(outcome, adjustments, has_progressed, ending.is_ours)
            ending = closing.with_advice(
                self._run, containment, ending, outcome, decision, adjustments
            )
            decision, ending = nodes.agree_on_next(decision, ending)
            changes = [change.text for change in decision.changes]
            adjustments = self._record_end(outcome, adjustments, decision)
            if not decision.retry:
                return closing.finish(self._run, outcome, decision, ending)
            if stop_signal := self._prepare_retry(ending.cause, decision.delay_s):
                return closing.stop_between_attempts(self._run, stop_signal)

    def _say(self, text: str) -> None:
        """What every node would say."""
        if self._run.nodes.speaks:
            self._run.say(text)

    def _report(self, verdict: Sequence[str], done_here: Sequence[str] = ()) -> None:
        if lines := [*(verdict if self._run.nodes.speaks else ()), *done_here]:
            self._run.report("\n".join(lines))

    def _prepare_retry(self, cause: str, delay_s: float) -> int | None:
        """Returns a signal that has told us to stop instead."""
        # The checkpoint before the one that would not load must be good on every node too.
        for line in (settle(self._run) if cause == Cause.BAD_CHECKPOINT else []) + clear(self._run):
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
        lines = settle(self._run)
        if self._history.has_passed_over and not own(self._run.vault.latest_good()):
            # Most likely a node's own disk is missing, and can still be brought back.
            refusal = "not resuming: no checkpoint of this run is good on every node"
            ending = Ending(
                Cause.DIFFERENT_JOB, EXIT_USAGE, (refusal, *lines, "--fresh starts anew")
            )
            self._run.nodes.leave(ending)
            raise LaunchOverError(ending)
        lines += clear(self._run)
        self._first_progress = self._history.progress()
        if lines or self._run.nodes.speaks:
            self._run.say("\n".join(["continuing the last run of this command", *lines]))

    def _attempt(self, number: int, adjustments: dict[str, int], changes: list[str]) -> Outcome:
        run, history = self._run, self._history
        latest = own(run.vault.latest_good())
        handed = own(run.vault.newest_good(LOOP_CALL))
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
            adjustments=adjustments | ({table.SHARE_WEIGHTS: 1} if outcome.shared_weights else {}),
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
