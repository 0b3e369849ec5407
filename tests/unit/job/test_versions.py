"""Libraries that cannot resume together are named from their folders' names alone."""

import pytest

from safelaunch.job.versions import obstacles_to_resuming
from tests.jobs.plan_reading import job_in, write

ALLOWED = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


@pytest.mark.parametrize(
    "versions, environ, advice",
    [
        ({"torch": (2, 5, 1), "transformers": (4, 52, 0)}, {}, "torch>=2.6 or transformers<4.52"),
        ({"torch": (2, 5, 1), "transformers": (5, 0)}, ALLOWED, "torch>=2.6"),
        ({"torch": (2, 5, 1), "transformers": (4, 51, 3), "deepspeed": (0, 15, 4)}, {}, None),
        ({"torch": (2, 6, 0), "transformers": (4, 57), "deepspeed": (0, 16, 0)}, {}, None),
        ({"torch": (2, 13), "transformers": (4, 40, 2)}, {}, None),
        ({"torch": (2, 6, 0), "deepspeed": (0, 15, 4)}, {}, "deepspeed>=0.16"),
        ({"torch": (2, 6, 0), "deepspeed": (0, 15, 4)}, ALLOWED, None),
        ({"transformers": (5, 0)}, {}, None),
    ],
)
def test_the_pairs(versions, environ, advice):
    found = obstacles_to_resuming(versions, environ, may_use_trainer=True, uses_deepspeed=True)
    assert [advice in line for line in found] == [True] * bool(advice)


@pytest.mark.parametrize(
    "script, is_told",
    [("Trainer().train()", True), ("package.main()", True), ("torch.optim.SGD().step()", False)],
)
def test_only_a_job_that_may_use_the_library_is_told(tmp_path, monkeypatch, script, is_told):
    (tmp_path / "torch-2.5.1+cu124.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path, {"train.py": script})
    job = job_in(tmp_path, "train.py")
    assert ["a Trainer cannot resume here" in note for note in job.notes] == [True] * is_told
    assert job.readable
