"""Loops whose folder names fall behind their steps after a resume."""

import pytest

from safelaunch.checkpoints.policy.saves import why_misnamed
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, AttemptBegan, Saved


def refused(*attempts, is_adopted=False):
    """Each attempt is its saves' names by step. Returns the steps that cannot be resumed from."""
    history, steps = History(), []
    for time_s, names in enumerate(attempts, 1):
        history.apply(AttemptBegan({}, [], None, time_s=time_s))
        for step, name in names.items():
            fields = (history.next_serial, f"/out/{name}", LOOP_CALL, step, 1, {}, "")
            problem = why_misnamed(history, Saved(*fields))
            adopted = is_adopted and time_s == 1
            history.apply(Saved(*fields, problem=problem, is_adopted=adopted, time_s=time_s + 0.5))
            steps += [step] if problem else []
    return steps


def test_names_that_went_back_are_refused_even_once_they_have_caught_up():
    after = {10: "step_4", 14: "step_8", 18: "step_12"}
    assert refused({4: "step_4", 8: "step_8"}, after) == [10, 14, 18]


@pytest.mark.parametrize(
    "attempts",
    [
        [{8: "step_8"}, {12: "step_12"}],
        [{8: "step_8"}, {9: "step_8", 13: "step_12"}],
        [{8: "step_8"}, {14: "step_12"}],
        [{8: "step_8"}, {4: "step_4"}],
        [{4: "step_4", 10: "step_4"}],
        [{8: "step_16"}, {12: "step_4"}],
        [{4: "epoch_0_step_4"}, {10: "epoch_1_step_4"}],
        [{1: "slot_1"}, {2: "slot_0", 3: "slot_1"}],
    ],
    ids=[
        "counts-on",
        "repeats-a-step",
        "never-went-back",
        "starts-again",
        "no-resume",
        "names-were-never-the-steps",
        "counts-by-epoch",
        "takes-turns",
    ],
)
def test_other_ways_to_count_are_left_alone(attempts):
    assert refused(*attempts) == []


def test_a_new_training_from_someone_elses_checkpoint_may_count_from_0():
    assert refused({100: "step_100"}, {104: "step_4"}, is_adopted=True) == []


def test_steps_that_the_scaler_skipped_do_not_hide_it():
    assert refused({117: "step_120"}, {157: "step_60"}) == [157]


def test_nor_does_a_resume_that_the_user_asked_for():
    assert refused({120: "step_120"}, {160: "step_60"}, is_adopted=True) == [160]
