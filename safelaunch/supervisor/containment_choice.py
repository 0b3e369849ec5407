"""The strongest containment to be had here, found by trying each in turn."""

from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch.host.job_cgroup import JobCgroup, home_cgroup


@dataclass(frozen=True)
class Choice:
    kind: str  # "cgroup", "scope" or "watchdog"
    cgroup: JobCgroup | None = None
    obstacle: str = ""  # to a cgroup


def choose(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice:
    try:
        return Choice("cgroup", JobCgroup.create(name, limit_bytes))
    except OSError as error:
        obstacle = str(error.strerror)
    home = home_cgroup()
    if home and home.version == 2:
        from safelaunch.host.scope import enter_scope, manager_for

        try:
            if manager := manager_for(home, environ):
                enter_scope(name, home, manager)
                return Choice("scope", JobCgroup.create(name, limit_bytes))
        except OSError as error:
            obstacle += f"; {error.strerror}"
    return Choice("watchdog", obstacle=obstacle)
