"""A cheap identity for a checkpoint: each file's size, and a checksum of samples from it.

It tells whether a folder still holds what a save left there. File times would not do: copying
a run to another disk changes them.
"""

import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from pathlib import Path

from safelaunch.checkpoints.layouts import distributed
from safelaunch.checkpoints.layouts.verify import has_checkpoint_name, layout_of
from safelaunch.host.files import is_deleted_but_open, look_afresh, look_afresh_above
from safelaunch.protocol.debug import log_swallowed
from safelaunch.sizes import MIB

SET_ASIDE = ".set-aside"
# Scripts rewrite small files in place, which would change a linked backup too.
LINK_FROM_BYTES = MIB
Manifest = dict[str, tuple[int, int]]
Stamp = tuple[int, int, int]  # a file's inode, size and time: any write changes one

_SAMPLE_BYTES = 4096
_SAMPLES = 16
_MOST_FILES_LISTED = 20_000  # a script may save into a folder that holds a data set


def _is_another_checkpoint(folder: Path) -> bool:
    """FSDP's shards, and those that a script adds, are part of the checkpoint around them."""
    layout = layout_of(folder)
    return layout is not None and (layout is not distributed or has_checkpoint_name(folder))


def list_files(path: Path) -> list[str]:
    """Relative to it, and without the checkpoints inside it. One that is a file is named `.`."""
    look_afresh_above([path])
    if path.is_file():
        return ["."]
    found: list[str] = []
    is_the_project = Path.cwd().is_relative_to(path)
    for folder, subfolders, names in os.walk(path):
        lasting = filterfalse(is_deleted_but_open, names)
        found += [str(Path(folder, name).relative_to(path)) for name in lasting]
        subfolders[:] = [
            name
            for name in subfolders
            if not (is_the_project or len(found) > _MOST_FILES_LISTED or name.endswith(SET_ASIDE))
            and not _is_another_checkpoint(Path(folder, name))
            and not Path(folder, name, "runs", ".gitignore").exists()  # our state folder
        ]
    return sorted(found)


def stamp_of(path: Path) -> Stamp | None:
    look_afresh(path)
    try:
        status = path.stat()
    except OSError:
        log_swallowed()
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def version_of(path: Path) -> Stamp:
    """A stamp that holds on another machine, where a FUSE mount numbers its inodes anew.

    A small file keeps its inode, which alone tells it from its copy in a backup.
    """
    inode, size_bytes, time_ns = stamp_of(path) or (0, 0, 0)
    return inode if size_bytes < LINK_FROM_BYTES else 0, size_bytes, time_ns


def stamps_in(path: Path) -> dict[str, Stamp]:
    return {name: stamp for name in list_files(path) if (stamp := stamp_of(path / name))}


def _identify(path: Path) -> tuple[int, int] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            if size_bytes <= _SAMPLES * _SAMPLE_BYTES:
                return size_bytes, zlib.crc32(file.readall())
            checksum = 0
            for sample in range(_SAMPLES):
                offset = (size_bytes - _SAMPLE_BYTES) * sample // (_SAMPLES - 1)
                checksum = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), checksum)
            return size_bytes, checksum
    except OSError:
        log_swallowed()
        return None


def take_manifest(path: Path, names: Iterable[str] | None = None) -> Manifest:
    names = list_files(path) if names is None else list(names)
    look_afresh_above(path / name for name in names)
    return {name: identity for name in names if (identity := _identify(path / name))}


def file_times(path: Path) -> dict[str, float]:
    return {name: time_ns / 1e9 for name, (_, _, time_ns) in stamps_in(path).items()}


def written_s(path: Path) -> float:
    return max(file_times(path).values(), default=0.0)


def first_change(path: Path, manifest: Mapping[str, tuple[int, int]]) -> str | None:
    """How the checkpoint differs from its manifest. Files added since do not count."""
    look_afresh_above(path / name for name in manifest)
    for name, identity in manifest.items():
        now = _identify(path / name)
        if now != identity:
            return f"{(path / name).name} {'has changed' if now else 'is missing'} since the save"
    return None


def is_saved_over(path: Path, manifest: Mapping[str, tuple[int, int]], taken_s: float) -> bool:
    """Whether it holds another save by now. That writes the files anew, where damage hits a few."""
    times_s = {name: time_s for name, time_s in file_times(path).items() if name in manifest}
    newer = [name for name, time_s in times_s.items() if time_s > taken_s]
    changed = {
        name: now for name, now in take_manifest(path, newer).items() if now != manifest[name]
    }
    # A copy makes all files newer too, and may have cut one short.
    is_cut = [size_bytes < manifest[name][0] for name, (size_bytes, _) in changed.items()] == [True]
    return 2 * len(newer) > len(times_s) and bool(changed) and not is_cut


def mirror(source: Path, target: Path, names: Iterable[str]) -> None:
    """Give `target` those of the files that it lacks. Large ones take no further disk space."""
    for name in names:
        if os.path.lexists(target / name):
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).stat().st_size < LINK_FROM_BYTES:
            shutil.copy2(source / name, target / name)
        else:
            os.link(source / name, target / name)
