import socket
from contextlib import closing

import pytest

from safelaunch.protocol.process import ChildExited, RankInfo
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Rank


@pytest.mark.parametrize("later_s, blamed", [(0.5, [1]), (60, [])])
def test_a_rank_that_never_reported_is_not_blamed_for_a_later_command(
    tmp_path, monkeypatch, later_s, blamed
):
    with closing(Roster(0, {}, False, tmp_path)) as roster, socket.socket(socket.AF_UNIX) as end:
        monkeypatch.setattr("time.monotonic", lambda: 100)
        roster.handle(Rank(end), ChildExited(pid=7, status=-9, rank=1))
        monkeypatch.setattr("time.monotonic", lambda: 100 + later_s)
        roster.handle(Rank(end), RankInfo(rank=0, local_rank=0, world_size=2, local_world_size=2))
        assert [each.rank for each in roster.failures()] == blamed
