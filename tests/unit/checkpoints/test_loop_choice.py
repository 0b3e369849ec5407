import pytest

from safelaunch.checkpoints.policy.loops import choose
from safelaunch.journal.policy.records import LOOP_CALL, Saved, call_of_training


def copy_at(step, call):
    return Saved(step, f"at-{step}", call, step, 1, {}, ""), f"at-{step}"


@pytest.mark.parametrize(
    ("own_step", "can_resume", "is_ours"),
    [(None, True, True), (8, True, True), (9, True, True), (10, True, False), (10, False, True)],
)
def test_ours_are_used_when_they_are_at_least_as_new(own_step, can_resume, is_ours):
    first, second = copy_at(6, call_of_training(0)), copy_at(9, call_of_training(1))
    own = own_step and copy_at(own_step, LOOP_CALL)
    assert choose([second, first], own, can_resume) == [first, second] * is_ours
