import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.policy import remedies
from safelaunch.policy.diagnose import Cause, Evidence, Failure, diagnose
from safelaunch.policy.remedy import Usage
from safelaunch.policy.retry import Situation, decide
from safelaunch.protocol import Phase

LOST_PEER = "RuntimeError: Connection closed by peer"
LOST_WORKER = "RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed."
OUR_OOM = {"oom_kills": 1, "last_oom_kill_s": 999.0, "counts_only_this_job": True}
SOMEONES_OOM = OUR_OOM | {"counts_only_this_job": False}


def rank(number, time_s=1000.0, **ending):
    return Failure(time_s, number, Phase.TRAIN, 3, **ending)


def raised(number, text="KeyError: 'x'", time_s=1000.0):
    return rank(number, time_s, status=1, exception=text, said_goodbye=True)


@pytest.mark.parametrize(
    "status, failures, more, cause, blamed",
    [
        (1, [raised(0, LOST_PEER), rank(1, 1000.3, status=-9)], {}, Cause.KILLED, 1),
        (1, [raised(0, LOST_PEER), rank(1, 1000.3, status=-9)], OUR_OOM, Cause.OUT_OF_MEMORY, 1),
        (1, [raised(0), rank(1, 1030.0, status=-9)], {}, Cause.SCRIPT_ERROR, 0),
        (1, [rank(0, status=-9, exception="KeyError: 'x'")], {}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(1), rank(0, 1000.1, status=-15)], {}, Cause.SCRIPT_ERROR, 1),
        (1, [raised(0)], SOMEONES_OOM, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0)], OUR_OOM | {"last_oom_kill_s": 10.0}, Cause.SCRIPT_ERROR, 0),
        (1, [raised(0, LOST_WORKER)], SOMEONES_OOM, Cause.OUT_OF_MEMORY, 0),
        (1, [raised(0, LOST_WORKER)], {}, Cause.KILLED, 0),
        (247, [rank(0)], {}, Cause.KILLED, 0),
        (1, [rank(0)], {"other_statuses": (139,)}, Cause.SCRIPT_ERROR, 0),
        (1, [rank(0, status=-11)], {}, Cause.SCRIPT_ERROR, 0),
        (1, [rank(1, status=-15)], {}, Cause.TERMINATED, 1),
        (-9, [], {}, Cause.KILLED, None),
        (1, [rank(0, status=-9)], {"stop_signal": 2}, Cause.INTERRUPTED, None),
        (0, [], OUR_OOM, Cause.SUCCESS, None),
    ],
)
def test_the_cause_and_the_rank_to_blame(status, failures, more, cause, blamed):
    diagnosis = diagnose(Evidence(status, 1001.0, tuple(failures), **more))
    assert (diagnosis.cause, diagnosis.blamed.rank if diagnosis.blamed else None) == (cause, blamed)


def test_a_verdict_without_direct_evidence_is_a_guess():
    assert diagnose(Evidence(1, 1001.0, (rank(0),))).is_guess
    assert diagnose(Evidence(1, 1001.0, (rank(0, status=-9),), **SOMEONES_OOM)).is_guess
    assert not diagnose(Evidence(1, 1001.0, (rank(0, status=-9),), **OUR_OOM)).is_guess


def situation(phase, usage, adjustments, **more):
    defaults = {"made_progress": False, "retries_without_progress": 0, "retries_allowed": 99}
    return Situation(Cause.OUT_OF_MEMORY, frozenset([phase]), usage, adjustments, **defaults | more)


@given(
    st.builds(Usage, *[st.integers(0, 64)] * 5, st.integers(0, 1 << 32)),
    st.sampled_from([Phase.DATA, Phase.LOAD, Phase.SETUP, Phase.TRAIN, Phase.SAVE]),
)
def test_without_progress_no_attempt_is_repeated_even_if_the_job_ignores_us(usage, phase):
    tried = [{}]
    while (decision := decide(situation(phase, usage, tried[-1]))).retry:
        adjustments = tried[-1] | {decision.change.name: decision.change.value}
        assert adjustments not in tried
        tried.append(adjustments)
    assert "no remedy is left" in decision.reason


def test_remedies_fit_the_phase_and_the_one_that_alters_random_draws_comes_last():
    def first(phase, **usage):
        change = decide(situation(phase, Usage(**usage), {})).change
        return change and (change.name, change.value)

    assert first(Phase.LOAD, unshared_copies=2, copy_bytes=1 << 30) == (remedies.SHARE_WEIGHTS, 1)
    assert first(Phase.LOAD, unshared_copies=2, copy_bytes=1 << 20) is None
    assert first(Phase.LOAD, concurrent_loads=4, prefetch=2) == (remedies.CONCURRENT_LOADS, 2)
    assert first(Phase.TRAIN, concurrent_loads=4, prefetch=2, loader_workers=8) == (
        remedies.PREFETCH,
        1,
    )
    assert first(Phase.TRAIN, prefetch=1, loader_workers=8) == (remedies.LOADER_WORKERS, 2)
    assert first(Phase.TRAIN, loader_workers=2, fewest_loader_workers=2) is None


def test_a_job_that_made_progress_is_retried_unchanged():
    assert decide(situation(Phase.TRAIN, Usage(), {}, made_progress=True)).retry
