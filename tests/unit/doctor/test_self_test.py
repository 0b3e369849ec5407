"""Equal weights alone pass nothing: the fault must have happened, and the job resumed."""

from dataclasses import replace

import pytest

from safelaunch.doctor.self_test import policy
from safelaunch.doctor.self_test.policy import Case, Outcome, Seen
from safelaunch.sizes import GIB, MIB

LEAK = policy.plan_leak(400 * MIB)
WHOLE = Seen((0,), ("success",), (tuple(range(1, 51)),), ("same",))


def resumed(cause, last, first, **changes):
    steps = (tuple(range(1, last + 1)), tuple(range(first, 51)))
    seen = replace(WHOLE, causes=(cause, "success"), steps_by_process=steps, was_signalled=True)
    return replace(seen, **changes)


@pytest.mark.parametrize(
    ("case", "seen", "outcome", "text"),
    [
        ("kill", resumed("killed", 12, 11), "passed", "after step 12, resumed after step 10"),
        ("kill", resumed("killed", 12, 1), "failed", "began again at step 1"),
        ("kill", resumed("killed", 12, 14), "failed", "leaves steps out"),
        ("kill", resumed("crash", 12, 11), "failed", "ended as crash"),
        ("kill", resumed("killed", 12, 11, weights=("other",)), "failed", "the weights differ"),
        ("kill", resumed("killed", 12, 11, weights=("",)), "failed", "without writing"),
        ("kill", resumed("killed", 12, 11, statuses=(None,)), "failed", "did not end in time"),
        ("kill", WHOLE, "failed", "no checkpoint seen"),
        ("kill", Seen((1,), (), (), ("",)), "failed", "before the fault"),
        ("sigterm", resumed("terminated", 12, 13, statuses=(143, 0)), "passed", "stopped after"),
        ("sigterm", resumed("terminated", 12, 11, statuses=(143, 0)), "failed", "lost 2 steps"),
        ("sigterm", resumed("terminated", 12, 13, statuses=(1, 0)), "failed", "status 1"),
        ("sigterm", WHOLE, "inconclusive", "no signal was sent"),
        ("leak", resumed("rescued", 25, 26), "passed", "saved ahead of a limit of 600 MiB"),
        ("leak", resumed("out_of_memory", 25, 21), "passed", "ended unsaved"),
        ("leak", WHOLE, "inconclusive", "did not reach the limit"),
    ],
)
def test_a_fault(case, seen, outcome, text):
    verdict = policy.judge_fault(Case(case), seen, LEAK, WHOLE.weights)
    assert (verdict.outcome.value, text in verdict.text) == (outcome, True), verdict


def test_weights_that_vary_by_themselves_excuse_only_the_weights():
    other = replace(WHOLE, weights=("other",))
    assert policy.judge_undisturbed(other, [WHOLE, WHOLE]).outcome is Outcome.FAILED
    assert policy.judge_undisturbed(other, [WHOLE, other]).outcome is Outcome.INCONCLUSIVE
    for first, outcome in ((11, Outcome.INCONCLUSIVE), (1, Outcome.FAILED)):
        seen = resumed("killed", 12, first)
        assert policy.judge_fault(Case.KILL, seen, LEAK, None).outcome is outcome


@pytest.mark.parametrize("peak_bytes", [200 * MIB, 30 * GIB])
def test_the_whole_leak_passes_its_limit_and_fits_in_the_ram_that_it_asks_for(peak_bytes):
    leak = policy.plan_leak(peak_bytes)
    assert leak.limit_bytes < peak_bytes + leak.bytes_per_step * policy.STEPS < leak.needed_bytes
    assert policy.refuse_leak(leak, leak.needed_bytes) is None
    assert policy.refuse_leak(leak, leak.needed_bytes - 1).outcome is Outcome.SKIPPED


def test_a_self_test_that_ran_nothing_is_no_success():
    assert policy.exit_status([Outcome.SKIPPED]) == 1
    assert policy.exit_status([Outcome.SKIPPED, Outcome.PASSED]) == 0


def test_its_jobs_keep_a_slurm_jobs_limit_and_cannot_requeue_it():
    kept = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_NODE": "9", "NCCL_DEBUG": "INFO"}
    foreign = {"SLURM_JOB_NODELIST": "a", "RANK": "3", "SAFELAUNCH_ON_EVENT": "mail"}
    assert policy.without_foreign_variables(kept | foreign) == kept
