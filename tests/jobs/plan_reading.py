"""Reading a job from files in a folder, apart from this machine's environment and libraries."""

import shlex
import textwrap
from dataclasses import replace

from safelaunch.job.command import Command
from safelaunch.job.read import read_job

VERSIONS = {"transformers": (5, 27), "deepspeed": (0, 20, 3)}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def job_in(folder, line, *, launcher="accelerate", environ=None, parameters=None, **options):
    """`line` is the script and its arguments; `options` are the launcher's flags."""
    script, *arguments = shlex.split(line)
    options = {name: value if value is True else str(value) for name, value in options.items()}
    environ = {
        "HOME": str(folder),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        **(environ or {}),
    }
    command = Command(launcher, (), options, script, tuple(arguments))
    job = read_job(command, environ=environ, cwd=folder, parameters=parameters)
    assert "going on without" not in str(job.notes), job.notes
    return replace(job, versions=VERSIONS, shm_free_bytes=None, disk_free_bytes=None)
