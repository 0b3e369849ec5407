"""From one snapshot of an attempt: go on, save, stop or kill."""

from dataclasses import replace
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.causes import Cause
from safelaunch.failures.policy.diagnosis import Diagnosis
from safelaunch.supervisor.policy import Action, Finding, Route, Signalled, Snapshot, Stop, decide

TRAINING = Snapshot(100, Stop(), grace_period_s=30, are_deferring=True, can_save_on_demand=True)
LOOP = replace(TRAINING, can_save_on_demand=False)
FORECAST = Diagnosis(Cause.RESCUED)


def after(snapshot, event):
    return replace(snapshot, stop=decide(replace(snapshot, event=event)).stop)


SIGNALLED = after(TRAINING, Signalled(SIGTERM))
SAVING = after(TRAINING, Finding(FORECAST, has_time_to_save=True))


@pytest.mark.parametrize(
    "snapshot, changes, action, route",
    [
        (TRAINING, {}, Action.GO_ON, None),
        (TRAINING, {"event": Signalled(SIGTERM)}, Action.SAVE, None),
        (TRAINING, {"event": Signalled(SIGUSR1, has_handler=True)}, Action.GO_ON, Route.HANDLERS),
        (TRAINING, {"event": Signalled(SIGHUP, has_handler=True)}, Action.SAVE, None),
        (TRAINING, {"event": Signalled(SIGQUIT)}, Action.STOP, Route.WHOLE_JOB),
        (TRAINING, {"event": Signalled(SIGINT, True)}, Action.STOP, Route.ALREADY_THERE),
        (TRAINING, {"event": Finding(FORECAST, False)}, Action.KILL, None),
        (TRAINING, {"launcher_status": 0}, Action.ENDED, None),
        (TRAINING, {"launcher_status": -SIGTERM}, Action.SAVE, None),
        (TRAINING, {"has_killed_rank": True}, Action.ENDED, None),
        (TRAINING, {"failed_elsewhere_for_s": 0}, Action.ENDED, None),
        (LOOP, {"event": Signalled(SIGTERM), "next_own_save_s": 29}, Action.SAVE, None),
        (LOOP, {"event": Signalled(SIGTERM), "next_own_save_s": 31}, Action.STOP, Route.WHOLE_JOB),
        (SAVING, {}, Action.GO_ON, None),
        (SAVING, {"has_saved": True}, Action.KILL, None),
        (SAVING, {"save_has_failed": True}, Action.GO_ON, None),
        (SAVING, {"failed_elsewhere_for_s": 1}, Action.GO_ON, None),
        (SAVING, {"failed_elsewhere_for_s": 6}, Action.ENDED, None),
        (SIGNALLED, {"event": Signalled(SIGTERM)}, Action.GO_ON, None),
        (SIGNALLED, {"event": Signalled(SIGINT)}, Action.KILL, None),
        (SIGNALLED, {"launcher_status": -SIGTERM}, Action.GO_ON, None),
        (SIGNALLED, {"has_saved": True}, Action.STOP, Route.SAVED_RANKS),
        (SIGNALLED, {"has_saved": True, "have_handler": True}, Action.STOP, Route.RANK_HANDLERS),
        (SIGNALLED, {"save_has_failed": True}, Action.STOP, Route.WHOLE_JOB),
        (SIGNALLED, {"now_s": 131}, Action.KILL, None),
        (SIGNALLED, {"now_s": 131, "is_writing": True}, Action.GO_ON, None),
    ],
)
def test_what_is_decided(snapshot, changes, action, route):
    decision = decide(replace(snapshot, **changes))
    assert (decision.action, decision.route) == (action, route)


def test_a_ctrl_c_that_the_script_has_dealt_with_lapses():
    interrupted = after(TRAINING, Signalled(SIGINT))
    assert decide(replace(interrupted, now_s=159)).stop.signal == SIGINT
    assert decide(replace(interrupted, now_s=161)).stop == Stop()


FACTS = ["are_deferring", "have_handler", "is_finishing", "has_saved", "save_has_failed"]


@given(
    st.sampled_from([TRAINING, LOOP, SIGNALLED, SAVING]),
    st.fixed_dictionaries({name: st.booleans() for name in FACTS}),
    st.sampled_from([None, 0, -SIGTERM]),
)
def test_with_no_news_the_decisions_come_to_rest(snapshot, facts, status):
    snapshot, actions = replace(snapshot, launcher_status=status, **facts), []
    for _ in range(3):
        decision = decide(snapshot)
        snapshot = replace(snapshot, stop=decision.stop)
        actions.append(decision.action)
    assert actions[-1] not in (Action.SAVE, Action.STOP)


def test_a_requested_stop_has_no_deadline_and_is_called_off_if_its_save_fails():
    stopping = after(TRAINING, Finding(Diagnosis(Cause.STOPPED), has_time_to_save=True))
    assert decide(replace(stopping, now_s=10_000)).action is Action.GO_ON
    saved = decide(replace(stopping, has_saved=True))
    assert (saved.action, saved.reason.cause) == (Action.KILL, Cause.STOPPED)
    failed = decide(replace(stopping, save_has_failed=True))
    assert (failed.action, failed.stop) == (Action.GO_ON, Stop())
