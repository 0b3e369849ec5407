"""Moving checkpoints out of the way, and keeping one alive through hard links."""

import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from safelaunch.sizes import MIB

# Scripts rewrite small files in place, which would change a linked twin too.
LINK_FROM_BYTES = MIB


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def shelves_for(output_folder: Path, run_folder: Path) -> list[Path]:
    """Where things from this folder can be moved without copying, best first."""
    places = [run_folder / "set-aside", output_folder / ".set-aside"]
    if not Path.cwd().is_relative_to(output_folder):
        places.insert(0, output_folder.with_name(output_folder.name + ".set-aside"))
    device = nearest_existing(output_folder).stat().st_dev
    return [
        place
        for place in places
        if (home := nearest_existing(place)).stat().st_dev == device and os.access(home, os.W_OK)
    ]


def set_aside(folder: Path, names: Sequence[str], shelves: Sequence[Path], label: str) -> Path:
    """Move the named entries of a folder, or all of it for `.`, to a new place on a shelf."""
    failure = OSError(errno.EACCES, "no folder beside it can be written")
    for shelf in shelves:
        labels = (label if number == 1 else f"{label}.{number}" for number in count(1))
        target = next(shelf / name for name in labels if not (shelf / name).exists())
        try:
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                os.rename(folder / name, target / name)
        except OSError as error:  # two mounts of one device refuse a rename between them
            failure = error
        else:
            return target
    raise failure


def move_back(source: Path, target: Path) -> None:
    """Into a place that may have been made again. Nothing is overwritten."""
    with suppress(OSError):
        if not os.path.lexists(target):
            os.rename(source, target)
        elif target.is_dir() and not source.is_symlink():
            for name in os.listdir(source):
                move_back(source / name, target / name)
            source.rmdir()


def remove_empty_folders(top: Path) -> None:
    if not Path.cwd().is_relative_to(top):
        remove_if_empty(*(Path(folder) for folder, _, _ in os.walk(top, topdown=False)))


def mirror(source: Path, target: Path, names: Iterable[str]) -> None:
    """Give `target` those of the files that it lacks. Large ones take no further disk space."""
    for name in names:
        if (target / name).exists():
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).stat().st_size < LINK_FROM_BYTES:
            shutil.copy2(source / name, target / name)
        else:
            os.link(source / name, target / name)


def unlink_mirrored(original: Path, twin: Path, names: Iterable[str]) -> list[str]:
    """Before a save over `original`: make it write new files, and not into the twin's."""
    unlinked = []
    for name in names:
        with suppress(OSError):
            if (original / name).samefile(twin / name):
                (original / name).unlink()
                unlinked.append(name)
    return unlinked


def remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
