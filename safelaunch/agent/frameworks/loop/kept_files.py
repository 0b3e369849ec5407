"""Keeps a resumed script from writing again what it wrote on its way to the saved position.

It gets there with untrained weights, so a save at an epoch's start would replace a good file, and
a log that it opens anew would lose its earlier epochs. Such writes go to a scratch file instead.
"""

import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.files import tracker
from safelaunch.agent.hooks import patched
from safelaunch.protocol.debug import suppress

_NO_FILES = ("/dev/", "/proc/", "/sys/")


def _portable(path: str) -> str:
    """A project may be moved."""
    relative = os.path.relpath(path := os.path.realpath(path))
    return path if relative.startswith("..") else relative


def written() -> set[str]:
    """The files that this process has written since its first step, or has open for writing."""
    found = set(tracker.written_in_training)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            link_path = f"/proc/self/fd/{descriptor}"
            if descriptor > 2 and os.lstat(link_path).st_mode & stat.S_IWUSR:
                found.add(os.readlink(link_path))
    return {_portable(x) for x in found if os.path.isfile(x) and not x.startswith(_NO_FILES)}


def with_folders(paths: Iterable[str]) -> set[str]:
    """Real paths. The working directory, and what lies above it, says nothing of a training."""
    files = [Path(each).resolve() for each in paths]
    found = {each for file in files for each in (file, *file.parents)}
    return set(map(str, found - {Path.cwd(), *Path.cwd().parents, Path(tempfile.gettempdir())}))


class KeptFiles:
    """At first only against a new beginning of these `paths`, and after `keep_all` any older."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.keeps_all = False
        self._paths = {os.path.realpath(each) for each in paths if os.path.exists(each)}
        self._began_s = time.time()
        self._diverted: list[tuple[str, Callable[[], Any]]] = []
        self._spared: set[str] = set()
        self._stack = ExitStack()
        for patch in patches.OPENS:
            self._stack.enter_context(patched(patch, self._open))
        for patch in patches.RENAMES:
            self._stack.enter_context(patched(patch, self._rename))
        for patch in patches.REMOVALS:
            self._stack.enter_context(patched(patch, self._remove))
        self._stack.enter_context(patched(patches.MAKE_FOLDER, self._make_folder))
        tracker.is_kept = self.is_kept

    def is_kept(self, path: Any, appends: bool = False) -> bool:
        if not isinstance(path, str | os.PathLike):
            return False
        real = os.path.realpath(path)
        if real.startswith(_NO_FILES) or not (self.keeps_all or real in self._paths):
            return False
        with suppress(OSError):
            status = os.stat(real)
            is_older = stat.S_ISREG(status.st_mode) and status.st_mtime < self._began_s
            return (is_older or real in self._paths) and (self.keeps_all or not appends)
        return False

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("file", "mode"), args, strict=False)) | kwargs
        path, mode = given.get("file"), given.get("mode", "r")
        writes = isinstance(mode, str) and ("w" in mode or ("a" in mode and "+" not in mode))
        if not (writes and not given.get("opener") and self.is_kept(path, "a" in mode)):
            return original(*args, **kwargs)
        with tempfile.TemporaryFile() as scratch:
            file = original(*args, **kwargs | {"opener": lambda *_: os.dup(scratch.fileno())})
        self._diverted.append((os.path.realpath(str(path)), weakref.ref(file)))
        return file

    def _spares(self, path: Any) -> bool:
        """Whether it is, or holds, a file that must not go."""
        if not (self.keeps_all and isinstance(path, str | os.PathLike)):
            return False
        inside = (os.path.join(top, name) for top, _, names in os.walk(str(path)) for name in names)
        if is_spared := self.is_kept(path) or any(map(self.is_kept, inside)):
            self._spared.add(os.path.realpath(path))
        return is_spared

    def _rename(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or kwargs:
            return original(*args, **kwargs)
        if self._spares(args[0]):
            return None
        if not self._spares(args[1]):
            return original(*args)
        return (shutil.rmtree if os.path.isdir(args[0]) else os.unlink)(args[0])  # a draft

    def _remove(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_spared = args and kwargs.get("dir_fd") is None and self._spares(args[0])
        return None if is_spared else original(*args, **kwargs)

    def _make_folder(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_spared = args and self._spared and os.path.realpath(args[0]) in self._spared
        return None if is_spared else original(*args, **kwargs)

    def close(self) -> None:
        """A file that is still open goes on at the real one's end."""
        self.keeps_all, self._paths, tracker.is_kept = False, set(), None
        self._stack.close()
        for path, reference in self._diverted:
            if (file := reference()) is not None and not file.closed:
                file.flush()
                real = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
