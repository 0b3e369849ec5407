"""Cases in which handing train() the newest checkpoint trains differently without a word.

Each shows that, and then that our resume is the undisturbed run, or says that it may not be.
"""

import json
import shutil

import pytest

from tests import harness
from tests.e2e.support import (
    DIRECT,
    made,
    result_in,
    span,
    steps_in,
    trainer_job,
    undisturbed,
    with_faults,
)

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}


def trained(result):
    return [digest for digest, *_ in result["weights"]], result["step"]


def compare(tmp_path, job, checkpoint, faults, ranks=1):
    """The undisturbed result, ours, and what we said, once the plain resume has differed."""
    expected = undisturbed(tmp_path / "reference", job, ranks)
    shutil.copytree(tmp_path / "reference/out", tmp_path / "plain/out")
    plain = undisturbed(tmp_path / "plain", job, ranks, env={"PLAIN_RESUME": f"out/{checkpoint}"})
    assert trained(plain) != trained(expected)
    run = with_faults(tmp_path / "ours", job, faults, ranks)
    return expected, result_in(tmp_path / "ours"), run.said


def outputs_in(folder):
    return [json.loads(line) for line in (folder / "outputs-0").read_text().splitlines()]


def test_a_kill_in_the_final_save_trains_no_further_step(tmp_path):
    job = trainer_job(max_steps=10, lr_scheduler_type="constant", eval_strategy="epoch")
    expected, ours, said = compare(tmp_path, job, "checkpoint-10", "final")
    assert ours == expected
    assert steps_in(tmp_path / "ours") == span(1, 10)
    before, after = outputs_in(tmp_path / "ours")
    assert after == before
    assert "training had ended at step 10 and is restored from out/checkpoint-10: exact" in said


def test_when_memory_is_tight_the_end_state_is_saved_though_the_script_saves_none(tmp_path):
    job = trainer_job(save_strategy="no")
    expected = undisturbed(tmp_path / "reference", job)
    with_faults(tmp_path / "ours", job, "final", flags=["--memory-limit", "600M", "--force"])
    assert result_in(tmp_path / "ours") == expected
    assert steps_in(tmp_path / "ours") == span(1, 12)
    assert not list(tmp_path.glob("ours/**/checkpoint-*"))


def test_a_kill_between_the_last_save_and_the_end_of_train(tmp_path):
    job = trainer_job(max_steps=10, lr_scheduler_type="constant", eval_strategy="epoch")
    expected = undisturbed(tmp_path / "reference", job)
    with_faults(tmp_path / "ours", job, "epoch-end-10")
    assert result_in(tmp_path / "ours") == expected
    assert steps_in(tmp_path / "ours") == span(1, 10)


def test_early_stopping_stops_on_time_and_stays_stopped(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "eval_on_start": False}
    job = trainer_job("early-stopping", **BEST, **arguments)
    expected, ours, _ = compare(tmp_path, job, "checkpoint-6", "step-8 final")
    assert ours == expected
    assert steps_in(tmp_path / "ours") == f"{span(1, 7)} 7 8"


def test_two_stages_on_one_model_in_one_folder(tmp_path):
    job = trainer_job("stages", save_total_limit=None)
    expected, ours, said = compare(tmp_path, job, "checkpoint-8", "step-b10", ranks=2)
    assert ours == expected
    assert steps_in(tmp_path / "ours") == " ".join(
        [span(1, 12, "a"), span(1, 9, "b"), span(9, 12, "b"), span(1, 12, "c")]
    )
    assert "train() call 1 had ended at step 12 and is restored" in said
    assert "train() call 2 resumes after step 8 from out/checkpoint-8: exact" in said


@pytest.mark.parametrize(
    "arguments",
    [
        {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1, **BEST},
        {"save_strategy": "no"},
    ],
    ids=["best-model", "no-saves"],
)
def test_finished_folds_come_back_with_their_weights_and_results(tmp_path, arguments):
    job = trainer_job("folds", **arguments)
    expected = undisturbed(tmp_path / "reference", job)
    with_faults(tmp_path / "ours", job, "step-c10")
    assert result_in(tmp_path / "ours") == expected
    assert steps_in(tmp_path / "ours").count("a") == steps_in(tmp_path / "ours").count("b") == 12
    outputs = outputs_in(tmp_path / "ours")
    assert outputs[2:4] == outputs[:2]
    assert not list(tmp_path.glob("ours/.safelaunch/runs/*/kept"))


@pytest.mark.parametrize("eval_on_start", [False, True])
def test_a_save_before_an_epochs_evaluation(tmp_path, eval_on_start):
    job = trainer_job(
        "extra-save", eval_strategy="epoch", save_steps=100, eval_on_start=eval_on_start
    )
    expected = undisturbed(tmp_path / "reference", job)
    if not eval_on_start:
        env = {"PLAIN_RESUME": tmp_path / "reference/out/checkpoint-6"}
        plain = undisturbed(tmp_path / "plain", job, env=env)
        assert plain["evaluations"] == [12]
        assert plain["weights"] != expected["weights"]
    with_faults(tmp_path / "ours", job, "step-10")
    assert result_in(tmp_path / "ours") == expected


def test_a_script_that_skips_the_folds_that_it_has_finished(tmp_path):
    job = trainer_job("folds", "skips-finished")
    expected = undisturbed(tmp_path / "reference", job)
    with_faults(tmp_path / "ours", job, "step-b10")
    assert result_in(tmp_path / "ours")["weights"] == expected["weights"][1:]
    assert steps_in(tmp_path / "ours").count("b") == 13


def test_a_callbacks_pause_is_not_the_end_for_a_later_launch(tmp_path):
    harness.safelaunch([*DIRECT, *trainer_job()], tmp_path, env={"PAUSE_AT": 9}).ok()
    run = harness.safelaunch(["--resume", *DIRECT, *trainer_job()], tmp_path).ok()
    assert steps_in(tmp_path) == span(1, 12)
    assert "which we take for a pause" in run.said
    assert result_in(tmp_path) == undisturbed(tmp_path / "reference", trainer_job())


def test_group_by_length_keeps_its_order_in_the_second_epoch(tmp_path):
    job = trainer_job(train_sampling_strategy="group_by_length")
    expected, ours, said = compare(tmp_path, job, "checkpoint-8", "step-10")
    assert ours == expected
    assert "from out/checkpoint-8: exact" in said


def test_callbacks_that_freeze_and_average_weights(tmp_path):
    job = trainer_job("freezing", "averaging")
    expected = undisturbed(tmp_path / "reference", job)
    run = with_faults(tmp_path / "ours", job, "step-10")
    assert result_in(tmp_path / "ours") == expected
    assert "from out/checkpoint-8: exact" in run.said


def test_an_unseeded_split_comes_out_the_same(tmp_path):
    job = trainer_job("unseeded")
    plain = made(tmp_path / "plain")
    undisturbed(plain, job)
    undisturbed(plain, job, env={"PLAIN_RESUME": "out/checkpoint-8"})
    first, second = (plain / "draws").read_text().splitlines()
    assert first != second

    # Killed in the save at step 12, the first attempt has left the undisturbed weights.
    folder = tmp_path / "ours"
    with_faults(folder, job, "save-12")
    first, second = (folder / "draws").read_text().splitlines()
    assert first == second
    undisturbed_weights = (folder / "out.set-aside/checkpoint-12/model.safetensors").read_bytes()
    assert (folder / "out/model.safetensors").read_bytes() == undisturbed_weights

    harness.safelaunch([*DIRECT, *job], folder).ok()
    assert (folder / "draws").read_text().splitlines()[-1] != first


def test_a_save_cut_short_over_an_older_runs_checkpoint(tmp_path):
    job = trainer_job()
    expected = undisturbed(tmp_path / "reference", job)
    undisturbed(tmp_path / "plain", job, env={"LEARNING_RATE": "0.1"})
    shutil.copytree(tmp_path / "plain/out", tmp_path / "ours/out")
    killed = harness.run(["python", *job], tmp_path / "plain", env={"FAULTS": "whole-optimizer-8"})
    assert killed.status == -9
    assert "not good" not in harness.safelaunch(["checkpoints", "out"], tmp_path / "plain").stdout
    assert (
        undisturbed(tmp_path / "plain", job, env={"PLAIN_RESUME": "out/checkpoint-8"}) != expected
    )

    with_faults(tmp_path / "ours", job, "whole-optimizer-8")
    assert steps_in(tmp_path / "ours") == f"{span(1, 8)} {span(5, 12)}"
    assert result_in(tmp_path / "ours") == expected


@pytest.mark.parametrize(
    "shape, arguments",
    [("random-collator", {}), ("stream", {"max_steps": 12})],
    ids=["draws", "stream"],
)
def test_the_data_goes_on_from_inside_an_epoch(tmp_path, shape, arguments):
    job = trainer_job(shape, **arguments)
    expected, ours, said = compare(tmp_path, job, "checkpoint-8", "step-10")
    assert ours == expected
    assert "from out/checkpoint-8: exact" in said


def test_what_cannot_be_exact_is_said_beforehand(tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    job = trainer_job(**workers, num_train_epochs=3)
    _, _, said = compare(tmp_path, job, "checkpoint-8", "step-10")
    assert "from out/checkpoint-8: may not be exact: persistent loader workers" in said


def test_a_random_collator_is_exact_from_an_epochs_end(tmp_path):
    job = trainer_job("random-collator", save_strategy="epoch")
    expected = undisturbed(tmp_path / "reference", job)
    run = with_faults(tmp_path / "ours", job, "step-10")
    assert result_in(tmp_path / "ours") == expected
    assert "from out/checkpoint-6: exact" in run.said


@pytest.mark.parametrize("method", ["grpo", "synced-dpo"])
def test_trl_trainers_whose_checkpoints_lack_state(tmp_path, method):
    """GRPO is inside a generation batch there."""
    job = [harness.JOBS / "trl_job.py", harness.tiny_model(), method]
    expected, ours, said = compare(tmp_path, job, "checkpoint-7", "step-8")
    assert ours == expected
    assert "from out/checkpoint-7: exact" in said


def test_grpo_is_exact_from_a_generation_batchs_end(tmp_path):
    job = [harness.JOBS / "trl_job.py", harness.tiny_model(), "grpo"]
    expected = undisturbed(tmp_path / "reference", job)
    run = with_faults(tmp_path / "ours", job, "step-9")
    assert result_in(tmp_path / "ours") == expected
    assert "from out/checkpoint-8: exact" in run.said
