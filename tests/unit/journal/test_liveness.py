"""The verdict on a heartbeat, claims on a run, and the proof that a process has died."""

import fcntl
import os
import shutil
import socket
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from msgspec.structs import replace

from safelaunch.host import held, identity, mounts
from safelaunch.journal import watcher
from safelaunch.journal.file import JOURNAL_NAME, Journal
from safelaunch.journal.heartbeat import Claim, latest_claim, parse_heartbeat
from safelaunch.journal.policy import liveness
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import PastRun, is_being_replaced, would_be_saved_over
from safelaunch.journal.policy.liveness import Liveness, Sighting, judge
from safelaunch.journal.policy.records import CallBegan, Launched
from safelaunch.journal.runs import RunIsLiveError, open_journal, past_run
from safelaunch.journal.watcher import RunWatcher

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = (FIXTURES / "heartbeat-format-1.json").read_bytes()
BEAT = parse_heartbeat(STORED)
LOCKED = replace(BEAT, has_local_lock=True)


@pytest.mark.parametrize(
    "heartbeat, age_s, seen, verdict",
    [
        (replace(BEAT, has_ended=True), 0, {"is_process_alive": True}, "DEAD"),
        (BEAT, 0, {"is_process_alive": False}, "DEAD"),
        (BEAT, 9999, {"is_process_alive": True, "unchanged_s": 9999}, "LIVE"),
        (BEAT, 3, {}, "LIKELY_LIVE"),
        (BEAT, 92, {"unchanged_s": 89}, "LIKELY_DEAD"),
        (BEAT, 93, {"unchanged_s": 90}, "DEAD"),
        (BEAT, -9999, {"unchanged_s": 90}, "DEAD"),
        (BEAT, 9999, {"unchanged_s": 14}, "LIKELY_DEAD"),
        (BEAT, 9999, {"unchanged_s": 15}, "DEAD"),
        (BEAT, 9999, {"unchanged_s": 15, "has_changed": True}, "LIVE"),
        (BEAT, 0, {"is_locked": False, "is_same_kernel": True}, "LIKELY_LIVE"),
        (BEAT, 0, {"is_locked": True, "unchanged_s": 90}, "DEAD"),
        (LOCKED, 0, {"is_locked": False, "is_same_kernel": True}, "DEAD"),
        (LOCKED, 999, {"is_locked": True, "is_same_kernel": True, "unchanged_s": 999}, "LIVE"),
        (LOCKED, 0, {"is_locked": False}, "LIKELY_LIVE"),
        (LOCKED, 15, {"is_locked": False, "unchanged_s": 15}, "DEAD"),
    ],
)
def test_the_verdict(heartbeat, age_s, seen, verdict):
    assert judge(Sighting(heartbeat, heartbeat.time_s + age_s, **seen)) is Liveness[verdict]


def test_a_heartbeat_is_read_only_if_it_is_whole_and_in_our_format():
    assert (BEAT.host, BEAT.pid, BEAT.start_ticks, BEAT.count) == ("node-7", 4242, 981234, 31)
    assert parse_heartbeat(STORED.replace(b"{", b'{"later": 1, ')) == BEAT
    for data in (b"", b"\xff", b"[]", STORED[:90], STORED.replace(b'"format": 1', b'"format": 2')):
        assert parse_heartbeat(data) is None


def test_a_later_process_with_the_same_pid_is_another():
    scope, pid = identity.pid_scope(), os.getpid()
    ticks = identity.start_ticks(pid)
    assert identity.is_alive(scope, pid, ticks) is True
    assert identity.is_alive(scope, pid, ticks - 1) is False
    assert identity.is_alive(BEAT.pid_scope, pid, ticks) is None


@pytest.fixture
def run(tmp_path):
    (tmp_path / "key-1").mkdir()
    return tmp_path / "key-1"


def take(run):
    seen = RunWatcher()
    return open_journal(run, past_run(run, seen).history, seen, pytest.fail)


def test_a_run_has_one_holder_at_a_time_and_its_copy_has_none(run):
    with closing(take(run)):
        with pytest.raises(RunIsLiveError):
            take(run)
        with pytest.raises(FileExistsError):
            Claim(run, 1, pytest.fail)
        take(Path(shutil.copytree(run, run.with_name("key-2")))).close()
    take(run).close()
    assert sorted(os.listdir(run)) == ["heartbeat-2.json", JOURNAL_NAME]


def test_a_claim_fails_if_the_last_holder_beats_before_it_is_made(run):
    (run / "heartbeat-1.json").write_bytes(STORED)
    _, judged = latest_claim(run)
    (run / "heartbeat-1.json").write_bytes(STORED.replace(b": 31", b": 32"))
    assert not Claim(run, 2, pytest.fail).begin(False, judged)


@pytest.mark.parametrize("had_heartbeat_before", [False, True])
@pytest.mark.parametrize("kind", ["ext4", "nfs"])
def test_a_released_run_is_live_while_it_holds_its_lock(
    run, monkeypatch, kind, had_heartbeat_before
):
    monkeypatch.setattr(mounts, "file_system_of", lambda _: kind)
    if had_heartbeat_before:
        take(run).close()
    path = run / JOURNAL_NAME
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with closing(Journal(path, descriptor, pytest.fail)) as journal:
        journal.append(Launched(1, socket.gethostname(), "", {}))
        os.utime(path, (0, 0))
        with pytest.raises(RunIsLiveError):
            take(run)
    take(run).close()


@pytest.mark.parametrize("had_heartbeat_before", [False, True])
@pytest.mark.parametrize(
    "kind, is_touched, is_live", [("nfs", False, False), ("nfs", True, True), ("nfs4", False, True)]
)
def test_only_on_nfs_3_may_a_released_runs_lock_be_a_dead_machines(
    run, monkeypatch, kind, is_touched, is_live, had_heartbeat_before
):
    monkeypatch.setattr(mounts, "file_system_of", lambda _: kind)
    monkeypatch.setattr(liveness, "BEAT_EVERY_S", 0.01)
    if had_heartbeat_before:
        (run / "heartbeat-1.json").write_bytes(STORED.replace(b"5.0", b"0.01"))
    path = run / JOURNAL_NAME
    monkeypatch.setattr(watcher, "pause", lambda: is_touched and os.utime(path))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with closing(Journal(path, descriptor, pytest.fail)) as journal:
        journal.append(Launched(1, "another-machine", "", {}))
        os.utime(path, (0, 0))
        with pytest.raises(RunIsLiveError) if is_live else nullcontext():
            take(run).close()


def test_only_a_run_that_the_launch_would_harm_is_in_its_way():
    def launch(host, seed="1"):
        return Launched(1, host, "", {"SEED": seed})

    def is_it(now, folder, resume=False, **state):
        history = History([launch("a"), CallBegan(0, 0, {}, [], output_folder="/out")])
        run = PastRun("key-1", 1, history, **{"is_live": True} | state)
        is_saved_over = would_be_saved_over(run, now, {"SEED"}, folder, resume=resume)
        return is_saved_over or is_being_replaced(run, now, {"SEED"})

    assert is_it(launch("b"), "/out")
    assert is_it(launch("a"), None, is_stopping=True)
    assert not is_it(launch("b"), "/out", is_live=False)
    assert is_it(launch("a"), "/out", resume=True)
    assert not is_it(launch("a"), "/out")
    assert not is_it(launch("b"), "/other", resume=True)
    assert not is_it(launch("b"), None)
    assert not is_it(launch("b", seed="2"), "/out", is_stopping=True)


@pytest.mark.parametrize("kind, is_swept", [("ext4", True), ("nfs", False)])
def test_a_free_lock_proves_a_death_only_on_a_local_disk(tmp_path, monkeypatch, kind, is_swept):
    monkeypatch.setattr(mounts, "file_system_of", lambda _: kind)
    hold = held.make_held(tmp_path / "live", 0o700)
    for name in ("dead", "another-machines"):
        os.close(held.make_held(tmp_path / name, 0o700))
    shutil.copy(FIXTURES / "holder-format-1.json", tmp_path / "another-machines/holder-1.json")
    assert [each.name for each in held.abandoned(tmp_path, "*")] == ["dead"] * is_swept
    os.close(hold)
