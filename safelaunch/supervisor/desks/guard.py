"""Keeps a checkpoint from being resumed by a job that is not the one that wrote it."""

from pathlib import Path

from safelaunch.checkpoints.manifest import take_manifest
from safelaunch.checkpoints.verify import problem_of, ranks_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.policy.records import CallBegan, Saved
from safelaunch.policy.same_job import compare_with_record
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.naming import shown

_MOST_DIFFERENCES_SHOWN = 6


class DifferentJobError(Exception):
    """Ends the attempt before a step is taken, or a checkpoint is written."""


def check_same_job(run: RunContext, now: CallBegan, checkpoint: str | None) -> list[str]:
    """Journal the call. Raises if resuming `checkpoint` would change the training.

    Returns the differences that the user has accepted with --resume, or with a remedy.
    """
    comparison = compare_with_record(run.history, run.hints, now, run.settings.resume)
    found = comparison.differences
    if found and checkpoint and not comparison.is_asked_for:
        more = len(found) - _MOST_DIFFERENCES_SHOWN
        lines = [
            f"not resuming from {shown(checkpoint)}: this is not the job that saved it",
            *found[:_MOST_DIFFERENCES_SHOWN],
            *([f"and {more} more"] if more > 0 else []),
            "launch again with --resume to continue all the same, or with --fresh to start anew",
        ]
        raise DifferentJobError("\n".join(lines))
    if comparison.is_news:
        run.journal.append(now)
    return found


def adopt(run: RunContext, call: int, checkpoint: str) -> None:
    """A checkpoint that the run starts from is protected like one of its own."""
    path = Path(checkpoint)
    only_ranks = None
    if run.nodes.count > 1 and problem_of(path):  # a node-local folder has its own ranks' files
        each = ranks_of(path) // run.nodes.count
        only_ranks = tuple(range(run.nodes.number * each, (run.nodes.number + 1) * each))
    if problem := problem_of(path, only_ranks=only_ranks):
        if path.exists():
            run.say(f"the script resumes from {shown(path)}, which is not good: {problem}")
        return
    save = Saved(
        serial=run.history.next_serial,
        path=checkpoint,
        call=call,
        step=step_of(path) or 0,
        ranks=ranks_of(path),
        files=take_manifest(path),
        boot_id=boot_id(),
        sealed=True,
        is_adopted=True,
        only_ranks=only_ranks,
    )
    run.journal.append(save)
    run.vault.keep(save)
