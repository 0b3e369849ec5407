"""What is installed here, found without importing it: libraries, GPUs, folders, space."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from safelaunch.protocol.debug import suppress

_RECORD = re.compile(r"(accelerate|deepspeed|torch|transformers|trl)-(\d+(?:\.\d+)*).*\.dist-info")
_DEVICE_FILES = ("nvidia[0-9]*", "accel/accel[0-9]*", "davinci[0-9]*")


def library_versions() -> dict[str, tuple[int, ...]]:
    """From folder names: importlib.metadata would add 30 ms to every launch."""
    versions: dict[str, tuple[int, ...]] = {}
    for folder in sys.path:
        with suppress(OSError):
            for record in filter(None, map(_RECORD.fullmatch, os.listdir(folder or "."))):
                versions.setdefault(record[1], tuple(map(int, record[2].split("."))))
    return versions


def packaged_file(name: str) -> Path | None:
    """Such as `trl/accelerate_configs/zero3.yaml`."""
    return next(filter(os.path.isfile, (Path(folder, name) for folder in sys.path)), None)


def device_count(environ: Mapping[str, str]) -> int:
    """GPUs that a job started here would see. Zero on a login node."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in environ:
            listed = (word.strip() for word in environ[name].split(","))
            return sum(word not in ("", "-1", "NoDevFiles") for word in listed)
    if (allotted := environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return int(allotted)
    patterns = _DEVICE_FILES + (("dri/renderD*",) if Path("/dev/kfd").exists() else ())
    return max(len(list(Path("/dev").glob(pattern))) for pattern in patterns)


def expand_home(text: str, environ: Mapping[str, str]) -> str:
    if "HOME" in environ and text.partition("/")[0] == "~":
        return environ["HOME"] + text[1:]
    return text if "\0" in text else os.path.expanduser(text)


def huggingface_home(environ: Mapping[str, str]) -> Path:
    default = environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"
    return Path(expand_home(environ.get("HF_HOME", default), environ))


def free_bytes(path: Path) -> int | None:
    """On the file system that holds `path`, or will once it is made."""
    for folder in (path, *path.parents):
        with suppress(OSError, ValueError):
            space = os.statvfs(folder)
            return space.f_bavail * space.f_frsize if space.f_blocks else None
    return None
