"""A cheap identity for a checkpoint: each file's size, and a checksum of samples from it.

It tells whether a folder still holds what a save left there. File times would not do: copying
a run to another disk changes them.
"""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from safelaunch.checkpoints import distributed
from safelaunch.checkpoints.needs import names_in
from safelaunch.checkpoints.save_state import FILE_NAME
from safelaunch.checkpoints.verify import has_checkpoint_name, layout_of

Manifest = dict[str, tuple[int, int]]

_SAMPLE_BYTES = 4096
_SAMPLES = 16
# Scripts that save into their output folder go on writing to these.
_LOG_LIKE = re.compile(r".*\.(log|out|err|jsonl|csv)|.*logs?\.txt|events\.out\..*|\..*\.swp")
_SHARDED = re.compile(
    r"latest|pytorch_model_fsdp.*|optimizer_\d+_rank\d+\.bin|(pytorch_model(_\d+)?|optimizer_\d+)/.*"
)
_NOT_STATE_FOLDERS = ("runs", "logs", "wandb", "mlruns", "checkpoints", ".git", ".set-aside")


def _is_another_checkpoint(folder: Path) -> bool:
    """FSDP's shards, and those that a script adds, are part of the checkpoint around them."""
    layout = layout_of(folder)
    return layout is not None and (layout is not distributed or has_checkpoint_name(folder))


def state_files(path: Path) -> list[str]:
    """The files that make up a checkpoint, relative to it. One that is a file is named `.`."""
    if path.is_file():
        return ["."]
    if Path.cwd().is_relative_to(path):  # the project's own folder: only what the engine writes
        return sorted(filter(is_engine_file, names_in(path)))
    found = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [
            name
            for name in subfolders
            if name not in _NOT_STATE_FOLDERS and not _is_another_checkpoint(Path(folder, name))
        ]
        relative = Path(folder).relative_to(path)
        found += [str(relative / name) for name in names if not _LOG_LIKE.fullmatch(name)]
    return sorted(found)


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
        return None


def take_manifest(path: Path, names: Iterable[str] | None = None) -> Manifest:
    names = state_files(path) if names is None else names
    return {name: identity for name in names if (identity := _identify(path / name))}


def file_times(path: Path) -> dict[str, float]:
    """When each of the state files was last written."""
    times = {}
    for name in state_files(path):
        with suppress(OSError):
            times[name] = (path / name).stat().st_mtime
    return times


def written_s(path: Path) -> float:
    return max(file_times(path).values(), default=0.0)


def is_engine_file(name: str) -> bool:
    """Whether `save_state` writes a file of this name."""
    return bool(FILE_NAME.fullmatch(name) or _SHARDED.fullmatch(name))


def first_change(path: Path, manifest: Mapping[str, tuple[int, int]]) -> str | None:
    """How the checkpoint differs from its manifest. Files added since do not count."""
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
