"""The command line of each command that launches nothing."""

import argparse
import os
from typing import NoReturn

from safelaunch.errors import UsageError
from safelaunch.settings import Settings, resolve_settings


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *, reads_journals: bool) -> None:
        super().__init__(f"safelaunch {command}", description=description)
        self.add_argument("--settings", metavar="FILE", help="the settings file")
        if reads_journals:
            about = "where the journals are"
            self.add_argument("--state-dir", "--state_dir", metavar="DIR", help=about)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; `{self.prog} --help` shows the usage")


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in ("state_dir", "settings")}
    flags = {name: value for name, value in given.items() if value is not None}
    return resolve_settings(flags, os.environ)
