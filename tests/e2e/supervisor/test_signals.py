"""SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 mean save, then stop."""

import fcntl
import os
import signal
import subprocess
import sys
import termios

import pytest

from tests import harness
from tests.e2e.support import (
    DIRECT,
    made,
    result_in,
    span,
    steps_in,
    strain_job,
    undisturbed,
    wait_until_said,
)

# Each launcher's flags, and the seconds between its SIGTERM and its SIGKILL.
LAUNCHERS = {
    "accelerate": (["--num_processes", 1], 5),
    "torchrun": (["--standalone"], 30),
    "deepspeed": (["--num_gpus", 1, "--no_local_rank", "--master_port", harness.free_port()], 30),
}


def held_job(folder, command, strain, ranks=1, **options):
    job = harness.start_safelaunch(command, made(folder), env={"STRAIN": strain}, **options)
    for rank in range(ranks):
        job.wait_for(folder / f"held-{rank}")
    return job


def signal_every_process(job, number):
    """As Slurm does. The supervisor's turn comes last."""
    for process in sorted(job.processes(), key=lambda each: each.pid == job.process.pid):
        process.send_signal(number)


def test_sigterm_to_every_process_between_saves_costs_no_step(tmp_path):
    script = strain_job(
        save_strategy="no", eval_strategy="steps", eval_steps=5, dataloader_num_workers=2
    )
    reference = undisturbed(tmp_path / "reference", script, ranks=2)
    folder = tmp_path / "ours"
    ignore_hang_ups = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    job = held_job(folder, [*harness.ddp_flags(2), *script], "hold=5", ranks=2, **ignore_hang_ups)
    signal_every_process(job, signal.SIGHUP)  # torchrun handles this one even under nohup
    signal_every_process(job, signal.SIGTERM)
    wait_until_said(job, "SIGTERM: saving and stopping at the next step")
    (folder / "go").touch()
    stopped = job.finish()
    assert stopped.status == 143
    assert "stopped by SIGTERM, after all ranks saved step 5" in stopped.said
    assert "Traceback" not in stopped.stderr
    assert not (folder / "out/model.safetensors").exists()

    again = harness.safelaunch([*harness.ddp_flags(2), *script], folder).ok()
    assert "resumes from the rescue checkpoint of step 5" in again.said
    assert steps_in(folder) == span(1, 12)
    assert result_in(folder) == reference


def test_a_closed_terminal_costs_no_step(tmp_path):
    """The script prints its loss before the save, which would fail."""
    terminal, its_end = os.openpty()
    options = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    options["preexec_fn"] = lambda: (os.setsid(), fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    command = ["--debug-log=log", "--launcher=torchrun", "--standalone", *strain_job()]
    job = held_job(tmp_path, command, "hold=5", **options)
    os.close(its_end)
    (rank,) = (each for each in job.processes() if "LOCAL_RANK" in each.environ())
    os.close(terminal)
    harness.wait_until(lambda: "SIGHUP: saving" in (tmp_path / "log").read_text(), "SIGHUP", 60)
    harness.wait_until(lambda: os.readlink(f"/proc/{rank.pid}/fd/2") == os.devnull, "the rank", 60)
    (tmp_path / "go").touch()
    assert job.finish().status == 129
    again = harness.safelaunch(command, tmp_path).ok()
    assert "resumes from the rescue checkpoint of step 5" in again.said
    assert steps_in(tmp_path) == span(1, 12)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_save_under_way_outlasts_the_launchers_patience_and_the_grace_period(tmp_path, launcher):
    flags, patience_s = LAUNCHERS[launcher]
    command = ["--grace-period", 1, "--launcher", launcher, *flags, *strain_job()]
    job = held_job(tmp_path, command, "hold_save")
    signal_every_process(job, signal.SIGTERM)
    wait_until_said(job, "letting the save under way finish")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(patience_s + 2)
    (tmp_path / "go").touch()
    stopped = job.finish()
    assert stopped.status == 143
    assert "the same command continues from out/checkpoint-4" in stopped.said
    assert steps_in(tmp_path) == span(1, 4)


def test_a_shell_around_the_ranks_may_die_and_a_rescue_is_superseded(tmp_path):
    command = ["--launcher", "none", "sh", "-c", '"$@"; touch went-on', "sh", sys.executable]
    command += strain_job(save_total_limit=1)
    job = held_job(tmp_path, command, "hold=6")
    signal_every_process(job, signal.SIGTERM)
    wait_until_said(job, "SIGTERM: saving")
    (tmp_path / "go").touch()
    assert "after all ranks saved step 6" in job.finish().said
    assert not (tmp_path / "went-on").exists()
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["checkpoint-4", "safelaunch-6"]
    assert len(list(tmp_path.glob("**/rescue-*"))) == 1

    for name in ("go", "held-0"):
        (tmp_path / name).unlink()
    job = held_job(tmp_path, ["--grace-period", 0.5, *command], "hold=10")
    assert not list(tmp_path.glob("**/rescue-*"))
    job.process.terminate()
    stuck = job.finish()
    assert stuck.status == 143
    assert "the 0.5 s of --grace-period have passed" in stuck.said
    assert steps_in(tmp_path) == span(1, 9)


def test_transformers_4_is_rescued_at_an_epochs_last_step(tmp_path, old_python):
    script = strain_job(save_strategy="no", evaluation_strategy="epoch")
    reference = undisturbed(tmp_path / "reference", script, python=old_python)
    folder = tmp_path / "ours"
    job = held_job(folder, [*DIRECT, *script], "hold=6", python=old_python)
    job.process.terminate()
    wait_until_said(job, "SIGTERM: saving")
    (folder / "go").touch()
    assert "saved step 6" in job.finish().said
    harness.safelaunch([*DIRECT, *script], folder, python=old_python).ok()
    assert (steps_in(folder), result_in(folder)) == (span(1, 12), reference)


def test_a_scripts_own_handlers_still_run(tmp_path):
    job = held_job(tmp_path, [*DIRECT, *strain_job()], "hold=6 own_handlers")
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for(tmp_path / "usr1")
    signal_every_process(job, signal.SIGTERM)
    wait_until_said(job, "SIGTERM: saving")
    (tmp_path / "go").touch()
    stopped = job.finish()
    assert (stopped.status, "saved step 6" in stopped.said) == (143, True)
    assert (tmp_path / "tidied-0").exists()


def test_ctrl_c_cuts_a_stop_short(tmp_path):
    job = held_job(tmp_path, [*DIRECT, *strain_job()], "hold=2")
    job.process.terminate()
    wait_until_said(job, "Ctrl-C stops at once")
    job.process.send_signal(signal.SIGINT)
    assert job.finish().status == 143


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_obey_only_their_rank_and_other_children_are_as_ever(tmp_path, method):
    (tmp_path / "job.py").write_text("""
import multiprocessing, os, signal, subprocess, sys, time, psutil

class Seconds(os.PathLike):
    def __fspath__(self):  # so that the signals come while the program is being started
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGUSR1)
        return "1000"

class Decoded(list):
    def __getitem__(self, index):
        decoder = subprocess.Popen(["sleep", Seconds()])
        decoder.terminate()
        return decoder.wait()

if __name__ == "__main__":
    import torch
    weight = torch.ones(1, requires_grad=True)
    torch.optim.SGD([weight]).step()
    multiprocessing.set_start_method(sys.argv[1])
    with multiprocessing.Pool(1) as pool:
        pool.apply(abs, [1])
        pool.apply_async(time.sleep, [1000])
    loader = torch.utils.data.DataLoader(Decoded([0]), num_workers=1, persistent_workers=True)
    print(next(iter(loader)).item())
    (worker,) = multiprocessing.active_children()
    for pid in {worker.pid, psutil.Process(worker.pid).ppid()} - {os.getpid()}:
        subprocess.run(["sh", "-c", f"kill -TERM {pid}; kill -USR1 {pid}"], check=True)
    print(next(iter(loader)).item())
    worker.terminate()
    worker.join()
""")
    assert harness.safelaunch([*DIRECT, "job.py", method], tmp_path).ok().stdout == "-15\n-15\n"


LOOP = """
import argparse, faulthandler, os, signal, sys, time, torch
argparse.ArgumentParser().add_argument("--resume_from_checkpoint")
faulthandler.register(signal.SIGUSR1)
if "own" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saving by myself")))
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for step in range(10**6):
    optimizer.step()
    time.sleep(0.1)
    if step == 10:
        with open("pid", "w") as file:
            file.write(str(os.getpid()))
        open("training", "w")
accelerator.save_state("out")
"""


def looping_job(folder, *command):
    (folder / "loop.py").write_text(LOOP)
    job = harness.start_safelaunch(["--launcher", "none", *command], folder)
    job.wait_for(folder / "training")
    return job, int((folder / "pid").read_text())


def test_a_loops_own_handlers_run_at_once(tmp_path):
    job, pid = looping_job(tmp_path, "python", "loop.py", "own")
    os.kill(pid, signal.SIGUSR1)
    wait_until_said(job, "most recent call first")
    job.process.terminate()
    stopped = job.finish()
    assert (stopped.status, stopped.stdout) == (143, "saving by myself\n")


def test_a_signal_to_one_training_of_a_shell_script_ends_only_that(tmp_path):
    job, pid = looping_job(tmp_path, "sh", "-c", 'python loop.py; echo "went on after $?"')
    os.kill(pid, signal.SIGTERM)
    assert job.finish().ok().stdout == "went on after 143\n"
