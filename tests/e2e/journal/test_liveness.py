"""A launch continues a dead run and never a live one, whatever locks do on the file system.

Every launch here has a TMPDIR and a cgroup that only this test uses.
"""

import fcntl
import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest

from safelaunch.host.processes import is_running
from tests import harness
from tests.e2e.support import DIRECT, made, wait_until_said
from tests.rigs.machines import machine

pytestmark = pytest.mark.usefixtures("cgroups")

JOB = ["--checkpoint-dir", "out", *DIRECT, harness.JOBS / "waiting_job.py"]
NFS = {"TEST_FILE_SYSTEM": "nfs"}
NODE_LOCAL_LOCKS = NFS | {"TEST_LOCKS": "granted-to-all"}
QUICK = {"TEST_BEAT_EVERY_S": 0.1}  # for a launch that is to be taken for dead
WAITING = "waiting up to"


def start(folder, on=(), flags=(), args=(), **env):
    argv = [*on, sys.executable, harness.JOBS / "on_shared_disk.py", *flags, *JOB, *args]
    return harness.Running(argv, made(folder), env=env)


def running(folder, *args, **options):
    job = start(folder, *args, **options)
    job.wait_for(folder / "waiting")
    return job


def kill(job):
    job.process.kill()
    assert job.finish(expect_clean=False).status == -signal.SIGKILL


def finish(job, folder):
    (folder / "go").touch()
    return job.finish().ok()


def starts_in(folder):
    return (folder / "starts").read_text().split()


def journals_in(folder):
    return sorted(folder.glob(".safelaunch/runs/*/journal.jsonl"))


@pytest.fixture
def slurm(tmp_path):
    """The variables of a job's nth restart. No real controller is asked about it."""
    for name in ("scontrol", "squeue"):
        (made(tmp_path / "bin") / name).symlink_to(shutil.which("false"))
    path = f"{tmp_path / 'bin'}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return lambda restarts: {"SLURM_JOB_ID": 41, "SLURM_RESTART_COUNT": restarts, "PATH": path}


def test_a_requeued_job_continues_though_its_dead_node_still_holds_the_locks(tmp_path, slurm):
    kill(running(tmp_path, machine("node-a"), **NFS, **QUICK, **slurm(0)))
    with ExitStack() as stack:
        (journal,) = journals_in(tmp_path)
        for path in (journal, tmp_path / ".safelaunch/runs/.gitignore"):
            fcntl.flock(stack.enter_context(open(path)), fcntl.LOCK_EX)
        late = stack.enter_context(open(journal, "a"))
        run = start(tmp_path, machine("node-b"), **NFS, **slurm(1)).finish().ok()
        late.write("what the lost node had buffered")
    assert "on node-a: waiting up to" in run.said
    assert starts_in(tmp_path) == ["anew", "resumed"]
    assert len(harness.journal_records(tmp_path, "launched")) == 2
    assert "buffered" not in journal.read_text()


@pytest.mark.parametrize("skew_s", [0, -7200, 7200])
def test_a_live_run_on_another_machine_is_left_alone_whatever_its_clock(tmp_path, skew_s):
    env = NODE_LOCAL_LOCKS | {"TEST_BEAT_EVERY_S": 2}
    first = running(tmp_path, machine("node-a"), **env, TEST_CLOCK_SKEW_S=skew_s)
    start(tmp_path, machine("node-b"), **env).finish().ok()
    finish(first, tmp_path)
    assert [path.read_text().count('"launched"') for path in journals_in(tmp_path)] == [1, 1]


def test_a_requeued_job_does_not_start_beside_its_live_self(tmp_path, slurm):
    env = NODE_LOCAL_LOCKS | {"TEST_BEAT_EVERY_S": 1}
    first = running(tmp_path, machine("node-a"), **env, **slurm(0))
    refused = start(tmp_path, machine("node-b"), ["--grace-period", 1], **env, **slurm(1)).finish()
    assert refused.status == 75
    assert "is still running on node-a: waiting up to 1 s for it to end" in refused.said
    finish(first, tmp_path)
    assert (starts_in(tmp_path), len(journals_in(tmp_path))) == (["anew"], 1)


def test_a_new_pod_waits_for_the_old_one_to_save_and_then_continues(tmp_path):
    options = {"args": ["--slow-to-stop"], "TEST_BEAT_EVERY_S": 1, **NFS}
    old = running(tmp_path, machine("pod-a"), **options)
    old.process.terminate()
    old.wait_for(tmp_path / "saving")
    new = start(tmp_path, machine("pod-b"), **options)
    wait_until_said(new, "is still stopping on pod-a")
    (tmp_path / "saved").touch()
    assert old.finish().status == 128 + signal.SIGTERM
    new.finish().ok()
    assert starts_in(tmp_path) == ["anew", "resumed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_wait_for_a_heartbeat_can_be_interrupted(tmp_path, number):
    kill(running(tmp_path, machine("node-a"), **NFS, TEST_BEAT_EVERY_S=600))
    before = journals_in(tmp_path)[0].read_bytes()
    second = start(tmp_path, machine("node-b"), **NFS)
    wait_until_said(second, WAITING)
    second.process.send_signal(number)
    assert second.finish().status == 128 + number
    assert [path.read_bytes() for path in journals_in(tmp_path)] == [before]


@pytest.mark.parametrize("locks", ["refused", "granted-to-all", "mandatory"])
def test_on_one_machine_life_and_death_are_known_at_once(tmp_path, locks):
    env = {"TEST_FILE_SYSTEM": "cifs", "TEST_LOCKS": locks}
    first = running(tmp_path, **env)
    first.process.send_signal(signal.SIGSTOP)
    assert WAITING not in start(tmp_path, **env).finish().ok().said
    assert len(journals_in(tmp_path)) == 2
    kill(first)
    name = journals_in(tmp_path)[0].parent.name
    assert WAITING not in start(tmp_path, flags=["--run-id", name], **env).finish().ok().said
    assert starts_in(tmp_path) == ["anew", "anew", "resumed"]


@pytest.mark.parametrize("disk", ["local", "without-locks"])
def test_a_restarted_container_with_the_same_host_name_and_pid_continues(tmp_path, disk):
    container = machine("pod", is_same_kernel=True, has_own_pids=True)
    env = {} if disk == "local" else NFS | QUICK | {"TEST_LOCKS": "refused"}
    kill(running(tmp_path, container, **env))
    run = start(tmp_path, container, **env).finish().ok()
    launches = harness.journal_records(tmp_path, "launched")
    assert [(each["host"], each["pid"]) for each in launches] == [("pod", 1)] * 2
    assert starts_in(tmp_path) == ["anew", "resumed"]
    assert disk != "local" or WAITING not in run.said


def test_a_suspended_launch_that_wakes_after_a_takeover_ends_and_writes_nothing(tmp_path):
    first = running(tmp_path, machine("node-a"), **NFS, **QUICK)
    first.process.send_signal(signal.SIGSTOP)
    start(tmp_path, machine("node-b"), **NFS).finish().ok()
    assert starts_in(tmp_path) == ["anew", "resumed"]

    def files():
        return {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}

    before, job_pid = files(), int((tmp_path / "pid").read_text())
    assert is_running(job_pid)
    first.process.send_signal(signal.SIGCONT)
    harness.wait_until(lambda: not first.leftovers(), "the job's end and the janitor")
    woken = first.finish()
    assert woken.status == 75
    assert "a launch on node-b has taken over run" in woken.said
    assert files() == before


def test_a_supervisor_that_is_busy_goes_on_beating(tmp_path):
    # It waits for this command, as it would for a long verification.
    flags = ["--on-event", "touch busy; until test -e done; do sleep 0.02; done"]
    first = running(tmp_path, flags=flags, **QUICK)
    (tmp_path / "go").touch()
    first.wait_for(tmp_path / "busy")
    (heartbeat,) = tmp_path.glob(".safelaunch/runs/*/heartbeat-1.json")
    seen = set()
    harness.wait_until(lambda: seen.add(heartbeat.read_bytes()) or len(seen) > 3, "beats", 25)
    (tmp_path / "done").touch()
    first.finish().ok()
    assert json.loads(heartbeat.read_text())["has_ended"]


def test_of_launches_that_start_together_only_one_continues_a_run(tmp_path):
    kill(running(tmp_path, **NODE_LOCAL_LOCKS))
    flags = ["--on-event", "touch ended-$$; until test -e done; do sleep 0.02; done"]
    jobs = [start(tmp_path, flags=flags, **NODE_LOCAL_LOCKS) for _ in range(4)]
    harness.wait_until(lambda: len(list(tmp_path.glob("ended-*"))) == 4, "all to have a run")
    (tmp_path / "done").touch()
    for job in jobs:
        job.finish().ok()
    assert [x.read_text().count('"launched"') for x in journals_in(tmp_path)] == [2, 1, 1, 1]


@pytest.mark.parametrize("second_on", [[], machine("node-b")], ids=["here", "elsewhere"])
def test_where_locks_do_nothing_a_sweep_leaves_a_live_job_alone(tmp_path, second_on):
    first = running(tmp_path / "first", **NODE_LOCAL_LOCKS)
    (folder,) = first.temp.glob("safelaunch-????????????????")
    argv = [*second_on, sys.executable, harness.JOBS / "on_shared_disk.py", *DIRECT, "-c", ""]
    env = NODE_LOCAL_LOCKS | {"TMPDIR": first.temp}
    # In the first's cgroup too, so that its sweep comes upon that job's group.
    harness.run(argv, tmp_path, env=env, preexec_fn=first.enter_cgroup).ok()
    assert folder.exists()
    finish(first, tmp_path / "first")
    assert starts_in(tmp_path / "first") == ["anew"]


def test_a_sweep_clears_this_machines_dead_launch_and_not_anothers(tmp_path, open_folder):
    env = NFS | {"TMPDIR": open_folder}
    for name, on in {"here": [], "elsewhere": machine("node-b")}.items():
        job = running(tmp_path / name, on, **env, TEST_LOCKS="refused")
        if not on:
            (ours,) = open_folder.glob("safelaunch-????????????????")
        children = psutil.Process(job.process.pid).children()
        next(each for each in children if "janitor" in each.cmdline()).kill()
        kill(job)
    (theirs,) = set(open_folder.glob("safelaunch-????????????????")) - {ours}
    assert ours.exists()
    argv = [sys.executable, harness.JOBS / "on_shared_disk.py", *DIRECT, "-c", ""]
    harness.run(argv, tmp_path, env=env).ok()
    assert list(open_folder.glob("safelaunch-????????????????")) == [theirs]


def test_a_launch_ends_though_its_janitor_has_been_stopped(tmp_path):
    job = running(tmp_path)
    children = psutil.Process(job.process.pid).children()
    next(each for each in children if "janitor" in each.cmdline()).suspend()
    finish(job, tmp_path)


@pytest.mark.parametrize("can_be_made", [True, False])
def test_a_retry_whose_runtime_folder_has_vanished(tmp_path, open_folder, can_be_made):
    temp = made(open_folder / "t")
    job = running(tmp_path, TMPDIR=temp)
    shutil.rmtree(temp)
    if not can_be_made:
        temp.touch()
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    run = job.finish()
    assert "Traceback" not in run.stderr
    if can_be_made:
        assert "it is made again" in run.ok().said
        assert starts_in(tmp_path) == ["anew", "resumed"]
    else:
        assert (run.status, "set TMPDIR to" in run.said) == (2, True)
