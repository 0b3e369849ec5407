"""Login sessions on a machine that systemd runs."""

import subprocess
import sys
from contextlib import contextmanager

from guest_support import (
    CGROUPS,
    JOB,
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
        run.process.kill()
        run.finish(status=-9)
    wait_until(lambda: "safelaunch" not in sh("systemctl list-units --all"), "the unit to go")


def a_limited_session_is_never_left():
    with session(3, "MemoryMax=150M", "OOMPolicy=stop") as group:
        report = doctor(group=group, user=USER)
    assert report["containment"]["kind"] == "watchdog"
    assert report["budget"]["source"] == f"that of cgroup /{SLICE}/session-3.scope"
    assert "OOMPolicy=stop" in finding(report, "group kill")["text"]


def a_job_under_nohup_outlives_a_real_logout():
    keep = "--whitelist-environment=GUEST_LAUNCH,TMPDIR"
    in_the_background = 'cd "$TMPDIR"; nohup "$@" & until [ -e waiting ]; do sleep 0.2; done'
    login = ["runuser", keep, "--login", "trainer", "--command", in_the_background, "--", "sh"]
    command = ["--launcher", "none", sys.executable, JOB, "wait_then_spike", 1]
    run = Launch(["-m", "safelaunch", *command], through=login, program=sys.executable)
    run.finish(is_last=False)
    assert IN_A_SCOPE in run.said
    assert sh(f"loginctl show-user {USER} --property=State --value").strip() == "closing"
    run.go().finish()
    assert (run.folder / "stdout").read_text() == "survived 1\n"
    wait_until(lambda: not (CGROUPS / SLICE / f"user@{USER}.service").exists(), "the manager to go")


sh(f"""useradd --uid {USER} --create-home trainer
    echo UserStopDelaySec=0 >> /etc/systemd/logind.conf
    systemctl start user@{USER}.service""")
run_all(
    a_user_gets_a_scope_under_the_same_limits,
    further=(
        root_gets_one_too_and_a_crash_leaves_nothing,
        a_limited_session_is_never_left,
        a_job_under_nohup_outlives_a_real_logout,
    ),
)
