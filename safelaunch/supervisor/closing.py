"""The ways in which a launch ends: its last lines, its last record, and what it releases."""

import math
from dataclasses import replace

from safelaunch.policy import records
from safelaunch.policy.causes import Cause
from safelaunch.policy.continuation import DELIBERATE_ENDINGS
from safelaunch.policy.diagnose import cause_of_stop
from safelaunch.policy.ending import Ending, slurm_shortfall_bytes
from safelaunch.policy.outcome import Outcome
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.retry import Decision
from safelaunch.policy.verdicts import advice
from safelaunch.policy.wording import signal_name
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.disk.vault import own
from safelaunch.supervisor.limits.containment import Containment
from safelaunch.supervisor.naming import shown, shown_save


def with_advice(
    run: RunContext,
    containment: Containment,
    ending: Ending,
    outcome: Outcome,
    decision: Decision,
    adjustments: Adjustments,
) -> Ending:
    cause = ending.cause
    if decision.retry or cause == Cause.SUCCESS or not ending.is_ours:
        return ending
    lines = advice(outcome)
    lines += run.settings.remedy_table.offers(cause, outcome.phases, outcome.usage, adjustments)
    if cause == Cause.OUT_OF_MEMORY:
        lines += containment.swap_advice(outcome)
    return replace(
        ending, advice=tuple(lines), shortfall_bytes=slurm_shortfall_bytes(cause, outcome)
    )


def finish(run: RunContext, outcome: Outcome, decision: Decision, ending: Ending) -> Ending:
    cause = ending.cause
    lines = []
    if cause == Cause.SUCCESS:
        run.vault.release_all(keep_rescue=not ending.is_clean)
        if run.history.attempts > 1:
            folder = outcome.model_folder
            where = f"; the final model is in {shown(folder)}" if folder else ""
            lines.append(f"finished in attempt {run.history.attempts}{where}")
    else:
        if decision.reason:
            lines.append(f"not retrying: {decision.reason}")
        lines += ending.advice
        is_continuable = cause not in (Cause.DIFFERENT_JOB, Cause.BAD_CHECKPOINT)
        if is_continuable and (latest := own(run.vault.latest_good())):
            how = "--resume" if cause in DELIBERATE_ENDINGS else "the same command"
            verb = "continues from" if run.journal.catch_up() else "may not know of"
            lines.append(f"{how} {verb} {shown_save(*latest)}")
        run.vault.release_spare_twins()
    run.journal.append(records.LaunchEnded(cause))
    if lines and run.nodes.speaks:
        (run.report if cause == Cause.SUCCESS else run.say)("\n".join(lines))
    return ending


def stop_between_attempts(run: RunContext, stop_signal: int) -> Ending:
    lines = (f"stopped by {signal_name(stop_signal)}",)
    ending = Ending(cause_of_stop(stop_signal), 128 + stop_signal, lines, stop_signal)
    run.nodes.leave(ending)
    run.vault.release_spare_twins()
    run.journal.append(records.LaunchEnded(ending.cause))
    return ending


def give_up(run: RunContext, ending: Ending) -> Ending:
    """Another node's ranks may still be writing, so the files wait for the next launch."""
    history, journal = run.history, run.journal
    if history.attempt_ended_s == math.inf:
        journal.append(records.AttemptEnded(ending.cause, history.adjustments, history.adjustments))
    journal.append(records.LaunchEnded(ending.cause))
    can_continue = ending.cause in (Cause.NODE_LOST, Cause.TERMINATED) and not history.stood_back
    lines = [
        *ending.lines,
        *["the same command on every node continues the run"] * can_continue,
    ]
    if run.nodes.speaks or ending.cause == Cause.NODE_LOST:  # it may be node 0 that is
        run.report("\n".join(lines))
    return ending
