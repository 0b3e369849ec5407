"""The strongest containment to be had here, found by trying each in turn."""

from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch.host.cgroup_v2 import is_systemds
from safelaunch.host.job_cgroup import JobCgroup, home_cgroup


@dataclass(frozen=True)
class Choice:
    kind: str  # "cgroup", "scope" or "watchdog"
    cgroup: JobCgroup | None = None
    obstacle: str = ""  # to a cgroup


def _child(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice:
    return Choice("cgroup", JobCgroup.create(name, limit_bytes))


def _scope(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice | None:
    if (home := home_cgroup()) is None or home.version == 1:
        return None
    from safelaunch.host.scope import enter_scope, manager_for

    if (manager := manager_for(home, environ)) is None:
        return None
    enter_scope(name, home, manager)
    return Choice("scope", JobCgroup.create(name, limit_bytes))


def choose(name: str, limit_bytes: int, environ: Mapping[str, str]) -> Choice:
    home, obstacles = home_cgroup(), []
    # systemd stops a scope that is not delegated at its first OOM kill, and us with it.
    is_undelegated = home is not None and home.version == 2 and is_systemds(home)
    for attempt in (_scope, _child) if is_undelegated else (_child, _scope):
        try:
            if choice := attempt(name, limit_bytes, environ):
                return choice
        except OSError as error:
            obstacles.append(str(error.strerror))
    return Choice("watchdog", obstacle="; ".join(obstacles))
