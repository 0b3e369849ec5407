"""The watchdog's decisions, on made-up curves of memory."""

import random
import subprocess
import sys
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.failures.policy import hangs
from safelaunch.failures.policy.hangs import Activity
from safelaunch.memory.policy import watchdog
from safelaunch.memory.policy.watchdog import Outlook, Trend
from safelaunch.sizes import GIB, MIB

CEILING = 64 * GIB


def step_of_emergency(share_at, steps, spike_share=0.0, last_step=None):
    """`share_at(step)` is how much of the limit is in use."""
    trend = Trend()
    for step in range(1, steps + 1):
        headroom = int(CEILING * (1 - share_at(step)))
        trend.add(step, headroom)
        if growth := trend.growth():
            spike = int(CEILING * spike_share)
            left = last_step and last_step - step
            if watchdog.must_save(
                Outlook(
                    CEILING,
                    headroom,
                    headroom,
                    int(CEILING * (1 - share_at(1))),
                    growth,
                    1.0,
                    left,
                    spike,
                    spike,
                    0.5,
                )
            ):
                return step
    return None


@given(st.integers(15, 3000), st.floats(0, 0.2), st.integers(1, 5), st.randoms())
def test_a_leak_is_caught_late_but_while_the_save_still_fits(steps, spike, every, noise):
    jitter = random.Random(noise.random())

    def share_at(step):
        return 0.4 + 0.6 * (step // every) / steps + jitter.uniform(0, 0.002)

    step = step_of_emergency(share_at, steps * every, spike)
    assert share_at(step + 1) + spike < 0.99
    assert share_at(step) + 1.2 * spike > 0.95 - 3 * 0.6 / steps


@given(st.integers(10, 300), st.floats(0.01, 0.1))
def test_a_sawtooth_that_peaks_at_95_percent_is_left_alone(period, depth):
    assert step_of_emergency(lambda step: 0.95 - depth * (-step % period) / period, 1500) is None


@given(st.integers(1, 8), st.integers(0, 1000))
def test_a_noisy_plateau_at_95_percent_is_left_alone_though_no_save_would_fit(warm_up, seed):
    jitter = random.Random(seed)

    def share_at(step):
        return 0.95 - jitter.uniform(0, 0.004) if step > warm_up else 0.6

    assert step_of_emergency(share_at, 1500, spike_share=0.2) is None


def test_warming_up_is_no_leak_in_a_job_whose_saves_peak_at_95_percent():
    assert (
        step_of_emergency(lambda step: 0.75 + min(step, 50) / 10_000, 500, spike_share=0.2) is None
    )


def test_a_leak_that_training_will_outrun_is_left_alone():
    def share_at(step):
        return 0.5 + step / 100

    assert step_of_emergency(share_at, 47) is not None
    assert step_of_emergency(share_at, 47, last_step=47) is None


def test_the_trend_stays_small_and_still_sees_a_slow_leak():
    trend = Trend()
    for step in range(1, 1 << 16):
        trend.add(step, CEILING - step * 1000)
    assert sum(map(len, trend._scales)) <= 4 * 16
    assert trend.growth().bytes_per_step == pytest.approx(1000)


def test_sampling_speeds_up_as_headroom_shrinks():
    times_s = [watchdog.sample_every_s(mib * MIB, 4 * GIB, GIB) for mib in (4000, 300, 150, 50)]
    assert times_s == sorted(set(times_s), reverse=True)


WAITING = ("/lib/torch/distributed/distributed_c10d.py:5 in barrier", "train.py:9 in <module>")
READING = ("train.py:7 in <module>",)


@pytest.mark.parametrize("other_threads, is_listed", [(0, True), (3, True), (100, False)])
def test_the_main_threads_stack_is_read_from_a_dump_of_all(other_threads, is_listed):
    script = f"""
import faulthandler, threading
for _ in range({other_threads}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
dumped = threading.Lock()
dumped.acquire()
threading.Timer(0, lambda: (faulthandler.dump_traceback(1), dumped.release())).start()
dumped.acquire()
"""
    dump = subprocess.check_output([sys.executable, "-c", script], text=True)
    outermost = hangs.parse_stack(dump * 2)[-1:]
    assert [frame.endswith("in <module>") for frame in outermost] == [True] * is_listed
    assert hangs.parse_stack(dump * 2) == hangs.parse_stack(dump)


@pytest.mark.parametrize(
    "stacks, odd",
    [
        ([WAITING, READING], [1]),
        ([READING, READING, ("train.py:8 in <module>",)], [2]),
        ([WAITING, (), WAITING], [1]),
        ([WAITING, WAITING], []),
        ([WAITING, READING, READING], [0]),  # on a GPU, ranks wait wherever they next need a result
    ],
)
def test_the_odd_one_out(stacks, odd):
    assert hangs.odd_ones_out(dict(zip(count(), stacks))) == odd


@pytest.mark.parametrize(
    "activity, may_spin, works",
    [
        (Activity(0, 0, {0: 1.0}, {0: [WAITING] * 3}), False, False),
        (Activity(0, 0, {0: 1.0}, {0: [READING] * 3}), True, False),
        (Activity(0, 0, {0: 1.0}, {0: [READING] * 3}), False, True),
        (Activity(0, 0, {0: 1.0}, {0: [READING, WAITING]}), True, True),
        (Activity(0, 0, {0: 0.0}, {0: [READING, WAITING]}), True, False),
        (Activity(0, 0, {0: 1.0}, {0: [READING] * 3}, frozenset({0})), True, True),
        (Activity(0, 0, {0: 0.0}, {0: [READING] * 3}, frozenset({0})), True, False),
        (Activity(0, 0, {0: 1.0}, {0: []}), False, True),
        (Activity(0, 0, {0: 1.0}, {0: []}), True, False),
        (Activity(0, 1.0, {0: 0.0}, {0: [READING]}), True, True),
        (Activity(MIB, 0, {0: 0.0}, {0: [READING]}), True, True),
        (Activity(0, 0, {0: 0.0}, {0: [("/lib/pdb.py:1 in cmdloop",)]}), True, True),
    ],
)
def test_what_counts_as_work(activity, may_spin, works):
    assert hangs.is_working(activity, [0] * may_spin) == works
