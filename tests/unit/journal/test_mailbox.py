"""Which requests a launch takes, and what it tells of its progress."""

import os
from contextlib import closing

import pytest

from safelaunch.journal.mailbox import Mailbox, post, read_status
from safelaunch.journal.policy.status import Answer, Reply, Trend, Wish
from safelaunch.sizes import GIB, MIB
from tests import harness


@pytest.fixture
def mailbox(tmp_path):
    with closing(Mailbox(tmp_path, pytest.fail)) as opened:
        yield opened


def wait_for_a_look(folder):
    request = post(folder, read_status(folder, 0).address, Wish.SAVE)
    harness.wait_until(lambda: request.name in read_status(folder, 0).answers, "a look", 60)
    return request.name


def test_a_request_is_taken_and_answered(mailbox, tmp_path):
    name = wait_for_a_look(tmp_path)
    assert (mailbox.waiting(Wish.SAVE), (tmp_path / name).exists()) == ([name], False)
    mailbox.answer(name, answer := Answer(Reply.SAVED, "out/checkpoint-3", 3))
    harness.wait_until(lambda: read_status(tmp_path, 0).answers[name] == answer, "the answer", 60)
    assert not mailbox.waiting(Wish.SAVE)


def test_a_request_to_an_earlier_launch_is_not_obeyed(tmp_path):
    Mailbox(tmp_path, pytest.fail).close()
    earlier = read_status(tmp_path, 0).address
    left_over = post(tmp_path, earlier, Wish.STOP)
    with closing(Mailbox(tmp_path, pytest.fail)) as later:
        post(tmp_path, earlier, Wish.STOP)
        wait_for_a_look(tmp_path)
        assert not later.is_stop_wanted() and not left_over.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file to another user")
def test_another_users_request_is_not_obeyed(mailbox, tmp_path):
    (drafts := tmp_path / "drafts").mkdir()
    request = post(drafts, read_status(tmp_path, 0).address, Wish.STOP)
    os.chown(request, 54321, 54321)
    request.rename(tmp_path / request.name)
    wait_for_a_look(tmp_path)
    assert not mailbox.is_stop_wanted()


def trend_of(used_bytes_at):
    trend = Trend()
    for time_s in range(2000):
        trend.observe(time_s, time_s // 5, used_bytes_at(time_s))
    return trend


def test_the_trend_is_that_of_the_last_minutes_and_a_spike_is_none():
    leaking = trend_of(lambda time_s: GIB + max(0, time_s - 1000) * MIB)
    assert (leaking.step_s, leaking.growth_bytes_per_hour) == (5, 3600 * MIB)
    assert trend_of(lambda time_s: GIB * (1 + (time_s > 1980))).growth_bytes_per_hour == 0


def test_a_further_training_has_a_pace_of_its_own():
    trend = trend_of(lambda _: GIB)
    trend.observe(2001, 0, GIB)
    assert (trend.step_s, trend.growth_bytes_per_hour) == (None, None)
