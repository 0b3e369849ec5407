"""Off Linux, the job runs under its plain launcher."""

import os
import subprocess
import sys
from collections.abc import Sequence

from safelaunch.cli import console
from safelaunch.job.flag_table import load_flag_table
from safelaunch.job.split import split_command
from safelaunch.settings import resolve_settings
from safelaunch.supervisor.invocation import launcher_argv


def pass_through(argv: Sequence[str]) -> int:
    _, command = split_command(
        argv,
        launcher_given=lambda flags: resolve_settings(flags, os.environ).launcher,
        table_of=lambda launcher: load_flag_table(launcher, os.environ),
    )
    console.write(f"this is {sys.platform}, not Linux: running the job with no protection")
    words = [*launcher_argv(command, restarts_are_ours=False), *command.script_args]
    status = subprocess.call(words)
    return 128 - status if status < 0 else status
