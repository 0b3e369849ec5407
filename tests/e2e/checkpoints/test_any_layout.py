"""A checkpoint is good because its save finished, and a resume is reported when it is seen."""

import sys

import pytest

from tests import harness
from tests.e2e.files_support import LOOP, digests, launch, lines_in
from tests.e2e.support import result_in, span, steps_in, undisturbed, with_faults

TORCH = harness.JOBS / "files_torch.py"
UNDER_CK = ["--checkpoint-dir", "ck"]
BACK_TO_4 = f"{span(1, 6)} {span(5, 12)}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """All of these jobs take the same steps, whatever they save with."""
    return undisturbed(tmp_path_factory.mktemp("reference"), [TORCH, "replaced"])


@pytest.mark.parametrize("layout", ["subfolder", "lora-file", "renamed"])
def test_a_script_that_resumes_by_itself_from_its_own_layout(tmp_path, reference, layout):
    run = with_faults(tmp_path, [harness.JOBS / "files_own_resume.py", layout], "step-7")
    assert (steps_in(tmp_path), result_in(tmp_path)) == (BACK_TO_4, reference)
    assert "resumes from" in run.said
    saved = {path.parent.name for path in tmp_path.glob("out/*/optimizer.bin")}
    assert saved == {"checkpoint-4", "checkpoint-8", "checkpoint-12"}


def test_a_deep_file_with_an_odd_suffix_is_handed_over_and_features_are_not(tmp_path, reference):
    run = with_faults(tmp_path, [TORCH, "deep"], "step-7", flags=UNDER_CK)
    assert lines_in(tmp_path / "loaded") == ["ck/trial/seed-0/states/4.snapshot"]
    assert (steps_in(tmp_path), result_in(tmp_path)) == (BACK_TO_4, reference)
    assert "resumes from" in run.said
    assert set(digests(tmp_path / "ck")) == {
        *(f"step_{step}.pt" for step in (2, 6, 10)),
        *(f"trial/seed-0/states/{step}.snapshot" for step in (4, 8, 12)),
    }


def test_a_file_that_replaces_the_last_one_is_followed_to_its_name(tmp_path, reference):
    run = with_faults(tmp_path, [TORCH, "replaced"], "step-11", flags=UNDER_CK)
    assert lines_in(tmp_path / "loaded") == ["ck/last.pt"]
    assert (steps_in(tmp_path), result_in(tmp_path)) == (f"{span(1, 10)} {span(9, 12)}", reference)
    assert "resumes from" in run.said
    assert set(digests(tmp_path / "ck")) == {"last.pt"}


def test_a_kill_inside_a_save_over_the_only_file_brings_the_earlier_one_back(tmp_path, reference):
    job, plain, ours = [TORCH, "in-place"], tmp_path / "plain", tmp_path / "ours"
    plain.mkdir()
    assert harness.run([sys.executable, *job], plain, env={"FAULTS": "save-8"}).status == -9
    assert (plain / "ck/last.pt").stat().st_size < 1 << 20  # the weights of step 4 are gone

    run = with_faults(ours, job, "save-8", flags=UNDER_CK)
    assert (steps_in(ours), result_in(ours)) == (f"{span(1, 8)} {span(5, 12)}", reference)
    assert "resumes from" in run.said


def test_a_lightning_script_that_loads_nothing_is_stopped_and_not_said_to_resume(tmp_path):
    run = launch(tmp_path, [harness.JOBS / "files_lightning.py"], UNDER_CK, FAULTS="step-11")
    assert (tmp_path / "fired-step-11").exists(), run.stderr[-4000:]
    assert run.status == 2, run.said
    assert "resumes from" not in run.said
    assert steps_in(tmp_path) in (span(1, 10), f"{span(1, 10)} 1")
    assert set(digests(tmp_path / "ck")) == {"epoch=1-step=8.ckpt"}


def test_a_lightning_script_that_takes_the_checkpoint_resumes(tmp_path, reference):
    job = [harness.JOBS / "files_lightning_resuming.py"]
    run = with_faults(tmp_path, job, "step-7", flags=UNDER_CK)
    assert (steps_in(tmp_path), result_in(tmp_path)) == (BACK_TO_4, reference)
    assert "resumes from" in run.said


def test_a_loop_that_counts_from_0_again_is_told_before_it_overwrites_a_file(tmp_path):
    run = launch(tmp_path, [LOOP, "loses_count"], FAULTS="step-7")
    assert (tmp_path / "fired-step-7").exists(), run.stderr[-4000:]
    assert steps_in(tmp_path).startswith(f"{span(1, 6)} 1")
    assert "lost count" in run.said
    assert "lost count" in run.stderr.partition("the script overwrote")[0]
