"""Follows each save across the ranks, and journals it once all have finished."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.manifest import (
    Manifest,
    file_times,
    is_engine_file,
    state_files,
    take_manifest,
)
from safelaunch.checkpoints.verify import has_checkpoint_name, problem_of
from safelaunch.host.processes import boot_id
from safelaunch.journal import Journal
from safelaunch.policy.miscount import why_misnamed
from safelaunch.policy.records import LOOP_CALL, SaveBegan, Saved, SaveDisowned
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.training import AboutToRotate, SaveBegins, SaveEnded, SaveSealed, Trait
from safelaunch.supervisor.desks.calls import CallDesk
from safelaunch.supervisor.disk.vault import Vault
from safelaunch.supervisor.naming import shown
from safelaunch.supervisor.server import Rank


@dataclass
class Save:
    call: int
    step: int
    ranks: range  # of this node
    expected_ranks: int
    paths: dict[int, str] = field(default_factory=dict)  # by rank
    endings: dict[int, SaveEnded] = field(default_factory=dict)
    callbacks: dict[int, dict[str, Any]] = field(default_factory=dict)
    sealed_ranks: set[int] = field(default_factory=set)
    unlinked: dict[str, Path] = field(default_factory=dict)
    is_private: bool = False
    is_rescue: bool = False
    times_before: dict[str, float] = field(default_factory=dict)  # of the files in `path`
    engine_wrote: set[str] = field(default_factory=set)
    sheltered: Path | None = None  # links to its files, made before the Trainer's rotation
    record: Saved | None = None

    @property
    def path(self) -> str:
        """The first rank's, which has the weights."""
        return self.paths[self.ranks[0]]

    def changed_files(self) -> set[str]:
        times = file_times(Path(self.path))
        return {name for name, time_s in times.items() if self.times_before.get(name) != time_s}

    def whole_copy(self) -> Path:
        """Rotation by number deletes a new checkpoint at once, if a higher one lies beside it."""
        path = Path(self.path)
        if self.sheltered is None or (path / "trainer_state.json").exists():
            return path
        with suppress(OSError):  # what other ranks have written since
            shelf.mirror(path, self.sheltered, state_files(path))
        return self.sheltered

    def manifest(self, path: Path) -> Manifest:
        """In a folder that the script may use for other things, only what belongs to the save."""
        if has_checkpoint_name(path):
            return take_manifest(path)
        engine = self.engine_wrote | set(filter(is_engine_file, state_files(path)))
        added = take_manifest(path, self.changed_files() - engine)
        # A large one, such as best.pt, may be rewritten in place, which would spoil the twin.
        small = {name: each for name, each in added.items() if each[0] < shelf.LINK_FROM_BYTES}
        return take_manifest(path, sorted(engine)) | small


class SaveDesk:
    def __init__(
        self, journal: Journal, vault: Vault, calls: CallDesk, say: Callable[[str], None]
    ) -> None:
        self._journal = journal
        self._vault = vault
        self._calls = calls
        self._say = say
        self._saves: dict[tuple[int, str], Save] = {}

    def handle(self, rank: Rank, message: Message) -> bool:
        if not isinstance(message, SaveBegins | AboutToRotate | SaveEnded | SaveSealed):
            return False
        key = (self._calls.call_of(rank), message.key)
        if isinstance(message, SaveBegins):
            self._begin(rank, key, message)
        elif isinstance(message, AboutToRotate):
            if (save := self._saves.get(key)) and rank.number == save.ranks[0]:
                save.sheltered = self._vault.shelter_from_rotation(Path(save.path))
        elif save := self._saves.get(key):
            save.callbacks[rank.number] = message.callbacks
            if isinstance(message, SaveEnded):
                save.endings[rank.number] = message
                if rank.number == save.ranks[0]:
                    self._first_rank_ends(save)
            else:
                save.sealed_ranks.add(rank.number)
                if message.at_next_step:
                    save.expected_ranks = len(save.paths)
            self._advance(key, save, rank.world_size)
        rank.answer(Proceed())
        return True

    def _ranks_here(self, rank: Rank) -> range:
        return range(rank.world_size)

    def _begin(self, rank: Rank, key: tuple[int, str], message: SaveBegins) -> None:
        history = self._journal.history
        # A loop that has saved from its main process alone will do so again.
        alone = any(
            Trait.SOME_RANKS_SAVED in each.traits for each in history.candidates(key[0])[:1]
        )
        ranks = self._ranks_here(rank)
        save = self._saves.setdefault(
            key, Save(key[0], message.step, ranks, 1 if alone else len(ranks))
        )
        is_new_path = message.path not in save.paths.values()
        save.paths[rank.number] = message.path
        save.expected_ranks = max(save.expected_ranks, len(save.paths))
        save.is_private, save.is_rescue = message.is_private, message.is_rescue
        if rank.number == ranks[0]:
            save.times_before = file_times(Path(message.path))
        if not is_new_path:
            return
        for other_key, other in list(self._saves.items()):
            if other is not save and message.path in other.paths.values():
                del self._saves[other_key]  # a slower rank's part of it is being written over
        path = Path(message.path)
        is_ours = any(not each.is_adopted for each in history.saves_at(message.path))
        record = SaveBegan(
            message.path,
            existed=path.exists(),
            over_foreign_files=not is_ours and bool(state_files(path)),
            is_private=message.is_private,
        )
        self._journal.append(record, durable=True)
        save.unlinked |= self._vault.make_way(path)

    def _first_rank_ends(self, save: Save) -> None:
        save.engine_wrote = save.changed_files()
        with suppress(OSError):  # what this save has not written again
            for name, twin in save.unlinked.items():
                if not is_engine_file(name):
                    shelf.mirror(twin, Path(save.path), [name])

    def _advance(self, key: tuple[int, str], save: Save, world_size: int) -> None:
        is_sealed = len(save.sealed_ranks) >= save.expected_ranks
        if len(save.endings) < save.expected_ranks or (save.record and not is_sealed):
            return
        if is_sealed:
            del self._saves[key]
        if 0 not in save.paths:  # ranks that chose different folders; rank 0's has the weights
            for other in save.paths.values():
                self._journal.append(SaveDisowned(other))
            return
        path = Path(save.path)
        record = save.record or self._first_record(save, path, world_size)
        copy = save.whole_copy()
        save.record = replace(
            record,
            sealed=is_sealed,
            files=save.manifest(copy),
            problem=problem_of(copy, record.ranks) or why_misnamed(self._journal.history, record),
            callbacks={rank: states for rank, states in save.callbacks.items() if states},
        )
        self._journal.append(save.record, durable=is_sealed)
        if is_sealed:
            self._finish(save, save.record, copy)

    def _finish(self, save: Save, record: Saved, copy: Path) -> None:
        history = self._journal.history
        if record.problem:
            began = history.calls.get(save.call, {}).values()
            if not any(each.cannot_resume for each in began):  # or we have said so already
                folder = shown(Path(record.path).parent)
                saves = "new saves" if history.candidates(save.call) else "saves"
                self._say(f"no retry can resume from the {saves} in {folder}: {record.problem}")
        elif history.candidates(save.call)[0].serial == record.serial:
            self._vault.keep(record, copy)
        if save.sheltered:
            shelf.remove(save.sheltered.parent)

    def _first_record(self, save: Save, path: Path, world_size: int) -> Saved:
        # Each rank makes its own timestamp for the output folder, and a second may pass.
        for other in set(save.paths.values()) - {str(path)}:
            with suppress(OSError):
                shelf.mirror(Path(other), path, state_files(Path(other)))
            self._journal.append(SaveDisowned(other))
        traits = {trait for ending in save.endings.values() for trait in ending.traits}
        if save.call == LOOP_CALL:
            traits.add(Trait.OWN_RESUME_CODE)
        if len(save.endings) < world_size:
            traits.add(Trait.SOME_RANKS_SAVED)
        return Saved(
            serial=self._journal.history.next_serial,
            path=str(path),
            call=save.call,
            step=save.step,
            ranks=world_size if len(save.endings) == world_size else 1,
            files={},
            boot_id=boot_id(),
            is_private=save.is_private,
            is_rescue=save.is_rescue,
            is_last=save.endings[save.ranks[0]].is_last,
            epoch_end_pending=save.endings[save.ranks[0]].epoch_end_pending,
            traits=tuple(sorted(traits)),
            samplers={rank: each.sampler for rank, each in save.endings.items() if each.sampler},
        )
