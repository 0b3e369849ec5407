"""Jobs that leak are saved in time, and healthy ones near the limit are left alone."""

import os
import re
import sys

import pytest

from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import DIRECT, endings_in, made, result_in, span, steps_in, strain_job

LEAKY = {"max_steps": 90, "save_strategy": "no", "eval_strategy": "epoch"}


def peak_mib(result):
    return result.peak_bytes // MIB


def assert_nothing_was_lost(folder, run, reference, steps=90):
    assert steps_in(folder) == span(1, steps)
    assert result_in(folder) == result_in(reference)
    assert set(endings_in(folder)[:-1]) == {"rescued"}
    assert run.oom_kills == 0
    assert not list(folder.glob("**/checkpoint-*/optimizer.pt"))


def test_two_ranks_that_leak_far_past_the_limit_lose_no_step(tmp_path, cgroups):
    def job():
        return [*harness.ddp_flags(2), *strain_job(**LEAKY, dataloader_num_workers=1)]

    reference, ours = made(tmp_path / "reference"), made(tmp_path / "ours")
    limit_mib = peak_mib(harness.plain(job(), reference).ok()) + 900
    env = {"STRAIN": "leak=12 pause_ms=30 log"}  # 2,160 MiB in all
    run = harness.safelaunch(["--memory-limit", f"{limit_mib}M", *job()], ours, env=env).ok()
    assert_nothing_was_lost(ours, run, reference)
    assert len(endings_in(ours)) >= 3
    assert "host RAM was about to run out: all ranks saved step" in run.said
    left_out = "`held` changed and was not restored, since its growth used up the memory"
    assert set(re.findall("may not be exact: (.*)", run.said)) == {left_out}
    assert set((ours / "out/log").read_text().split()) == set(span(1, 90).split())
    assert sorted(path.name for path in ours.glob("out*")) == ["out"]


def as_nobody(folder, *command):
    """With no right to any cgroup. Reading stays allowed, wherever the interpreter lies."""
    folder.chmod(0o777)
    drop = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    reading.append("--securebits=+no_setuid_fixup")  # or access(2) would ignore that right
    return [*drop, *reading, "env", f"HOME={folder}", "USER=nobody", *command]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, cgroups):
    """An undisturbed run's folder, and its peak in MiB."""
    folder = tmp_path_factory.mktemp("reference")
    return folder, peak_mib(harness.run([sys.executable, *strain_job(**LEAKY)], folder).ok())


def test_after_a_rescue_that_fails_the_job_goes_on_without_rescues(tmp_path, one_rank):
    reference, mib = one_rank
    job = strain_job(**LEAKY | {"save_strategy": "steps", "save_steps": 17})
    flags = ["--memory-limit", f"{mib + 400}M", *DIRECT]
    env = {"STRAIN": "leak=8 pause_ms=30 no_rescue"}
    run = harness.safelaunch([*flags, *job], tmp_path, env=env).ok()
    assert endings_in(tmp_path).count("hook_failed") == 1
    assert "without rescue checkpoints" in run.said
    assert result_in(tmp_path) == result_in(reference)


def test_an_ordinary_user_under_someone_elses_limit_loses_no_step(open_folder, one_rank):
    reference, mib = one_rank
    saves = {
        "save_strategy": "steps",
        "save_steps": 20,
        "save_only_model": True,
        "save_total_limit": 3,
    }
    command = as_nobody(open_folder, "safelaunch", *DIRECT, *strain_job(**LEAKY | saves))
    env = {"STRAIN": "leak=12 pause_ms=30"}
    run = harness.Running(command, open_folder, env, limit_bytes=(mib + 750) * MIB).finish().ok()
    assert "Permission denied" in run.said
    assert_nothing_was_lost(open_folder, run, reference)
    kept = {path.name for path in (open_folder / "out").glob("checkpoint-*")}
    assert kept == {"checkpoint-60", "checkpoint-80", "checkpoint-90"}


def test_a_limit_that_only_we_enforce_is_forecast_too(open_folder, one_rank):
    reference, mib = one_rank
    flags = ["--memory-limit", f"{mib + 700}M", *DIRECT]
    command = as_nobody(open_folder, "safelaunch", *flags, *strain_job(**LEAKY))
    run = harness.Running(command, open_folder, {"STRAIN": "leak=12 pause_ms=30"}).finish().ok()
    assert "by watching" in run.said
    assert_nothing_was_lost(open_folder, run, reference)


def test_garbage_is_collected_with_no_restart(tmp_path, one_rank):
    reference, mib = one_rank
    command = ["--memory-limit", f"{mib + 500}M", *DIRECT, *strain_job(**LEAKY)]
    harness.safelaunch(command, tmp_path, env={"STRAIN": "garbage=12 pause_ms=30"}).ok()
    assert endings_in(tmp_path) == ["success"]
    assert result_in(tmp_path) == result_in(reference)


def test_a_sawtooth_a_plateau_and_a_full_page_cache_are_left_alone(tmp_path, cgroups):
    command = ["--memory-limit", "1G", *DIRECT, *strain_job(max_steps=45, save_steps=15)]
    run = harness.safelaunch(
        command, tmp_path, env={"STRAIN": "teeth cache=1100 pause_ms=200"}
    ).ok()
    os.unlink(tmp_path / "large-file")
    assert peak_mib(run) >= 0.95 * 1024
    assert endings_in(tmp_path) == ["success"]
    assert run.said.count("\n") <= 2, run.said


def test_thrashing_counts_as_running_out(tmp_path, cgroups):
    command = ["--memory-limit", "600M", *DIRECT, *strain_job()]
    run = harness.safelaunch(command, tmp_path, env={"STRAIN": "thrash=6"}).ok()
    assert "ran out of host RAM while training, after step 5" in run.said
    assert "it was thrashing" in run.said
    assert steps_in(tmp_path) == f"{span(1, 5)} {span(5, 12)}"


def test_a_hand_written_loop_stops_after_its_own_save(tmp_path, cgroups):
    reference, ours = made(tmp_path / "reference"), made(tmp_path / "ours")
    job = [harness.JOBS / "loop_job.py", "--epochs", 8]
    mib = peak_mib(harness.run([sys.executable, *job], reference).ok())
    command = ["--memory-limit", f"{mib + 700}M", "--save-loops=off", *DIRECT, *job]
    run = harness.safelaunch(command, ours, env={"LEAK_MIB": 20}).ok()
    assert_nothing_was_lost(ours, run, reference, steps=48)


STEADY_HOG = """
import time
held = []
while len(held) < {mib}:
    held.append(b"x" * 2**20)
    time.sleep(0.004)
"""


def test_with_no_time_to_save_the_attempt_ends_ahead_of_the_kernel(tmp_path, cgroups):
    command = [*DIRECT, "-c", STEADY_HOG.format(mib=2000)]
    run = harness.safelaunch(["--memory-limit", "900M", *command], tmp_path)
    assert run.status == 137
    signs = [each["sign"] for each in harness.journal_records(tmp_path, "attempt_ended")]
    assert signs == ["no_time_to_save", "cgroup_kill"]  # in case it needed only the last 2%
    assert "safelaunch ended the attempt ahead of the kernel" in run.said


def test_a_job_that_needs_the_last_percent_gets_it(tmp_path, cgroups):
    script = """
import time
from safelaunch.memory.cgroups.reading import own_cgroup
group, held = own_cgroup(), []
while group.used_bytes() < 0.992 * group.limit_bytes():
    held.append(b"x" * 2**21)
time.sleep(1)
"""
    run = harness.safelaunch(["--memory-limit", "1500M", *DIRECT, "-c", script], tmp_path).ok()
    assert "leaving the last 2% below the limit to the job" in run.said


def test_a_training_outlives_a_program_of_its_own_that_runs_away(tmp_path, cgroups):
    script = f"""
import argparse, subprocess, sys, torch
argparse.ArgumentParser().add_argument("--resume_from_checkpoint")
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
print(subprocess.call([sys.executable, "-c", {STEADY_HOG.format(mib=2000)!r}]))
sys.exit()
accelerator.save_state("out")
"""
    (tmp_path / "job.py").write_text(script)
    run = harness.safelaunch(["--memory-limit", "900M", *DIRECT, "job.py"], tmp_path).ok()
    assert (run.stdout, endings_in(tmp_path)) == ("-9\n", ["success"])
