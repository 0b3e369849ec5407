"""Which earlier runs a plan learns from."""

from dataclasses import replace

import pytest

from safelaunch.job.policy import Job, Model, ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptEnded, Launched
from safelaunch.plan.policy.learning import learned_peaks, with_shape

MODEL = Model(1000, "a test")
JOB = Job("train.py", local_ranks=2, model=MODEL, model_name="org/small")


def learns_from(*digests):
    launches = [Launched(1, "host", "script", {}, digest) for digest in digests]
    history = History(
        [*launches, AttemptEnded("success", {}, {}, peak_bytes_by_phase={"train": 9})]
    )
    return bool(learned_peaks([history], ScriptHints("script", with_shape("config", JOB))))


@pytest.mark.parametrize(
    ("then", "is_learned"),
    [
        ({}, True),
        ({"model": None}, True),
        ({"model": replace(MODEL, parameters=930, is_on_disk=False)}, True),
        ({"model": replace(MODEL, parameters=930, exact=False)}, True),
        ({"model": replace(MODEL, parameters=930)}, False),
        ({"model": None, "model_name": "org/large"}, False),
        ({"model": None, "local_ranks": 4}, False),
    ],
    ids=str,
)
def test_a_run_from_before_the_model_was_on_disk_counts_and_another_models_does_not(
    then, is_learned
):
    earlier = with_shape("config", replace(JOB, **then))
    assert learns_from(earlier) == learns_from(earlier, with_shape("config", JOB)) == is_learned


def test_released_journals_are_still_learned_from():
    assert learns_from("config-1000x2x1")
    assert not learns_from("config-930x2x1") and not learns_from("edited-1000x2x1")
