"""Keeps a checkpoint from being resumed by a job that is not the one that wrote it."""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from pathlib import Path
from typing import Protocol

from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.layouts.verify import (
    has_unknown_layout,
    judge_all,
    problem_of,
    ranks_of,
    step_of,
)
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.manifest import list_files, take_manifest, written_s
from safelaunch.checkpoints.other_runs import OtherRuns
from safelaunch.checkpoints.outputs import Outputs
from safelaunch.checkpoints.policy.resume import compare_with_record
from safelaunch.checkpoints.policy.saves import series_of
from safelaunch.checkpoints.unseen import could_be_a_save
from safelaunch.errors import DifferentJobError
from safelaunch.host.files import shown
from safelaunch.host.processes import boot_id
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import CallBegan, Saved

_MOST_DIFFERENCES_SHOWN = 6
_WAYS_ON = "launch again with --resume to continue all the same, or with --fresh to start anew"


class Peers(Protocol):
    """What the handlers need of the job's other nodes. `multinode.one_node` describes each."""

    number: int
    count: int

    def once_same(self, call: int, start: Hashable, proceed: Callable[[], None]) -> None: ...
    def choose_target(self, highest_boundary: int) -> int | None: ...
    def announce_safety_boundary(self, number: int, boundary: int) -> None: ...
    def safety_boundary(self, number: int) -> int | None: ...
    def once_saved(self, proceed: Callable[[], None]) -> None: ...
    def vote_on_save(
        self, name: str, can: bool, wants: bool, answer: Callable[[bool], None]
    ) -> None: ...


class ResumeGuard:
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        outputs: Outputs,
        other_runs: OtherRuns,
        hints: ScriptHints,
        nodes: Peers,
        say: Callable[[str], None],
        resume_was_asked_for: bool,
        makes_safety_saves: bool,
        saves_loops: bool,
    ) -> None:
        self.outputs = outputs
        self.other_runs = other_runs
        self.resume_was_asked_for = resume_was_asked_for
        self._history = journal.history
        self._journal = journal
        self._manager = manager
        self._hints = hints
        self._nodes = nodes
        self._say = say
        self._makes_safety_saves = makes_safety_saves
        self._saves_loops = saves_loops

    def warn_of_sudden_kill(self, consequence: str, is_loop: bool = False) -> None:
        will_save = self._makes_safety_saves and (self._saves_loops or not is_loop)
        until = "; that holds only until our first safety checkpoint" * will_save
        self._say(f"after a sudden kill, a retry {consequence}{until}")

    def check_same_job(self, now: CallBegan, checkpoint: str | None, data_check: str) -> list[str]:
        """Journal the call. Raises if resuming `checkpoint` would change the training.

        Returns the differences that the user has accepted with --resume, or with a remedy.
        """
        comparison = compare_with_record(
            self._history, self._hints, now, self.resume_was_asked_for, data_check
        )
        found = comparison.differences
        if found and checkpoint and not comparison.is_asked_for:
            more = len(found) - _MOST_DIFFERENCES_SHOWN
            lines = [
                f"not resuming from {shown(checkpoint)}: this is not the job that saved it",
                *found[:_MOST_DIFFERENCES_SHOWN],
                *([f"and {more} more"] if more > 0 else []),
                _WAYS_ON,
            ]
            raise DifferentJobError("\n".join(lines))
        if comparison.is_news:
            self._journal.append(now)
        return found

    def _older(self, folder: Path, names: Iterable[str]) -> list[Path]:
        paths = (folder / name for name in sorted(names))
        return [path for path in paths if 0 < written_s(path) < self._history.first_attempt_s]

    def check_nothing_is_trained_over(self, folder: Path, series: str | None = None) -> None:
        """For a job that begins at step 0: --resume asked for anything but that."""
        if not self.resume_was_asked_for:
            return
        if series:
            found = self._older(folder, (x for x in names_in(folder) if series_of(x) == series))
        elif not (found := self.outputs.foreign_checkpoints(folder)):
            found = list(
                islice(filter(could_be_a_save, self._older(folder, list_files(folder))), 1)
            )
        other = None if series else self.other_runs.found.get(str(folder))
        if not found and other is None:
            return
        work = (
            f"{shown(found[-1])} is there" if found else f"an earlier run saved in {shown(folder)}"
        )
        by_id = f"--run-id {other.name} continues that run" if other else "--run-id ID names a run"
        raise DifferentJobError(
            f"not starting from step 0: --resume finds no run to continue, and {work}\n"
            f"{by_id}; the script's own flag can name a checkpoint; --fresh starts anew"
        )

    def _warn_of_bad_start(self, path: Path, problem: str) -> None:
        lines = [f"the script asks for {shown(path)}, which is not good: {problem}"]
        good = [each.path for each in judge_all(path.parent, deep=False) if not each.problem]
        if good := [each for each in good if series_of(each.name) == series_of(path.name)]:
            lines.append(f"{shown(good[-1])} is good: name that one, or move {shown(path)} away")
        self._say("\n".join(lines))

    def adopt(self, call: int, checkpoint: str) -> None:
        """A checkpoint that the run starts from is protected like one of its own."""
        path = Path(checkpoint)
        only_ranks = None
        if self._nodes.count > 1 and problem_of(
            path
        ):  # a node-local folder has its own ranks' files
            each = ranks_of(path) // self._nodes.count
            only_ranks = tuple(range(self._nodes.number * each, (self._nodes.number + 1) * each))
        if problem := problem_of(path, only_ranks=only_ranks):
            if path.is_dir() and not has_unknown_layout(path):
                self._warn_of_bad_start(path, problem)
            return
        save = Saved(
            serial=self._history.next_serial,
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
        self._journal.append(save)
        self._manager.keep(save)
