"""A run's checkpoints, as its journal and the disk together know them.

The newest good one has a twin of hard links outside the output folder. Whatever deletes or
overwrites the original (the Trainer's rotation, `save_state`'s, or the script's own) then leaves
a good checkpoint behind, without the deleting code's help.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.manifest import (
    first_change,
    state_files,
)
from safelaunch.checkpoints.verify import find_checkpoints, problem_of, step_of
from safelaunch.host.processes import boot_id
from safelaunch.journal import Journal
from safelaunch.policy.records import HadRoom, Kept, Saved
from safelaunch.supervisor.naming import shown

_ROOM_FOR_A_SAVE = 1.1  # times the size of the last one


def own(found: tuple[Saved, str] | None) -> tuple[Saved, str] | None:
    """Unless the run only started from it."""
    return None if found is None or found[0].is_adopted else found


class Vault:
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self._journal = journal
        self._history = journal.history
        self._say = say

    def damage(self, save: Saved, path: Path) -> str | None:
        # A power loss can leave zeros in a file of the right size.
        deep = save.boot_id != boot_id()
        if save.ranks is not None:
            return problem_of(path, save.ranks, deep, save.only_ranks)
        problems = (
            (name, file_problem(path / name, deep))
            for name, (size, _) in save.files.items()
            if size
        )
        return next(
            (f"{(path / name).name} {problem}" for name, problem in problems if problem), None
        )

    def _holds(self, save: Saved, path: Path) -> bool:
        return first_change(path, save.files) is None and self.damage(save, path) is None

    def _original_is_good(self, save: Saved) -> bool:
        # Only the node that keeps a folder knows what has been put back there.
        is_displaced = save.serial in self._history.displaced and self._history.keeps(save.path)
        return not is_displaced and self._holds(save, Path(save.path))

    def good_copy(self, save: Saved) -> str | None:
        if save.problem or self._history.is_torn(save):
            return None
        if self._original_is_good(save):
            return save.path
        twin = self._history.twins.get(save.serial)
        if not self._history.keeps(save.path):
            twin = str(self._twin_path(save))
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
        beside = [each for each in shelves if each != run_folder / "set-aside"]
        if beside and (joined := self._history.joined):  # where every node can find it
            return beside[0] / f".kept-{joined.run}"
        if not shelves or run_folder / "set-aside" in shelves:
            return run_folder / "kept"
        return shelves[0] / f".kept-{run_folder.name}"

    def _twin_path(self, save: Saved) -> Path:
        path, name = Path(save.path), str(save.serial)
        if self._history.joined and (save.mark or save.is_adopted):  # serials differ between nodes
            name = "_".join(map(str, save.mark or ("start", save.call)))
        return self.private_folder(path.parent) / name / path.name

    def protect(self, save: Saved, source: Path | None = None) -> None:
        """Give the save a twin."""
        history = self._history
        if save.serial not in history.twins and not save.is_private and history.keeps(save.path):
            path, twin = Path(save.path), self._twin_path(save)
            self._journal.append(Kept(save.serial, str(twin)))
            if not (source or path).is_relative_to(twin.parent):
                shelf.remove(twin.parent)  # left by a launch that could not record it
            try:
                shelf.mirror(source or path, twin, save.files)
            except OSError as error:
                self._release(save.serial)
                self._say(
                    f"cannot hard-link checkpoints in {shown(path.parent)} ({error.strerror}): "
                    "keep at least two, so that a kill during a save leaves a good one"
                )

    def unprotect_bad(self) -> None:
        for serial in list(self._history.twins):
            if self._history.saves[serial].problem:
                self._release(serial)

    def keep(self, save: Saved, source: Path | None = None) -> None:
        """Protect the save, and remove the twins and rescue checkpoints that it supersedes."""
        self.protect(save, source)
        ended = self._history.ended_calls.get(save.call)
        wanted = {save.serial, *((ended.save, ended.best_save) if ended else ())}
        wanted.update(filter(self._journal.later_launch_may_need, self._history.saves))
        for serial in list(self._history.twins):
            if self._history.saves[serial].call == save.call and serial not in wanted:
                self._release(serial)
        for other in self._history.saves.values():
            is_superseded = other.call == save.call and other.serial < save.serial
            if other.is_rescue and is_superseded and other.serial not in wanted:
                self._remove_private(other)
        if (
            self._history.twins
            and not self._history.had_room
            and self._saves_that_fit(Path(save.path)) >= _ROOM_FOR_A_SAVE
        ):
            self._journal.append(HadRoom())

    def _remove_private(self, save: Saved) -> None:
        if self._history.keeps(save.path):
            slot = Path(save.path).parent
            shelf.remove(slot)
            shelf.remove_if_empty(slot.parent, slot.parent.parent)

    def rotation_slot(self, path: Path) -> Path:
        return self.private_folder(path.parent) / "rescued"

    def shelter_from_rotation(self, path: Path) -> Path | None:
        """Links to a save's files so far, if a higher number beside it puts it at risk."""
        if not self._history.keeps(path):
            return None
        step = step_of(path) or 0
        if all((step_of(each) or 0) <= step for each in find_checkpoints(path.parent)):
            return None
        slot = self.rotation_slot(path)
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

    def _saves_that_fit(self, path: Path) -> float:
        """In the free space, beside the twins."""
        saves = (self._history.saves[serial] for serial in self._history.twins)
        sizes = (sum(size for size, _ in save.files.values()) for save in saves)
        return shutil.disk_usage(shelf.nearest_existing(path)).free / (max(sizes, default=0) or 1)

    def make_way(self, path: Path) -> dict[str, Path]:
        """Before a save to `path`. Returns the files that it unlinked there, with their twins."""
        twins = self._history.twins
        fitting = self._saves_that_fit(path)
        # Had there been room before, whatever took it would take the twins' space too.
        if twins and fitting < _ROOM_FOR_A_SAVE <= fitting + 1 and not self._history.had_room:
            self._say("the disk is too full to protect the last good checkpoint during a save")
            for serial in list(twins):
                self._release(serial)
        return {
            name: Path(twins[save.serial])
            for save in self._history.saves_at(str(path))
            if save.serial in twins
            for name in shelf.unlink_mirrored(path, Path(twins[save.serial]), save.files)
        }

    def forget_deleted_folders(self) -> None:
        """A user who deletes the output folder between two launches wants it gone."""
        for serial in list(self._history.twins):
            if not Path(self._history.saves[serial].path).parent.exists():
                self._release(serial)
        for save in self._history.saves.values():
            if (
                save.is_rescue
                and not Path(self._history.first_record(save.call).output_folder or ".").exists()
            ):
                self._remove_private(save)

    def release_spare_twins(self) -> None:
        for serial in list(self._history.twins):
            is_needed = self._journal.later_launch_may_need(serial)
            if not is_needed and self._original_is_good(self._history.saves[serial]):
                self._release(serial)

    def release_all(self, keep_rescue: bool = False) -> None:
        """Nothing will resume this run unasked."""
        latest = self.latest_good() if keep_rescue else None
        for serial in list(self._history.twins):
            self._release(serial)
        for save in self._history.saves.values():
            if latest and save is latest[0] and save.is_rescue:
                self._say(f"the last run's rescue checkpoint is left in {shown(save.path)}")
            elif save.is_private:
                self._remove_private(save)
