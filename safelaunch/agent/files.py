"""Sees where results go, which files a save writes, and what is renamed, or read before a step.

Python's own opens and renames come through an audit hook. torch, safetensors and tokenizers write
natively, so their calls are wrapped.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from safelaunch.agent.link import link, was_raised_while_waiting
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.files import SHARD_SUFFIX, FileRead, FileRename, FileWrite, counters_in
from safelaunch.protocol.training import (
    STATE_FILE_PREFIX,
    ModelSaved,
    OutputFolder,
    SaveBegins,
    SaveEnded,
)

_MOST_PATHS_REMEMBERED = 4096
_MOST_ADDED_FILES = 64  # each is a record in the journal; further ones are known from a listing
_CODE_SUFFIXES = (".py", ".pyc", ".so")
_REPLACES = os.O_CREAT | os.O_TRUNC

# For a path and the value that goes there: the save that this is part of, and what the value holds.
FileSave = Callable[[str, Any], tuple[SaveBegins, list[str]] | None]
# Where the output is a mount of its own, or the working directory, these lie inside it.
_OUR_FOLDERS = ("*.set-aside/*", "*.safelaunch/*", "*runs/*-*/kept/*", "*runs/*-*/set-aside/*")


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def _real_entry(path: Any) -> str:
    """A rename moves a link itself, not what it points to."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


class FileTracker:
    def __init__(self) -> None:
        self.file_save: FileSave = lambda path, value: None
        self.file_saves_in: str | None = None
        self.reports_overwrites = False
        self.written_in_training: set[str] = set()
        # While a resumed loop is on its way: whether a write, or an append, must not reach a file.
        self.is_kept: Callable[[str, bool], bool] | None = None
        self._is_hooked = False
        self._folders: set[str] = set()  # where checkpoints lie
        self._read: set[str] | None = set()  # None after the first step
        self._since_step: dict[str, None] = {}  # written outside any save, in order
        self._appended: set[str] = set()
        self._save: SaveBegins | None = None  # from its beginning until it is sealed
        self._saving_thread: int | None = None  # while the call runs
        self._added = 0
        self.guard_write: Callable[[str, Callable[[], Any]], Any] | None = None

    def start(self) -> None:
        """An audit hook costs every process a little for good, so it waits until it is needed."""
        if not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(_audit)

    def watch(self, folder: str) -> None:
        self._folders.add(folder)
        self.start()

    def after_step(self) -> None:
        self._read = None
        self._since_step.clear()
        self.start()

    def written_since_step(self, folder: str) -> list[str]:
        paths = map(os.path.realpath, list(self._since_step))
        return [path for path in paths if _is_inside(path, folder)][:_MOST_ADDED_FILES]

    def logs_in(self, folder: str) -> list[str]:
        """What the script appends to goes on changing, and is no part of a checkpoint."""
        paths = map(os.path.realpath, list(self._appended))
        return [path for path in paths if _is_inside(path, folder)]

    @contextmanager
    def saving(self, save: SaveBegins) -> Iterator[None]:
        """What this thread writes to the folder meanwhile is the save's."""
        self.watch(os.path.dirname(save.path))
        link.ask(save, Proceed)
        self._save, self._saving_thread, self._added = save, threading.get_ident(), 0
        try:
            yield
        finally:
            self._saving_thread = None

    @contextmanager
    def extending_save(self) -> Iterator[str | None]:
        """Gives the unsealed save's folder. What is written there now counts as the call's own."""
        before, self._saving_thread = self._saving_thread, threading.get_ident()
        try:
            yield self._save.path if self._save else None
        finally:
            self._saving_thread = before

    def seal(self) -> list[str]:
        """What the script writes from here on is not added to the save. Returns its logs."""
        save, self._save = self._save, None
        return self.logs_in(save.path) if save else []

    def _is_watched(self, path: str) -> bool:
        return any(_is_inside(path, folder) for folder in tuple(self._folders))

    def _claim(self, path: str, is_by_rename: bool) -> bool:
        """Whether it belongs to the save that is under way."""
        save = self._save
        if save is None or not _is_inside(path, save.path):
            return False
        is_added = threading.get_ident() != self._saving_thread
        self._added += is_added
        if is_added and self._added > _MOST_ADDED_FILES:
            return False
        link.ask(FileWrite(path, save.key, is_added, is_by_rename=is_by_rename), Proceed)
        return True

    def _before_write(self, path: str, is_native: bool = False, is_by_rename: bool = False) -> None:
        self._note_written(path)
        is_claimed = self._claim(path, is_by_rename)
        is_the_calls = is_claimed and threading.get_ident() == self._saving_thread
        if not is_the_calls and len(self._since_step) < _MOST_PATHS_REMEMBERED:
            self._since_step[path] = None
        if not (is_claimed or is_by_rename) and os.path.isfile(path):
            may_be_our_link = os.stat(path).st_nlink > 1 and self._is_watched(path)
            if may_be_our_link or (is_native and self.reports_overwrites):
                link.ask(FileWrite(path), Proceed)

    def _note_written(self, path: str) -> None:
        is_scripts = self._read is None and threading.get_ident() != self._saving_thread
        if is_scripts and len(self.written_in_training) < _MOST_PATHS_REMEMBERED:
            self.written_in_training.add(path)

    def before_read(self, path: str) -> None:
        if self._read is None or path.endswith(_CODE_SUFFIXES) or not self._folders:
            return
        if len(self._read) < _MOST_PATHS_REMEMBERED:
            path = os.path.realpath(path)
            if path not in self._read and self._is_watched(path) and os.path.isfile(path):
                self._read.add(path)
                link.tell(FileRead(path, "torch" in sys.modules))

    def _before_open(self, path: str, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self.before_read(path)
        elif self.is_kept and self.is_kept(path, bool(flags & os.O_APPEND)):
            return
        elif flags & os.O_APPEND:
            self._note_written(os.path.abspath(path))
            if len(self._appended) < _MOST_PATHS_REMEMBERED:
                self._appended.add(os.path.abspath(path))
        elif not os.path.lexists(path) if flags & os.O_EXCL else flags & _REPLACES == _REPLACES:
            self._before_write(os.path.realpath(path))

    def _before_rename(self, source: str, target: str) -> None:
        if self._is_watched(source) or source in self._folders:
            link.ask(FileRename(source, target), Proceed)
        save = self._save
        if save and (save.path == source or _is_inside(save.path, source)):
            self._save = SaveBegins(save.key, target + save.path[len(source) :], save.step)
            self.watch(os.path.dirname(target))
        for path in list(self._since_step):
            if path == source or _is_inside(path, source):
                self._since_step.pop(path, None)
                self._before_write(target + path[len(source) :], is_by_rename=True)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if not link.active or isinstance(arguments[0], int):
                return
            if event == "open":
                self._before_open(os.fsdecode(arguments[0]), arguments[2])
            elif max(arguments[2:]) < 0:  # not relative to some descriptor
                self._before_rename(_real_entry(arguments[0]), _real_entry(arguments[1]))
        except (FileNotFoundError, PermissionError, TypeError, ValueError) as error:
            if was_raised_while_waiting(error):
                raise
            log_swallowed()  # an error of ours would fail the script's own call

    def write_natively(self, destination: Any, value: Any, write: Callable[[], Any]) -> Any:
        is_open = not isinstance(destination, str | os.PathLike)
        name = getattr(destination, "name", None) if is_open else destination
        if not isinstance(name, str | os.PathLike):
            return write()
        path = os.path.realpath(name)
        if self.is_kept and self.is_kept(path, False):
            return write() if is_open else None
        may_be_a_save = self.file_saves_in and _is_inside(path, self.file_saves_in)
        is_its_own_call = self._saving_thread is None and not path.endswith(SHARD_SUFFIX)
        if may_be_a_save and is_its_own_call and (found := self.file_save(path, value)):
            save, holds = found
            file = FileWrite(
                path, save.key, False, is_open, holds=holds, counters=counters_in(value)
            )
            return self._save_file(save, file, write)
        if not is_open:
            with suppress(FileNotFoundError, PermissionError):
                self._before_write(path, is_native=True)
        return self.guard_write(os.fsdecode(name), write) if self.guard_write else write()

    def _save_file(self, save: SaveBegins, file: FileWrite, write: Callable[[], Any]) -> Any:
        link.ask(save, Proceed)
        link.ask(file, Proceed)
        self._save, self._added = save, 0
        with link.during(Phase.SAVE):
            result = write()
        link.ask(SaveEnded(save.key), Proceed)
        return result


tracker = FileTracker()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Called for every `id()` too. For a bound method, Python would raise an error each time."""
    if event == "open" or event == "os.rename":
        tracker.audit(event, arguments)


def _native_writer(
    names: tuple[str, ...], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`names` are those of its first two parameters: the value, and where it goes."""
    given = dict(zip(names, args, strict=False)) | kwargs
    write = functools.partial(original, *args, **kwargs)
    return tracker.write_natively(given.get(names[1]), given.get(names[0]), write)


torch_save = functools.partial(_native_writer, ("obj", "f"))
safetensors_save = functools.partial(_native_writer, ("tensors", "filename"))
tokenizer_save = functools.partial(_native_writer, ("self", "path"))


def safetensors_open(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(name := args[0] if args else kwargs.get("filename"), str | os.PathLike):
        tracker.before_read(os.fspath(name))
    return original(*args, **kwargs)


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(path))


def report_output_folder(path: object) -> None:
    if isinstance(path, str | os.PathLike):
        tracker.watch(absolute(path))
        link.ask(OutputFolder(absolute(path)), Proceed)


def arguments_made(original: Callable[..., None], arguments: Any) -> None:
    report_output_folder(arguments.output_dir)
    original(arguments)


def save_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    folder = args[1] if len(args) > 1 else kwargs.get("save_directory")
    if link.phase != Phase.SAVE and isinstance(folder, str | os.PathLike):
        link.tell(ModelSaved(absolute(folder)))
    return result


def keep_ours_off_the_hub(ignored_patterns: list[str]) -> None:
    """huggingface_hub's modules share the one list. A state file holds a batch of the data."""
    ignored_patterns.extend([*_OUR_FOLDERS, f"*{STATE_FILE_PREFIX}*.zip"])
