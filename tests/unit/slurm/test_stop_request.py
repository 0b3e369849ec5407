"""A stop that the user has asked for outranks whatever else ends the launch."""

from unittest.mock import Mock

import pytest

from safelaunch.causes import Cause
from safelaunch.cli.cluster import Cluster, NodeGroup
from safelaunch.failures.policy.ending import Ending
from safelaunch.multinode.one_node import Nodes
from safelaunch.slurm import requeue
from safelaunch.slurm.controller import Controller


@pytest.mark.parametrize("is_stop_wanted", [False, True])
def test_the_time_limit_requeues_no_job_that_is_to_stop(monkeypatch, is_stop_wanted):
    requeuer = Mock(has_requeued=False, **{"after.return_value": []})
    monkeypatch.setattr(Controller, "of", lambda _: Mock())
    monkeypatch.setattr(requeue, "Requeuer", lambda *_: requeuer)
    ending = Ending(Cause.TIME_LIMIT, 75, is_stop_wanted=is_stop_wanted)
    Cluster(Mock(), pytest.fail).requeue(ending, NodeGroup(Nodes()))
    assert requeuer.after.called is not is_stop_wanted
