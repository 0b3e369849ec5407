"""A failure in one of the supervisor's duties costs one line, and nothing else."""

import socket
from dataclasses import fields
from operator import attrgetter
from unittest.mock import Mock

import pytest

from safelaunch.causes import Cause
from safelaunch.errors import DifferentJobError, UsageError
from safelaunch.failures.policy.ending import Ending, LaunchOverError
from safelaunch.journal.policy.history import History
from safelaunch.multinode.coordinator import Coordinator
from safelaunch.multinode.during_attempt import NodesInAttempt
from safelaunch.multinode.policy.agreement import GoPassive
from safelaunch.protocol import Proceed, answer_heading, encode
from safelaunch.protocol.emergency import AtTarget, MayStop
from safelaunch.ranks.server import Rank, Request
from safelaunch.supervisor.attempt import Attempt, Duty

DUTIES = ["nodes.tick", "emergency_save.tick", "at_loop_save", "first", "second"]
NO_DISK = OSError("no disk")


def take_a_turn(failing_duty, error):
    parts = Mock()
    parts.server.receive.return_value = parts.signals.take.return_value = []
    parts.registry.ranks.return_value = parts.registry.failures.return_value = []
    parts.at_loop_save.return_value = parts.first.return_value = parts.second.return_value = []
    parts.nodes.alarmed_for_s.return_value = parts.emergency_save.saved_step = None
    parts.emergency_save.tick.return_value = False
    parts.tree.statuses = {}
    attrgetter(failing_duty)(parts).side_effect = error
    given = {
        each.name: getattr(parts, each.name) for each in fields(Attempt) if each.name[0] != "_"
    }
    duties = [Duty("one", parts.first), Duty("another", parts.second)]
    assert Attempt(**given | {"duties": duties, "tick_every_s": lambda: 1})._turn(0) is None
    return parts


@pytest.mark.parametrize("duty", DUTIES)
def test_a_duty_fails_alone(duty):
    parts = take_a_turn(duty, NO_DISK)
    assert all(attrgetter(each)(parts).called for each in [*DUTIES, "signals.take"])
    (line,) = parts.say.call_args_list
    assert line.args[0].endswith("OSError: no disk")


@pytest.mark.parametrize("duty", DUTIES)
@pytest.mark.parametrize(
    "error",
    [LaunchOverError(Ending(Cause.NODE_LOST, 1, ("gone",))), DifferentJobError(), UsageError()],
)
def test_a_deliberate_error_ends_the_attempt(duty, error):
    with pytest.raises(type(error)):
        take_a_turn(duty, error)


@pytest.fixture
def team():
    team = NodesInAttempt(Coordinator(Mock(receive=lambda _: []), 0, 1))
    team.attach(Mock(history=History([])), Mock(), Mock(), Mock())
    team.begin_attempt(1)
    return team


@pytest.mark.parametrize("failing", ["condition", "action", "poll", "going passive"])
def test_a_failure_keeps_no_other_action_waiting(team, failing):
    fail, later = Mock(side_effect=NO_DISK), Mock()
    if failing == "condition":
        team._of_node.add(fail, Mock())
    elif failing == "action":
        team._of_node.add(lambda: True, fail)
    elif failing == "poll":
        team._coordinator.poll = fail
    else:
        team._coordinator.offer((), GoPassive("a reason"))
        team.go_passive = fail
    team._of_node.add(lambda: True, later)
    team.vote_on_save("rescue", True, True, later)
    team.tick()
    assert later.call_count == 2 and team._say.call_count == 1


def test_a_rank_goes_on_when_its_deferred_answer_fails(team):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        rank = Rank(ours)
        rank.unanswered += [Request(1, "Proceed", MayStop), Request(2, "EmergencyPlan", AtTarget)]

        def vote():
            team.vote_on_save("rescue", True, True, Mock(side_effect=NO_DISK))

        with rank.handling(rank.unanswered[1]):
            team.in_turn(rank, AtTarget(False), vote)
        team.tick()
        assert theirs.recv(100, socket.MSG_DONTWAIT) == answer_heading(2) + encode(Proceed())
