"""What `launch` and `plan` both need to know before anything runs."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safelaunch.cli.parser import start_debug_log
from safelaunch.host.policy import Budget, user_cap
from safelaunch.job.command import Command
from safelaunch.job.flag_table import load_flag_table
from safelaunch.job.installed import free_bytes
from safelaunch.job.policy import Job, ScriptHints
from safelaunch.job.read import read_job
from safelaunch.job.script_file import check_script_exists, load_script
from safelaunch.job.script_hints import read_hints
from safelaunch.job.split import split_command
from safelaunch.journal.file import JOURNAL_NAME, read_records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptEnded, Launched
from safelaunch.journal.runs import run_folders
from safelaunch.memory.budget import machine_budget
from safelaunch.plan.policy.forecast import Measured
from safelaunch.plan.policy.learning import learned_peaks, with_shape
from safelaunch.settings import Settings, resolve_settings
from safelaunch.supervisor.run_finder import key_of

_RUNS_LEARNED_FROM = 5


@dataclass(frozen=True)
class Request:
    settings: Settings
    command: Command
    switches: frozenset[str]

    def budgets(self) -> tuple[Budget, Budget | None]:
        """The budget, and the user's cap if that is what sets it."""
        machine = machine_budget(os.environ)
        if self.settings.assume_memory:
            machine = Budget(self.settings.assume_memory, "set by --assume-memory")
        machine = replace(machine, swap_bytes=self._swap_bytes(machine))
        cap = user_cap(self.settings.memory_limit, machine)
        return cap or machine, cap

    def _swap_bytes(self, machine: Budget) -> int:
        """The most that the job could be given."""
        swap, swap_file = self.settings.swap, self.settings.swap_file
        if swap == "off":
            return 0
        most_bytes = machine.swap_bytes
        if swap_file:
            most_bytes += free_bytes(swap_file.absolute().parent) or 0
        return min(most_bytes, swap) if isinstance(swap, int) else most_bytes

    def read(self) -> tuple[Job, ScriptHints]:
        script_file = load_script(self.command, Path.cwd())
        job = read_job(
            self.command,
            environ=os.environ,
            cwd=Path.cwd(),
            parameters=self.settings.params,
            script_file=script_file,
        )
        hints = read_hints(self.command, script_file, self.settings.resume_flag)
        return job, replace(hints, config_digest=with_shape(hints.config_digest, job))

    def measured_peaks(self, state_folder: Path, hints: ScriptHints) -> list[Measured]:
        """What earlier attempts of this command, script and config have measured, oldest first."""
        folders = run_folders(state_folder, key_of(self.command, self.settings, os.environ))
        paths = (folder / JOURNAL_NAME for folder in folders[-_RUNS_LEARNED_FROM:])
        histories = (History(read_records(path, Launched, AttemptEnded)) for path in paths)
        return learned_peaks(histories, hints)


def read_request(argv: Sequence[str], switches: Sequence[str] = ()) -> Request:
    def settings_from(flags: dict[str, str]) -> Settings:
        ours = {name: value for name, value in flags.items() if name not in switches}
        return resolve_settings(ours, os.environ)

    flags, command = split_command(
        argv,
        launcher_given=lambda flags: settings_from(dict(flags)).launcher,
        table_of=functools.cache(lambda launcher: load_flag_table(launcher, os.environ)),
        switches=switches,
    )
    settings = settings_from(flags)
    start_debug_log(settings)
    check_script_exists(command)
    return Request(settings, command, frozenset(flags) & frozenset(switches))
