"""Continuing from an output folder that has come without its journal, by the link in it."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.layouts.verify import find_checkpoints, step_of
from safelaunch.checkpoints.link_record import Link, links_in
from safelaunch.checkpoints.manifest import take_manifest
from safelaunch.checkpoints.mover import Mover
from safelaunch.checkpoints.policy import links
from safelaunch.checkpoints.policy.links import RECORD_NAME, LinkRecord
from safelaunch.checkpoints.unseen import could_be_a_save
from safelaunch.errors import UsageError
from safelaunch.host.files import shown
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import is_same_job
from safelaunch.journal.policy.records import LOOP_CALL, Flushed, Launched, Linked
from safelaunch.journal.runs import past_run
from safelaunch.journal.watcher import RunWatcher
from safelaunch.protocol.debug import suppress
from safelaunch.sizes import GIB, format_size

_MOST_ENTRIES_SEARCHED = 200  # in one folder, which may hold a data set
_SEARCH_DEPTH = 2


def _folders_under(top: Path, depth: int) -> Iterator[Path]:
    yield top
    names = []
    with suppress(OSError), os.scandir(top) as entries:
        first = islice(entries, _MOST_ENTRIES_SEARCHED if depth else 0)
        names = [x.name for x in first if x.is_dir() and not x.name.startswith(".")]
    for name in names:
        yield from _folders_under(top / name, depth - 1)


def _latest(found: list[Link]) -> Link:
    """By time, since a run may have begun anew. One without a record has only its step to go by."""
    if found[-1].record is None:
        return found[-1]
    return max(found, key=lambda link: link.record.past[-1].time_s if link.record else 0)


class Importer:
    def __init__(
        self,
        state_folder: Path,
        launch: Launched,
        script: str | None,
        script_variables: frozenset[str],
        watcher: RunWatcher,
        say: Callable[[str], None],
        *,
        resume: bool,
        is_one_node: bool,
    ) -> None:
        self._state_folder = state_folder
        self._launch = launch
        self._script = script
        self._script_variables = script_variables
        self._watcher = watcher
        self._say = say
        self._resume = resume
        self._is_one_node = is_one_node
        self._seen: set[str] = set()

    def _has_its_journal(self, link: Link, own: History) -> bool:
        if link.record is None:
            return own.link is not None and own.link.path == str(link.path)
        if link.record.token in own.link_tokens:
            return True
        folder = self._state_folder / "runs" / Path(link.record.run).name
        made = past_run(folder, self._watcher).history.link if folder.is_dir() else None
        return made is not None and (made.token, made.path) == (link.record.token, str(link.path))

    def to_continue(
        self, folders: Iterable[str], own: History, has_checkpoint: bool
    ) -> Link | None:
        """The link to go on from, in place of the run `own`. Says so if there is one that stays."""
        news = [each for each in dict.fromkeys(folders) if each not in self._seen]
        self._seen.update(news)
        found = (link for folder in news for link in links_in(Path(folder)))
        strange = [link for link in found if not self._has_its_journal(link, own)]
        further = [x for x in strange if x.record and links.has_gone_further(x.record, own)]
        if further or (strange and self._resume and not has_checkpoint):
            return _latest(further or strange)
        for link in [x for x in strange if x.record and not links.is_of_run(x.record, own)][-1:]:
            how = "--resume with a new --state-dir" if has_checkpoint else "--resume"
            self._say(
                f"{shown(link.path)} is of a run that stopped at step {link.step}, and this launch "
                f"does not continue that run: {how} does"
            )
        return None

    def folders_of_this_command(self) -> list[str]:
        """Where this very command has saved, in the project that this is a copy of.

        A loop shows its folder only at its first save, which may be hours away.
        """
        cwd, found = Path.cwd(), []
        for folder in _folders_under(cwd, _SEARCH_DEPTH):
            for record in filter(None, (link.record for link in links_in(folder))):
                was_at = Path(record.working_folder, folder.relative_to(cwd))
                if str(was_at) == record.output_folder and links.is_of_this_command(
                    record, self._launch, self._script_variables
                ):
                    found.append(os.path.realpath(folder))
        return found if len(set(found)) == 1 else []

    def _why_not(self, link: Link, record: LinkRecord) -> str | None:
        history, folder = History(record.past), link.path.parent
        if not self._is_one_node:
            return "it was saved on one node, and this job has several"
        if not is_same_job(history, self._launch, self._script):
            return "another script, or another task of a job array, saved it"
        known = {folder / name for name in record.beside}
        is_trainer = history.saves[record.serial].call > LOOP_CALL
        for path in sorted(set(find_checkpoints(folder)) - known):
            if (step_of(path) or 0) > record.step if is_trainer else could_be_a_save(path):
                return f"{shown(path)} has been saved there since, and would be trained over"
        return None

    def check(self, link: Link) -> LinkRecord:
        """Raises unless it is asked for, this job's, and whole."""
        if not self._resume:
            raise UsageError(
                f"not resuming: this run has gone on elsewhere, to {shown(link.path)}\n"
                "--resume continues from there, and --fresh starts anew"
            )
        heading = f"not resuming from {shown(link.path)}"
        if link.record and (reason := self._why_not(link, link.record)):
            raise UsageError(f"{heading}: {reason}\n--fresh starts anew")
        size_bytes = sum(size for size, _ in link.record.files.values()) if link.record else 0
        if size_bytes >= GIB:
            self._say(f"reading {format_size(size_bytes)} of {shown(link.path)}, to check the copy")
        if (problem := link.problem(deep=True)) or link.record is None:
            raise UsageError(
                f"{heading}: {problem}\ncopy the output folder again, or start anew with --fresh"
            )
        return link.record

    def fill(self, journal: Journal, link: Link, record: LinkRecord) -> None:
        """A new journal. The files come into our private folder when the link is taken away."""
        folder, now = link.path.parent, replace(self._launch, run_folder=str(journal.folder))
        private = Mover(journal).private_folder(folder)
        past = links.imported(record, now, folder, Path.cwd(), private)
        past += map(Flushed, {record.serial, *record.folders})  # they have just been read
        files = record.files | take_manifest(link.path, [RECORD_NAME])
        journal.rewrite([*past, Linked(str(link.path), record.token, record.folders, files)])
        self._say(f"{shown(link.path)} is whole: continuing its run, from step {link.step}")
