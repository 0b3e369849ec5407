"""When a safety checkpoint is due."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.causes import Cause
from safelaunch.checkpoints.policy.safety import Exposure, exposure_before, interval_s
from safelaunch.errors import UsageError
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import AttemptBegan, AttemptEnded
from safelaunch.memory.policy.watchdog import has_room_for
from safelaunch.settings import resolve_settings
from safelaunch.sizes import GIB


@given(st.floats(60, 1e7), st.integers(0, 1000), st.floats(0.001, 3600))
def test_auto_takes_under_2_percent_and_saves_no_less_often_after_a_death(run_s, deaths, save_s):
    wait_s = interval_s("auto", Exposure(run_s, deaths), save_s)
    assert save_s / (save_s + wait_s) < 0.02
    assert interval_s("auto", Exposure(run_s, deaths + 1), save_s) <= wait_s


def test_auto_follows_young_and_daly_and_waits_out_the_first_minute():
    assert interval_s("auto", Exposure(59, 3), 0.01) == math.inf
    assert interval_s("auto", Exposure(100, 0), 0.5) == 60
    assert interval_s("auto", Exposure(7200, 8), 0.5) == 30
    assert interval_s("off", Exposure(7200, 8), 0.5) == math.inf
    assert interval_s(5.0, Exposure(0, 0), 100) == 5


def test_only_sudden_deaths_in_training_count_and_only_the_time_that_attempts_ran():
    records, endings = [], [(Cause.KILLED, 5), (Cause.TERMINATED, 9), (Cause.KILLED, None), None]
    for start_s, ending in zip((0, 1000, 2000, 3000), endings, strict=True):
        records.append(AttemptBegan({}, [], None, time_s=start_s))
        if ending:
            records.append(
                AttemptEnded(ending[0], {}, {}, last_step=ending[1], time_s=start_s + 10)
            )
    records.append(AttemptBegan({}, [], None, time_s=9000))
    assert exposure_before(History(records)) == Exposure(30, 2)


def test_a_save_needs_its_spike_and_the_watchdogs_margin():
    assert has_room_for(10 * GIB, 15 * GIB, 100 * GIB)
    assert not has_room_for(10 * GIB, 13 * GIB, 100 * GIB)


@pytest.mark.parametrize(
    "typed, every",
    [
        ("Auto", "auto"),
        ("False", "off"),
        ("0", "off"),
        ("90s", 90),
        ("1.5 H", 5400),
        ("10min", 600),
    ],
)
def test_the_setting(typed, every):
    assert resolve_settings({"checkpoint_every": typed}, {}).checkpoint_every == every


@pytest.mark.parametrize("typed", ["500", "1", "0s", "-5m", "often", "9" * 99 + "s"])
def test_a_bare_number_might_be_steps_and_is_refused(typed):
    with pytest.raises(UsageError, match="a time with its unit"):
        resolve_settings({"checkpoint_every": typed}, {})
