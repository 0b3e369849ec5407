"""A swap file that lasts for one launch."""

import fcntl
import itertools
import os
import shutil
import stat
import struct
import subprocess
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.host.mounts import file_system_of, is_local
from safelaunch.protocol import locks
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.sizes import MIB, format_size

# The label in the header tells a file of ours from any of the user's, even after a power cut.
_LABEL = "safelaunch-temp"
_LABEL_OFFSET = 1052  # include/linux/swap.h
_SET_FLAGS, _NO_COPY_ON_WRITE = 0x40086602, 0x00800000  # include/uapi/linux/fs.h
_SUITABLE = ("ext4", "xfs", "ext3", "ext2", "btrfs", "f2fs")
_LEAST_BYTES = MIB
_LONGEST_PROBE_S = 5  # for so long another launch may hold the lock to read the label
_LONGEST_RUN_S = 600  # swapoff reads back all that others have swapped out
_SHARE_OF_FREE_DISK = 0.9  # the job's checkpoints may go to the same disk


def disk_room_bytes(folder: Path) -> int:
    return int(shutil.disk_usage(folder).free * _SHARE_OF_FREE_DISK) // MIB * MIB


def unasked_room_bytes(folder: Path, taken_bytes: int = 0) -> int:
    """For a size that we choose: half of what would be free without our file."""
    return max(0, shutil.disk_usage(folder).free - taken_bytes) // 2 // MIB * MIB


def _open_to_others(folder: Path) -> Path | None:
    """A folder in which someone else could put a link in our file's place, for mkswap to follow."""
    trusted = {0, *(int(uid) for uid in [os.environ.get("SUDO_UID", "")] if uid.isdecimal())}
    for each in (folder, *folder.parents):
        status = each.stat()
        writers = stat.S_IWOTH | stat.S_IWGRP * (status.st_gid != 0)
        if status.st_uid not in trusted or (
            status.st_mode & writers and not status.st_mode & stat.S_ISVTX
        ):
            return each
    return None


def suggested_path(size_bytes: int) -> Path | None:
    """An unused name on the local disk that has most room, if that is enough."""
    import psutil

    rooms = {}
    for mount in psutil.disk_partitions(all=True):
        folder = Path(mount.mountpoint)
        # Not btrfs, where the usual commands are not enough.
        if mount.fstype in ("ext4", "xfs") and "rw" in mount.opts.split(","):
            with suppress(OSError):
                if folder.is_dir():
                    rooms[folder] = disk_room_bytes(folder)
    best = max(rooms, key=rooms.__getitem__, default=None)
    if best is None or rooms[best] < size_bytes:
        return None
    paths = (best / f"swapfile-{number}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _run(program: str, *arguments: str | Path) -> None:
    found = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if found is None:
        raise OSError(0, f"{program} is not installed; it comes with util-linux")
    try:
        done = subprocess.run(
            [found, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,  # so that Ctrl-C does not leave the work half done
            timeout=_LONGEST_RUN_S,
        )
    except subprocess.TimeoutExpired as error:
        raise OSError(0, f"{program} did not finish in {_LONGEST_RUN_S} s") from error
    if done.returncode:
        raise OSError(0, " ".join(done.stderr.split()) or f"{program} failed")


def _release(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:  # the kernel's answer while the file is in use as swap
        log_swallowed()
        _run("swapoff", path)
        path.unlink()


def remove_if_abandoned(path: Path) -> None:
    """Only a file that we made, on a disk of this machine's, and that no live launch holds."""
    with suppress(OSError), locks.probed(path, alone=True) as is_locked:
        if is_locked is False and is_local(path) and path.is_file():
            with open(path, "rb") as file:
                label = os.pread(file.fileno(), len(_LABEL) + 1, _LABEL_OFFSET)
            if label == f"{_LABEL}\0".encode() and path.lstat().st_uid == os.geteuid():
                _release(path)


def refusal(path: Path, reason: str) -> UsageError:
    return UsageError(f"cannot make the swap file {path}: {reason}")


def check_place(named: Path, size_bytes: int | None) -> Path:
    """The absolute path. Raises UsageError where swap cannot be made there."""
    path = Path(os.path.realpath(named.parent), named.name)
    if os.geteuid() != 0:
        raise refusal(named, "only root may add swap; `safelaunch doctor` prints the commands")
    if not path.parent.is_dir():
        raise refusal(named, f"{path.parent} is not a folder")
    remove_if_abandoned(path)
    if os.path.lexists(path):
        raise refusal(named, "it exists, and is left as it is; name a new file")
    if (kind := file_system_of(path.parent)) not in _SUITABLE:
        raise refusal(
            named,
            f"{path.parent} is on {kind}, and swap needs a local disk with ext4, XFS or btrfs",
        )
    if folder := _open_to_others(path.parent):
        raise refusal(
            named, f"other users can replace files in {folder}; choose a folder of root's"
        )
    if size_bytes is not None and size_bytes < _LEAST_BYTES:
        raise refusal(named, f"--swap is less than {format_size(_LEAST_BYTES)}")
    if (size_bytes or _LEAST_BYTES) > (room_bytes := disk_room_bytes(path.parent)):
        wanted = format_size(size_bytes or _LEAST_BYTES)
        raise refusal(named, f"it needs {wanted}, and the disk can spare {format_size(room_bytes)}")
    return path


class SwapFile:
    def __init__(self, path: Path, size_bytes: int) -> None:
        """Raises OSError, and leaves nothing, if the file cannot be made or used."""
        self.path, self.size_bytes = path, size_bytes
        self._hold = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            locks.lock_within(self._hold, _LONGEST_PROBE_S)
            if file_system_of(path.parent) == "btrfs":
                fcntl.ioctl(self._hold, _SET_FLAGS, struct.pack("l", _NO_COPY_ON_WRITE))
            os.pwrite(self._hold, f"{_LABEL}\0".encode(), _LABEL_OFFSET)
            os.posix_fallocate(self._hold, 0, size_bytes)
            _run("mkswap", "--label", _LABEL, path)
            _run("swapon", path)
        except OSError:
            self.remove()
            raise

    def remove(self) -> None:
        """Raises OSError if what others have swapped out to it does not fit in RAM."""
        try:
            _release(self.path)
        finally:
            os.close(self._hold)
