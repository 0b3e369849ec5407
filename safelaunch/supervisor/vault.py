"""A run's checkpoints, as its journal and the disk together know them.

The newest good one has a twin of hard links outside the output folder. Whatever deletes or
overwrites the original (the Trainer's rotation, `save_state`'s, or the script's own) then leaves
a good checkpoint behind, with no hook in the deleting code.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.manifest import (
    file_times,
    first_change,
    is_engine_file,
    state_files,
    take_manifest,
)
from safelaunch.checkpoints.verify import find_checkpoints, has_checkpoint_name, problem_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.journal import Journal
from safelaunch.policy.records import Kept, PutBack, SaveBegan, Saved, SaveDisowned, SetAside

_ROOM_FOR_A_SAVE = 1.1  # times the size of the last one


def shown(path: Path | str) -> str:
    """A path as the user would type it here."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _is_part_of(path: Path, save: Saved) -> bool:
    """Whether those of the save's files that the folder still has are unchanged."""
    return take_manifest(path, save.files).items() <= save.files.items()


class Vault:
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self._journal = journal
        self._history = journal.history
        self._say = say

    def _damage(self, save: Saved, path: Path) -> str | None:
        # A power loss can leave zeros in a file of the right size.
        deep = save.boot_id != boot_id()
        if save.ranks is not None:
            return problem_of(path, save.ranks, deep)
        problems = (
            (name, file_problem(path / name, deep))
            for name, (size, _) in save.files.items()
            if size
        )
        return next(
            (f"{(path / name).name} {problem}" for name, problem in problems if problem), None
        )

    def _holds(self, save: Saved, path: Path) -> bool:
        return first_change(path, save.files) is None and self._damage(save, path) is None

    def _original_is_good(self, save: Saved) -> bool:
        return save.serial not in self._history.displaced and self._holds(save, Path(save.path))

    def good_copy(self, save: Saved) -> str | None:
        if save.problem or self._history.is_torn(save):
            return None
        if self._original_is_good(save):
            return save.path
        twin = self._history.twins.get(save.serial)
        return twin if twin and self._holds(save, Path(twin)) else None

    def newest_good(self, call: int) -> tuple[Saved, str] | None:
        copies = ((save, self.good_copy(save)) for save in self._history.candidates(call))
        return next(((save, path) for save, path in copies if path), None)

    def latest_good(self) -> tuple[Saved, str] | None:
        return next(filter(None, map(self.newest_good, self._history.calls_with_saves())), None)

    def private_folder(self, output_folder: Path) -> Path:
        """A place of this run's on the same file system as its checkpoints."""
        run_folder = self._journal.folder
        shelves = shelf.shelves_for(output_folder, run_folder)
        if not shelves or run_folder / "set-aside" in shelves:
            return run_folder / "kept"
        return shelves[0] / f".kept-{run_folder.name}"

    def keep(self, save: Saved, source: Path | None = None) -> None:
        """Give the save a twin, and release the twins that this makes needless."""
        if save.serial not in self._history.twins and not save.is_private:
            path = Path(save.path)
            twin = self.private_folder(path.parent) / str(save.serial) / path.name
            self._journal.append(Kept(save.serial, str(twin)))
            try:
                shelf.mirror(source or path, twin, save.files)
            except OSError as error:
                self._release(save.serial)
                self._say(
                    f"cannot hard-link checkpoints in {shown(path.parent)} ({error.strerror}): "
                    "keep at least two, so that a kill during a save leaves a good one"
                )
        ended = self._history.ended_calls.get(save.call)
        wanted = {save.serial, *((ended.save, ended.best_save) if ended else ())}
        for serial in list(self._history.twins):
            if self._history.saves[serial].call == save.call and serial not in wanted:
                self._release(serial)

    def _rescue_slot(self, path: Path) -> Path:
        return self.private_folder(path.parent) / "rescued"

    def rescue_from_rotation(self, path: Path) -> Path | None:
        """Links to a save's files so far, if a higher number beside it puts it at risk."""
        step = step_of(path) or 0
        if all((step_of(each) or 0) <= step for each in find_checkpoints(path.parent)):
            return None
        slot = self._rescue_slot(path)
        shelf.remove(slot)
        try:
            shelf.mirror(path, slot / path.name, state_files(path))
        except OSError:
            shelf.remove(slot)
            return None
        return slot / path.name

    def _release(self, serial: int) -> None:
        slot = Path(self._history.twins[serial]).parent
        shelf.remove(slot)
        shelf.remove_if_empty(slot.parent, slot.parent.parent)
        self._journal.append(Kept(serial, None))

    def make_way(self, path: Path) -> dict[str, Path]:
        """Before a save to `path`. Returns the files that it unlinked there, with their twins."""
        twins = self._history.twins
        sizes = [
            sum(size for size, _ in self._history.saves[each].files.values()) for each in twins
        ]
        free_bytes = shutil.disk_usage(shelf.nearest_existing(path)).free
        if sizes and free_bytes < max(sizes) * _ROOM_FOR_A_SAVE:
            self._say("the disk is too full to protect the last good checkpoint during a save")
            for serial in list(twins):
                self._release(serial)
        return {
            name: Path(twins[save.serial])
            for save in self._history.saves_at(str(path))
            if save.serial in twins
            for name in shelf.unlink_mirrored(path, Path(twins[save.serial]), save.files)
        }

    def _set_aside(
        self, path: Path, names: list[str], why: str, is_disposable: bool = False
    ) -> str:
        earlier = self._history.latest_torn
        try:
            shelves = shelf.shelves_for(path.parent, self._journal.folder)
            target = shelf.set_aside(path, names, shelves, path.name)
        except OSError as error:
            return f"{shown(path)} {why}, and cannot be moved ({error.strerror})"
        shelf.remove_empty_folders(path)
        self._journal.append(SetAside(str(path), str(target), is_disposable))
        if is_disposable and earlier and earlier != str(target):  # only the latest one is kept
            shelf.remove(Path(earlier))
        return f"{shown(path)} {why}: moved to {shown(target)}"

    def _put_back(self, save: Saved, twin: Path) -> list[str]:
        path = Path(save.path)
        if not _is_part_of(path, save):
            return []  # something else lives there now, so the resume reads the twin
        try:
            shelf.mirror(twin, path, save.files)
        except OSError:
            return []
        self._journal.append(PutBack(save.serial))
        return [f"{shown(path)} had been deleted or overwritten: put back from our hard links"]

    def settle(self) -> list[str]:
        """After a failure: leave nothing torn where a script would find it. Returns what we did."""
        history = self._history
        lines: list[str] = []
        if history.stood_back:
            return lines
        for began in list(history.unfinished.values()):
            shelf.remove(self._rescue_slot(Path(began.path)))
            lines += self._clear_torn(began)
        for call in history.calls_with_saves()[:1]:
            for save in history.candidates(call):
                if (copy := self.good_copy(save)) is None:
                    lines += self._retire(save)
                    continue
                if copy != save.path:
                    lines += self._retire(save, has_twin=True) + self._put_back(save, Path(copy))
                break
        return lines

    def _clear_torn(self, began: SaveBegan) -> list[str]:
        path = Path(began.path)
        if began.is_private:
            shelf.remove(path)
        if not path.exists():
            return []
        times = file_times(path)
        if any(time_s > self._history.attempt_ended_s for time_s in times.values()):
            self._journal.append(SaveDisowned(began.path))  # something else has saved there since
            return []
        earlier = {name for save in self._history.saves_at(began.path) for name in save.files}
        of_the_save = [name for name in times if is_engine_file(name) or name in earlier]
        is_dedicated = has_checkpoint_name(path)
        names = ["."] if is_dedicated or not began.existed else of_the_save
        has_nothing_else = is_dedicated or began.existed or len(of_the_save) == len(times)
        is_disposable = has_nothing_else and not began.over_foreign_files
        return (
            [self._set_aside(path, names, "was still being saved", is_disposable)] if names else []
        )

    def _retire(self, save: Saved, has_twin: bool = False) -> list[str]:
        path = Path(save.path)
        if save.serial in self._history.displaced or save.is_adopted or not path.exists():
            return []
        if has_twin and _is_part_of(path, save):
            return []  # half deleted, and about to be made whole
        if self._history.is_torn(save):
            why = "lacks what the script adds after each save"
        elif damage := self._damage(save, path):
            why = f"is damaged ({damage})"
        else:  # whole, but no longer ours: perhaps another experiment saved over it
            return [f"{shown(path)} is passed over: {first_change(path, save.files)}"]
        names = ["."] if has_checkpoint_name(path) else list(take_manifest(path, save.files))
        return [self._set_aside(path, names, why)] if names else []

    def forget_deleted_folders(self) -> None:
        """A user who deletes the output folder between two launches wants it gone."""
        for serial in list(self._history.twins):
            if not Path(self._history.saves[serial].path).parent.exists():
                self._release(serial)

    def release_spare_twins(self) -> None:
        for serial in list(self._history.twins):
            if self._original_is_good(self._history.saves[serial]):
                self._release(serial)

    def release_all(self) -> None:
        """Nothing will resume this run unasked."""
        for serial in list(self._history.twins):
            self._release(serial)
        for save in self._history.saves.values():
            if save.is_private:
                slot = Path(save.path).parent
                shelf.remove(slot)
                shelf.remove_if_empty(slot.parent, slot.parent.parent)
