"""Loops whose other files, or whose order of saving, could be taken for something else."""

import textwrap

import pytest

from tests import harness
from tests.e2e.files_support import digests
from tests.e2e.support import DIRECT

HEAD = """
import argparse, copy, os, pickle, torch
parser = argparse.ArgumentParser()
parser.add_argument("--resume_from")
given = parser.parse_args().resume_from
os.makedirs("out/drafts", exist_ok=True)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
def steps(done=0):
    for step in range(done + 1, 7):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if step == 5 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        if step % 2 == 0:
            yield step
def state(step):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
"""


def launch(folder, body, *flags):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(body))
    return harness.safelaunch(["--checkpoint-dir", "out", *flags, *DIRECT, "train.py"], folder)


def step_in(path):
    import torch

    return torch.load(path)["step"]


def test_a_save_of_the_first_state_does_not_replace_a_checkpoint_that_was_not_loaded(tmp_path):
    body = """
    torch.save(state(0), "out/ckpt.pt")
    for step in steps():
        torch.save(state(step), "out/ckpt.pt")
    """
    run = launch(tmp_path, body)
    assert (run.status, "loaded no checkpoint" in run.said) == (2, True), run.said
    assert step_in(tmp_path / "out/ckpt.pt") == 4


def test_the_trained_weights_are_offered_and_not_their_average_moments_or_predictions(tmp_path):
    body = """
    torch.save(model.state_dict(), "out/model_0.pt")
    if given:
        model.load_state_dict(torch.load(given))
    for step in steps(4 if given else 0):
        torch.save(copy.deepcopy(model).state_dict(), f"out/ema_{step}.pt")
        torch.save(model.state_dict(), f"out/model_{step}.pt")
        torch.save(optimizer.state_dict(), f"out/optimizer_{step}.pt")
        torch.save({"step": step, "scores": torch.ones(3)}, "out/drafts/predictions.pt")
    """
    assert "training resumes from out/model_4.pt" in launch(tmp_path, body).ok().said


def test_a_vocabulary_is_not_taken_for_a_checkpoint(tmp_path):
    body = """
    if os.path.exists("out/vocab.pkl"):
        pickle.load(open("out/vocab.pkl", "rb"))
    with open("out/vocab.pkl", "wb") as file:
        pickle.dump({"a": 1}, file)
    for step in steps():
        torch.save(state(step), "out/ckpt.pt")
    """
    run = launch(tmp_path, body)
    assert (run.status, "resumes from" in run.said) == (2, False), run.said
    assert step_in(tmp_path / "out/ckpt.pt") == 4


@pytest.mark.parametrize("home", ["out", "out/done"])
def test_files_that_are_moved_out_of_a_folder_of_drafts_are_followed(tmp_path, home):
    body = f"""
    os.makedirs("{home}", exist_ok=True)
    for step in steps(torch.load(given)["step"] if given else 0):
        for name, value in ("ckpt", state(step)), ("extra", dict(epoch=1)):
            torch.save(value, "out/drafts/part.pt")
            os.replace("out/drafts/part.pt", f"{home}/{{name}}_{{step}}.pt")
    """
    assert f"training resumes from {home}/ckpt_4.pt" in launch(tmp_path, body).ok().said
    assert len(digests(tmp_path / "out")) == 6


def test_a_count_that_goes_back_inside_one_file_is_told(tmp_path):
    body = """
    if given:
        model.load_state_dict(torch.load(given)["model"])
    for step in steps():
        torch.save(state(step), "out/ckpt.pt")
    """
    assert "lost count" in launch(tmp_path, body).ok().said


def test_resume_with_no_run_does_not_train_over_a_file_that_is_replaced_by_a_rename(tmp_path):
    body = """
    for step in steps():
        torch.save(state(step), "out/draft")
        os.replace("out/draft", "out/ckpt.pt")
    """
    (tmp_path / "killed").touch()
    (tmp_path / "plain.py").write_text(HEAD + textwrap.dedent(body))
    harness.run(["python", "plain.py"], tmp_path).ok()
    before = digests(tmp_path / "out")
    run = launch(tmp_path, body, "--resume")
    assert (run.status, "out/ckpt.pt is there" in run.said) == (2, True), run.said
    assert digests(tmp_path / "out") == before


def test_checkpoints_that_the_user_has_pruned_stay_and_are_not_trained_over(tmp_path):
    body = """
    for step in steps():
        os.makedirs(f"out/step_{step}", exist_ok=True)
        torch.save(model.state_dict(), f"out/step_{step}/model.pt")
        torch.save(optimizer.state_dict(), f"out/step_{step}/optimizer.pt")
    """
    (tmp_path / "killed").touch()
    launch(tmp_path, body).ok()
    for path in tmp_path.glob("out/*/optimizer.pt"):
        path.unlink()
    before = digests(tmp_path / "out")
    run = launch(tmp_path, body, "--resume")
    assert (run.status, "no good checkpoint" in run.said) == (2, True), run.said
    assert digests(tmp_path / "out") == before


def test_a_finished_runs_results_are_not_moved_for_a_script_that_refuses_them(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\nos.mkdir('out')\nopen('out/model.txt', 'w').write('trained')\n"
    )
    command = ["--checkpoint-dir", "out", "--resume", *DIRECT, "train.py"]
    harness.safelaunch(command, tmp_path).ok()
    assert harness.safelaunch(command, tmp_path).status == 1
    assert (tmp_path / "out/model.txt").read_text() == "trained"
    assert not (tmp_path / "out.set-aside").exists()
