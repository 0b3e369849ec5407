"""After a failure: torn saves leave the output folder, and the last good checkpoint returns."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.layouts.verify import has_checkpoint_name
from safelaunch.checkpoints.manager import CheckpointManager, flaw, shown_save
from safelaunch.checkpoints.manifest import first_change, mirror, stamp_of, take_manifest
from safelaunch.checkpoints.policy.saves import lacks_part, lacks_usual_files, lacks_usual_rename
from safelaunch.host.files import shown
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import LOOP_CALL, PutBack, SaveBegan, Saved, SaveDisowned
from safelaunch.protocol.debug import log_swallowed


def _is_part_of(path: Path, save: Saved) -> bool:
    """Whether those of the save's files that the folder still has are unchanged."""
    return take_manifest(path, save.files).items() <= save.files.items()


class Recovery:
    """Each step returns a line for each thing that it did. All nodes end one before the next."""

    def __init__(self, journal: Journal, manager: CheckpointManager) -> None:
        self._journal = journal
        self._history = journal.history
        self._manager = manager
        self._mover = manager.mover

    def recover(self) -> list[str]:
        return self.clear_torn() + self.restore()

    def clear_torn(self) -> list[str]:
        history, lines = self._history, list[str]()
        if history.passive_reason:
            return lines
        for began in list(history.unfinished.values()):
            path = Path(began.path)
            if history.keeps(path):
                self._mover.remove_private(self._manager.rotation_slot(path))
            if not began.is_private:
                lines += self._clear(began)
            elif history.keeps(path):  # that it was torn still counts against another try
                self._mover.remove_private(path)
            if began.is_safety:
                self._journal.append(SaveDisowned(began.path))
        for save in list(history.saves.values()):
            if save.written and not (save.sealed or save.is_private or history.is_torn(save)):
                lines += self._judge_unsealed(save)
        return lines

    def restore(self) -> list[str]:
        history, lines = self._history, list[str]()
        calls = [] if history.passive_reason else history.calls_with_saves()
        for save in [] if history.passive_reason else history.loop_checkpoints()[:1]:
            if history.keeps(save.path) and Path(save.path).exists():
                why = first_change(Path(save.path), save.files)
                why = why or self._manager.damage(save, Path(save.path))
                lines += [f"{shown_save(save, save.path)} is passed over: {why}"] * bool(why)
        # The script's own save is what ours of a loop fall back on.
        for call in [each for each in calls if each >= LOOP_CALL][:1]:
            for save in history.candidates(call):
                if not history.keeps(save.path):
                    break
                if (copy := self._manager.good_copy(save)) is None:
                    lines += self._retire(save)
                    continue
                if copy != save.path:
                    lines += self._retire(save, has_backup=True) + self._put_back(save, Path(copy))
                break
        return lines

    def _touched(self, folder: Path) -> dict[str, bool]:
        """The files that the latest save there got to write, and whether the script added each."""
        writes = self._history.writes.get(str(folder), {})
        return {
            name: write.is_added
            for name, write in writes.items()
            # Without the inode, which is another in a copy of the project.
            if (now := stamp_of(folder / name)) and now[1:] != (write.before or ())[1:]
        }

    def _was_written_since(self, folder: Path, names: Collection[str]) -> bool:
        times_s = ((folder / name).stat().st_mtime for name in names)
        return any(time_s > self._history.attempt_ended_s for time_s in times_s)

    def _in_the_way(self, folder: Path, names: Collection[str]) -> set[str]:
        """Those that lie where the last good checkpoint's files belong."""
        history = self._history
        saves = (each for each in reversed(history.saves_at(str(folder))) if each.sealed)
        last = next((each for each in saves if not each.problem), None)
        can_return = last and (last.serial in history.backups or not history.keeps(folder))
        return set(names) & set(last.files) if last and can_return else set()

    def _clear(self, began: SaveBegan) -> list[str]:
        path, history, why = Path(began.path), self._history, "was still being saved"
        touched = self._touched(path) if history.owns(began) else {}
        earlier_part = history.saves.get(began.continues or 0)
        finished = set(earlier_part.written if earlier_part else ())
        if earlier_part and lacks_part(history, earlier_part):
            self._journal.append(replace(earlier_part, is_cut_short=True))
        lines = []
        if not began.is_observed and path.exists():
            lines.append(f"{shown(path)} {why}: it stays, since we did not see which files it has")
        elif not self._was_written_since(path, touched):  # or something else has saved there
            torn = {x for x, is_added in touched.items() if not is_added and x not in finished}
            names = set(touched) if began.was_empty else torn | self._in_the_way(path, touched)
            if str(path) in history.writes:
                names.update(self._mover.drafts_in(path))
            lines += self._set_aside(path, names, why, began.is_of_files, torn)
        if began.path in history.unfinished:
            self._journal.append(SaveDisowned(began.path))
        return lines if history.keeps(path) else []

    def _judge_unsealed(self, save: Saved) -> list[str]:
        """Its call had returned, and the script may have been about to add to it."""
        path, history = Path(save.path), self._history
        if (
            save.serial in history.displaced
            or save.serial != history.saves_at(save.path)[-1].serial
        ):
            return []
        touched = self._touched(path) if history.owns(save) else {}
        if self._was_written_since(path, touched):
            return []
        added = [name for name, is_added in touched.items() if is_added and save.entry == "."]
        files = save.files | take_manifest(path, added)
        whole = replace(save, files=files, added=tuple(sorted({*save.added, *added})), sealed=True)
        problems = {file_problem(path / name) for name in added if files.get(name, (0, 0))[0]}
        problems.add(None if save.problem else flaw(whole, path))
        is_incomplete = bool(problems - {None}) or lacks_usual_files(history, whole)
        if not is_incomplete and not lacks_usual_rename(history, whole):
            self._journal.append(whole)
            return []
        self._journal.append(replace(save, is_cut_short=True))
        why = "lacks what the script does after each save"
        broken = {name for name in save.written if name in touched and file_problem(path / name)}
        names = set(touched) if save.was_empty else broken | self._in_the_way(path, touched)
        moved = self._set_aside(path, names, why, bool(save.holds)) if is_incomplete else []
        return moved or [f"{shown(save.location)} is passed over: it {why}"]

    def _retire(self, save: Saved, has_backup: bool = False) -> list[str]:
        path, history = Path(save.path), self._history
        if save.serial in history.displaced or save.is_adopted or history.is_torn(save):
            return []
        present = take_manifest(path, save.files)
        if not present or (has_backup and _is_part_of(path, save)):
            return []  # deleted, or half deleted and about to be made whole
        changed = [name for name in present if present[name] != save.files[name]]
        damage = self._manager.damage(save, path)
        # A file that has changed and is whole is someone's work, perhaps another experiment's.
        is_broken = damage and all(self._is_broken(save, name) for name in changed)
        # One that only lacks files may be pruned on purpose. It moves only to uncover a good one.
        if is_broken and (changed or self._manager.newest_good(save.call)):
            names = save.written + save.added * save.was_empty
            if lines := self._set_aside(path, names, f"is damaged ({damage})", bool(save.holds)):
                return lines
        why = damage or first_change(path, save.files)
        return [f"{shown(save.location)} is passed over: {why}"]

    def _is_broken(self, save: Saved, name: str) -> bool:
        reading = self._manager.reading_of(save, Path(save.path), name)
        return bool(reading.problem if reading else file_problem(Path(save.path, name), deep=True))

    def _home_of(self, folder: Path, is_of_files: bool) -> Path:
        """What is set aside goes beside this, where the script does not look for checkpoints."""
        homes = [*[folder] * is_of_files, *folder.parents]
        outputs = [each for each in homes if str(each) in self._history.outputs] * is_of_files
        return next(iter(outputs), next(x for x in homes if not has_checkpoint_name(x)))

    def _set_aside(
        self,
        folder: Path,
        names: Collection[str],
        why: str,
        is_of_files: bool,
        torn: Collection[str] = (),
    ) -> list[str]:
        home = self._home_of(folder, is_of_files)
        named = folder / next(iter(names)) if is_of_files and len(names) == 1 else folder
        try:
            target = self._mover.set_aside(folder, names, home, torn)
        except OSError as error:
            log_swallowed()
            return [f"{shown(named)} {why}, and cannot be moved ({error.strerror})"]
        if not is_of_files or has_checkpoint_name(folder):
            self._mover.remove_empty_folders(folder)
        return [f"{shown(named)} {why}: moved to {shown(target)}"] if target else []

    def _put_back(self, save: Saved, backup: Path) -> list[str]:
        path = Path(save.path)
        if not self._history.owns(save) or not _is_part_of(path, save):
            return []  # something else lives there now, so the resume reads the backup
        is_whole = first_change(path, save.files) is None
        try:
            mirror(backup, path, save.files)
        except OSError:
            log_swallowed()
            return []
        self._journal.append(PutBack(save.serial))
        line = "had been deleted or overwritten: put back from our hard links"
        return [] if is_whole else [f"{shown(save.location)} {line}"]
