"""The folder that holds the runs' journals."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.journal import JOURNAL_NAME

_MOST_RUNS_READ = 500


def fallback_folders(environ: Mapping[str, str]) -> list[Path]:
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:12]
    home = environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return [Path(home, "safelaunch", name), Path(tempfile.gettempdir(), f"safelaunch-state-{name}")]


def secret_files(state_folder: Path, environ: Mapping[str, str]) -> list[Path]:
    """Where a job's nodes may find a secret in common."""
    name = f"peer-secret-{os.geteuid()}"
    return [fallback_folders(environ)[0].with_name(name), state_folder.absolute() / "runs" / name]


def writable_state_folder(
    wanted: Path, environ: Mapping[str, str], say: Callable[[str], None], node: int = 0
) -> Path:
    """Nodes may share it, so each but the first has its own folder inside."""
    problem = None
    for folder in (wanted, *fallback_folders(environ)):
        try:
            if problem:  # a fallback may lie in a folder that everyone can write
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if folder.lstat().st_uid != os.geteuid():
                    continue
            if node:
                folder = folder / "nodes" / str(node)
            (folder / "runs").mkdir(parents=True, exist_ok=True)
            (folder / "runs" / ".gitignore").write_text("*\n")
            if not os.access(folder / "runs", os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            problem = problem or f"cannot write to {wanted} ({error.strerror})"
            continue
        if problem:
            say(f"{problem}: the journal goes to {folder}")
        return Path(os.path.realpath(folder))
    raise UsageError(f"{problem}: choose another folder with --state-dir")


def serial_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def run_folders(state_folder: Path, key: str = "*") -> list[Path]:
    """Oldest first, for one key."""
    folders = (path.parent for path in state_folder.glob(f"runs/{key}-*/{JOURNAL_NAME}"))
    numbered = (folder for folder in folders if folder.name.rpartition("-")[2].isdecimal())
    return sorted(numbered, key=serial_of)[-_MOST_RUNS_READ:]
