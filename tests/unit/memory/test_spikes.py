"""What the watchdog takes for the spike of a save or an evaluation."""

from types import SimpleNamespace

import pytest

from safelaunch.host.policy import Budget
from safelaunch.memory.gauge import Reading
from safelaunch.memory.watchdog import Spikes, Watchdog
from safelaunch.protocol import Phase
from safelaunch.ranks.registry import ProgressClock
from safelaunch.sizes import MIB

LIMIT = Budget(1000, "a test")


def reading(time_s, used):
    return Reading(time_s, used, LIMIT.bytes - used, LIMIT, LIMIT.bytes - used, True)


@pytest.mark.parametrize("phase", [Phase.SAVE, Phase.EVALUATE])
@pytest.mark.parametrize(
    ("before", "during", "after", "expected"),
    [
        pytest.param(500, [500, 700, 600], 500, 200, id="plain"),
        pytest.param(500, [550, 550], 550, 0, id="the step grew after the last sample"),
        pytest.param(500, [550, 750], 550, 200, id="it did, and then came a spike"),
        pytest.param(500, [700], 500, 200, id="the first sample came late"),
        pytest.param(500, [500, 700], 700, 200, id="the memory was kept"),
        pytest.param(500, [500, 700], 300, 200, id="more was given back than taken"),
        pytest.param(800, [500, 700], 500, 200, id="the last sample saw the step's own peak"),
        pytest.param(500, [500, 900], None, 400, id="killed in it"),
    ],
)
def test_a_spike_is_measured_from_the_level_that_the_step_left(
    phase, before, during, after, expected
):
    samples = [(Phase.TRAIN, before), *((phase, used) for used in during)]
    if after is not None:
        samples.append((Phase.TRAIN, after))
    spikes = Spikes()
    watchdog = Watchdog(spikes, ProgressClock(0), None, reading(0, before))
    for time_s, (seen, used) in enumerate(samples, 1):
        watchdog.observe(reading(time_s, used), [SimpleNamespace(phase=seen, boundaries=1)])
    assert (spikes.save_bytes if phase == Phase.SAVE else spikes.evaluation_bytes) == expected


def test_an_evaluation_whose_end_is_seen_late_does_not_make_steps_look_fast():
    watchdog = Watchdog(Spikes(), ProgressClock(0), None, reading(0, 0))
    samples = [(step, Phase.TRAIN, step) for step in range(1, 9)]
    samples += [(8.01, Phase.EVALUATE, 8), (9, Phase.TRAIN, 9)]
    for time_s, phase, step in samples:
        headroom_bytes = (100 - step) * MIB
        sample = Reading(time_s, step * MIB, headroom_bytes, LIMIT, headroom_bytes, True)
        watchdog.observe(sample, [SimpleNamespace(phase=phase, boundaries=step)])
    assert watchdog.outlook(None, 9, 0).step_s == 1
