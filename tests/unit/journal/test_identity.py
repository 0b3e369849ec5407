"""Which earlier run, and which earlier call, a retry is."""

import pytest

from safelaunch.checkpoints.policy.calls import identify_call
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import PastRun, requeued_match, without_stamps
from safelaunch.journal.policy.records import CallBegan, Launched, RunOpened


@pytest.mark.parametrize(
    "first, second",
    [
        ("out/2026-01-31_23-59-59", "out/2026-02-01_00-00-07"),
        ("run-20260131-2359/x", "run-20260201-0004/x"),
        ("out-1798194552", "out-1798194999"),
        ("runs/Jan31_23-59-59_node", "runs/Feb01_00-00-07_node"),
    ],
)
def test_timestamps_do_not_count(first, second):
    assert without_stamps(first) == without_stamps(second)


@pytest.mark.parametrize("text", ["fold_1", "lr-0.00001", "--max_steps=100000", "seed-1234"])
def test_other_numbers_do(text):
    assert without_stamps(text) == text


@pytest.mark.parametrize(
    "recorded, so_far, folder, call",
    [
        (["a", "a"], [0], "a", 1),
        (["a", "b"], [], "b", 1),
        (["a-20260101", "b-20260101"], [], "b-20260102", 1),
        (["a", "b"], [], "c", 2),
        (["brave-otter"], [], "calm-heron", 0),
    ],
)
def test_a_call_goes_by_its_folder_and_then_by_its_order(recorded, so_far, folder, call):
    history = History(CallBegan(n, 0, {}, [], None, each) for n, each in enumerate(recorded))
    assert identify_call(history, so_far, folder, trains_repeatedly=True) == call


def test_after_a_requeue_each_launch_in_the_batch_script_finds_its_own_run():
    def launch(seed, restart, time_s=0):
        variables = {"SEED": seed}
        return Launched(
            1, "host", "", variables, slurm_job="7", slurm_restart=restart, time_s=time_s
        )

    def run(serial, *launches):
        return PastRun(
            str(serial), serial, History([RunOpened(1, "x", 0, "key"), *launches]), False
        )

    runs = [run(1, launch("a", None, 1), launch("a", "1", 9)), run(2, launch("a", None, 2))]
    runs.append(run(3, launch("b", None, 3)))
    found = [requeued_match(runs, launch(seed, "1"), "key", {"SEED"}) for seed in "abc"]
    assert [each and each.serial for each in found] == [2, 3, None]
