"""When a rise is called a leak, on made-up curves, and who is blamed, from made-up answers."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.memory.policy import leaks, rise
from safelaunch.memory.policy.leaks import Kind, Process
from safelaunch.memory.policy.rise import Floor
from safelaunch.protocol.leaks import Grown, Holder
from safelaunch.sizes import GIB, KIB, MIB

ROOM = 16 * GIB


def first_clear(share_at, steps):
    """`share_at(step)` is how much of the room is taken. Returns the rise, floor and step."""
    floor = Floor()
    for step in range(1, steps + 1):
        used = int(ROOM * share_at(step))
        floor.add(step, used, used)
        if (found := floor.rise()) and rise.is_clear(found, ROOM - used):
            return found, floor, step
    return None, floor, steps


@given(st.integers(40, 1500), st.integers(1, 3), st.integers(0, 1000))
def test_a_leak_is_clear_in_good_time_with_a_fair_forecast(steps, every, seed):
    jitter = random.Random(seed)

    def share_at(step):
        return step // every * every / steps + jitter.uniform(0, 0.002)

    found, _, step = first_clear(share_at, steps)
    assert step <= 0.8 * steps
    headroom = int(ROOM * (1 - step / steps))
    assert rise.step_of_running_out(found, step, headroom) == pytest.approx(steps, rel=0.1)


def test_a_leak_is_seen_under_spikes_and_after_a_jump():
    found, *_ = first_clear(lambda x: 0.3 * (x > 20) + x / 1000 + 0.2 * (x % 25 == 0), 500)
    assert found.first_step > 20
    assert found.bytes_per_step == pytest.approx(ROOM / 1000, rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_leak_is_seen_in_readings_from_anywhere_in_a_large_step(seed):
    jitter = random.Random(seed)
    found, _, step = first_clear(lambda step: step / 1000 + jitter.random() / 4, 750)
    assert step < 400
    assert found.bytes_per_step == pytest.approx(ROOM / 1000, rel=0.4)


@pytest.mark.parametrize("period, depth", [(5, 0.9), (15, 0.9), (35, 0.5), (140, 0.25), (800, 0.1)])
def test_a_sawtooth_is_never_clear(period, depth):
    assert first_clear(lambda step: depth * (step % period) / period, 4 * period + 100)[0] is None


def test_only_a_sawtooths_first_tooth_is_a_rise():
    floor, steps = Floor(), []
    for step in range(1, 200):
        floor.add(step, step % 20 * 50 * MIB, step % 20 * 50 * MIB)
        steps += [step] * bool(floor.rise())
    assert steps and max(steps) < 20


@pytest.mark.parametrize("seed", range(5))
def test_noise_a_jump_and_a_warm_up_are_never_clear(seed):
    jitter = random.Random(seed)

    def share_at(step):
        return 0.3 * (1 - 0.9**step) + 0.1 * (step > 400) + jitter.random() / 4

    assert first_clear(share_at, 1000)[0] is None


@pytest.mark.parametrize("after, has_ended", [("leak", False), ("level", True), ("fall", True)])
def test_a_rise_ends_when_it_is_given_back_or_stays_level(after, has_ended):
    found, floor, top = first_clear(lambda step: step / 200, 200)
    for step in range(top + 1, 2 * top + 2):
        used = ROOM * {"leak": step, "level": top, "fall": step - top}[after] // 200
        floor.add(step, used, used)
    assert floor.has_ended(found) == has_ended


def test_the_floor_stays_small_and_still_sees_a_slow_leak():
    floor = Floor()
    for step in range(1, 100_000):
        floor.add(step, step * 100 * KIB, step * 100 * KIB)
    assert len(floor._marks) <= 256
    assert floor.rise().steps > 80_000
    assert floor.rise().bytes_per_step == pytest.approx(100 * KIB, rel=0.02)


def holder(mib=0.0, unsized=0, name="kept", **more):
    return vars(Holder(name, "train.py", "540 tensors", mib * MIB, unsized, **more))


def rank(number=0, own_mib=12, **answer):
    return Process(own_mib * MIB, Grown(number, 3, own_mib * MIB, **answer), number)


def kinds_of(*processes, mib=12):
    return [each.kind for each in leaks.causes_of(mib * MIB, processes)]


SWEPT = {"python_bytes_per_step": 20 * KIB, "malloc_used_bytes_per_step": 12 * MIB}


@pytest.mark.parametrize(
    "answer, kinds",
    [
        ({"holders": [holder(12)]}, [Kind.HOLDER]),
        ({"holders": [holder(6), holder(6, name="other")]}, [Kind.HOLDER] * 2),
        ({"holders": [holder(0.1)]}, [Kind.UNEXAMINED]),
        ({"holders": [holder(0.1)], **SWEPT}, [Kind.NATIVE]),
        ({"holders": [holder(5)], "python_bytes_per_step": 5 * MIB}, [Kind.HOLDER, Kind.NATIVE]),
        ({"python_bytes_per_step": 12 * MIB}, [Kind.OTHER_OBJECTS]),
        ({"unsized_type": "Table", **SWEPT}, [Kind.OTHER_OBJECTS]),
        ({"malloc_free_bytes_per_step": 11 * MIB}, [Kind.ALLOCATOR]),
        ({"holders": [holder(7, 6000, has_graphs=True)]}, [Kind.HOLDER]),
        ({"holders": [holder(0, 1)]}, [Kind.GUESSED_HOLDER]),
        ({"holders": [holder(0, 5000, has_graphs=True)]}, [Kind.GUESSED_HOLDER]),
        ({"holders": [holder(0, 5, has_graphs=True)], **SWEPT}, [Kind.NATIVE]),
        (
            {"holders": [holder(0, 5, has_graphs=True, has_unread_graph=True)]},
            [Kind.GUESSED_HOLDER],
        ),
    ],
)
def test_who_is_blamed(answer, kinds):
    assert kinds_of(rank(**answer)) == kinds


def test_the_job_is_not_blamed_for_a_neighbours_growth():
    assert kinds_of(rank(own_mib=0.5, holders=[holder(0.5)])) == []


def test_a_process_that_gave_no_answer_is_named_as_not_examined():
    (cause,) = leaks.causes_of(MIB, [rank(own_mib=0), Process(MIB, program="ffmpeg")])
    assert cause.text == (
        "the program `ffmpeg` grew by 1 MiB a step: what holds the memory there was not examined"
    )


@pytest.mark.parametrize(
    "leaking, where",
    [([0, 1, 2], " in each of 3 ranks"), ([0, 2], " in each of ranks 0, 2"), ([1], " in rank 1")],
)
def test_the_rate_is_one_ranks(leaking, where):
    ranks = [rank(x, holders=[holder(12)]) if x in leaking else rank(x, 0) for x in range(3)]
    finding = leaks.finding(leaks.causes_of(12 * MIB * len(leaking), ranks))
    assert finding == f"`kept` in train.py grew by 12 MiB a step{where}: 540 tensors"


def test_a_later_attempt_reports_only_a_new_culprit():
    def causes(**answer):
        return leaks.causes_of(12 * MIB, [rank(**answer)])

    earlier = leaks.finding(causes(holders=[holder(12)]))
    assert not leaks.is_news(causes(holders=[holder(11)]), earlier)
    assert not leaks.is_news(causes(), earlier)
    assert leaks.is_news(causes(holders=[holder(12, name="other")]), earlier)
    assert leaks.is_news(causes(), None)
