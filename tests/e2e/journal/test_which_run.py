"""Which run a launch continues, and that none trains from step 0 over earlier work."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import harness
from tests.e2e.files_support import LOOP, TRAINER, digests, held_at, launch, lines_in, lost, stop_at
from tests.e2e.nodes import finish, start_nodes
from tests.e2e.support import (
    DIRECT,
    contents,
    made,
    result_in,
    span,
    steps_in,
    undisturbed,
    wait_until_said,
)
from tests.rigs.machines import machine

# With room for one checkpoint, a start from step 0 rotates the earlier work away.
UNNAMED = [TRAINER, "--config", "recipe.yaml", "--save_total_limit", 1]
NAMED = [*UNNAMED, "--output_dir", "out"]
WITH_ID = ["--run-id", "baseline"]


def project(folder):
    (made(folder) / "recipe.yaml").write_text("loss_weight: 1\n")
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("reference"))
    undisturbed(folder, NAMED)
    return folder


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Gives a project whose run got SIGUSR1 in step 6.

    Each command runs once. Its folder is put back at the same path, which the journal names.
    """
    folders = {}

    def restore(job, flags=()):
        if (key := (*flags, *job)) not in folders:
            folder = project(tmp_path_factory.mktemp("stopped") / "project")
            stop_at(6, folder, job, flags, signal.SIGUSR1)
            folders[key] = folder.rename(folder.with_name("snapshot"))
        folder = folders[key].with_name("project")
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run(["cp", "-a", folders[key], folder], check=True)
        return folder

    return restore


def assert_continued(run, folder, reference):
    run.ok()
    assert steps_in(folder) == span(1, 12), run.said
    assert result_in(folder) == result_in(reference)
    assert "continuing the last run" in run.said
    assert "resumes from" in run.said


@pytest.mark.parametrize("job", [NAMED, UNNAMED], ids=["in-the-command", "only-in-the-script"])
def test_resume_finds_the_run_by_its_output_folder_when_a_flag_is_added(stopped, reference, job):
    folder = stopped(job)
    assert_continued(launch(folder, [*job, "--logging_steps", 5], ["--resume"]), folder, reference)


def test_the_id_that_the_report_prints_finds_the_run(stopped, reference):
    folder = stopped(NAMED)
    name = json.loads(harness.safelaunch(["report", "--json"], folder).ok().stdout)["run"]
    assert name in harness.safelaunch(["report"], folder).ok().stdout
    run = launch(folder, [*NAMED, "--logging_steps", 5], ["--run-id", name])
    assert_continued(run, folder, reference)


def test_a_sweep_goes_on_past_a_stopped_member_which_continues_later(stopped, reference):
    folder = stopped(UNNAMED)
    first_member = digests(folder / "sweep")
    steps = (folder / "steps").rename(folder / "first-steps")
    other = launch(folder, UNNAMED, LR="0.002").ok()
    assert steps_in(folder) == span(1, 12)
    assert result_in(folder) != result_in(reference)
    assert "resumes from" not in other.said
    assert lost(first_member, folder / "sweep") == []

    second_member = digests(folder / "sweep/0_002")
    steps.replace(folder / "steps")
    run = launch(folder, UNNAMED)
    assert_continued(run, folder, reference)
    assert ": exact" in run.said
    assert digests(folder / "sweep/0_002") == second_member


def test_after_an_edit_to_the_config_the_resume_names_the_file(stopped):
    folder = stopped(NAMED)
    (folder / "recipe.yaml").write_text("loss_weight: 3\n")
    run = launch(folder, NAMED).ok()
    assert steps_in(folder) == span(1, 12)
    assert ": exact" not in run.said
    assert re.search(r"may not be exact.*recipe\.yaml", run.said), run.said


def assert_loaded_only_from(folder):
    assert all(Path(path).is_relative_to(folder) for path in lines_in(folder / "loaded"))


def test_a_copied_project_resumes_from_its_own_files(tmp_path, stopped, reference):
    original, copy = stopped(NAMED, WITH_ID), tmp_path / "copy"
    subprocess.run(["cp", "-r", original, copy], check=True)
    before = contents(original)
    run = launch(copy, NAMED, WITH_ID)
    after = contents(original)
    assert [path for path in {*before, *after} if before.get(path) != after.get(path)] == []
    assert_continued(run, copy, reference)
    assert_loaded_only_from(copy)


def test_a_moved_project_resumes_and_leaves_its_old_place_alone(tmp_path, stopped, reference):
    old = stopped(NAMED, WITH_ID)
    new = old.rename(tmp_path / "moved")
    assert_continued(launch(new, NAMED, WITH_ID), new, reference)
    assert_loaded_only_from(new)
    assert not old.exists()


def assert_refused_over_checkpoints(folder, job):
    before = digests(folder / "out")
    run = launch(folder, job, ["--resume"])
    assert run.status == 2, run.said
    assert digests(folder / "out") == before
    assert not (folder / "steps").exists() or steps_in(folder) == "1"


def test_resume_with_no_run_does_not_train_over_checkpoints(tmp_path, reference):
    shutil.copytree(reference / "out", project(tmp_path) / "out")
    assert_refused_over_checkpoints(tmp_path, NAMED)


def test_resume_with_no_run_does_not_train_over_a_loops_checkpoints(tmp_path):
    undisturbed(tmp_path, [LOOP, "by_step"])
    (tmp_path / "steps").unlink()
    assert_refused_over_checkpoints(tmp_path, [LOOP, "by_step"])


def test_resume_in_an_empty_folder_just_starts(tmp_path, reference):
    run = launch(project(tmp_path), NAMED, ["--resume"]).ok()
    assert (steps_in(tmp_path), result_in(tmp_path)) == (span(1, 12), result_in(reference))
    assert "resumes from" not in run.said


def test_starting_anew_keeps_an_unfinished_runs_newest_checkpoint(tmp_path):
    killed = launch(project(tmp_path), NAMED, ["--retries", 0], FAULTS="step-11")
    assert killed.status == 137
    newest = digests(tmp_path / "out/checkpoint-8")
    assert "optimizer.pt" in newest

    (tmp_path / "data-version").write_text("1")  # or the new run would write the same bytes
    run = launch(tmp_path, NAMED, ["--fresh"]).ok()
    assert steps_in(tmp_path) == f"{span(1, 10)} {span(1, 12)}"
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-12"]
    kept = re.search(r"is kept in (\S*[^\s.,;:])", run.said)
    assert kept, run.said
    assert digests(tmp_path / kept[1]) == newest


WAITS_ONCE = """
import os, signal
if not os.path.exists("held"):
    open("held", "w").close()
    signal.pause()
"""


def test_a_requeued_job_finds_its_run_among_many(tmp_path):
    (tmp_path / "job.py").write_text(WAITS_ONCE)
    for name in ("scontrol", "squeue"):  # no real controller is asked about this job
        (made(tmp_path / "bin") / name).symlink_to(shutil.which("false"))

    def start(restarts):
        # With a new timestamp in the command, only the Slurm job ties the launches together.
        job = [
            "--requeue=off",
            "--launcher=none",
            sys.executable,
            "job.py",
            f"out-2025030{restarts + 1}-090000",
        ]
        path = os.pathsep.join([str(tmp_path / "bin"), os.environ["PATH"]])
        env = {"SLURM_JOB_ID": 41, "SLURM_RESTART_COUNT": restarts, "PATH": path}
        return harness.start_safelaunch(job, tmp_path, env=env)

    harness.safelaunch(["--launcher", "none", "true"], tmp_path).ok()
    (other,) = tmp_path.glob(".safelaunch/runs/*/")
    preempted = start(0)
    preempted.wait_for(tmp_path / "held")
    preempted.process.terminate()
    assert preempted.finish().status == 143

    for number in range(600):  # newer than the run that is looked for, and later in their series
        shutil.copytree(other, other.with_name(f"{number:012x}-3"), copy_function=shutil.copy)
    assert "continuing the last run" in start(1).finish().ok().said


def test_a_launch_elsewhere_waits_for_the_live_trainer_in_its_folder(tmp_path, reference, cgroups):
    first = held_at(6, project(tmp_path), [*DIRECT, *UNNAMED])
    second = harness.Running([*machine("node-b"), "safelaunch", *DIRECT, *UNNAMED], tmp_path)
    wait_until_said(second, "is still running on")
    first.process.terminate()
    wait_until_said(first, "SIGTERM")
    (tmp_path / "hold-6").unlink()
    assert first.finish().status == 128 + signal.SIGTERM
    assert_continued(second.finish(), tmp_path, reference)
    assert len(list(tmp_path.glob(".safelaunch/runs/*/journal.jsonl"))) == 1


def test_a_launch_elsewhere_does_not_save_over_a_live_loops_checkpoint(tmp_path, cgroups):
    args = ["--grace-period", 1, "--checkpoint-every", "1s", *DIRECT, LOOP, "by_step"]
    env = {"SAFETY": "note=2"}  # a real loop has safety checkpoints before its own first save
    first = held_at(6, project(tmp_path), args, **env)
    before = contents(tmp_path / "out")
    for name in ("waited-note=2-0", "fired-note=2"):
        (tmp_path / name).unlink()
    second = harness.run([*machine("node-b"), "safelaunch", *args], tmp_path, env=env)
    assert (tmp_path / "fired-note=2").exists()
    assert len(list(tmp_path.glob(".safelaunch/runs/*-*"))) == 1
    assert (second.status, "not launching: run" in second.said) == (75, True), second.said
    assert contents(tmp_path / "out") == before != {}
    (tmp_path / "hold-6").unlink()
    first.finish().ok()


def test_resume_on_two_nodes_does_not_start_beside_the_live_run(tmp_path):
    (project(tmp_path) / "hold-6").touch()
    first = start_nodes([tmp_path] * 2, UNNAMED)
    first[0].wait_for(tmp_path / "held")
    journals = set(tmp_path.rglob("journal.jsonl"))
    second = finish(start_nodes([tmp_path] * 2, UNNAMED, ["--resume"]))
    assert [each.status for each in second] == [75, 75], second[0].said
    assert "is still running on" in second[0].said
    assert set(tmp_path.glob(".safelaunch/runs/*/journal.jsonl")) <= journals
    assert steps_in(tmp_path) == span(1, 5)
    for node in first:
        node.process.kill()
        node.finish(expect_clean=False)
