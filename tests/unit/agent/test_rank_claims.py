"""Which rank a process takes itself for where no launcher has set RANK, as under Lightning."""

import os
import socket
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from safelaunch.agent.link import Link, started_by_a_rank
from safelaunch.protocol import RANK_VARIABLE
from safelaunch.protocol.process import RankInfo


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setitem(sys.modules, "torch.distributed", SimpleNamespace())  # half imported
    with closing(Link()) as link:
        link._socket, other_end = socket.socketpair()
        with other_end:
            yield link


def lightning(local_rank, node=0, world_size=2):
    return {"LOCAL_RANK": str(local_rank), "NODE_RANK": str(node), "WORLD_SIZE": str(world_size)}


def join_group(rank, world_size):
    vars(sys.modules["torch.distributed"]).update(
        is_initialized=lambda: True, get_rank=lambda: rank, get_world_size=lambda: world_size
    )


@pytest.mark.parametrize(
    ("environ", "group", "expected"),
    [
        ({}, None, RankInfo(0, 0, 1, 1)),
        (lightning(1), None, RankInfo(1, 1, 2, 2)),
        (lightning(1, node=1, world_size=8), None, RankInfo(5, 1, 8, 4)),
        (lightning(1, node=1, world_size=6), (3, 6), RankInfo(3, 1, 6, 2)),
        ({}, (1, 2), RankInfo(1, 1, 2, 2)),
        (lightning(1) | {"RANK": "1"}, (0, 1), RankInfo(1, 1, 2, 2)),
    ],
)
def test_the_rank_comes_from_rank_or_the_process_group_or_the_rest(link, environ, group, expected):
    os.environ.update(environ)
    if group:
        join_group(*group)
    assert link.claim_rank() == expected


def test_a_rank_stays_what_it_was_after_lightning_has_torn_down(link):
    os.environ.update(lightning(1))
    link.claim_rank()
    del os.environ["WORLD_SIZE"]
    assert link.claim_rank() == RankInfo(1, 1, 2, 2)


def test_lightnings_first_process_is_rank_0_once_it_starts_a_peer(link):
    link.claim_rank_if_starting_a_peer(lightning(1) | {"RANK": "1"})  # as any launcher does
    assert link.rank_info is None
    os.environ.update(lightning(0))
    link.claim_rank_if_starting_a_peer(lightning(1))
    assert link.rank_info == RankInfo(0, 0, 2, 2)


@pytest.mark.parametrize(
    ("parents_local_rank", "environ", "is_only_a_helper"),
    [
        (None, lightning(1), False),
        (0, lightning(2, world_size=4), False),
        (None, lightning(0), True),
        (0, lightning(0), True),
        (1, lightning(1), True),
        (None, lightning(0) | {"RANK": "0"}, False),
        (0, lightning(1) | {"RANK": "1"}, True),
    ],
)
def test_a_rank_may_start_its_peers(link, parents_local_rank, environ, is_only_a_helper):
    os.environ.update(environ | {RANK_VARIABLE: f"{os.getppid()}:{parents_local_rank}"})
    assert started_by_a_rank() == is_only_a_helper
