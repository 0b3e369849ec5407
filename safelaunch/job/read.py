"""From a launch command to a Job, running none of the user's code."""

import math
from collections.abc import Mapping
from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.job.command import Command
from safelaunch.job.launchers import read_launch
from safelaunch.job.model.safetensors_file import read_header
from safelaunch.job.options import Options
from safelaunch.policy.job import Job, Model


def read_job(
    command: Command, *, environ: Mapping[str, str], cwd: Path, parameters: int | None
) -> Job:
    notes: list[str] = []
    launch = read_launch(command, environ, cwd, notes)
    words = [part for word in command.script_args for part in word.split("=", 1)]
    flags = {a[2:]: b for a, b in zip(words, words[1:], strict=False) if a.startswith("--")}
    options = Options(notes).add(flags, "the script's arguments")
    model = Model(parameters, "--params") if parameters else None
    if not model and (name := options.text("model_name_or_path")):
        try:
            headers = [read_header(path) for path in (cwd / name).glob("*.safetensors")]
            count = sum(math.prod(t.shape) for header in headers for t in header.values())
            model = Model(count, f"the safetensors headers in {name}") if count else None
        except UsageError as error:
            notes.append(str(error))
    output_dir = options.text("output_dir")
    return Job(
        command.script, launch.local_ranks, launch.nodes, output_dir, tuple(notes), (), model
    )
