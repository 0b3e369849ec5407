"""The folders that hold shared weights, and a low-memory save's temporary file."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

import psutil

from safelaunch.host.mounts import DISK_FILE_SYSTEMS, MEMORY_FILE_SYSTEMS, file_system_of
from safelaunch.loading.policy import Place
from safelaunch.protocol.debug import log_swallowed, suppress

SCRATCH_VARIABLE = "SAFELAUNCH_SCRATCH_DIRS"

_TEMPORARY_FOLDER_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "TMPDIR")


def _named_by_user() -> list[str]:
    return [name for name in os.environ.get(SCRATCH_VARIABLE, "").split(os.pathsep) if name]


def scratch_parents() -> list[Path]:
    """Every folder beneath which a launch might put its shared weights."""
    names = _named_by_user() or [
        *filter(None, map(os.environ.get, _TEMPORARY_FOLDER_VARIABLES)),
        "/tmp",
        "/var/tmp",
        "/dev/shm",
    ]
    return list(dict.fromkeys(Path(os.path.realpath(name)) for name in names))


def _files(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        log_swallowed()
        return []


def bytes_in(folder: Path | str) -> int:
    total_bytes = 0
    for file in _files(folder):
        with suppress(OSError):  # a rank has just renamed it
            total_bytes += file.stat().st_size
    return total_bytes


def empty(folder: Path) -> None:
    for file in _files(folder):
        with suppress(OSError):
            os.unlink(file)


def existing_memory_folders(scratch_name: str) -> list[Path]:
    folders = (parent / scratch_name for parent in scratch_parents())
    return [
        folder
        for folder in folders
        if os.path.isdir(folder) and file_system_of(folder) in MEMORY_FILE_SYSTEMS
    ]


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    # Once the name shows in one parent, another user could take it in the next.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not ours alone")


def make_places(scratch_name: str) -> list[Place]:
    """Make a private folder on each usable file system."""
    places: dict[int, Place] = {}
    for parent in scratch_parents():
        kind = file_system_of(parent)
        if kind not in DISK_FILE_SYSTEMS | MEMORY_FILE_SYSTEMS and not _named_by_user():
            continue
        folder = parent / scratch_name
        with suppress(OSError):
            if (device := parent.stat().st_dev) not in places:
                _make_private(folder)
                space = os.statvfs(folder)
                places[device] = Place(
                    folder=str(folder),
                    in_memory=kind in MEMORY_FILE_SYSTEMS,
                    free_bytes=space.f_bavail * space.f_frsize,
                    our_bytes=bytes_in(folder),
                )
    return list(places.values())


def free_disk_bytes(other_folders: Iterable[Path]) -> dict[str, int]:
    """By writable folder whose files are not RAM: node-local ones first, then the others given."""
    local = (
        parent
        for parent in scratch_parents()
        if _named_by_user() or file_system_of(parent) in DISK_FILE_SYSTEMS
    )
    free_bytes = {}
    for folder in (*local, *other_folders):
        if os.access(folder, os.W_OK) and file_system_of(folder) not in MEMORY_FILE_SYSTEMS:
            with suppress(OSError):
                free_bytes[str(folder)] = psutil.disk_usage(str(folder)).free
    return free_bytes


def is_mapped(folder: Path, pids: Iterable[int]) -> bool:
    """True too when we cannot tell."""
    try:
        return any(bytes(folder) in Path(f"/proc/{pid}/maps").read_bytes() for pid in pids)
    except OSError:
        log_swallowed()
        return True
