"""When a systemd scope would keep every limit. Nothing here asks systemd for one."""

import os

import pytest

from safelaunch.memory.cgroups.reading import Cgroup
from safelaunch.memory.cgroups.scope import manager_for

USER = "user.slice/user-1500.slice"
SERVICE = f"{USER}/user@1500.service"
SESSION = f"{USER}/session-1.scope"


@pytest.fixture
def manager(tmp_path, monkeypatch):
    def find(home, files=None, environ=None, uid=1500, first_process="systemd"):
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        usual = {f"{SERVICE}/cgroup.controllers": "memory pids", f"{home}/cpu.max": "max 100000"}
        for name, text in (usual | {"proc/1/comm": first_process} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return manager_for(Cgroup(2, tmp_path, tmp_path / home), environ or {}, tmp_path)

    return find


def test_the_scope_goes_under_the_slice_that_we_are_in(manager):
    assert str(manager(SESSION, {f"{USER}/memory.max": 1 << 30}).bus) == "/run/user/1500/bus"
    assert manager(f"{SERVICE}/app.slice/app-a.slice/tab.scope").slice_name == "app-a.slice"
    assert manager(SESSION, uid=0).slice_name == "user-1500.slice"


@pytest.mark.parametrize(
    "home, options",
    [
        (SESSION, {"files": {f"{SESSION}/memory.max": 1 << 30}}),
        (SESSION, {"files": {f"{SESSION}/cpu.max": "50000 100000"}}),
        (SESSION, {"files": {f"{SESSION}/cpuset.cpus": "0-3"}}),
        (SESSION, {"files": {f"{SESSION}/io.max": "8:0 rbps=1000"}}),
        (SESSION, {"files": {f"{SERVICE}/memory.max": 1 << 30}}),
        (SESSION, {"files": {f"{SERVICE}/cgroup.controllers": "pids"}}),
        (SESSION, {"environ": {"SLURM_JOB_ID": "7"}}),
        (SESSION, {"first_process": "bash"}),
        (SESSION, {"uid": 1501}),
        (f"{SERVICE}/app.slice/tab.scope", {"uid": 0}),
        (f"{SERVICE}/user.slice/libpod-1.scope", {}),
        ("system.slice/docker-1.scope", {"uid": 0}),
        ("system.slice/train.service", {"uid": 0}),
        ("kubepods.slice/some-runtime-1.scope", {"uid": 0}),
    ],
)
def test_there_is_none_where_the_job_would_escape_or_lose_by_it(manager, home, options):
    assert manager(home, **options) is None
