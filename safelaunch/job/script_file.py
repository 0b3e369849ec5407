"""Finding a command's script, reading it and parsing it."""

import ast
import functools
import os
import shutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.sizes import MIB

_MOST_SCRIPT_BYTES = 2 * MIB


def check_script_exists(command: Command) -> None:
    if command.is_module:
        return
    if command.is_program:
        if shutil.which(command.script) is None:
            exists = os.path.isfile(command.script)
            problem = "is not an executable on PATH" if exists else "was not found on PATH"
            raise UsageError(f"the program {command.script} {problem}")
    elif not os.path.exists(command.script):
        raise UsageError(f"the script {command.script} does not exist")


def _module_file(name: str) -> Path | None:
    stems = (Path(folder, *name.split(".")) for folder in ("", *sys.path))
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__main__.py"))
    return next(filter(os.path.isfile, files), None)


def _find(command: Command) -> Path | None:
    if command.is_module:
        return _module_file(command.script)
    if not command.is_program:
        return Path(command.script)
    words = (command.script, *command.script_args)
    if words[1:2] == ("-m",) and len(words) > 2:
        return _module_file(words[2])
    scripts = (word for word in words if word.endswith((".py", ".sh")) and os.path.isfile(word))
    return Path(next(scripts, shutil.which(command.script) or command.script))


def source_of(command: Command) -> bytes:
    path = _find(command)
    if path and os.path.isfile(path):  # reading a pipe would take the script away from the job
        with suppress(OSError), open(path, "rb") as file:
            return file.read(_MOST_SCRIPT_BYTES)
    return b""


@functools.lru_cache(maxsize=1)
def syntax_tree(source: bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return None
