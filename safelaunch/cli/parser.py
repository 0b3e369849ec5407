"""The command line of each command that launches nothing."""

import argparse
import os
from typing import NoReturn

from safelaunch.errors import UsageError
from safelaunch.protocol.debug import DEBUG_LOG_VARIABLE
from safelaunch.settings import Settings, resolve_settings


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *, reads_journals: bool) -> None:
        super().__init__(f"safelaunch {command}", description=description)
        self.add_argument("--settings", metavar="FILE", help="the settings file")
        if reads_journals:
            about = "where the journals are"
            self.add_argument("--state-dir", "--state_dir", metavar="DIR", help=about)

    def add_run(self, default: str) -> None:
        about = f"a run's id, its --run-id, or its output folder (default: {default})"
        self.add_argument("run", metavar="RUN", nargs="?", help=about)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; `{self.prog} --help` shows the usage")


def start_debug_log(settings: Settings) -> None:
    """Through the environment, which takes it to the job's agents too."""
    if path := settings.debug_log:
        try:
            path.open("a").close()
        except OSError as error:
            raise UsageError(f"--debug-log: cannot write {path}: {error.strerror}") from error
        os.environ[DEBUG_LOG_VARIABLE] = str(path.absolute())


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in ("state_dir", "settings")}
    settings = resolve_settings({name: x for name, x in given.items() if x is not None}, os.environ)
    start_debug_log(settings)
    return settings
