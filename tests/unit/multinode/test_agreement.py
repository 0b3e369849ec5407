import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.causes import Cause
from safelaunch.errors import DifferentJobError
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import Choice, LeadersRun, PastRun, follow
from safelaunch.journal.policy.records import Joined, Saved, WentPassive
from safelaunch.multinode import channel
from safelaunch.multinode.channel import Event, Meeting, job_keys
from safelaunch.multinode.coordinator import Coordinator, NodeLeftError
from safelaunch.multinode.during_attempt import NodesInAttempt
from safelaunch.multinode.policy.agreement import Boundary, Ended, Newest, Next, Ready, Start


class Store:
    def __init__(self):
        self.values, self._changed = {}, threading.Condition()

    def set(self, key, value):
        with self._changed:
            self.values[key] = value
            self._changed.notify_all()

    def get(self, key):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self.values, 60)
            return self.values[key]

    def delete_key(self, key):
        return self.values.pop(key)


def handshake(store, host_keys, guest_keys):
    challenge = channel.open_meeting(store, "job")
    with ThreadPoolExecutor() as pool:
        host = pool.submit(channel.admit, store, "job", 1, challenge, host_keys)
        guest = channel.join(store, "job", 1, challenge, guest_keys)
        return host.result(), guest


def test_nodes_with_one_secret_in_common_can_talk_and_no_others():
    store = Store()
    assert handshake(store, [b"a", b"b"], [b"c"]) == (None, None)
    assert handshake(store, [], []) == (None, None)
    host, guest = handshake(store, [b"a", b"b"], [b"c", b"b"])
    guest.send(store, b"one")
    guest.send(store, b"two")
    host.send(store, b"three")
    assert [host.receive(store), host.receive(store)] == [b"one", b"two"]
    assert guest.receive(store) == b"three"
    assert list(store.values) == ["job/challenge"]


def test_a_message_that_was_changed_or_replayed_is_not_accepted():
    store = Store()
    host, guest = handshake(store, [b"a"], [b"a"])
    guest.send(store, b"retry")
    *_, earlier = store.values.values()
    assert host.receive(store) == b"retry"
    guest.send(store, b"stop")
    *_, (key, value) = store.values.items()
    for forged in (earlier, value.replace(b"stop", b"retry")):
        store.set(key, forged)
        with pytest.raises(ValueError, match="tampered"):
            host.receive(store)


def test_a_secret_file_counts_only_while_it_is_private(tmp_path):
    def keys(node, job="job"):
        return job_keys(Meeting("", 1, node, 2, job, None, [str(tmp_path / "secret")], 1))

    assert keys(1) == []
    assert keys(0) == keys(1) != keys(1, job="another")
    exposed = keys(0)
    (tmp_path / "secret").chmod(0o660)  # as the kubelet does, for fsGroup
    assert keys(1) == []
    assert keys(0) == keys(1) not in ([], exposed)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_in_the_secrets_place_is_left_alone(tmp_path, link):
    (tmp_path / "notes").write_text("the user's")
    getattr(tmp_path / "secret", link)(tmp_path / "notes")
    assert job_keys(Meeting("", 1, 0, 2, "job", None, [str(tmp_path / "secret")], 1)) == []
    assert (tmp_path / "secret").read_text() == "the user's"


class Line:
    def __init__(self, node, lines):
        self._node, self._lines, self.events = node, lines, queue.SimpleQueue()

    def send(self, message):
        for line in self._lines[:1] if self._node else self._lines[1:]:
            line.events.put(Event("message", self._node, message.decode(), time.monotonic()))

    def receive(self, timeout_s):
        return [self.events.get() for _ in range(self.events.qsize())]


def councils(nodes):
    lines = []
    lines += [Line(node, lines) for node in range(nodes)]
    return [Coordinator(line, node, nodes) for node, line in enumerate(lines)], lines


def verdicts(*offers):
    members, _ = councils(len(offers))
    for member, offer in zip(members, offers, strict=True):
        member.offer((1,), offer)
    return [member.wait((1,), type(offers[0])) for member in members]


def test_every_node_gets_the_remedies_that_go_furthest_and_any_can_forbid_a_retry():
    offers = (
        Start(3, {"loader_workers": 4}),
        Start(2, {"loader_workers": 2}),
        Start(3, {"prefetch": 1}),
    )
    assert verdicts(*offers) == [Start(3, {"loader_workers": 2, "prefetch": 1})] * 3
    assert verdicts(Next(True), Next(False, reason="why")) == [Next(False, reason="why")] * 2


@pytest.mark.parametrize(
    "message",
    [
        b'[[1],{"type":"Start","attempt":1,"adjustments":{"LD_PRELOAD":1}}]',
        b'[[1],{"type":"Start","attempt":1,"adjustments":{"prefetch":"1; true"}}]',
        b'[[1],{"type":"Start","attempt":1,"adjustments":{},"command":"true"}]',
        b'[[1],{"type":"Ended","node":1,"cause":"whim"}]',
        b'[[1],{"type":"Ended","node":1,"cause":null,"exit_status":256}]',
        b"cos\nsystem\n",
    ],
)
def test_anything_but_valid_data_ends_the_launch_on_every_node(message):
    members, lines = councils(3)
    lines[1].send(message)
    for member in members:
        with pytest.raises(NodeLeftError) as caught:
            member.wait((1,), Ready)
        assert (
            "node 1 is lost: it sent what this safelaunch cannot accept" in caught.value.left.text
        )


def test_ranks_are_not_held_for_a_node_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(Boundary, "patience_s", 0)
    (first, late), _ = councils(2)
    assert first.agree((1,), Boundary(5)) == late.agree((1,), Boundary(6)) == Boundary(None)


@pytest.mark.parametrize(
    "first, second, blamed",
    [
        ((Cause.SCRIPT_ERROR, -0.5), (Cause.KILLED, -0.1), 1),
        ((Cause.SCRIPT_ERROR, -9), (Cause.KILLED, 0), 0),
        ((Cause.SCRIPT_ERROR, -9, True), (Cause.SCRIPT_ERROR, -1), 1),
        ((Cause.OUT_OF_MEMORY, -1), (Cause.TERMINATED, 3), 1),
        ((Cause.SUCCESS,), (Cause.OUT_OF_MEMORY,), 1),
        ((None,), (Cause.SCRIPT_ERROR, 0, True), 1),
    ],
)
def test_the_node_that_failed_first_is_blamed(first, second, blamed):
    assert [each.node for each in verdicts(Ended(0, *first), Ended(1, *second))] == [blamed] * 2


@given(st.lists(st.sets(st.integers(1, 8)), min_size=2, max_size=5))
def test_the_nodes_end_on_the_newest_save_that_all_of_them_have(steps_by_node):
    left = [{(1, 0, step, 0) for step in steps} for steps in steps_by_node]
    common = set.intersection(*left)
    for _ in range(10):
        offers = [Newest({0: max(marks)} if marks else {}, frozenset()) for marks in left]
        verdict = verdicts(*offers)[-1]
        if verdict.lacking_node is None:
            break
        left = [{mark for mark in marks if mark <= verdict.marks[0]} for marks in left]
    assert (verdict.lacking_node, verdict.marks.get(0)) == (None, max(common, default=None))


def test_a_node_continues_only_its_own_part_of_node_0s_run():
    def past(name, *more):
        return PastRun(name, 1, History([Joined(name, 1, 2), *more]), is_live=False)

    runs = [past("aa"), past("bb"), past("cc", WentPassive("it lost track"))]
    assert follow(runs, LeadersRun("aa", True)) == (runs[0], Choice(True))
    assert follow(runs, LeadersRun("dd", False)) == (None, Choice(False))
    assert "has no journal" in follow(runs, LeadersRun("dd", True))[1].refusal
    saved = History([Saved(1, "out/checkpoint-4", 0, 4, 2, {}, "boot", mark=(1, 0, 4, 0))])
    assert "node 0 has no journal" in follow(runs, LeadersRun("dd", False, True), saved)[1].refusal
    assert follow(runs, LeadersRun("dd", False, False), saved) == (None, Choice(False))
    assert "it lost track" in follow(runs, LeadersRun("cc", True))[1].refusal


def test_no_rank_starts_while_the_nodes_would_start_from_different_places():
    teams = [NodesInAttempt(member) for member in councils(2)[0]]
    history = History([Saved(1, "out/checkpoint-4", 0, 4, 2, {}, "boot", mark=(1, 0, 4, 0))])
    started = []
    for team in teams:
        team.attach(SimpleNamespace(history=history), None, None, pytest.fail)
        team.begin_attempt(2)
        team.once_same(0, "step 4", lambda: started.append(0))
        team.once_same(1, f"step {team.number}", lambda: started.append(1))
    assert started == []
    for team in teams:
        with pytest.raises(DifferentJobError, match="node 1 would start from another checkpoint"):
            team.tick()
    assert started == [0, 0]
