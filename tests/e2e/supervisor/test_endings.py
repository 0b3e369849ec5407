"""Every way for a launch to end, with a job that needs no torch. `finish` checks for leftovers."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from safelaunch.settings import FIELDS
from tests import harness
from tests.e2e.support import DIRECT, endings_in

# It leaves a daemon behind that the agent is not in, and that no signal to its group reaches.
WAITER = """
import os, signal, subprocess
if not os.path.exists("waiting"):
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    open("waiting", "w")
    signal.pause()
"""
WAIT = [*DIRECT, "-c", WAITER]


def waiting_job(folder, *flags, **options):
    job = harness.start_safelaunch([*flags, *WAIT], folder, **options)
    job.wait_for(folder / "waiting")
    return job


def runs_in(folder):
    return len(harness.journal_records(folder, "run_opened"))


@pytest.mark.parametrize(
    "stop, status, runs",
    [
        (signal.SIGTERM, 143, 1),
        (signal.SIGHUP, 129, 1),
        (signal.SIGKILL, -9, 1),
        (signal.SIGINT, 130, 2),
    ],
)
def test_the_same_command_continues_a_run_unless_the_user_stopped_it(tmp_path, stop, status, runs):
    job = waiting_job(tmp_path)
    job.process.send_signal(stop)
    assert job.finish().status == status
    harness.safelaunch(WAIT, tmp_path).ok()
    assert runs_in(tmp_path) == runs


def test_the_next_launch_sweeps_up_when_the_janitor_was_killed_too(tmp_path):
    job = waiting_job(tmp_path)
    supervisor = psutil.Process(job.process.pid)
    janitor, script = sorted(
        supervisor.children(), key=lambda child: "janitor" not in child.cmdline()
    )
    janitor.kill()
    supervisor.kill()
    job.process.wait()
    harness.wait_until(lambda: script not in job.processes(), "the lifeline")
    assert job.leftovers()
    again = [sys.executable, "-m", "safelaunch", *WAIT]
    subprocess.run(again, cwd=tmp_path, env=job.environ, preexec_fn=job.enter_cgroup, check=True)
    job.finish()


def test_what_a_successful_job_leaves_running_is_named_and_ended(tmp_path):
    run = harness.safelaunch(["--launcher", "none", "sh", "-c", "setsid sleep 1000 &"], tmp_path)
    assert "ending what the job left running: sleep" in run.ok().said


def test_a_script_that_takes_ctrl_c_as_its_cue_to_finish_succeeds(tmp_path):
    script = (
        "import signal; signal.signal(2, lambda *_: exit(0)); open('waiting', 'w'); signal.pause()"
    )
    job = harness.start_safelaunch([*DIRECT, "-c", script], tmp_path)
    job.wait_for(tmp_path / "waiting")
    job.process.send_signal(signal.SIGINT)
    job.finish().ok()


def test_under_nohup_a_hang_up_is_ignored(tmp_path):
    job = waiting_job(tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    job.process.send_signal(signal.SIGHUP)
    job.process.terminate()
    assert job.finish().status == 143


@pytest.mark.parametrize(
    "script, status, said",
    [
        ("exit(7)", 7, "rank 0 failed"),
        ("import os; os._exit(3)", 3, "rank 0 failed"),
        ("import ctypes; ctypes.string_at(0)", 139, "rank 0 died of SIGSEGV"),
    ],
)
def test_a_failure_of_the_scripts_own_keeps_its_status(tmp_path, script, status, said):
    run = harness.safelaunch([*DIRECT, "-c", script], tmp_path)
    assert run.status == status
    assert said in run.said
    assert "attempt 2" not in run.said


KILLED_WHILE_EXITING = """
import os
class Last:
    def __del__(self, kill=os.kill, pid=os.getpid()):
        kill(pid, 9)
if not os.path.exists("killed"):
    open("killed", "w")
    last = Last()
"""


def test_a_kill_after_the_scripts_last_line_is_no_error_of_the_scripts(tmp_path):
    run = harness.safelaunch([*DIRECT, "-c", KILLED_WHILE_EXITING], tmp_path).ok()
    assert "rank 0 got a SIGKILL" in run.said
    assert endings_in(tmp_path) == ["killed", "success"]


def test_with_no_rank_reporting_a_kill_is_retried_only_when_asked(tmp_path):
    command = ["--launcher", "none", "sh", "-c", "echo ran; kill -9 $$"]
    unasked = harness.safelaunch(command, tmp_path)
    assert (unasked.status, unasked.stdout) == (137, "ran\n")
    assert "not retrying: no rank reported in" in unasked.said
    assert harness.safelaunch(["--retries", "2", *command], tmp_path).stdout == "ran\n" * 3


def test_the_retry_budget_refills_with_progress(tmp_path):
    script = """
import os, pickle
attempt = int(os.environ["SAFELAUNCH_ATTEMPT"])
os.makedirs("out", exist_ok=True)
if attempt <= 3:
    with open(f"out/step-{attempt}.pkl", "wb") as file:
        pickle.dump(attempt, file)
os.environ.get("SAFELAUNCH_CHECKPOINT")
os.kill(os.getpid(), 9)
"""
    (tmp_path / "train.py").write_text(script)
    flags = ["--retries=1", "--checkpoint-dir=out"]
    run = harness.safelaunch([*flags, *DIRECT, "train.py"], tmp_path)
    assert (run.status, endings_in(tmp_path)) == (137, ["killed"] * 4)
    assert "the 1 allowed in a row without a newer checkpoint are used up" in run.said


def test_the_job_runs_in_a_cgroup_beneath_ours_and_ranks_above_us_for_the_oom_killer(
    tmp_path, cgroups
):
    script = """
from safelaunch.memory.cgroups.reading import own_cgroup
import os
group = own_cgroup()
scores = [int(open(f"/proc/{pid}/oom_score_adj").read()) for pid in (os.getpid(), os.getppid())]
swappiness = (group.path / "memory.swappiness").read_text().strip()
print(group.path.parent.name[:5], group.limit_bytes(), swappiness, scores[0] > scores[1])
"""
    run = harness.safelaunch(["--memory-limit", "2G", *DIRECT, "-c", script], tmp_path).ok()
    assert run.stdout.split() == ["test-", str(2 << 30), "10", "True"]


def test_two_launches_at_once_are_two_runs_that_their_variables_tell_apart(tmp_path):
    script = "import os, signal, sys; rate = os.environ['RATE']\n"
    script += "print(os.environ['PYTHONHASHSEED'], flush=True)\n"
    script += "os.path.exists(rate) or (open(rate, 'w'), signal.pause())"
    (tmp_path / "sweep.py").write_text(script)
    command = [*DIRECT, "sweep.py"]
    jobs = {rate: harness.start_safelaunch(command, tmp_path, env={"RATE": rate}) for rate in "12"}
    for rate, job in jobs.items():
        job.wait_for(tmp_path / rate)
    for job in jobs.values():
        job.process.terminate()
    seeds = {rate: job.finish().stdout for rate, job in jobs.items()}
    assert seeds["1"] != seeds["2"]
    for rate in "12":
        assert harness.safelaunch(command, tmp_path, env={"RATE": rate}).ok().stdout == seeds[rate]
    assert runs_in(tmp_path) == 2


def test_array_tasks_stay_apart_and_a_requeue_is_the_same_run(tmp_path):
    env = {"SLURM_JOB_ID": 71, "SLURM_ARRAY_TASK_ID": 1}
    job = harness.start_safelaunch(["--fresh", *WAIT, "out-20260101-1200"], tmp_path, env=env)
    job.wait_for(tmp_path / "waiting")
    job.process.terminate()
    job.finish()
    other_task = harness.safelaunch(
        WAIT, tmp_path, env={"SLURM_JOB_ID": 72, "SLURM_ARRAY_TASK_ID": 2}
    )
    assert "continuing" not in other_task.ok().said
    env = {"SLURM_JOB_ID": 71, "SLURM_ARRAY_TASK_ID": 1, "SLURM_RESTART_COUNT": 1}
    requeued = harness.safelaunch(["--fresh", *WAIT, "out-20260102-0930"], tmp_path, env=env).ok()
    assert "continuing" in requeued.said


def test_the_users_command_hears_of_each_restart_and_ending_and_cannot_spoil_the_run(tmp_path):
    script = "import os; os.environ['SAFELAUNCH_ATTEMPT'] == '1' and os.kill(os.getpid(), 9)"
    flags = ["--on-event", "tee -a events; exit 3"]
    run = harness.safelaunch([*flags, *DIRECT, "-c", script], tmp_path).ok()
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert [(each["event"], each["cause"], each["attempt"]) for each in events] == [
        ("restart", "killed", 2),
        ("end", "success", 2),
    ]
    assert (run.stdout, "the --on-event command exited 3" in run.said) == ("", True)


def test_a_torn_journal_is_passed_over(tmp_path):
    job = waiting_job(tmp_path)
    job.process.kill()
    job.finish()
    (journal,) = tmp_path.glob(".safelaunch/runs/*/journal.jsonl")
    os.truncate(journal, journal.stat().st_size - 5)
    assert "passing over a torn record" in harness.safelaunch(WAIT, tmp_path).ok().said


def test_an_unwritable_state_folder_has_a_fallback(tmp_path):
    (tmp_path / "file").touch()
    env = {"XDG_STATE_HOME": tmp_path / "state"}
    run = harness.safelaunch(
        ["--state-dir", "file/state", *DIRECT, "-c", ""], tmp_path, env=env
    ).ok()
    assert f"(Not a directory): the journal goes to {tmp_path}/state/" in run.said


@pytest.mark.parametrize(
    "args, settings, message",
    [
        (["missing.py"], None, "the script missing.py does not exist"),
        (["--launcher", "none", "no-such-program"], None, "was not found on PATH"),
        ([], None, "no script was given"),
        (["--memory-limit", "lots", "x.py"], None, "--memory-limit: 'lots' is not a size"),
        (["--memory-limit", "64", "x.py"], None, "write it like 64G"),
        (["--retries"], None, "--retries needs a value"),
        (["--resume", "--fresh", "x.py"], None, "contradict"),
        (["--launcher", "mpirun", "x.py"], None, "is not one of"),
        (["--settings", "gone.yaml", "x.py"], None, "gone.yaml"),
        (["x.py"], "retries: [", "safelaunch.yaml"),
        (["x.py"], "memory_limt: 4G", "did you mean memory_limit?"),
        (["checkpoints", "gone"], None, "cannot read gone"),
        (["checkpoints"], None, "DIR"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, args, settings, message):
    (tmp_path / "x.py").touch()
    if settings:
        (tmp_path / "safelaunch.yaml").write_text(settings)
    run = harness.safelaunch(args, tmp_path)
    assert (run.status, run.stderr.count("\n")) == (2, 1), run.stderr
    assert message in run.stderr


def test_the_help_fits_two_screens_and_keeps_its_columns_apart(tmp_path):
    lines = harness.safelaunch(["--help"], tmp_path).ok().stdout.splitlines()
    assert len(lines) <= 48
    assert max(map(len, lines)) <= 100
    flags = [line for line in lines if line.startswith("  --")]
    assert len(flags) == len(FIELDS)
    assert all(re.fullmatch(r"  --\S+( \S+)?  +\S.*", line) for line in flags)


def as_torchrun(folder, code):
    """A launcher that needs no torch. Returns it, and the variables under which it is found."""
    launcher = folder / "torchrun"
    parser = "parser = argparse.ArgumentParser(); parser.add_argument('script')"
    launcher.write_text(f"#!{sys.executable}\nimport argparse, gc\n{parser}\n{code}")
    launcher.chmod(0o755)
    return launcher, {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_CACHE_HOME": folder}


def test_only_a_launchers_imports_go_without_the_collector(tmp_path):
    code = "print(gc.get_threshold()[0]); parser.parse_args()\n"
    code += "print(gc.get_threshold()[0], gc.isenabled(), gc.get_freeze_count() > 1000)"
    launcher, env = as_torchrun(tmp_path, code)
    usual = harness.run([launcher, launcher], tmp_path).ok().stdout.split()[0]
    as_launcher = harness.safelaunch(["--launcher=torchrun", launcher], tmp_path, env=env).ok()
    assert as_launcher.stdout.split() == ["10000000", usual, "True", "True"]
    as_job = harness.safelaunch(["--launcher=none", launcher, launcher], tmp_path).ok()
    assert as_job.stdout.split() == [usual, usual, "True", "False"]


def test_a_script_that_comes_through_a_pipe_is_left_for_the_job(tmp_path):
    _, env = as_torchrun(tmp_path, "exec(open(parser.parse_args().script).read())")
    command = ["--launcher=torchrun", "/dev/stdin"]
    job = harness.start_safelaunch(command, tmp_path, env=env, stdin=subprocess.PIPE)
    with job.process.stdin as pipe:
        pipe.write(b"print('trained')")
    assert job.finish().ok().stdout == "trained\n"
