"""Keeps a checkpoint from being resumed by a job that is not the one that wrote it."""

from pathlib import Path

from safelaunch.checkpoints.manifest import take_manifest
from safelaunch.checkpoints.verify import problem_of, ranks_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.policy.continuation import changed_variables
from safelaunch.policy.records import CallBegan, Launched, Saved
from safelaunch.policy.sameness import differences
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.naming import shown

_MOST_DIFFERENCES_SHOWN = 6


class DifferentJobError(Exception):
    """Ends the attempt before a step is taken, or a checkpoint is written."""


def _launch_at(run: RunContext, time_s: float) -> Launched:
    launches = run.history.launches
    return next((each for each in reversed(launches) if each.time_s <= time_s), launches[-1])


def _variables_changed_since(run: RunContext, time_s: float) -> list[str]:
    """Of those that the script names."""
    before, now = _launch_at(run, time_s).variables, run.history.launches[-1].variables
    return sorted(changed_variables(before, now) & run.hints.variables)


def edits_since(run: RunContext, save: Saved) -> list[str]:
    """Changes since the save whose effect on the training we cannot see."""
    is_edited = _launch_at(run, save.time_s).script_digest != run.hints.digest
    variables = [f"${name} has changed" for name in _variables_changed_since(run, save.time_s)]
    return ["the script has been edited"] * is_edited + variables


def check_same_job(run: RunContext, now: CallBegan, checkpoint: str | None) -> list[str]:
    """Journal the call. Raises if resuming `checkpoint` would change the training.

    Returns the differences that the user has accepted with --resume, or with a remedy.
    """
    history = run.history
    recorded = history.calls.get(now.call, {}).get(now.rank)
    found = differences(recorded.description, now.description) if recorded else []
    is_from_earlier_launch = recorded is not None and recorded.time_s < history.launches[-1].time_s
    if recorded and is_from_earlier_launch and recorded.output_folder != now.output_folder:
        # A new folder alone may be a timestamp. With a new variable, it is another experiment.
        changed = _variables_changed_since(run, recorded.time_s)
        found += [f"${name} has changed, and so has the output folder" for name in changed]
    is_own_remedy = recorded is not None and recorded.time_s < history.own_remedy_s
    is_asked_for = run.settings.resume if is_from_earlier_launch else is_own_remedy
    if found and checkpoint and not is_asked_for:
        more = len(found) - _MOST_DIFFERENCES_SHOWN
        lines = [
            f"not resuming from {shown(checkpoint)}: this is not the job that saved it",
            *found[:_MOST_DIFFERENCES_SHOWN],
            *([f"and {more} more"] if more > 0 else []),
            "launch again with --resume to continue all the same, or with --fresh to start anew",
        ]
        raise DifferentJobError("\n".join(lines))
    is_news = recorded is None or (recorded.description, recorded.traits) != (
        now.description,
        now.traits,
    )
    if is_news or is_from_earlier_launch:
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
