"""We move and delete only what we saw a save write, whatever the other files are called."""

import sys

import torch

from tests import harness
from tests.e2e.files_support import LOOP, TRAINER, digests, launch, lines_in, lost, plant
from tests.e2e.support import span, steps_in, with_faults


def test_a_healthy_run_keeps_the_models_beside_its_state(tmp_path):
    out = tmp_path / "out"
    plant(out, "notes.md")
    torch.save({"weight": torch.ones(600, 600)}, out / "model_0.pt")
    theirs = digests(out)
    launch(tmp_path, [LOOP, "one_folder"]).ok()
    assert lost(theirs, out) == []
    assert sorted(path.name for path in out.glob("model_*")) == [f"model_{n}.pt" for n in range(4)]


def test_a_callbacks_save_at_the_end_of_training_deletes_nothing(tmp_path):
    out = tmp_path / "out"
    theirs = plant(out, "notes.md", "last-month/model.safetensors")
    job = [TRAINER, "--output_dir", "out", "--save_steps", 5, "--shape", "saves-at-end"]
    launch(tmp_path, job).ok()
    assert lost(theirs, out) == []
    for step in (5, 10, 12):
        assert (out / f"checkpoint-{step}/optimizer.pt").exists()


def test_a_retry_from_a_checkpoint_elsewhere_leaves_the_results_in_place(tmp_path):
    run = with_faults(tmp_path, [LOOP, "results_apart"], "step-7")
    assert "resumes from" in run.said
    assert steps_in(tmp_path) == f"{span(1, 6)} {span(5, 12)}"
    assert lines_in(tmp_path / "out/metrics.csv") == steps_in(tmp_path).split()
    assert (tmp_path / "out/best.pt").exists()


def test_torn_saves_take_nothing_else_in_their_folders_with_them(tmp_path):
    # Two, since an older torn save is deleted to make way for the next.
    out = tmp_path / "out"
    theirs = plant(out, "epoch_0/model_best.safetensors")
    with_faults(tmp_path, [LOOP, "nested"], "save-6 save-12")
    assert lost(theirs, out) == []
    for epoch, first in enumerate((1, 7)):
        folder = out / f"epoch_{epoch}"
        assert (folder / "samples.txt").read_text() == f"drawn at step {first}"
        for state in (folder, folder / f"step_{first + 1}", folder / f"step_{first + 3}"):
            assert torch.load(state / "optimizer.bin")["state"]
    assert steps_in(tmp_path) == f"{span(1, 6)} {span(5, 12)} 11 12"


def test_a_checkpoint_torn_before_our_time_stays_and_the_good_one_is_named(tmp_path):
    job = [TRAINER, "--output_dir", "out"]
    killed = harness.run([sys.executable, *job], tmp_path, env={"FAULTS": "save-12"})
    assert killed.status == -9
    assert not (tmp_path / "out/checkpoint-12/trainer_state.json").exists()
    before = digests(tmp_path / "out")

    run = launch(tmp_path, [*job, "--shape", "continues"])
    assert run.status != 0  # as under the plain launcher: a first attempt substitutes nothing
    assert "checkpoint-8" in run.said
    assert steps_in(tmp_path) == span(1, 12)
    assert digests(tmp_path / "out") == before
