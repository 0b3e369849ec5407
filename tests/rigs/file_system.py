"""An object store's mount and a count of reads, for one folder and the processes of one job."""

import os
import shutil
import subprocess
import zlib
from collections import Counter
from pathlib import Path

from tests import harness

_SOURCE = Path(__file__).with_suffix(".c")


def _preloaded(folder):
    harness.require(shutil.which("gcc"), "g++")
    library = harness.CACHE / f"file-system-{zlib.crc32(_SOURCE.read_bytes()):08x}.so"
    if not library.exists():
        harness.CACHE.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", draft, _SOURCE, "-ldl"], check=True)
        draft.rename(library)
    return {"LD_PRELOAD": library, "RIG_FOLDER": folder.resolve()}


def object_store(folder):
    """The variables under which `folder` has no hard links, locks or renaming of folders."""
    return _preloaded(folder) | {"RIG_OBJECT_STORE": 1}


def noting_reads(folder, log):
    return _preloaded(folder) | {"RIG_READS": log}


def bytes_read(log, pid, part_of_path):
    """By file name."""
    found = Counter()
    for line in log.read_text().splitlines() if log.exists() else ():
        reader, size_bytes, path = line.split(" ", 2)
        if int(reader) == pid and part_of_path in path:
            found[Path(path).name] += int(size_bytes)
    return found
