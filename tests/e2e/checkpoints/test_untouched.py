"""A healthy run is a plain launch's, and changed data is noticed all the same."""

from collections import Counter

import pytest

from tests.e2e.files_support import LOOP, TRAINER, digests, launch, lines_in, stop_at
from tests.e2e.support import result_in, span, steps_in, undisturbed

JOB = [TRAINER, "--output_dir", "out"]


@pytest.mark.parametrize(
    "job",
    [
        [*JOB, "--shape", "masks"],
        [*JOB, "--dataloader_num_workers", 1, "--shape", "masks"],
        [LOOP, "by_step"],
        [LOOP, "by_step", "--workers", 1],
    ],
    ids=["trainer", "trainer-with-a-worker", "loop", "loop-with-a-worker"],
)
def test_a_first_attempt_runs_the_data_code_as_often_as_a_plain_launch(tmp_path, job):
    plain, ours = tmp_path / "plain", tmp_path / "ours"
    expected = undisturbed(plain, job)
    launch(ours, job).ok()
    assert Counter(lines_in(plain / "calls")) == {"getitem": 24, "collate": 12}
    assert Counter(lines_in(ours / "calls")) == {"getitem": 24, "collate": 12}
    assert result_in(ours) == expected


def test_each_call_starts_from_where_the_link_points_by_then(tmp_path):
    job = [*JOB, "--shape", "rounds"]
    expected = undisturbed(tmp_path / "plain", job)
    launch(tmp_path / "ours", job).ok()
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "plain") == span(1, 12)
    assert result_in(tmp_path / "ours") == expected


@pytest.mark.parametrize("workers", [0, 2], ids=["no-workers", "workers"])
@pytest.mark.parametrize("shape", ["fixed", "augments"])
def test_changed_data_is_refused_and_unchanged_data_resumes(tmp_path, shape, workers):
    job = [*JOB, "--dataloader_num_workers", workers, "--shape", shape]
    stop_at(6, tmp_path, job)
    before = digests(tmp_path / "out")

    (tmp_path / "data-version").write_text("1")
    refused = launch(tmp_path, job)
    assert refused.status == 2, refused.said
    assert "the training data's content is not the same" in refused.said
    assert (steps_in(tmp_path), digests(tmp_path / "out")) == (span(1, 6), before)

    (tmp_path / "data-version").unlink()
    run = launch(tmp_path, job).ok()
    assert steps_in(tmp_path) == span(1, 12)
    assert "resumes from" in run.said
