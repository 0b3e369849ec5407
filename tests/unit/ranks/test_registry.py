import socket
from contextlib import closing

import pytest

from safelaunch.protocol.process import ChildExited, RankInfo
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank


@pytest.mark.parametrize("later_s, blamed", [(0.5, [1]), (60, [])])
def test_a_rank_that_never_reported_is_not_blamed_for_a_later_command(
    tmp_path, monkeypatch, later_s, blamed
):
    with (
        closing(RankRegistry(0, {}, False, tmp_path)) as registry,
        socket.socket(socket.AF_UNIX) as end,
    ):
        monkeypatch.setattr("time.monotonic", lambda: 100)
        registry.handle(Rank(end), ChildExited(pid=7, status=-9, rank=1))
        monkeypatch.setattr("time.monotonic", lambda: 100 + later_s)
        registry.handle(Rank(end), RankInfo(rank=0, local_rank=0, world_size=2, local_world_size=2))
        assert [each.rank for each in registry.failures()] == blamed
