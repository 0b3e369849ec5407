"""The installed launcher's own flags: asked once in a subprocess, then cached."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from safelaunch.errors import UsageError
from safelaunch.protocol.debug import suppress

_PROBE_TIMEOUT_S = 600  # importing torch from a cold network file system takes minutes


class Flag(Struct, frozen=True):
    dest: str
    takes_value: bool


class FlagTable(Struct, frozen=True):
    flags: Mapping[str, Flag]  # by spelling
    abbreviates: bool = False


def find_launcher(name: str) -> str:
    """The program that the user's shell would run, else the one installed beside us."""
    program = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if program is None:
        raise UsageError(f"{name} is not installed, or not on PATH")
    return program


def _python_and_script(program: str) -> tuple[str, str] | None:
    with suppress(OSError), open(program, "rb") as file:
        first_line = os.fsdecode(file.readline(4096)).strip()
        words = first_line.removeprefix("#!").split()
        if words and "python" in Path(words[-1]).name:
            return shutil.which(words[-1]) or sys.executable, program
        if first_line == "#!/bin/sh" and file.read(8) == b"'''exec'":  # pip's form for long paths
            return shutil.which("python", path=os.path.dirname(program)) or sys.executable, program
    return None


def _stamps(paths: list[str]) -> list[int]:
    return [os.stat(path).st_mtime_ns for path in paths]


def _probe(name: str, program: str, python: str, script: str) -> dict[str, Any]:
    probe = Path(__file__).with_name("flag_probe.py")
    with tempfile.NamedTemporaryFile() as answer_file:
        try:
            result = subprocess.run(
                [python, probe, answer_file.name, script],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PROBE_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"{program} does not start: {error}") from error
        if not (text := answer_file.read()):
            last_line = (result.stderr.strip() or f"status {result.returncode}").splitlines()[-1]
            raise UsageError(f"{name} does not start ({last_line})")
    answer: dict[str, Any] = json.loads(text)
    answer["sources"].append(script)
    return answer | {"stamps": _stamps(answer["sources"])}


def load_flag_table(name: str, environ: Mapping[str, str]) -> FlagTable:
    program = find_launcher(name)
    # A pyenv or asdf shim is no Python script, and stands for the one beside our interpreter.
    beside_us = os.path.join(os.path.dirname(sys.executable), name)
    found = _python_and_script(program) or _python_and_script(beside_us)
    if found is None:
        raise UsageError(
            f"cannot ask {program} for its flags, since it is no Python script: "
            f"use `safelaunch --launcher none {name} ...`"
        )
    key = hashlib.sha256(repr((found, environ.get("PYTHONPATH"))).encode()).hexdigest()[:16]
    cache_home = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(cache_home, "safelaunch", f"{name}-flags-{key}.json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        answer = json.loads(cache.read_bytes())
        if answer["stamps"] == _stamps(answer["sources"]):
            return _table(answer)
    answer = _probe(name, program, *found)
    with suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps(answer))  # a torn cache fails to parse, and is made again
    return _table(answer)


def _table(answer: Mapping[str, Any]) -> FlagTable:
    flags = {spelling: Flag(*row) for spelling, row in answer["flags"].items()}
    return FlagTable(flags, answer["abbreviates"])
