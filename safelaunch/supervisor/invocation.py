"""The command line and environment of one attempt."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from safelaunch.job.command import Command
from safelaunch.job.flag_table import find_launcher
from safelaunch.journal.policy.records import OWN_PREFIX
from safelaunch.protocol import (
    ATTEMPT_VARIABLE,
    CHECKPOINT_VARIABLE,
    RANK_VARIABLE,
    RUNTIME_DIR_VARIABLE,
)
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import OwnRemedy
from safelaunch.remedies.tuning import ALLOCATOR
from safelaunch.sizes import KIB

_BOOT_FOLDER = Path(__file__).parents[1] / "agent" / "boot"


def launcher_argv(command: Command, *, restarts_are_ours: bool) -> list[str]:
    """Everything up to the script's own arguments."""
    if command.launcher == "none":
        return [command.script]
    words = [find_launcher(command.launcher), *(["launch"] * (command.launcher == "accelerate"))]
    if "max_restarts" in command.options and not restarts_are_ours:
        words.append(f"--max_restarts={command.options['max_restarts']}")
    return [*words, *command.launcher_args, command.script]


def with_remedies(
    argv: list[str], environ: dict[str, str], adjustments: Adjustments, own: Sequence[OwnRemedy]
) -> tuple[list[str], dict[str, str]]:
    """Applies those that must be in place when a process starts."""
    if threshold_kib := adjustments.get(ALLOCATOR):
        environ = {"MALLOC_MMAP_THRESHOLD_": str(threshold_kib * KIB)} | environ
    for remedy in own:
        if OWN_PREFIX + remedy.name in adjustments:
            argv, environ = [*argv, *remedy.args], environ | dict(remedy.env)
    return argv, environ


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
