"""What the ranks of an engine are told, and which remedies their reports call for."""

import copy

import pytest

from safelaunch.causes import Cause
from safelaunch.errors import DifferentJobError
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.protocol import Proceed
from safelaunch.protocol.engines import (
    AboutToRead,
    AboutToSave,
    Flattened,
    HowToRead,
    LoadsWhole,
    LowMemorySave,
    ReadsZeroSettings,
    SaveCost,
    WantToFlatten,
)
from safelaunch.protocol.process import RankInfo
from safelaunch.remedies.engines import ENGINE_REMEDIES
from safelaunch.remedies.row import Usage
from safelaunch.remedies.table import Table
from safelaunch.settings import resolve_settings
from safelaunch.sharding.handler import EngineHandler
from safelaunch.sharding.policy import adjusted, spill_folder
from safelaunch.sizes import GIB, MIB

OFFLOADED = {
    "stage": 3,
    "sub_group_size": 10**8,
    "stage3_gather_16bit_weights_on_model_save": True,
    "offload_optimizer": {"device": "cpu"},
    "offload_param": {"device": "cpu", "pin_memory": True},
}
ALL_REMEDIES = {row.name: 1 for row in ENGINE_REMEDIES}


class Rank:
    def __init__(self, number, world_size):
        self.info = RankInfo(number, number, world_size, 4)
        self.world_size, self.phase, self.answers = world_size, "setup", []
        self.answer = self.answers.append


class Node:
    def __init__(self, headroom_gib=10, adjustments=(), world_size=4, **settings):
        self.headroom_bytes = headroom_gib * GIB
        self.said, self.history = [], History([])
        self.ranks = [Rank(number, world_size) for number in range(4)]
        self.handler = EngineHandler(
            resolve_settings(settings, {}),
            self.history,
            self.said.append,
            lambda: dict(adjustments),
            lambda: self.headroom_bytes,
        )

    def ask(self, message, number=0):
        """None while the rank has to wait."""
        rank = self.ranks[number]
        assert self.handler.handle(rank, message)
        return rank.answers.pop() if rank.answers else None

    def remedies(self, phase):
        """All that would help, opt-in or not."""
        usage = Usage(engine=self.handler.usage())
        rows = (row for row in ENGINE_REMEDIES if phase in row.phases)
        return [row.name for row in rows if row.next_value(usage)]


@pytest.mark.parametrize(
    ("node", "spike_gib", "is_low_memory"),
    [
        ({}, 1, False),
        ({}, 6, True),
        ({"light_engine": "on"}, 1, True),
        ({"light_engine": "off"}, 20, False),
        ({"disable_remedies": "light_engine"}, 20, False),
        ({"adjustments": {"light_engine": 1}}, 1, True),
    ],
)
def test_a_save_is_light_if_its_spike_may_not_fit(node, spike_gib, is_low_memory):
    answer = Node(**node).ask(AboutToSave(spike_gib * GIB, MIB))
    assert isinstance(answer, LowMemorySave if is_low_memory else Proceed)


def test_each_save_is_looked_at_and_a_light_one_is_light_on_every_rank():
    node, request = Node(), AboutToSave(2 * GIB, 0)
    assert node.ask(request) == Proceed()
    node.headroom_bytes = 3 * GIB
    assert node.ask(request) == LowMemorySave(None)
    node.headroom_bytes = 50 * GIB
    assert node.ask(request, 1) == LowMemorySave(None)
    assert node.said == [
        "saving without a host copy of the model (up to 2 GiB less; 3 GiB is free)"
    ]


def test_a_rank_that_made_its_copy_is_remembered_when_the_next_does_not():
    node = Node()
    node.ask(AboutToSave(4 * GIB, 0))
    node.headroom_bytes = 6 * GIB
    assert node.ask(AboutToSave(4 * GIB, 0), 1) == LowMemorySave(None)
    assert node.remedies("save") == ["light_engine"]


def test_the_first_rank_chooses_a_saves_folder_for_all(monkeypatch):
    free_bytes = {"/scratch": 17 * GIB}
    monkeypatch.setattr("safelaunch.sharding.handler.free_disk_bytes", lambda _: free_bytes)
    node, request = Node(), AboutToSave(8 * GIB, 8 * GIB)
    assert node.ask(request) == LowMemorySave("/scratch")
    free_bytes["/scratch"] -= 2 * GIB
    assert node.ask(request, 1) == LowMemorySave("/scratch")
    assert node.ask(request) == LowMemorySave(None)  # the next save


def test_a_resume_counts_every_local_rank():
    assert Node().ask(AboutToRead(GIB)) == HowToRead(False)
    assert Node().ask(AboutToRead(2 * GIB)) == HowToRead(True)


def test_without_disk_room_the_least_spike_is_the_whole_one():
    node = Node()
    for number in range(4):
        node.ask(SaveCost(plain_bytes=GIB, low_memory_bytes=MIB), number)
    assert node.handler.least_save_spike_bytes == 4 * MIB
    assert node.ask(AboutToSave(1 << 60, 1 << 60)) == LowMemorySave(None)
    assert "no disk has room" in node.said[-1] and node.handler.least_save_spike_bytes == 4 * GIB


def test_a_spill_leaves_room_for_the_checkpoint():
    assert spill_folder({"/small": 15 * GIB, "/large": 25 * GIB}, 10 * GIB) == "/large"


def test_as_many_flatten_at_once_as_fit_and_a_dead_rank_frees_its_turn():
    node = Node(headroom_gib=9)
    answers = [node.ask(WantToFlatten(2 * GIB), number) for number in range(4)]
    assert answers == [Proceed(), Proceed(), None, None]
    node.ask(Flattened(), 0)
    assert (node.ranks[2].answers, node.ranks[3].answers) == ([Proceed()], [])
    node.handler.drop(node.ranks[1])
    assert node.ranks[3].answers == [Proceed()]
    assert node.said == ["ZeRO flattens the weights on 2 ranks at a time"]


def test_a_spike_that_was_let_through_is_the_first_thing_to_change():
    node = Node()
    node.ask(ReadsZeroSettings(OFFLOADED, trains_on_host=False))
    node.ask(AboutToRead(MIB))
    assert node.remedies("resume") == [
        "light_engine",
        "pipelined_loading",
        "unpinned",
        "no_offload",
    ]
    node.ask(AboutToRead(5 * GIB))
    assert node.remedies("resume") == ["unpinned", "no_offload"]


@pytest.mark.parametrize(("world_size", "loads_own_shard"), [(8, True), (4, False)])
def test_loading_is_not_pipelined_where_that_would_hang(world_size, loads_own_shard):
    node = Node(world_size=world_size, light_engine="off")
    node.ask(ReadsZeroSettings({"stage": 3}, False, loads_own_shard=loads_own_shard))
    node.ask(AboutToRead(GIB))
    assert node.remedies("resume") == []


@pytest.mark.parametrize(
    ("on_host", "names"), [(True, ["live_parameters"]), (False, ["unpinned", "no_offload"])]
)
def test_only_what_is_host_ram_on_this_device_is_cut(on_host, names):
    node = Node()
    node.ask(ReadsZeroSettings(OFFLOADED, on_host))
    assert node.remedies("train") == names


def test_zero_init_waits_for_the_opt_in():
    node = Node()
    assert node.ask(LoadsWhole()) == Proceed()
    situation = (Cause.OUT_OF_MEMORY, frozenset({"load"}), Usage(engine=node.handler.usage()), {})
    assert Table().next_changes(*situation) == ()
    (change,) = Table(allowed=frozenset({"zero_init"})).next_changes(*situation)
    assert change.name == "zero_init"


@pytest.mark.parametrize(
    ("calls", "saves", "phase", "is_offered"),
    [
        ({0: {}}, {}, "setup", True),
        ({0: {}}, {1: "a checkpoint"}, "setup", False),
        ({0: {}}, {}, "resume", False),
        ({LOOP_CALL: {}}, {}, "setup", False),
        ({}, {}, "setup", False),
    ],
)
def test_nvme_is_only_for_a_run_with_nothing_to_resume(tmp_path, calls, saves, phase, is_offered):
    node = Node(nvme_dir=str(tmp_path))
    node.history.calls, node.history.saves, node.ranks[0].phase = calls, saves, phase
    node.ask(ReadsZeroSettings(OFFLOADED, trains_on_host=False))
    assert ("nvme_offload" in node.remedies("setup")) == is_offered


@pytest.mark.parametrize(
    ("stated", "value", "expected"),
    [(None, 10**8, 10**8), (1e9, 10**8, 10**8), (1e6, 10**8, 1e6), (1e9, 1, 1e9)],
)
def test_nvme_takes_the_optimizer_in_sub_groups_that_save_something(stated, value, expected):
    result = adjusted(OFFLOADED | {"sub_group_size": stated}, {"nvme_offload": value}, "/nvme")
    assert result["sub_group_size"] == expected
    assert result["offload_param"] == OFFLOADED["offload_param"]


def test_a_rank_that_copies_nothing_follows_the_others():
    node = Node(headroom_gib=10)
    assert node.ask(AboutToSave(0, 0), 1) == Proceed()
    assert not node.handler.usage().had_its_way
    node.ask(AboutToSave(6 * GIB, 0))
    assert node.ask(AboutToSave(0, 0), 1) == LowMemorySave(None)
    assert Node(light_engine="on").ask(AboutToSave(0, 0), 1) == LowMemorySave(None)
    assert Node(light_engine="off").ask(AboutToSave(0, 0), 1) == Proceed()


def test_a_run_on_nvme_does_not_go_on_without_it(tmp_path):
    request = ReadsZeroSettings(OFFLOADED, trains_on_host=False)
    section = Node(adjustments={"nvme_offload": 1}, nvme_dir=str(tmp_path)).ask(request).section
    assert section["offload_optimizer"] == {"device": "nvme", "nvme_path": str(tmp_path)}
    with pytest.raises(DifferentJobError, match="--nvme-dir"):
        Node(adjustments={"nvme_offload": 1}).ask(request)


@pytest.mark.parametrize(
    "section", [OFFLOADED, {"stage": 2, "offload_optimizer": {"device": "none"}}, {"stage": 3}]
)
def test_no_remedy_changes_the_layout_of_the_shards_or_the_users_dict(section):
    before = copy.deepcopy(section)
    result = adjusted(section, ALL_REMEDIES, "/nvme")
    assert section == before
    for key in ("stage", "sub_group_size"):
        assert result.get(key) == section.get(key)
    if section is not OFFLOADED:
        assert result.get("offload_optimizer") == section.get("offload_optimizer")
