"""A run's checkpoints, as its journal and the disk together know them.

The newest good one has a backup of hard links outside the output folder. Whatever deletes or
overwrites the original (the Trainer's rotation, `save_state`'s, or the script's own) then leaves
a good checkpoint behind, without the deleting code's help.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from safelaunch.checkpoints.flush import Flusher
from safelaunch.checkpoints.layouts.distributed import shards_problem
from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.layouts.verify import (
    find_checkpoints,
    problem_of,
    step_of,
)
from safelaunch.checkpoints.manifest import (
    Stamp,
    first_change,
    list_files,
    mirror,
    stamp_of,
    version_of,
)
from safelaunch.checkpoints.mover import Mover
from safelaunch.host.files import shown
from safelaunch.host.processes import boot_id
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, FileReadBack, HadRoom, Kept, Saved
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.files import SHARD_SUFFIX
from safelaunch.protocol.training import Trait

_ROOM_FOR_A_SAVE = 1.1  # times the size of the last one


def own(found: tuple[Saved, str] | None) -> tuple[Saved, str] | None:
    """Unless the run only started from it."""
    return None if found is None or found[0].is_adopted else found


def flaw(save: Saved, path: Path, deep: bool = False) -> str | None:
    """Why a resume could not read it, by its layout or else by each file's structure."""
    seen = save.files.keys() - set(save.added) if save.written else None
    has_added_shards = any(name.endswith(SHARD_SUFFIX) for name in save.added)
    if has_added_shards and (problem := shards_problem(path)):
        return problem
    if save.ranks is not None:
        # Where the script's own code saved the weights, it alone knows where they are.
        any_weights = Trait.OWN_LOADER in save.traits or (
            save.call == LOOP_CALL
            and seen is not None
            and (not save.only_ranks or 0 in save.only_ranks or "optimizer.bin" in seen)
        )
        return problem_of(
            path, save.ranks, deep, save.only_ranks, among=seen, any_weights=any_weights
        )
    if not save.files:
        return "its files are not where they were saved"
    names = (name for name in save.written or save.files if save.files[name][0] or save.written)
    problems = ((name, file_problem(path / name, deep)) for name in names)
    return next((f"{(path / name).name} {why}" for name, why in problems if why), None)


def output_folder_of(history: History, call: int) -> Path:
    """A loop's is the first that we know of, or else the working directory."""
    if call > LOOP_CALL:
        return Path(history.first_record(call).output_folder or ".")
    own_saves = (x for x in history.saves.values() if x.call == LOOP_CALL and not x.is_adopted)
    folders = [*map(Path, history.outputs), *(Path(x.location).parent for x in own_saves)]
    return next(iter(folders), Path.cwd())


class CheckpointManager:
    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self._journal = journal
        self._history = journal.history
        self._say = say
        self.mover = Mover(journal)
        self.flusher = Flusher(journal)
        self._sampled: dict[tuple[int, Path], list[Stamp | None]] = {}

    def reading_of(self, save: Saved, path: Path, name: str) -> FileReadBack | None:
        """If the file has been read in full as it is now."""
        return self._history.read_back.get((save.serial, name, version_of(path / name)))

    def _damage_read(self, save: Saved, path: Path) -> str | None:
        for each in self._history.read_back.values():
            if each.problem and self.reading_of(save, path, each.name) is each:
                return f"{(path / each.name).name} {each.problem}"
        return None

    def damage(self, save: Saved, path: Path) -> str | None:
        return flaw(save, path) or self._damage_read(save, path)

    def _is_as_saved(self, save: Saved, path: Path) -> bool:
        """A resume asks this many times, and on another machine each sample comes from afar."""
        # File times are too coarse to show every change to what was saved a moment ago.
        stamps = None if save.boot_id == boot_id() else [stamp_of(path / x) for x in save.files]
        if stamps and self._sampled.get((save.serial, path)) == stamps:
            return True
        if first_change(path, save.files) or flaw(save, path):
            return False
        if stamps:
            self._sampled[save.serial, path] = stamps
        return True

    def _holds(self, save: Saved, path: Path) -> bool:
        return self._is_as_saved(save, path) and self._damage_read(save, path) is None

    def _is_displaced(self, save: Saved) -> bool:
        # Only the node that keeps a folder knows what has been put back there.
        return save.serial in self._history.displaced and self._history.keeps(save.path)

    def _original_is_good(self, save: Saved) -> bool:
        return not self._is_displaced(save) and self._holds(save, Path(save.path))

    def copies_of(self, save: Saved) -> Iterator[Path]:
        """Where it may lie: the original, and then the backup."""
        if not self._is_displaced(save):
            yield Path(save.path)
        if not self._history.keeps(save.path):
            yield self._backup_path(save)
        elif backup := self._history.backups.get(save.serial):
            yield Path(backup)

    def good_copy(self, save: Saved) -> str | None:
        if not save.is_usable or self._history.is_torn(save):
            return None
        good = next((copy for copy in self.copies_of(save) if self._holds(save, copy)), None)
        if good is None:
            return None
        return save.path if good == Path(save.path) else str(good)

    def newest_good(self, call: int) -> tuple[Saved, str] | None:
        copies = ((save, self.good_copy(save)) for save in self._history.candidates(call))
        return next(((save, path) for save, path in copies if path), None)

    def latest_good(self) -> tuple[Saved, str] | None:
        return next(filter(None, map(self.newest_good, self._history.calls_with_saves())), None)

    def newest_of_loops(self) -> list[tuple[Saved, str]]:
        """Our own checkpoint of each of a hand-written loop's trainings."""
        calls = {save.call for save in self._history.loop_checkpoints()}
        return list(filter(None, map(self.newest_good, calls)))

    def has_only_bad_saves(self) -> bool:
        """Whether finished ones of its own are in the output folder, and none of them is good."""
        history = self._history
        saves = (x for call in history.calls_with_saves() for x in history.candidates(call))
        needed = (x for x in saves if x.is_ours_of_a_loop or not (x.is_adopted or x.is_private))
        finished = (x for x in needed if x.sealed)
        there = (x for x in finished if x.serial not in history.displaced)
        return not own(self.latest_good()) and any(Path(x.location).exists() for x in there)

    def _backup_path(self, save: Saved) -> Path:
        path, name = Path(save.path), str(save.serial)
        if self._history.joined and (save.mark or save.is_adopted):  # serials differ between nodes
            name = "_".join(map(str, save.mark or ("start", save.call)))
        return self.mover.private_folder(Path(save.location).parent) / name / path.name

    def protect(self, save: Saved, source: Path | None = None) -> None:
        """Give the save a backup."""
        history = self._history
        if save.serial not in history.backups and not save.is_private and history.keeps(save.path):
            path, backup = Path(save.path), self._backup_path(save)
            self._journal.append(Kept(save.serial, str(backup)))
            if not (source or path).is_relative_to(backup.parent):
                self.mover.remove_private(
                    backup.parent
                )  # left by a launch that could not record it
            try:
                mirror(source or path, backup, save.files)
            except OSError as error:
                log_swallowed()
                self._release(save.serial)
                folder = shown(Path(save.location).parent)
                self._say(
                    f"cannot hard-link checkpoints in {folder} ({error.strerror}): "
                    "keep at least two, so that a kill during a save leaves a good one"
                )

    def unprotect_bad(self) -> None:
        for serial in list(self._history.backups):
            if self._history.saves[serial].problem:
                self._release(serial)

    def keep(self, save: Saved, source: Path | None = None) -> None:
        """Protect the save, and remove the backups and emergency checkpoints that it supersedes."""
        self.protect(save, source)
        ended = self._history.ended_calls.get(save.call)
        wanted = {save.serial, *((ended.save, ended.best_save) if ended else ())}
        if save.is_safety:  # it may be given up, and the script's newest is then the one to have
            scripts = (x for x in self._history.candidates(save.call) if not x.is_private)
            wanted.update(each.serial for each in islice(scripts, 1))
        wanted.update(filter(self._journal.later_launch_may_need, self._history.saves))
        for serial in list(self._history.backups):
            if self._history.saves[serial].call == save.call and serial not in wanted:
                self._release(serial)
        for other in self._history.saves.values():
            is_superseded = other.call == save.call and other.serial < save.serial
            if other.is_emergency and is_superseded and other.serial not in wanted:
                self.remove_private(other)
        if (
            self._history.backups
            and not self._history.had_room
            and self._saves_that_fit(Path(save.path)) >= _ROOM_FOR_A_SAVE
        ):
            self._journal.append(HadRoom())

    def remove_private(self, save: Saved) -> None:
        if self._history.keeps(save.path):
            self.mover.remove_private(Path(save.path).parent)

    def rotation_slot(self, path: Path) -> Path:
        return self.mover.private_folder(path.parent) / "rescued"

    def shelter_from_rotation(self, path: Path) -> Path | None:
        """Links to a save's files so far, if a higher number beside it puts it at risk."""
        if not self._history.keeps(path):
            return None
        step = step_of(path) or 0
        if all((step_of(each) or 0) <= step for each in find_checkpoints(path.parent)):
            return None
        slot = self.rotation_slot(path)
        self.mover.remove_private(slot)
        try:
            mirror(path, slot / path.name, list_files(path))
        except OSError:
            log_swallowed()
            self.mover.remove_private(slot)
            return None
        return slot / path.name

    def _release(self, serial: int) -> None:
        self.mover.remove_private(Path(self._history.backups[serial]).parent)
        self._journal.append(Kept(serial, None))

    def _saves_that_fit(self, path: Path) -> float:
        """In the free space, beside the backups."""
        saves = (self._history.saves[serial] for serial in self._history.backups)
        sizes = (sum(size for size, _ in save.files.values()) for save in saves)
        return room_on_disk_bytes(path) / (max(sizes, default=0) or 1)

    def make_room(self, path: Path) -> None:
        """Before a save to `path`."""
        backups = self._history.backups
        fitting = self._saves_that_fit(path)
        # Had there been room before, whatever took it would take the backups' space too.
        if backups and fitting < _ROOM_FOR_A_SAVE <= fitting + 1 and not self._history.had_room:
            self._say("the disk is too full to protect the last good checkpoint during a save")
            for serial in list(backups):
                self._release(serial)

    def forget_deleted_folders(self) -> None:
        """A user who deletes the output folder between two launches wants it gone."""
        for serial in list(self._history.backups):
            if not Path(self._history.saves[serial].location).parent.exists():
                self._release(serial)
        for save in self._history.saves.values():
            is_resumed = (save.is_emergency or save.is_ours_of_a_loop) and not save.had_no_output
            if is_resumed and not self.output_folder(save.call).exists():
                self.remove_private(save)

    def output_folder(self, call: int) -> Path:
        return output_folder_of(self._history, call)

    def release_spare_backups(self) -> None:
        for serial in list(self._history.backups):
            is_needed = self._journal.later_launch_may_need(serial)
            if not is_needed and self._original_is_good(self._history.saves[serial]):
                self._release(serial)

    def release_all(self, but: Saved | None = None) -> None:
        """Nothing will resume this run unasked."""
        for serial in list(self._history.backups):
            if but is None or serial != but.serial:
                self._release(serial)
        for save in self._history.saves.values():
            if save.is_private and save is not but:
                self.remove_private(save)

    def keep_newest(self, only_an_emergency_save: bool = False) -> Saved | None:
        """Where another run's saves and rotation do not reach it. Says where that is."""
        save, copy = own(self.latest_good()) or (None, "")
        if save and save.is_emergency:
            self._say(f"the last run's {save.our_kind} is left in {shown(copy)}")
            return save
        if save is None or save.is_private or only_an_emergency_save:
            return None
        self.protect(save)
        if backup := self._history.backups.get(save.serial):
            name, kept = shown(save.location), shown(save.within(backup))
            self._say(f"the last run's newest checkpoint, {name}, is kept in {kept}")
        return save


def shown_save(save: Saved, path: str) -> str:
    if save.is_emergency:
        return f"the {save.our_kind} of step {save.step}"
    if save.is_ours_of_a_loop:
        return f"the state in which a training ended, at step {save.step}"
    return "the state in which train() ended" if save.is_private else shown(save.within(path))
