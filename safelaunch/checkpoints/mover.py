"""Every move and deletion of a checkpoint's or an output folder's files.

Each method checks the journal for itself, and leaves alone a path that this run does not own.
"""

import errno
import filecmp
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from itertools import count, filterfalse
from pathlib import Path

from safelaunch.checkpoints.manifest import SET_ASIDE, first_change
from safelaunch.host.files import are_apart, birth_time_s, is_deleted_but_open, nearest_existing
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import Linked, SetAside, Unlinked
from safelaunch.protocol.debug import log_swallowed, suppress

# safetensors 0.8 writes to such a file beside its target, and then renames it.
_NATIVE_DRAFT = ".tmp??????"
_TAG_MARK = "+"
LINK_DRAFT_NAME = ".safelaunch-draft"  # a file on its way into a link, or out of it
# Of a rename, for where the folder lies or whose it is.
_FINAL_REFUSALS = (errno.EXDEV, errno.EBUSY, errno.EACCES)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _rename(source: Path, target: Path) -> None:
    """An object store renames no folder, so there its files go one by one."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno in _FINAL_REFUSALS or source.is_symlink() or not source.is_dir():
            raise
        log_swallowed()
        target.mkdir()
        try:
            for name in os.listdir(source):
                _rename(source / name, target / name)
        except OSError:
            _move_back(target, source)
            raise
        _remove_if_empty(source)


def _move_back(source: Path, target: Path) -> None:
    """Into a place that may have been made again. Nothing is overwritten."""
    with suppress(OSError):
        if not os.path.lexists(target):
            _rename(source, target)
        elif target.is_dir() and not source.is_symlink():
            for name in os.listdir(source):
                _move_back(source / name, target / name)
            source.rmdir()


def _move(folder: Path, names: Sequence[str], places: Sequence[Path], label: str) -> Path:
    failure = OSError(errno.EACCES, "no folder beside it can be written")
    for place in places:
        labels = (label if number == 1 else f"{label}.{number}" for number in count(1))
        target = next(place / name for name in labels if not os.path.lexists(place / name))
        try:
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                _rename(folder / name, target / name)
        except OSError as error:  # two mounts of one device refuse a rename between them
            log_swallowed()
            failure = error
            _remove_if_empty(*(x for x in (target / name).parents if x.is_relative_to(place)))
        else:
            return target
    raise failure


def _move_file(source: Path, target: Path) -> None:
    """Perhaps to another file system. `target` is never there in part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        os.rename(source, target)
        return
    shutil.copy2(source, draft := target.with_name(LINK_DRAFT_NAME))
    os.rename(draft, target)


def _have_same_bytes(path: Path, other: Path) -> bool:
    """Only files that differ in their times are read."""
    return path.samefile(other) or filecmp.cmp(path, other)


class Mover:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._history = journal.history
        self._can_link_between: dict[tuple[Path, Path], bool] = {}

    def _private_name(self) -> str:
        joined = self._history.joined
        return f".kept-{joined.run if joined else self._journal.folder.name}"

    def _tag(self) -> str:
        return _TAG_MARK + self._history.relocated.tag if self._history.relocated else ""

    def private_folder(self, output_folder: Path) -> Path:
        """A place of this run's on the same file system as its checkpoints."""
        kept = self._journal.folder / "kept"
        # On several nodes it must be where every node can find it.
        places = [*[kept] * (not self._history.joined), *self.folders_beside(output_folder)]
        return next((each for each in places if self._can_link(output_folder, each)), kept)

    def folders_beside(self, output_folder: Path) -> list[Path]:
        """Where the private folder may be, if it is not in the state folder."""
        name = self._private_name() + self._tag()
        return [place / name for place in _places_beside(output_folder)]

    def _can_link(self, output_folder: Path, place: Path) -> bool:
        if (key := (output_folder, place)) not in self._can_link_between:
            home = nearest_existing(place)
            self._can_link_between[key] = os.access(home, os.W_OK) and (
                place.parent.parent == output_folder
                or not are_apart(nearest_existing(output_folder), home)
            )
        return self._can_link_between[key]

    def _private_root_of(self, path: Path) -> Path | None:
        """A copy of a project shares its run's name with the original, but not the tag."""
        name = self._private_name()
        for folder in (path, *path.parents):
            is_named = folder.name == name + self._tag()
            is_of_run = folder.name.partition(_TAG_MARK)[0] == name
            was_copied = is_of_run and self._history.is_in_project(folder)
            is_ours = folder.parent.name.endswith(SET_ASIDE) and (is_named or was_copied)
            if is_ours or folder == self._journal.folder / "kept":
                return folder
        return None

    def remove_private(self, path: Path) -> None:
        """Something in a folder of ours, and then those of our folders that are empty."""
        if ".." in path.parts or (root := self._private_root_of(path)) is None:
            return
        if root == path or path.parent.resolve().is_relative_to(root.resolve()):
            with suppress(OSError):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
            _remove_if_empty(*(each for each in path.parents if each.is_relative_to(root)))
            if root.parent != self._journal.folder:
                _remove_if_empty(root.parent)

    def _backups_of(self, path: Path, folder: Path) -> Iterable[Path]:
        """This run's, and those that other nodes and earlier runs keep."""
        history, runs = self._history, self._journal.folder.parent
        for serial, backup in history.backups.items():
            if path.is_relative_to(saved := history.saves[serial].path):
                yield backup / path.relative_to(saved)
        homes = {*folder.parents[:2], folder}
        places = {place for home in homes for place in set_aside_places(home, runs)}
        backups = (each for place in places for each in place.glob(".kept-*/*/*"))
        for other in (*backups, *runs.glob("*/kept/*/*")):
            yield other / path.relative_to(folder)

    def unlink_from_backup(self, path: Path, folder: Path) -> None:
        """Before the job writes over a file of this checkpoint: its backup must keep the bytes."""
        with suppress(OSError):
            if (status := path.stat()).st_nlink > 1:
                for backup in self._backups_of(path, folder):
                    if (
                        backup != path
                        and backup.exists()
                        and os.path.samestat(status, backup.stat())
                    ):
                        path.unlink()
                        return

    def _is_of_this_run(self, path: Path) -> bool:
        born_s = birth_time_s(path)
        return self._history.is_during_run(path.lstat().st_mtime if born_s is None else born_s)

    def drafts_in(self, folder: Path) -> list[str]:
        """What a native writer has left beside the targets of the unfinished save there."""
        began, writes = self._history.unfinished[str(folder)], self._history.writes[str(folder)]
        homes = {(folder / name).parent for name in writes}
        drafts = (path for home in homes for path in home.glob(_NATIVE_DRAFT))
        return sorted(
            str(path.relative_to(folder))
            for path in drafts
            if began.time_s - 1 <= (written_s := path.lstat().st_mtime)
            and self._history.is_during_attempt(written_s)
        )

    def _owned_in(self, folder: Path) -> set[str]:
        history = self._history
        saves = filter(history.owns, history.saves_at(str(folder)))
        owned = {name for save in saves for name in (*save.written, *save.added)}
        if (began := history.unfinished.get(str(folder))) is None:
            return owned | set(history.writes.get(str(folder), ()))
        if history.owns(began) and str(folder) in history.writes:
            owned |= {*history.writes[str(folder)], *self.drafts_in(folder)}
        return owned

    def set_aside(
        self, folder: Path, names: Collection[str], home: Path, torn: Collection[str] = ()
    ) -> Path | None:
        """Move a save's files to a place beside `home`. None if it owns none of them.

        Those that are `torn` are deleted when the next torn save takes their place.
        """
        owned = sorted(
            name
            for name in self._owned_in(folder) & set(names)
            if (folder / name).resolve() == folder / name and (folder / name).is_file()
        )
        if not owned:
            return None
        history, places = self._history, set_aside_places(home, self._journal.folder)
        writes = history.writes.get(str(folder), {})
        deletable = [x for x in owned if x in torn and x in writes and not writes[x].is_added]
        if deletable:
            self.delete_latest_torn()
        label, source = folder.name, folder
        if not history.keeps(folder) and history.joined:
            label += f".node-{history.joined.node}"
        if folder == home and len(owned) == 1:
            source = folder / owned[0]
            label, owned, deletable = source.name, ["."], ["."] * len(deletable)
        target = _move(source, owned, places, label)
        self._journal.append(SetAside(str(source), str(target), False, torn=tuple(deletable)))
        return target

    def delete_latest_torn(self) -> None:
        if (record := self._history.latest_torn) is None or not self._history.owns(record):
            return
        top = Path(record.to)
        for path in (top / name for name in record.torn):
            with suppress(OSError):
                if path.lstat().st_mtime <= record.time_s + 1:  # or someone has worked on it
                    path.unlink()
                    _remove_if_empty(*(x for x in path.parents if x.is_relative_to(top)))

    def remove_empty_folders(self, top: Path) -> None:
        """Those that the run made: a script takes an empty `step_8` for a checkpoint."""
        if str(top) not in self._history.outputs and not Path.cwd().is_relative_to(top):
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    if self._is_of_this_run(Path(folder)):
                        os.rmdir(folder)

    def created_in(self, folder: Path) -> list[str]:
        """What the run's attempts have made in one of its output folders."""
        found = []
        with suppress(OSError):
            if (before := self._history.outputs.get(str(folder))) is not None:
                names = set(os.listdir(folder)) - before - {SET_ASIDE}
                lasting = filterfalse(is_deleted_but_open, names)
                found = sorted(name for name in lasting if self._is_of_this_run(folder / name))
        return found if self._history.is_in_project(folder) else []

    def set_aside_created(self, folder: Path, names: Collection[str], label: str) -> Path:
        """They are known only by their times, and so are never deleted."""
        created = [name for name in self.created_in(folder) if name in names]
        target = _move(folder, created, set_aside_places(folder, self._journal.folder), label)
        for name in created:
            self._journal.append(SetAside(str(folder / name), str(target), False, True))
        return target

    def move_created_back(self) -> None:
        for record in self._history.set_aside:
            if record.is_leftover and self._history.owns(record):
                _move_back(Path(record.to, Path(record.path).name), Path(record.path))
                _remove_if_empty(Path(record.to), Path(record.to).parent)

    def original_of(self, link: Linked, name: str) -> Path:
        """Where we keep this file of the link."""
        for serial, folder in link.folders.items():
            if Path(name).is_relative_to(folder):
                return self._history.saves[serial].path / Path(name).relative_to(folder)
        return self._journal.folder / name

    def complete_draft(self, name: str) -> None:
        """The copy that has been made in the run's link gets its name there."""
        if (link := self._history.link) and name in link.files:
            os.rename(Path(link.path, LINK_DRAFT_NAME), Path(link.path, name))

    def remove_link(self) -> Path | None:
        """The files of the run's link that are as we wrote them. Returns it, if others stay.

        A file that we have nowhere else is moved to where we keep it. Raises OSError if that fails.
        """
        if (link := self._history.link) is None or not self._history.owns(link):
            return None
        top = Path(link.path)
        names = [
            name
            for name, identity in link.files.items()
            if (top / name).resolve() == top.parent.resolve() / top.name / name
            and not first_change(top, {name: identity})
        ]
        originals = {name: self.original_of(link, name) for name in names}
        for name, original in originals.items():
            if not os.path.lexists(original):
                _move_file(top / name, original)
        for name, original in originals.items():
            with suppress(OSError):
                if _have_same_bytes(top / name, original):
                    (top / name).unlink()
        if not top.is_symlink():
            with suppress(OSError):
                (top / LINK_DRAFT_NAME).unlink()
            folders = {top / each for name in link.files for each in Path(name).parents}
            _remove_if_empty(*sorted(folders, reverse=True))
        self._journal.append(Unlinked())
        return top if os.path.lexists(top) else None

    def discard_run(self, is_duplicate: bool = False) -> None:
        """The journal of a launch that has turned out to belong to another run."""
        history = self._history
        if history.has_only_safety_saves_of_one_launch and (is_duplicate or not history.saves):
            for save in history.saves.values():
                self.remove_private(Path(save.path).parent)
            shutil.rmtree(self._journal.folder, ignore_errors=True)


def _places_beside(output_folder: Path) -> list[Path]:
    """The last resort is inside it."""
    if Path.cwd().is_relative_to(output_folder):
        return [output_folder / SET_ASIDE]
    return [output_folder.with_name(output_folder.name + SET_ASIDE), output_folder / SET_ASIDE]


def set_aside_places(output_folder: Path, run_folder: Path) -> list[Path]:
    """Where things from this folder may be moved without copying, best first."""
    *beside, inside = _places_beside(output_folder)
    places = [*beside, run_folder / "set-aside", inside]
    device = nearest_existing(output_folder).stat().st_dev
    return [
        place
        for place in places
        if (home := nearest_existing(place)).stat().st_dev == device and os.access(home, os.W_OK)
    ]
