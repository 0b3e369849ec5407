import pytest

from safelaunch.failures.policy import hangs
from safelaunch.failures.policy.hangs import Activity
from safelaunch.ranks.registry import ProgressClock
from safelaunch.ranks.server import Rank

SAVING, SYNCING = ("train.py:5 in save",), ("train.py:9 in is_nan",)


@pytest.mark.parametrize(
    "counts, late",
    [
        ([{"0": 7}, {"0": 8}], [0]),
        ([{"0": 8}, {"0": 8}], []),
        ([{"0": 8}, {}], []),  # it gave no answer
        ([{"a": 3}, {"a": 2, "b": 5}, {"b": 4}], [2]),  # 0 waits for 1, and 1 for 2
        ([{"a": 3, "b": 1}, {"a": 2, "b": 2}], []),  # for each other
    ],
)
def test_who_is_waited_for(counts, late):
    assert hangs.latecomers(dict(enumerate(counts))) == late


@pytest.mark.parametrize(
    "cpu_shares, stepping, counts, works",
    [
        ([0, 1], [1], [], False),
        ([0, 1], [], [{"0": 7}, {"0": 8}], False),
        ([0, 1], [], [{"0": 8}, {"0": 8}], True),
        ([1, 1], [1], [{"0": 7}, {"0": 8}], True),  # the save itself computes
    ],
)
def test_a_rank_that_spins_beside_a_save_is_not_at_work(cpu_shares, stepping, counts, works):
    shares, stacks = dict(enumerate(cpu_shares)), {0: [SAVING] * 3, 1: [SYNCING] * 3}
    activity = Activity(0, 0, shares, stacks, counts=dict(enumerate(counts)))
    assert hangs.is_working(activity, stepping) == works


def test_a_silence_is_remembered_for_a_minute_of_steps():
    rank = Rank(connection=None)
    clock, remembered = ProgressClock(0), {}
    for now_s in range(700):
        rank.beats += now_s >= 600
        clock.tick(now_s, [rank])
        remembered[now_s] = clock.ended_silence_s(now_s)
    assert [remembered[now_s] for now_s in (599, 600, 659, 660)] == [0, 600, 600, 1]
