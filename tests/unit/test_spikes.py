"""What the watchdog takes for the spike of a save or an evaluation."""

from types import SimpleNamespace

import pytest

from safelaunch.policy.budget import Budget
from safelaunch.protocol import Phase
from safelaunch.supervisor.watch.gauge import Reading
from safelaunch.supervisor.watch.pulse import Pulse
from safelaunch.supervisor.watch.watchdog import Spikes, Watchdog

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
    watchdog = Watchdog(spikes, Pulse(0), None, reading(0, before))
    for time_s, (seen, used) in enumerate(samples, 1):
        watchdog.observe(reading(time_s, used), [SimpleNamespace(phase=seen, boundaries=1)])
    assert (spikes.save_bytes if phase == Phase.SAVE else spikes.evaluation_bytes) == expected
