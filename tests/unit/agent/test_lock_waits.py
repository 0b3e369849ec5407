"""No rank waits for ever on a lock, and none gives up on a holder that is at work."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from safelaunch.agent.data import preparation
from safelaunch.agent.link import Link
from safelaunch.protocol import RUNTIME_DIR_VARIABLE, locks, step_state
from safelaunch.protocol.locks import StillHeldError


@contextmanager
def held_by_another_process(path, call="flock"):
    script = f"import fcntl; fcntl.{call}(f := open({str(path)!r}, 'a'), 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uSc", script], **pipes) as holder:
        holder.stdout.readline()
        try:
            yield
        finally:
            holder.kill()


@pytest.fixture
def slept_s(monkeypatch):
    """Pauses take no time, and are listed here."""
    monkeypatch.setattr(time, "sleep", (pauses_s := []).append)
    return pauses_s


def test_a_wait_lasts_from_the_holders_last_write(tmp_path, slept_s, monkeypatch):
    def pause(seconds):
        slept_s.append(seconds)
        if sum(slept_s) < 25:
            os.utime(path, ns=(0, len(slept_s)))

    with held_by_another_process(path := tmp_path / "file"), open(path) as file:
        with monkeypatch.context() as patches, pytest.raises(StillHeldError, match="for 10 s"):
            patches.setattr(time, "sleep", pause)
            locks.lock_after_writer(file.fileno(), 10)
        assert sum(slept_s) == pytest.approx(35, abs=0.1)


def test_a_signal_ends_the_wait_with_the_scripts_own_error(tmp_path):
    def time_is_up(*_):
        raise TimeoutError("the script's own")

    path = tmp_path / "board"
    with closing(step_state.SharedStepState(path, create=True)) as board:
        before = signal.signal(signal.SIGALRM, time_is_up)
        try:
            with (
                held_by_another_process(path, "lockf"),
                pytest.raises(TimeoutError, match="own"),
            ):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                board.pass_boundary(board.slot(0))
        finally:
            signal.signal(signal.SIGALRM, before)


def test_steps_go_on_while_a_stopped_process_holds_the_board(tmp_path, slept_s):
    path = tmp_path / "board"
    with closing(step_state.SharedStepState(path, create=True)) as board:
        board.target = 3
        for passed in ([False, False, True], [False]):  # each time, only the first step waits
            with held_by_another_process(path, "lockf"):
                slept_s.clear()
                assert [board.pass_boundary(board.slot(0)) for _ in passed] == passed
                assert sum(slept_s) == pytest.approx(600, abs=0.1)
            board.pass_boundary(board.slot(0))


@pytest.fixture
def turn_file(tmp_path, monkeypatch):
    monkeypatch.setenv(RUNTIME_DIR_VARIABLE, str(tmp_path))
    return tmp_path / "data-turn"


def test_data_is_prepared_out_of_turn_behind_a_stuck_rank(turn_file, slept_s, monkeypatch):
    monkeypatch.setattr(preparation.link, "notice", (notices := []).append)
    with held_by_another_process(turn_file), preparation._turn():
        assert sum(slept_s) == pytest.approx(600, abs=0.1)
    assert notices == [
        "preparing data out of turn: the rank whose turn it is has made no progress for 600 s"
    ]


def test_a_map_holds_its_turn_and_shows_that_it_is_at_work(turn_file, monkeypatch):
    import datasets

    def probe():
        with open(turn_file) as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def function(row):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(probe).result()
        os.utime(turn_file, (0, 0))
        return row

    monkeypatch.setattr(Link, "active", True)
    monkeypatch.setattr(preparation.link, "adjustments", {"data_turns": 1})
    preparation.map_rows(datasets.Dataset.map, datasets.Dataset.from_dict({"a": [1]}), function)
    assert turn_file.stat().st_mtime > 0
