"""Follows each save across the ranks, and journals it once all have finished."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.transaction import Save, renamed
from safelaunch.checkpoints.layouts.verify import has_checkpoint_name, needed_names, step_of
from safelaunch.checkpoints.manager import CheckpointManager, flaw
from safelaunch.checkpoints.manifest import (
    LINK_FROM_BYTES,
    list_files,
    mirror,
    stamp_of,
    stamps_in,
    take_manifest,
)
from safelaunch.checkpoints.policy.saves import (
    entry_of,
    is_before_training,
    is_resume_point,
    members_of,
    why_misnamed,
)
from safelaunch.host.files import shown
from safelaunch.host.processes import boot_id
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import (
    LOOP_CALL,
    FileWritten,
    SaveBegan,
    Saved,
    SaveDisowned,
    call_of_training,
)
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.files import FileRename, FileWrite
from safelaunch.protocol.training import AboutToRotate, SaveBegins, SaveEnded, SaveSealed, Trait
from safelaunch.ranks.server import Rank


class SaveHandler:
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        calls: CallHandler,
        say: Callable[[str], None],
        loads_from_folder: bool | None = None,
    ) -> None:
        self._journal = journal
        self._manager = manager
        self._calls = calls
        self._say = say
        self._loads_from_folder = loads_from_folder
        self._saves: dict[tuple[int, str], Save] = {}

    def handle(self, rank: Rank, message: Message) -> bool:
        call = self._calls.call_of(rank)
        match message:
            case SaveBegins():
                self._begin(rank, (call, message.key), message)
            case FileWrite():
                self._write(rank, self._saves.get((call, message.key or "")), message)
            case FileRename():
                self._rename(message.source, message.target)
            case AboutToRotate():
                if (save := self._saves.get((call, message.key))) and rank.number == save.ranks[0]:
                    save.sheltered = self._manager.shelter_from_rotation(Path(save.path))
            case SaveEnded() | SaveSealed():
                if save := self._saves.get(key := (call, message.key)):
                    self._end(rank, key, save, message)
            case _:
                return False
        rank.answer(Proceed())
        return True

    def _ranks_here(self, rank: Rank) -> range:
        return range(rank.world_size)

    def _begin(self, rank: Rank, key: tuple[int, str], message: SaveBegins) -> None:
        history = self._journal.history
        call = key[0] if message.training is None else call_of_training(message.training)
        # A loop that has saved from its main process alone will do so again.
        alone = message.is_of_files or any(
            Trait.SOME_RANKS_SAVED in each.traits for each in history.candidates(call)[:1]
        )
        ranks = self._ranks_here(rank)
        save = self._saves.setdefault(
            key, Save(call, message.step, ranks, 1 if alone else len(ranks))
        )
        if save.moved_to:
            message = SaveBegins(message.key, save.moved_to, message.step, is_of_files=True)
        is_new_path = message.path not in save.paths.values()
        save.paths[rank.number] = message.path
        save.endings.pop(rank.number, None)
        save.expected_ranks = max(save.expected_ranks, len(save.paths))
        save.is_private, save.is_emergency = message.is_private, message.is_emergency
        save.is_of_files, save.is_safety = message.is_of_files, message.is_safety
        path = Path(message.path)
        if is_new_path:
            for other_key, other in list(self._saves.items()):
                if other is not save and message.path in other.paths.values():
                    del self._saves[other_key]  # a slower rank's part of it is being written over
            self._look_before(save, path)
        if is_new_path or (save.record and message.path not in history.unfinished):
            self._journal_beginning(save, message.path)
            if not save.is_safety:
                self._manager.make_room(path)
        for added in message.added:
            self._write(rank, save, FileWrite(added, is_added=True, is_open=True))

    def _look_before(self, save: Save, path: Path) -> None:
        is_a_home = save.is_of_files and not has_checkpoint_name(path)  # of many saves
        if not is_a_home and str(path) == save.path:
            save.before = stamps_in(path)
            save.was_empty = not any(size_bytes for _, size_bytes, _ in save.before.values())

    def _journal_beginning(self, save: Save, path: str) -> None:
        record = SaveBegan(
            path,
            existed=os.path.exists(path),
            is_private=save.is_private,
            is_observed=True,
            was_empty=save.was_empty,
            is_of_files=save.is_of_files,
            continues=save.record.serial if save.record else None,
            is_safety=save.is_safety,
        )
        self._journal.append(record, durable=True)

    def _write(self, rank: Rank, save: Save | None, message: FileWrite) -> None:
        path = Path(message.path)
        folder = Path(save.paths.get(rank.number, save.path)) if save else path.parent
        is_inside = path.is_relative_to(folder)
        if not (is_inside or (save and save.moved_to and not message.is_added)):
            save, folder, is_inside = None, path.parent, True
        if is_inside and not (message.is_open or message.is_by_rename):
            self._manager.mover.unlink_from_backup(path, folder)
        if save is None:
            return
        name = os.path.relpath(path, folder)
        if not message.is_added:
            save.written[name], save.counters[name] = message.holds, message.counters
        elif name not in save.written:
            save.added.add(name)
        if name not in self._journal.history.writes.get(str(folder), ()) or not message.is_added:
            before = None if message.is_open else stamp_of(path)
            self._journal.append(FileWritten(str(folder), name, before, message.is_added))

    def _rename(self, source: str, target: str) -> None:
        """The journal hears of it first. If it then fails, the save is not found at its path."""
        history = self._journal.history
        for save in self._saves.values():
            if renamed(save.path, source, target) != save.path:
                self._rename_folder(save, source, target)
                continue
            is_member = os.path.relpath(source, save.path) in save.written
            if is_member and save.is_of_files and not Path(target).is_relative_to(save.path):
                self._follow_file(save, os.path.dirname(target))
            if is_member or Path(source).is_relative_to(save.path):
                self._rename_inside(save, source, target)
        under_way = {save.record.serial for save in self._saves.values() if save.record}
        for record in list(history.saves.values()):
            is_there = record.serial not in history.displaced and os.path.lexists(record.location)
            if record.serial in under_way or record.is_adopted or not is_there:
                continue
            if (path := renamed(record.path, source, target)) != record.path:
                self._journal.append(replace(record, path=path))

    def _follow_file(self, save: Save, folder: str) -> None:
        """The script writes in one folder, and moves each file to another: that is the save's."""
        names = {x: os.path.relpath(os.path.join(save.path, x), folder) for x in save.written}
        save.written = {names[name]: holds for name, holds in save.written.items()}
        save.counters = {names[name]: each for name, each in save.counters.items() if name in names}
        self._journal.append(SaveDisowned(save.path))
        save.paths, save.moved_to = dict.fromkeys(save.paths, folder), folder
        save.added, save.was_empty = set(), False
        if save.record:
            files = {names[name]: each for name, each in save.record.files.items() if name in names}
            save.record = replace(save.record, path=folder, files=files, was_empty=False)

    def _rename_folder(self, save: Save, source: str, target: str) -> None:
        old, history = save.path, self._journal.history
        writes = list(history.writes.get(old, {}).values())
        save.paths = {rank: renamed(path, source, target) for rank, path in save.paths.items()}
        save.renamed_from = save.renamed_from or old
        if old in history.unfinished:
            self._journal.append(SaveDisowned(old))
            self._journal_beginning(save, save.path)
        elif save.record:
            names = {name: save.written[name] for name in save.record.written}
            entry = self._entry(save, names) if save.is_of_files else "."
            save.record = replace(save.record, path=save.path, entry=entry, was_renamed=True)
            self._journal.append(save.record, durable=True)
        for write in writes:
            before = stamp_of(Path(save.path, write.name))
            self._journal.append(FileWritten(save.path, write.name, before, write.is_added))

    def _rename_inside(self, save: Save, source: str, target: str) -> None:
        folder, history = save.path, self._journal.history
        names = {
            name: os.path.relpath(
                renamed(os.path.normpath(f"{folder}/{name}"), source, target), folder
            )
            for name in save.written
        }
        moved = {old: new for old, new in names.items() if old != new and not new.startswith("..")}
        for old, new in moved.items():
            save.written[new], save.counters[new] = (
                save.written.pop(old),
                save.counters.pop(old, {}),
            )
            if folder in history.unfinished:
                self._journal.append(FileWritten(folder, new, stamp_of(Path(folder, new)), False))
        if moved and save.is_of_files:
            save.renamed_from = source
        if moved and save.record and folder not in history.unfinished:
            files = {moved.get(name, name): each for name, each in save.record.files.items()}
            save.record = self._with_files(save, replace(save.record, files=files))
            self._journal.append(save.record, durable=True)

    def _end(
        self, rank: Rank, key: tuple[int, str], save: Save, message: SaveEnded | SaveSealed
    ) -> None:
        if isinstance(message, SaveEnded):
            save.endings[rank.number] = message
        elif rank.number not in save.endings and message.at_next_step and not save.is_of_files:
            del self._saves[key]  # the call raised, and the script has gone on without it
            self._journal.append(SaveDisowned(save.path))
            return
        else:
            save.sealed_ranks.add(rank.number)
            save.logs.update(message.logs)
            if message.at_next_step:
                save.expected_ranks = len(save.paths)
        self._advance(key, save, rank.world_size)

    def _advance(self, key: tuple[int, str], save: Save, world_size: int) -> None:
        is_sealed = len(save.sealed_ranks) >= save.expected_ranks
        is_recorded = save.record and save.path not in self._journal.history.unfinished
        if len(save.endings) < save.expected_ranks or (is_recorded and not is_sealed):
            return
        if is_sealed:
            del self._saves[key]
        if 0 not in save.paths:  # ranks that chose different folders; rank 0's has the weights
            for other in save.paths.values():
                self._journal.append(SaveDisowned(other))
            return
        record = save.record or self._first_record(save, Path(save.path), world_size)
        copy = save.whole_copy()
        record = self._described(save, replace(record, sealed=is_sealed), copy)
        problem = save.problem or flaw(record, copy) or why_misnamed(self._journal.history, record)
        save.record = replace(record, problem=problem)
        self._journal.append(save.record, durable=is_sealed)
        if is_sealed:
            self._finish(save, save.record, copy)

    def _entry(self, save: Save, holds: dict[str, list[str]]) -> str:
        if save.path in self._journal.history.outputs:
            return entry_of(holds, is_numbered_folder=False, loads_from_folder=False)
        return entry_of(holds, has_checkpoint_name(Path(save.path)), self._loads_from_folder)

    def _with_files(self, save: Save, record: Saved) -> Saved:
        """Of the files in its manifest, those that it is made of."""
        files = {name: each for name, each in record.files.items() if not name.startswith("../")}
        holds = {name: each for name, each in save.written.items() if name in files}
        record = replace(
            record, files=files, written=tuple(sorted(holds)), was_renamed=bool(save.renamed_from)
        )
        if not (save.is_of_files and holds):
            return record
        entry = self._entry(save, holds)
        members = members_of(holds, entry)
        kinds = {kind for name in members for kind in holds[name]}
        return replace(
            record,
            entry=entry,
            written=tuple(members),
            files=record.files if entry == "." else {name: record.files[name] for name in members},
            added=record.added if entry == "." else (),
            holds=tuple(sorted(kinds)),
            counters=save.counters.get(entry, {}),
            is_export=not is_resume_point(Path(record.path, entry).name, kinds),
        )

    def _described(self, save: Save, record: Saved, copy: Path) -> Saved:
        """With its files as they are now."""
        history = self._journal.history
        names = {*save.written, *save.added}
        if not save.is_of_files or save.was_empty:
            earlier = {name for each in history.saves_at(save.path)[-1:] for name in each.files}
            names |= save.listed(copy, earlier | needed_names(copy))
        nested = [x.path for x in self._saves.values() if x.path.startswith(save.path + "/")]
        names -= {x for x in names if any(Path(save.path, x).is_relative_to(y) for y in nested)}
        files = take_manifest(copy, sorted(names))
        if save.before.keys() - files.keys():
            # In a folder that serves other ends too, a large file beside the save is an export.
            exports = {x for x in save.added if files.get(x, (0, 0))[0] >= LINK_FROM_BYTES}
            files = {name: each for name, each in files.items() if name not in exports}
        record = replace(
            record,
            files=files,
            added=tuple(sorted(save.added & files.keys() - save.written.keys())),
        )
        record = self._with_files(save, record)
        if LOOP_CALL in history.calls and is_before_training(history, record):
            return replace(record, is_export=True)
        if save.is_of_files and not save.step:  # we may see no steps in this script
            last = max((each.step for each in history.saves.values()), default=0)
            record = replace(record, step=step_of(Path(record.location)) or last + 1)
        return record

    def _finish(self, save: Save, record: Saved, copy: Path) -> None:
        history = self._journal.history
        if record.problem:
            began = history.calls.get(save.call, {}).values()
            if not (save.is_safety or any(x.cannot_resume for x in began)):  # said elsewhere
                folder = shown(Path(record.location).parent)
                saves = "new saves" if history.candidates(save.call) else "saves"
                self._say(f"no retry can resume from the {saves} in {folder}: {record.problem}")
        elif [each.serial for each in history.candidates(save.call)[:1]] == [record.serial]:
            self._manager.keep(record, copy)
        if save.sheltered:
            self._manager.mover.remove_private(save.sheltered.parent)

    def _first_record(self, save: Save, path: Path, world_size: int) -> Saved:
        # Each rank makes its own timestamp for the output folder, and a second may pass.
        for other in set(save.paths.values()) - {str(path)}:
            with suppress(OSError):
                mirror(Path(other), path, list_files(Path(other)))
            self._journal.append(SaveDisowned(other))
        traits = {trait for ending in save.endings.values() for trait in ending.traits}
        if save.call == LOOP_CALL:
            traits.add(Trait.OWN_RESUME_CODE)
        if len(save.endings) < world_size and not save.is_of_files:
            traits.add(Trait.SOME_RANKS_SAVED)
        ranks = world_size if len(save.endings) == world_size else 1
        return Saved(
            serial=self._journal.history.next_serial,
            path=str(path),
            call=save.call,
            step=save.step,
            ranks=None if save.is_of_files else ranks,
            files={},
            boot_id=boot_id(),
            is_private=save.is_private,
            is_emergency=save.is_emergency,
            is_safety=save.is_safety,
            had_no_output=save.is_safety and not self._manager.output_folder(save.call).exists(),
            is_last=save.endings[save.ranks[0]].is_last,
            epoch_end_pending=save.endings[save.ranks[0]].epoch_end_pending,
            traits=tuple(sorted(traits)),
            was_empty=save.was_empty,
        )
