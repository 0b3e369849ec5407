"""SIGKILLs at every stage of a Trainer job, which ends with an undisturbed run's weights."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests import harness
from tests.e2e.support import (
    DIRECT,
    contents,
    made,
    result_in,
    span,
    steps_in,
    trainer_job,
    undisturbed,
    with_faults,
)

# During the load, between two steps of the second epoch, and half-way through a save.
FAULTS = "load@1 step-10@1 save-12"
STEPS = f"{span(1, 10)} {span(9, 12)} {span(9, 12)}"

NO_GRACE = ["--grace-period", "0"]  # a job that is held never reaches a save


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    undisturbed(folder, trainer_job(), ranks=2)
    return folder


def assert_redid_only_unsaved_steps(folder):
    # Rank 0 may be ended before it notes the step that rank 1 was killed at.
    assert steps_in(folder) in (STEPS, STEPS.replace("9 10 9", "9 9", 1))


@pytest.mark.parametrize("start", [None, "last"])
def test_a_script_with_no_resume_code_or_with_get_last_checkpoint(tmp_path, reference, start):
    job = trainer_job("torn-load", start=start, save_total_limit=1)
    run = with_faults(tmp_path, job, FAULTS, ranks=2)
    assert result_in(tmp_path) == result_in(reference)
    assert_redid_only_unsaved_steps(tmp_path)
    assert "rank 1 got a SIGKILL while loading the model" in run.said
    assert "rank 1 got a SIGKILL while training, after step 9" in run.said
    assert "rank 0 got a SIGKILL while saving step 12" in run.said
    assert run.said.count("from out/checkpoint-8: exact") == 2
    assert [path.name for path in (tmp_path / "out.set-aside").iterdir()] == ["checkpoint-12"]
    assert not list(tmp_path.glob(".safelaunch/runs/*/kept"))


def test_a_hard_coded_checkpoint_starts_the_run_and_does_not_hold_it_back(tmp_path, reference):
    shutil.copytree(reference / "out/checkpoint-4", tmp_path / "start/checkpoint-4")
    before = contents(tmp_path / "start")
    with_faults(tmp_path, trainer_job("torn-load", start="start/checkpoint-4"), FAULTS, ranks=2)
    assert result_in(tmp_path) == result_in(reference)
    assert steps_in(tmp_path).startswith(span(5, 9))
    assert steps_in(tmp_path).endswith(f" {span(9, 12)} {span(9, 12)}")
    assert contents(tmp_path / "start") == before


def test_another_experiments_checkpoint_is_neither_resumed_nor_touched(tmp_path, reference):
    foreign = tmp_path / "out/checkpoint-500"
    shutil.copytree(reference / "out/checkpoint-12", foreign)
    before = contents(foreign)
    run = with_faults(tmp_path, trainer_job(), "step-3 step-10", ranks=2)
    assert result_in(tmp_path) == result_in(reference)
    assert steps_in(tmp_path) == f"1 2 {span(1, 9)} {span(9, 12)}"
    assert contents(foreign) == before
    assert "out/checkpoint-500 came from another run" in run.said


def test_a_killed_supervisor_takes_its_ranks_along_and_the_command_carries_on(tmp_path, reference):
    job = trainer_job()
    first = harness.start_safelaunch(
        [*harness.ddp_flags(2), *job], tmp_path, env={"HOLD": "step-10"}
    )
    first.wait_for(tmp_path / "held-0")
    first.wait_for(tmp_path / "held-1")
    first.process.kill()
    assert first.finish().status == -signal.SIGKILL

    second = harness.safelaunch([*harness.ddp_flags(2), *job], tmp_path).ok()
    assert "continuing the last run of this command" in second.said
    assert result_in(tmp_path) == result_in(reference)
    assert steps_in(tmp_path) == span(1, 9) + " " + span(9, 12)


def test_checkpoints_judges_real_saves_by_every_file_that_a_resume_needs(tmp_path, reference):
    needed = ["model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"]
    needed += ["rng_state_0.pth", "rng_state_1.pth"]
    expected = [("checkpoint-0", True)]
    shutil.copytree(reference / "out/checkpoint-4", tmp_path / "out/checkpoint-0")
    for name in needed:
        for damage in (
            lambda path: path.unlink(),
            lambda path: path.write_bytes(path.read_bytes()[:-9]),
        ):
            copy = tmp_path / f"out/checkpoint-{len(expected)}"
            shutil.copytree(reference / "out/checkpoint-4", copy)
            damage(copy / name)
            expected.append((copy.name, False))
    listing = json.loads(harness.safelaunch(["checkpoints", "--json", "out"], tmp_path).ok().stdout)
    found = [(row["path"].removeprefix("out/"), row["good"]) for row in listing["checkpoints"]]
    assert sorted(found) == sorted(expected)


def test_lora_under_torchrun_with_a_damaged_checkpoint(tmp_path):
    job = trainer_job("lora")
    expected = undisturbed(tmp_path / "reference", job, ranks=2)
    folder = made(tmp_path / "ours")
    command = [
        "--launcher",
        "torchrun",
        "--nproc-per-node",
        "2",
        "--master-port",
        harness.free_port(),
        *job,
    ]
    first = harness.start_safelaunch([*NO_GRACE, *command], folder, env={"HOLD": "step-10"})
    first.wait_for(folder / "held-0")
    first.wait_for(folder / "held-1")
    first.process.terminate()
    assert first.finish().status == 143
    (folder / "out/checkpoint-8/rng_state_1.pth").unlink()

    run = harness.safelaunch(command, folder).ok()
    assert "out/checkpoint-8 is damaged (rng_state_1.pth is missing): moved to" in run.said
    assert steps_in(folder) == f"{span(1, 9)} {span(5, 12)}"
    assert result_in(folder) == expected


def test_zero_2_under_the_deepspeed_launcher(tmp_path):
    harness.require(shutil.which("g++"), "g++")
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    job = trainer_job("deepspeed", bf16=True, deepspeed=config, optim="adamw_torch")
    expected = undisturbed(tmp_path / "reference", job, ranks=2)
    folder = made(tmp_path / "ours")
    (folder / "hostfile").write_text("localhost slots=2\n")
    flags = ["--launcher", "deepspeed", "-H", "hostfile", "--no_ssh_check"]
    port = harness.free_port()
    flags += ["--master_addr", "127.0.0.1", "--master_port", port]
    run = harness.safelaunch([*flags, *job], folder, env={"FAULTS": "save-12@1"}).ok()
    for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{port}_*"):
        buffer.unlink()  # DeepSpeed's CPU back end never removes these
    assert "rank 1 got a SIGKILL while saving step 12" in run.said
    assert steps_in(folder) == f"{span(1, 12)} {span(9, 12)}"
    assert result_in(folder) == expected


def test_rotation_that_keeps_a_foreign_checkpoint_and_deletes_each_new_one(tmp_path, old_python):
    """transformers 4 rotates by number, and 5 does when the saves come fast."""
    job = trainer_job(save_total_limit=1)
    for name in ("plain", "ours"):
        (tmp_path / name / "out/checkpoint-500").mkdir(parents=True)
    expected = undisturbed(tmp_path / "plain", job, python=old_python)
    assert [path.name for path in tmp_path.glob("plain/out/checkpoint-*")] == ["checkpoint-500"]
    with_faults(tmp_path / "ours", job, "step-10", python=old_python)
    assert steps_in(tmp_path / "ours") == f"{span(1, 9)} {span(9, 12)}"
    assert result_in(tmp_path / "ours") == expected
    assert not list(tmp_path.glob("ours/.safelaunch/runs/*/kept"))


def test_on_transformers_4(tmp_path, old_python):
    job = trainer_job("stages", "refuses-used-folder", eval_strategy="epoch", save_steps=3)
    expected = undisturbed(tmp_path / "reference", job, ranks=2, python=old_python)
    folder = tmp_path / "ours"
    run = with_faults(folder, job, "save-a3 step-a8 step-b11", ranks=2, python=old_python)
    assert "step 7 came out as before" in run.said
    assert "may not be exact" not in run.said
    assert result_in(folder) == expected


@pytest.mark.parametrize(
    "arguments, reason",
    [
        ({"save_strategy": "no"}, "save_strategy is no"),
        ({"save_only_model": True}, "save_only_model"),
    ],
)
def test_a_job_that_cannot_be_resumed_is_told_so_when_it_starts(tmp_path, arguments, reason):
    job = harness.start_safelaunch(
        [*NO_GRACE, *DIRECT, *trainer_job(**arguments)], tmp_path, env={"HOLD": "step-1"}
    )
    job.wait_for(tmp_path / "held-0")
    assert f"after a sudden kill, a retry would start again: {reason}" in job.stderr()
    job.process.terminate()
    assert job.finish().status == 143
