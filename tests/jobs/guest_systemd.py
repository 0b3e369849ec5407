"""Login sessions on a machine that systemd runs."""

import subprocess
from contextlib import contextmanager

from guest_support import (
    CGROUPS,
    USER,
    Launch,
    doctor,
    finding,
    job,
    killed_and_retried,
    run_all,
    sh,
    wait_until,
)

SLICE = f"user.slice/user-{USER}.slice"
IN_A_SCOPE = "a cgroup in a systemd scope holds the job to it"


@contextmanager
def session(number, *properties):
    """A scope like the one that logind makes, with a shell in it."""
    unit = f"session-{number}.scope"
    argv = ["systemd-run", "--quiet", "--scope", f"--unit={unit}", f"--slice=user-{USER}.slice"]
    argv += [f"--property={each}" for each in ("TasksMax=500", *properties)]
    with subprocess.Popen([*argv, "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1) as shell:
        shell.stdout.readline()
        yield CGROUPS / SLICE / unit


def a_user_gets_a_scope_under_the_same_limits():
    sh(f"systemctl set-property --runtime user-{USER}.slice MemoryMax=220M")
    with session(1) as group:
        run = killed_and_retried(f"cgroup /{SLICE}, and {IN_A_SCOPE}", group=group, user=USER)
    assert f"in /{SLICE}/user@{USER}.service/app.slice/safelaunch-" in run.printed


def root_gets_one_too_and_a_crash_leaves_nothing():
    with session(2) as group:
        run = Launch(job("wait"), group=group).waiting()
        assert IN_A_SCOPE in run.said
        (scope,) = (CGROUPS / SLICE).glob("safelaunch-*.scope")
        assert (scope / "pids.max").read_text().strip() == "500"
        # The shell, and the janitor that keeps the session open after a logout.
        assert len((group / "cgroup.procs").read_text().split()) == 2
        run.process.kill()
        run.finish(status=-9)
    wait_until(lambda: "safelaunch" not in sh("systemctl list-units --all"), "the unit to go")


def a_limited_session_is_never_left():
    with session(3, "MemoryMax=150M", "OOMPolicy=stop") as group:
        report = doctor(group=group, user=USER)
    assert report["containment"]["kind"] == "watchdog"
    assert report["budget"]["source"] == f"that of cgroup /{SLICE}/session-3.scope"
    assert "OOMPolicy=stop" in finding(report, "group kill")["text"]


sh(f"useradd --uid {USER} trainer; systemctl start user@{USER}.service")
run_all(
    a_user_gets_a_scope_under_the_same_limits,
    root_gets_one_too_and_a_crash_leaves_nothing,
    a_limited_session_is_never_left,
)
