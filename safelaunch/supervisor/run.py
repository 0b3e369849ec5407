"""The run's attempts, one after another, and what happens between two of them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safelaunch.causes import Cause
from safelaunch.checkpoints.manager import CheckpointManager, own, shown_save
from safelaunch.checkpoints.outputs import Outputs
from safelaunch.checkpoints.policy import loops
from safelaunch.checkpoints.policy.loops import Copy
from safelaunch.checkpoints.read_back import ReadBack, ReadingStopped
from safelaunch.checkpoints.recovery import Recovery
from safelaunch.checkpoints.unseen import record_unseen_saves
from safelaunch.errors import EXIT_USAGE
from safelaunch.failures.policy.ending import Ending, LaunchOverError, ending_of
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.failures.policy.retry import OUTAGE_CAUSES, Decision, for_a_new_launch
from safelaunch.failures.retrier import Retrier
from safelaunch.host.files import shown
from safelaunch.host.processes import boot_id
from safelaunch.job.command import Command
from safelaunch.job.policy import ScriptHints, with_resume_flag
from safelaunch.job.script_hints import config_digests
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import records
from safelaunch.journal.policy.identity import DELIBERATE_ENDINGS
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.memory.containment import Containment
from safelaunch.multinode.one_node import Nodes
from safelaunch.plan.planner import Planner
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.loops import LOOP_FEATURE
from safelaunch.protocol.process import FEATURE_OFF_PREFIX
from safelaunch.remedies import table
from safelaunch.remedies.row import Adjustments
from safelaunch.settings import Settings
from safelaunch.supervisor.attempt import Attempt
from safelaunch.supervisor.closing import Closing
from safelaunch.supervisor.invocation import job_environment, launcher_argv, with_remedies
from safelaunch.supervisor.runtime import release_build_locks
from safelaunch.supervisor.signals import Signals


class Supervisor:
    def __init__(
        self,
        command: Command,
        environ: Mapping[str, str],
        settings: Settings,
        hints: ScriptHints,
        journal: Journal,
        manager: CheckpointManager,
        outputs: Outputs,
        nodes: Nodes,
        containment: Containment,
        planner: Planner,
        runtime_folder: Path,
        signals: Signals,
        build_attempt: Callable[[Adjustments, Copy | None, list[Copy]], Attempt],
        say: Callable[[str], None],
        report: Callable[[str], None],
    ) -> None:
        self._command = command
        self._environ = environ
        self._settings = settings
        self._hints = hints
        self._journal = journal
        self._manager = manager
        self._outputs = outputs
        self._nodes = nodes
        self._containment = containment
        self._planner = planner
        self._runtime_folder = runtime_folder
        self._build_attempt = build_attempt
        self._say = say
        self._report = report
        self._history = history = journal.history
        self._table = settings.remedy_table
        self._retrier = Retrier(
            settings,
            hints,
            history,
            manager,
            outputs,
            self._loop_checkpoints,
            signals.wait_for_stop,
            say,
        )
        self._closing = Closing(settings, journal, manager, containment, nodes, say, report)
        self._read_back = ReadBack(journal, manager, signals.wait_for_stop, say)
        self._has_moved_leftovers = False
        self._first_progress = history.progress()
        self._estimated = planner.estimated_bytes_by_phase

    def supervise(self, planned: Adjustments) -> Ending:
        """Run attempts until one ends the launch."""
        try:
            ending = self._make_attempts(planned)
        except LaunchOverError as error:
            log_swallowed()
            ending = self._closing.give_up(error.ending)
        except ReadingStopped as stop:
            log_swallowed()
            ending = self._closing.stop_reading(stop.stop_signal)
        has_progressed = self._history.progress() > self._first_progress
        is_resumable = not self._history.passive_reason
        return replace(ending, has_progressed=has_progressed, is_resumable=is_resumable)

    def _make_attempts(self, planned: Adjustments) -> Ending:
        nodes, containment = self._nodes, self._containment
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
            self._report_end(ending.lines, self._recover() if not ending.is_clean else [])
            adjustments = table.merged(agreed, self._planner.late_adjustments)
            has_progressed = self._history.progress() > progress_before
            decision = self._retrier.decide(outcome, adjustments, has_progressed, ending.is_ours)
            for offer in decision.offers:
                self._say(f"the loader's workers may be what grows: {offer}")
            if in_the_way := self._what_may_be_in_the_way(outcome):
                decision = Decision(retry=True)
            ending = self._closing.with_advice(ending, outcome, decision, adjustments)
            decision, ending = nodes.agree_on_next(decision, ending)
            changes = [change.text for change in decision.changes]
            adjustments = self._record_end(outcome, adjustments, decision)
            if not decision.retry:
                return self._closing.finish(outcome, decision, ending)
            for line in self._outputs.set_aside(in_the_way):
                self._say(line)
            if stop_signal := self._prepare_retry(ending.cause, decision.delay_s):
                ending = self._closing.stop_between_attempts(stop_signal)
                how = "--resume" if ending.cause in DELIBERATE_ENDINGS else "the same command"
                self._report_end([f"{ending.lines[0]} between attempts: {how} continues the run"])
                return ending

    def _what_may_be_in_the_way(self, outcome: Outcome) -> dict[Path, list[str]]:
        """Stock scripts refuse a used folder with no checkpoint. That gets one more try."""
        is_refusal = outcome.diagnosis.cause == Cause.SCRIPT_ERROR and not outcome.has_stepped
        has_just_tried, self._has_moved_leftovers = self._has_moved_leftovers, False
        if not is_refusal or self._history.attempts == 1:
            return {}
        if has_just_tried:
            self._manager.mover.move_created_back()
            self._say("that did not help: what was moved aside is back in its place")
            return {}
        found = self._outputs.leftovers(self._manager)
        self._has_moved_leftovers = bool(found)
        return found

    def _say_once(self, text: str) -> None:
        """What every node would say."""
        if self._nodes.speaks:
            self._say(text)

    def _report_end(self, verdict: Sequence[str], done_here: Sequence[str] = ()) -> None:
        if lines := [*(verdict if self._nodes.speaks else ()), *done_here]:
            self._report("\n".join(lines))

    def _recover(self) -> list[str]:
        """Puts the output folders in order, and returns a line for each thing that it did."""
        folder, has_trainer = self._settings.checkpoint_dir, set(self._history.calls) - {LOOP_CALL}
        if folder and self._nodes.count == 1:
            record_unseen_saves(self._journal, Path(os.path.realpath(folder)))
        elif folder and not (self._hints.saves_state or has_trainer):
            reason = "on several nodes, we cannot judge saves by --checkpoint-dir alone"
            self._nodes.go_passive(reason)
        recovery = Recovery(self._journal, self._manager)
        return self._nodes.recover(recovery.clear_torn, self._read_back, recovery.restore)

    def _prepare_retry(self, cause: str, delay_s: float) -> int | None:
        """Returns a signal that has told us to stop instead."""
        # The checkpoint before the one that would not load must be good on every node too.
        for line in self._recover() if cause == Cause.BAD_CHECKPOINT else []:
            self._say(line)
        if delay_s:
            why = "the fault may take time to pass"
            why = why if cause in OUTAGE_CAUSES else "failures are coming fast"
            self._say_once(f"{why}: waiting {delay_s:g} s")
        return self._retrier.wait(delay_s)

    def _take_over(self) -> None:
        """Tidy up after an earlier launch, whose supervisor may have been killed."""
        if not self._history.attempts:
            # Another node may have begun an attempt.
            self._nodes.recover(list, self._read_back, list)
            return
        self._manager.forget_deleted_folders()
        lines = self._recover()
        refusal = None
        if self._history.has_passed_over and not own(self._manager.latest_good()):
            # Most likely a node's own disk is missing, and can still be brought back.
            refusal = "not resuming: no checkpoint of this run is good on every node"
        elif self._settings.resume and self._manager.has_only_bad_saves():
            refusal = "not starting from step 0: --resume finds no good checkpoint of this run"
        if refusal:
            ending = Ending(
                Cause.DIFFERENT_JOB, EXIT_USAGE, (refusal, *lines, "--fresh starts anew")
            )
            self._nodes.leave(ending)
            raise LaunchOverError(ending)
        self._first_progress = self._history.progress()
        if lines or self._nodes.speaks:
            self._say("\n".join(["continuing the last run of this command", *lines]))

    def _loop_checkpoints(self) -> list[Copy]:
        """Ours, that a hand-written loop is to go on from."""
        if self._history.passive_reason or not (ours := self._manager.newest_of_loops()):
            return []
        can_resume = bool(self._hints.loop_can_resume or self._settings.checkpoint_dir)
        return loops.choose(ours, own(self._manager.newest_good(LOOP_CALL)), can_resume)

    def _pass_over_loop_checkpoints(self, adjustments: Adjustments) -> None:
        is_off = not self._settings.save_loops or FEATURE_OFF_PREFIX + LOOP_FEATURE in adjustments
        if is_off and (saves := self._history.loop_checkpoints()):
            self._journal.append(records.PassedOver([save.serial for save in saves], []))
            self._say_once(f"{shown_save(saves[0], '')} is passed over: saving loops is off")

    def _attempt(self, number: int, adjustments: dict[str, int], changes: list[str]) -> Outcome:
        history = self._history
        self._pass_over_loop_checkpoints(adjustments)
        latest = own(self._manager.latest_good())
        handed, ours = own(self._manager.newest_good(LOOP_CALL)), self._loop_checkpoints()
        if latest and latest[0].call <= LOOP_CALL:
            latest = ours[-1] if ours else handed
        start = "starts from the beginning"
        if latest:  # whether a loop takes it up is for its own code to decide
            verb = "is offered" if latest[0].call == LOOP_CALL else "resumes from"
            start = f"{verb} {shown_save(*latest)}"
        if number > 1:
            is_ours = latest and latest[0].is_private
            where = f"; that checkpoint is in {shown(latest[1])}" if latest and is_ours else ""
            self._say_once(", ".join([f"attempt {number} {start}", *changes]) + where)
        elif changes:
            self._say_once(f"to make it fit: {', '.join(changes)}")
        checkpoint = latest[0].within(latest[1]) if latest else None
        first_step, configs = (
            latest[0].step if latest else None,
            config_digests(self._hints.config_files),
        )
        self._journal.append(
            records.AttemptBegan(
                adjustments, changes, checkpoint, number, first_step, configs, boot_id()
            )
        )
        script_args = list(self._command.script_args)
        if handed:
            self._manager.keep(handed[0])
            script_args = with_resume_flag(script_args, self._hints, handed[0].within(handed[1]))
        argv = (
            launcher_argv(self._command, restarts_are_ours=not self._history.passive_reason)
            + script_args
        )
        seed = history.opened.seed if history.opened else 0
        runtime_folder = self._runtime_folder
        if latest and latest[0].is_ours_of_a_loop:  # no script could load that
            checkpoint = handed[0].within(handed[1]) if handed else None
        environ = job_environment(self._environ, runtime_folder, number, seed, checkpoint)
        argv, environ = with_remedies(argv, environ, adjustments, self._table.own)
        self._containment.begin_attempt(adjustments)
        try:
            return self._build_attempt(adjustments, handed, ours).run(
                argv, environ, self._containment.join
            )
        finally:
            release_build_locks(self._runtime_folder)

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
            ignored_checkpoint=outcome.ignored_checkpoint,
        )
        self._journal.append(record)
        if (peaks_bytes := self._planner.estimated_bytes_by_phase) != self._estimated:
            self._estimated = peaks_bytes  # the ranks have shown a model that we could not find
            self._journal.append(records.Estimated(peaks_bytes))
        return upcoming
