"""Finding a command's script, reading it and parsing it."""

import ast
import os
import shutil
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.protocol.debug import suppress
from safelaunch.sizes import MIB

_MAX_SOURCE_BYTES = 2 * MIB


@dataclass(frozen=True)
class ScriptFile:
    path: Path | None
    arguments: tuple[str, ...]  # less those of `python` itself
    # The user's file, run with `arguments`: not an installed tool's entry point, and not behind a
    # wrapper. Only then does its text tell what the job loads and trains.
    is_own: bool = False
    source: bytes = b""
    tree: ast.Module | None = None  # None: unreadable, or not Python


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


def _module_file(name: str, folders: Iterable[Path]) -> Path | None:
    stems = (Path(folder, *name.split(".")) for folder in folders)
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__main__.py"))
    return next(filter(os.path.isfile, files), None)


def _locate(command: Command, cwd: Path) -> ScriptFile:
    name, words, is_module = command.script, command.script_args, command.is_module
    if command.is_program and Path(name).name.startswith("python"):
        at = next((at for at, word in enumerate(words) if not word.startswith("-")), None)
        if at is None or "-c" in words[:at]:
            words = ()
        else:
            name, is_module, words = words[at], "-m" in words[:at], words[at + 1 :]
    installed = [cwd / folder for folder in sys.path]
    if is_module:
        own = _module_file(name, [cwd])
        return ScriptFile(own or _module_file(name, installed), words, is_own=bool(own))
    if not command.is_program:
        return ScriptFile(cwd / name, words, is_own=True)
    if words[:1] == ("-m",) and len(words) > 1 and name == command.script:  # as in `torchrun -m`
        return ScriptFile(_module_file(words[1], [cwd, *installed]), words)
    scripts = [x for x in (command.script, *command.script_args) if x.endswith((".py", ".sh"))]
    program = shutil.which(command.script) if name == command.script else None
    path = next((cwd / x for x in (*scripts, program, name) if x and os.path.isfile(cwd / x)), None)
    return ScriptFile(path, words, is_own=path == cwd / name)


def load_script(command: Command, cwd: Path) -> ScriptFile:
    found = _locate(command, cwd)
    # Reading a pipe would take the script away from the job.
    if not (found.path and os.path.isfile(found.path)):
        return found
    with suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        with open(found.path, "rb") as file:
            found = replace(found, source=file.read(_MAX_SOURCE_BYTES))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = replace(found, tree=ast.parse(found.source))
    return found
