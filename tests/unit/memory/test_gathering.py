"""When predictions go to a file, and when an evaluation gets a checkpoint before it."""

from safelaunch.checkpoints.policy.safety import is_due_before
from safelaunch.memory.policy.gathering import fits, folder_for
from safelaunch.protocol.memory import Gathering
from safelaunch.protocol.safety import EvaluationAhead
from safelaunch.sizes import GIB, MIB


def request(held_bytes=0, has_run_out=False):
    return Gathering(GIB, held_bytes, MIB, "out", has_run_out)


def test_each_rank_needs_room_for_two_copies():
    assert fits(request(), 1, 3 * GIB)
    assert not fits(request(), 1, 2 * GIB)
    assert not fits(request(), 2, 3 * GIB)


def test_what_is_held_already_does_not_count_twice():
    assert fits(request(held_bytes=GIB), 2, 3 * GIB)


def test_after_a_death_in_an_evaluation_nothing_is_trusted_to_fit():
    assert not fits(request(has_run_out=True), 1, 100 * GIB)


def test_the_first_disk_with_room_to_spare_takes_them():
    assert folder_for(GIB, {"a": GIB, "b": 2 * GIB, "c": 9 * GIB}) == "b"
    assert folder_for(GIB, {"a": GIB}) is None


def test_a_guess_gets_a_save_only_if_more_is_at_stake_than_it_costs():
    large, small = EvaluationAhead(20, GIB, 3 * GIB), EvaluationAhead(20, MIB, 3 * GIB)
    assert is_due_before(large, 2, (), unsaved_s=100, save_s=60)
    assert not is_due_before(large, 1, (), unsaved_s=100, save_s=60)
    assert not is_due_before(large, 2, (), unsaved_s=30, save_s=60)
    assert not is_due_before(small, 2, {40}, unsaved_s=100, save_s=60)
    assert is_due_before(small, 2, {20}, unsaved_s=30, save_s=60)
