"""The advice after the last attempt."""

from safelaunch.causes import Cause, Failure
from safelaunch.failures.policy.advice import advice
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.failures.policy.outcome import Outcome
from safelaunch.host.policy import Budget, LimitKind
from safelaunch.protocol import Phase
from safelaunch.remedies.row import Usage
from safelaunch.sizes import GIB

MORE = "give it more than 1 GiB"


def outcome(phase, ranks=1, usage=None, **more):
    diagnosis = Diagnosis(Cause.OUT_OF_MEMORY, Failure(0.0, 0, phase, None))
    limit, steps = Budget(GIB, "a test", LimitKind.HOST), dict.fromkeys(range(ranks))
    phases, usage = frozenset([phase]), usage or Usage()
    return Outcome(
        diagnosis, None, phases, True, False, usage, {}, limit, step_by_rank=steps, **more
    )


def test_what_was_seen_comes_first_and_more_memory_last():
    failed = outcome(Phase.EVALUATE, 2, advice_by_rank={0: (), 1: ("beams",)}, has_stepped=True)
    assert advice(failed, ["an offer"], ["swap"], "`history` grew") == [
        "beams",
        "stop the growth: `history` grew",
        "an offer",
        "swap",
        f"{MORE}, or run fewer ranks per node",
    ]


def test_nothing_is_advised_that_was_not_seen_to_apply():
    for phase in (Phase.DATA, Phase.LOAD, Phase.TRAIN, Phase.EVALUATE):
        assert advice(outcome(phase), [], [], None) == [MORE]
    assert advice(outcome(Phase.DATA), [], [], "a leak of an earlier attempt") == [MORE]
    in_float32 = Usage(loads_float32=1)
    assert "bfloat16" in advice(outcome(Phase.LOAD, usage=in_float32), [], [], None)[0]
    assert advice(outcome(Phase.SAVE, usage=in_float32), [], [], None) == [MORE]
