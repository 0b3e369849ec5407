"""After a failure: torn checkpoints leave the output folder, and the last good one returns."""

from pathlib import Path

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.manifest import file_times, first_change, is_engine_file, take_manifest
from safelaunch.checkpoints.verify import has_checkpoint_name
from safelaunch.journal import Journal
from safelaunch.policy.records import PutBack, SaveBegan, Saved, SaveDisowned, SetAside
from safelaunch.supervisor.disk.vault import Vault
from safelaunch.supervisor.naming import shown


def _is_part_of(path: Path, save: Saved) -> bool:
    """Whether those of the save's files that the folder still has are unchanged."""
    return take_manifest(path, save.files).items() <= save.files.items()


class Settler:
    def __init__(self, journal: Journal, vault: Vault) -> None:
        self._journal = journal
        self._history = journal.history
        self._vault = vault

    def settle(self) -> list[str]:
        """Returns a line for each thing that it did."""
        history = self._history
        lines: list[str] = []
        if history.stood_back:
            return lines
        for began in list(history.unfinished.values()):
            if not history.keeps(began.path):
                if not began.is_private:  # that it was torn still counts against another try
                    self._journal.append(SaveDisowned(began.path))
                continue
            shelf.remove(self._vault.rotation_slot(Path(began.path)))
            lines += self._clear_torn(began)
        for call in history.calls_with_saves()[:1]:
            for save in history.candidates(call):
                if not history.keeps(save.path):
                    break
                if (copy := self._vault.good_copy(save)) is None:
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
            shelf.remove_if_empty(*path.parents[:3])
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
        elif damage := self._vault.damage(save, path):
            why = f"is damaged ({damage})"
        else:  # whole, but no longer ours: perhaps another experiment saved over it
            return [f"{shown(path)} is passed over: {first_change(path, save.files)}"]
        names = ["."] if has_checkpoint_name(path) else list(take_manifest(path, save.files))
        return [self._set_aside(path, names, why)] if names else []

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
