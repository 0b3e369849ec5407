import mmap
import os
import stat
import tempfile
from pathlib import Path

import pytest

from safelaunch.host.processes import Effort
from safelaunch.loading.handler import LoadHandler
from safelaunch.loading.turns import TurnQueue
from safelaunch.protocol import Notice, Proceed
from safelaunch.protocol.loading import (
    AboutToBroadcast,
    AboutToWait,
    Loaded,
    Share,
    SkipInBroadcast,
    Turn,
    TurnOver,
    WantToLoad,
    WroteShared,
)
from safelaunch.protocol.process import RankInfo
from safelaunch.remedies.table import CONCURRENT_LOADS, SHARE_WEIGHTS
from safelaunch.sizes import MIB

MODEL = WantToLoad("llama", 10 * MIB, shareable=True)
FILE = WantToLoad("weights.pt", 10 * MIB, shareable=False)


class FakeRank:
    def __init__(self, number):
        self.pid = os.getpid()
        self.info = RankInfo(number, number, 4, 4)
        self.answers = []

    def answer(self, message):
        self.answers.append(message)


@pytest.fixture
def ranks():
    return [FakeRank(number) for number in range(4)]


@pytest.fixture
def lines():
    return []


@pytest.fixture
def make_handler(tmp_path, monkeypatch, lines):
    monkeypatch.setenv("SAFELAUNCH_SCRATCH_DIRS", str(tmp_path))

    def make(headroom_mib, setting="auto", **adjustments):
        return LoadHandler(
            share_weights=setting,
            adjustments=adjustments,
            scratch_name="ours",
            headroom_bytes=lambda: headroom_mib * MIB,
            say=lines.append,
        )

    return make


def all_ask(handler, ranks, request):
    for rank in ranks:
        assert handler.handle(rank, request)


def answered(ranks):
    return [bool(rank.answers) for rank in ranks]


def test_a_comfortable_job_loads_at_once_and_in_silence(make_handler, ranks, lines, tmp_path):
    handler = make_handler(1000)
    all_ask(handler, ranks, MODEL)
    assert [rank.answers for rank in ranks] == [[Turn(outlasts_load=False)]] * 4
    assert (handler.concurrent_loads, handler.unshared_copies) == (4, 4)
    assert lines == list(tmp_path.iterdir()) == []
    assert not handler.handle(ranks[0], Notice("for another desk"))


@pytest.mark.parametrize(("headroom_mib", "adjustments"), [(50, {}), (1000, {SHARE_WEIGHTS: 1})])
def test_all_ranks_share_one_private_folder(
    make_handler, ranks, lines, tmp_path, headroom_mib, adjustments
):
    handler = make_handler(headroom_mib, **adjustments)
    all_ask(handler, ranks, MODEL)
    (share,) = ranks[0].answers
    assert list(share.keep_free_bytes_by_folder) == [str(tmp_path / "ours")]
    assert all(rank.answers == [share] for rank in ranks)
    assert stat.S_IMODE((tmp_path / "ours").stat().st_mode) == 0o700
    assert handler.unshared_copies == 0
    assert [line.partition(";")[0] for line in lines] == [
        "4 ranks share one copy of llama (10 MiB)"
    ]


def test_a_second_model_counts_copies_of_the_first_that_are_yet_to_come(make_handler, ranks):
    handler = make_handler(100)
    for message in (MODEL, Loaded(), TurnOver(), MODEL):
        handler.handle(ranks[0], message)
    assert [type(answer) for answer in ranks[0].answers] == [Turn, Share]


def test_a_folder_that_is_not_ours_alone_means_turns(make_handler, ranks, lines, tmp_path):
    (tmp_path / "elsewhere").mkdir(0o700)
    (tmp_path / "ours").symlink_to(tmp_path / "elsewhere")
    handler = make_handler(15)
    all_ask(handler, ranks, MODEL)
    assert [rank.answers for rank in ranks] == [[Turn(outlasts_load=True)], [], [], []]
    assert len(lines) == 1
    assert lines[0].startswith("not sharing llama: no room for 10 MiB")
    assert handler.unshared_copies == 0  # forcing it on would not help


def test_as_many_load_as_fit_and_a_dead_rank_frees_its_turn(make_handler, ranks):
    handler = make_handler(30)
    all_ask(handler, ranks, FILE)
    assert answered(ranks) == [True, True, False, False]
    handler.drop(ranks[2])
    handler.drop(ranks[0])
    assert answered(ranks) == [True, True, False, True]
    assert handler.concurrent_loads == 2


def test_a_cap_holds_past_the_load_and_a_holder_never_queues(make_handler, ranks):
    handler = make_handler(1000, **{CONCURRENT_LOADS: 1})
    all_ask(handler, ranks, FILE)
    handler.handle(ranks[0], Loaded())
    handler.handle(ranks[0], FILE)
    assert [len(rank.answers) for rank in ranks] == [2, 0, 0, 0]
    handler.handle(ranks[0], TurnOver())
    assert answered(ranks) == [True, True, False, False]


def test_no_collective_begins_while_ranks_are_queued(make_handler, ranks):
    handler = make_handler(1000, **{CONCURRENT_LOADS: 1})
    all_ask(handler, ranks, FILE)
    for done, rank in enumerate(ranks[:3], start=1):
        for message in (Loaded(), TurnOver(), AboutToWait()):
            handler.handle(rank, message)
        assert [Proceed() in each.answers for each in ranks[:done]] == [done == 3] * done


def test_the_rest_load_together_once_a_load_has_proved_cheap(ranks):
    queue = TurnQueue(None, lambda: 15 * MIB, lambda _: Effort())
    for rank in ranks:
        queue.join(rank, FILE, is_tight=True)
    assert answered(ranks) == [True, False, False, False]
    queue.note_loaded(ranks[0])
    queue.tick(0.1)
    assert all(answered(ranks))


@pytest.mark.parametrize(
    ("activity_at", "keeps_turn"),
    [
        (lambda now_s: Effort(cpu_s=now_s), True),
        (lambda now_s: Effort(disk_read_bytes=now_s), True),
        (lambda now_s: Effort(wants_to_run=True), True),
        (lambda now_s: Effort(cpu_s=now_s / 50), False),
    ],
    ids=["computing", "reading", "starved", "polling"],
)
def test_only_an_idle_holder_loses_its_turn(ranks, activity_at, keeps_turn):
    now_s = 0
    queue = TurnQueue(1, lambda: 1000 * MIB, lambda _: activity_at(now_s))
    for rank in ranks[:2]:
        queue.join(rank, FILE, is_tight=True)
    for now_s in range(10):
        queue.tick(now_s)
    assert answered(ranks[:2]) == [True, not keeps_turn]


def test_a_long_load_says_who_works_and_who_waits(make_handler, ranks, lines):
    handler = make_handler(15)
    handler.tick(0)
    all_ask(handler, ranks, FILE)
    handler.tick(1)
    handler.tick(5)
    assert lines == []
    handler.tick(11)
    handler.tick(12)
    assert lines == [
        "loading weights.pt (10 MiB): rank 0 is loading; ranks 1, 2, 3 wait for a turn"
    ]


def test_a_long_conversion_says_how_far_it_is(make_handler, ranks, lines):
    handler = make_handler(15)
    all_ask(handler, ranks[:2], MODEL)
    handler.tick(1)
    handler.handle(ranks[1], WroteShared(4 * MIB))
    handler.tick(11)
    assert lines[-1] == (
        "loading llama (4 MiB of 10 MiB converted): rank 1 converts; rank 0 waits to map it"
    )


def test_shared_memory_is_counted_and_given_back_once_nobody_maps_it(
    make_handler, ranks, monkeypatch
):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        monkeypatch.setenv("SAFELAUNCH_SCRATCH_DIRS", parent)
        handler = make_handler(15)
        handler.handle(ranks[0], MODEL)
        (file := Path(parent, "ours", "tensor")).write_bytes(bytes(MIB))
        handler.handle(ranks[0], Loaded())
        with file.open() as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ):
            for now_s in range(1, 20):
                handler.tick(now_s)
            assert handler.shared_memory_bytes == make_handler(15).shared_memory_bytes == MIB
        for now_s in range(20, 30):
            handler.tick(now_s)
        assert (handler.shared_memory_bytes, file.exists()) == (0, False)


def offer(*names):
    return AboutToBroadcast([0, 1], 0, list(names))


def test_a_broadcast_is_cut_short_only_once_every_member_has_asked(make_handler, ranks):
    handler = make_handler(15)
    handler.handle(ranks[0], offer("a", "b"))
    assert ranks[0].answers == []
    handler.handle(ranks[1], offer("a", "c"))
    assert ranks[0].answers == ranks[1].answers == [SkipInBroadcast([0])]


def test_a_member_that_shares_nothing_does_not_wait(make_handler, ranks):
    handler = make_handler(15)
    handler.handle(ranks[0], offer())
    assert ranks[0].answers == [SkipInBroadcast([])]
    handler.handle(ranks[1], offer("a"))
    assert ranks[1].answers == [SkipInBroadcast([])]


def test_a_member_that_comes_too_late_skips_nothing_either(make_handler, ranks):
    handler = make_handler(15)
    handler.handle(ranks[0], offer("a"))
    handler.tick(31)
    handler.handle(ranks[1], offer("a"))
    assert ranks[0].answers == ranks[1].answers == [SkipInBroadcast([])]
