"""Which run a launch belongs to."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from safelaunch.causes import Cause
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import FORMAT_VERSION, LOOP_CALL, Launched

_DATE = r"\d{2,4}[-_.]\d\d[-_.]\d\d|\d{8,}|\d{4,6}[-_]\d{4,6}|[A-Z][a-z]{2}\d\d(?=_\d\d)"
_STAMP = re.compile(rf"(?:{_DATE})(?:[-_.:T/ ]\d{{2,9}})*")

# A launch that ended in one of these ways is not continued unasked.
DELIBERATE_ENDINGS = (Cause.SUCCESS, Cause.SCRIPT_ERROR, Cause.CRASH, Cause.INTERRUPTED)
_PLACEMENT_FLAG = re.compile(
    r"(main_process|master|ssh)_(ip|addr|port)|(machine|node)_rank|rdzv_(endpoint|id)|local_addr"
    r"|max_restarts"
)
_PLACEMENT_VARIABLE = re.compile(
    r"(SAFELAUNCH|SLURM|SRUN|SSH|XDG|MASTER|TORCHELASTIC|PYTEST)_.*|.*_VISIBLE_DEVICES"
    r"|_|OLDPWD|SHLVL|HOSTNAME|TMPDIR|NODE_RANK"
)


def without_stamps(text: str) -> str:
    return _STAMP.sub("@", text)


class PastRun(Struct, frozen=True):
    name: str
    serial: int
    history: History
    is_live: bool
    is_stopping: bool = False  # it has been told to, and may be saving


class LeadersRun(Struct, frozen=True):
    """The run that node 0 has opened."""

    name: str
    has_checkpoint: bool
    is_its_first: bool = False


def _without_placement(words: Sequence[str]) -> list[str]:
    kept, remaining = [], list(words)
    while remaining:
        word = remaining.pop(0)
        name, equals, _ = word.partition("=")
        if not (word.startswith("--") and _PLACEMENT_FLAG.fullmatch(name[2:].replace("-", "_"))):
            kept.append(word)
        elif remaining and not equals:
            remaining.pop(0)
    return kept


def run_key(
    cwd: str,
    options: Mapping[str, str | bool],
    words: Sequence[str],
    array_task: str | None,
    run_id: str | None,
) -> str:
    """The same for every launch of a run. Ports, addresses and the node's rank do not count."""
    placed = sorted(item for item in options.items() if not _PLACEMENT_FLAG.fullmatch(item[0]))
    identity = [run_id] if run_id else [cwd, placed, _without_placement(words)]
    return hashlib.sha256(json.dumps([identity, array_task]).encode()).hexdigest()[:12]


def variable_marks(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: hashlib.sha256(json.dumps([name, without_stamps(value)]).encode()).hexdigest()[:4]
        for name, value in environ.items()
        if not _PLACEMENT_VARIABLE.fullmatch(name)
    }


def changed_variables(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    return {name for name in {*before, *now} if before.get(name) != now.get(name)}


def latest_match(
    runs: Sequence[PastRun], marks: Mapping[str, str], script_variables: Collection[str]
) -> PastRun | None:
    """The earlier run of this command that a launch with these variables would continue.

    Runs that have overlapped are a sweep, whose members only their variables tell apart.
    """

    def changed(run: PastRun) -> set[str]:
        return changed_variables(run.history.launches[-1].variables, marks)

    def launched_s(run: PastRun) -> float:
        return run.history.launches[-1].time_s

    is_sweep = any(
        run.is_live or (run.history.opened and run.history.opened.beside_sibling) for run in runs
    )
    idle = [run for run in runs if not run.is_live and run.history.launches]
    alike = [run for run in idle if changed(run).isdisjoint(script_variables)]
    if is_sweep:
        return min(alike, key=lambda run: (len(changed(run)), -launched_s(run)), default=None)
    return max(alike or idle, key=launched_s, default=None)


def _trainer_folders(history: History) -> set[str | None]:
    return {history.first_record(call).output_folder for call in history.calls if call != LOOP_CALL}


def may_save_elsewhere(
    past: History,
    changed: Collection[str],
    output_variables: Collection[str],
    output_folder: str | None,
    can_begin_again: bool,
) -> bool:
    """Whether a launch in which these variables have changed begins as another run.

    A Trainer shows its folder before its first step, so being wrong about it costs one start.
    """
    if not changed or output_folder in _trainer_folders(past):
        return False
    if output_folder and past.outputs and output_folder not in past.outputs:
        return True
    is_cheap_to_see = can_begin_again and bool(_trainer_folders(past))
    return is_cheap_to_see or any(name in output_variables for name in changed)


def saves_at(past: History, place: str, is_save: bool, has_other_variables: bool) -> bool:
    """Loops in a sweep may share a folder, and tell their saves apart by name."""
    if is_save:
        return any(save.location == place and not save.is_adopted for save in past.saves.values())
    return place in (_trainer_folders(past) if has_other_variables else past.save_folders())


def is_same_job(past: History, now: Launched, script: str | None) -> bool:
    """As far as a changed command lets us tell: the next stage may use the same folder."""
    last = past.launches[-1]
    is_same_script = past.opened is not None and past.opened.script == script
    is_same_task = last.array_task == now.array_task
    return is_same_task and (is_same_script or last.script_digest == now.script_digest)


def was_cut_short(history: History) -> bool:
    return history.outcome not in DELIBERATE_ENDINGS


def requeued_match(
    runs: Sequence[PastRun], now: Launched, loose_key: str, script_variables: Collection[str]
) -> PastRun | None:
    """The run that this launch was, before its Slurm job was requeued.

    The batch script may put a new timestamp in the command, and may launch it several times.
    The run may still be live, on a node that Slurm has lost touch with.
    """

    def is_it(history: History) -> bool:
        last = history.launches[-1]
        return (
            history.opened is not None
            and loose_key in (history.opened.loose_key, last.loose_key)
            and last.slurm_job == now.slurm_job
            and last.slurm_restart != now.slurm_restart
            and changed_variables(last.variables, now.variables).isdisjoint(script_variables)
        )

    found = (run for run in runs if run.history.launches and is_it(run.history))
    return min(found, key=lambda run: run.history.launches[0].time_s, default=None)


def _is_live_twin(run: PastRun, now: Launched, script_variables: Collection[str]) -> bool:
    if not (run.is_live and run.history.launches):
        return False
    changed = changed_variables(run.history.launches[-1].variables, now.variables)
    return changed.isdisjoint(script_variables)


def would_be_saved_over(
    run: PastRun,
    now: Launched,
    script_variables: Collection[str],
    place: str | None,
    *,
    is_save: bool = False,
    resume: bool = False,
) -> bool:
    """Whether this live run of the same command saves there, and the launch means to continue it.

    Begun beside it, the launch would train from step 0 and rotate its checkpoints away. On one
    machine and without --resume, the two may be a sweep.
    """
    if not (place and _is_live_twin(run, now, script_variables)):
        return False
    is_elsewhere = run.history.launches[-1].host != now.host
    return (resume or is_elsewhere) and saves_at(run.history, place, is_save, True)


def is_being_replaced(run: PastRun, now: Launched, script_variables: Collection[str]) -> bool:
    """Kubernetes starts a pod while the last one is still saving."""
    return run.is_stopping and _is_live_twin(run, now, script_variables)


class Choice(Struct, frozen=True):
    continues: bool
    notice: str | None = None
    refusal: str | None = None


def choose(
    past: History | None,
    *,
    is_requeue: bool,
    resume: bool,
    fresh: bool,
    script_digest: str,
    has_checkpoint: bool,
) -> Choice:
    """Whether a launch continues the earlier run that it matches."""
    if past is None:
        return Choice(False, "--resume finds no earlier run of this command" if resume else None)
    if past.passive_reason or (fresh and not is_requeue):
        return Choice(False)
    if past.opened and past.opened.format > FORMAT_VERSION:
        return Choice(False, refusal="a newer safelaunch began this run: upgrade, or use --fresh")
    if resume or is_requeue:
        return Choice(True)
    if not was_cut_short(past):
        notice = "starting anew; --resume would continue the last run of this command"
        return Choice(False, notice if has_checkpoint else None)
    if past.launches[-1].script_digest == script_digest:
        return Choice(True)
    refusal = (
        "the script has been edited since this run was cut short: "
        "--resume continues it all the same, and --fresh starts anew"
    )
    return Choice(False, refusal=refusal if has_checkpoint else None)


def follow(
    runs: Sequence[PastRun], leader: LeadersRun, would_continue: History | None = None
) -> tuple[PastRun | None, Choice]:
    """On any node but node 0: this node's part of node 0's run.

    `would_continue` is the run that this node would have continued by itself.
    """
    for run in runs:
        if run.history.joined and run.history.joined.run == leader.name:
            if reason := run.history.passive_reason:  # node 0 was gone before it could hear of that
                return run, Choice(False, refusal=f"not resuming: {reason}\n--fresh starts anew")
            return run, Choice(True)
    if leader.has_checkpoint:
        lack = "node 0 has checkpoints of this run, and this node has no journal of it"
    elif leader.is_its_first and would_continue and would_continue.has_joint_checkpoint:
        lack = "this node has checkpoints of a run, and node 0 has no journal of it"
    else:
        return None, Choice(False)
    advice = "put --state-dir on a disk that the nodes share, or start anew with --fresh"
    return None, Choice(False, refusal=f"not resuming: {lack}\n{advice}")
