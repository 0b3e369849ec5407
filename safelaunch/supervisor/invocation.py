"""The command line and environment of one attempt."""

import os
from collections.abc import Mapping
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.job.flag_table import find_launcher
from safelaunch.protocol import (
    ATTEMPT_VARIABLE,
    CHECKPOINT_VARIABLE,
    RANK_VARIABLE,
    RUNTIME_DIR_VARIABLE,
)

_BOOT_FOLDER = Path(__file__).parents[1] / "agent" / "boot"


def launcher_argv(command: Command, *, restarts_are_ours: bool) -> list[str]:
    """Everything up to the script's own arguments."""
    if command.launcher == "none":
        return [command.script]
    words = [find_launcher(command.launcher), *(["launch"] * (command.launcher == "accelerate"))]
    if "max_restarts" in command.options and not restarts_are_ours:
        words.append(f"--max_restarts={command.options['max_restarts']}")
    return [*words, *command.launcher_args, command.script]


def job_environment(
    environ: Mapping[str, str],
    runtime_folder: Path,
    attempt: int,
    seed: int,
    checkpoint: str | None,
) -> dict[str, str]:
    job = {
        name: value
        for name, value in environ.items()
        if name not in (CHECKPOINT_VARIABLE, RANK_VARIABLE)
    }
    job[RUNTIME_DIR_VARIABLE] = str(runtime_folder)
    job[ATTEMPT_VARIABLE] = str(attempt)
    job["PYTHONPATH"] = os.pathsep.join(
        filter(None, (str(_BOOT_FOLDER), environ.get("PYTHONPATH")))
    )
    # The order of `set(labels)` is random state too.
    job.setdefault("PYTHONHASHSEED", str(seed % 0xFFFFFFFF + 1))
    if checkpoint:
        job[CHECKPOINT_VARIABLE] = checkpoint
    return job
