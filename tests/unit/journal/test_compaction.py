"""A compacted journal adds up to what the whole one did."""

import fcntl
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.journal.file import Journal, parse, read_history
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.rewriting import compacted

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "journal-format-1.jsonl"
PATHS = [f"/out/checkpoint-{number}" for number in range(5)]


def facts(history):
    calls = history.calls_with_saves()
    newest = [history.candidates(call)[:1] for call in calls]
    return (
        (calls, newest, history.next_serial, history.attempts, history.adjustments),
        [save.serial in history.displaced for saves in newest for save in saves],
        (history.writes, history.backups, history.unfinished, history.ended_calls, history.calls),
        (history.script_amends_saves, history.latest_torn, history.outcome, history.outputs),
    )


def test_a_released_journal_is_the_same_after_it():
    past = parse(FORMAT_1.read_bytes())[0]
    assert facts(History(compacted(past, set()))) == facts(History(past))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["whole", "whole", "bad", "torn", "end"]),
            st.sampled_from(PATHS),
            st.integers(0, 1),
        ),
        max_size=40,
    ),
    st.sets(st.sampled_from(PATHS)),
)
def test_any_series_of_saves_is_the_same_after_it(saves, on_disk):
    past = []
    for serial, (kind, path, call) in enumerate(saves, 1):
        past += [records.AttemptBegan({}, [], None), records.SaveBegan(path, existed=True)]
        if kind != "torn":
            problem = "no weights" if kind == "bad" else None
            past.append(records.Saved(serial, path, call, serial, 1, {}, "", True, problem))
            past += [records.Kept(serial, "/twin"), records.Kept(serial - 1, None)]
        if kind == "end":
            past.append(records.CallEnded(call, serial, None, "/end", {}, {}))
    whole, short = History(past), History(compacted(compacted(past, on_disk), on_disk))
    assert facts(short) == facts(whole)
    assert short.progress() == whole.progress()
    assert all(bool(short.saves_at(path)) == bool(whole.saves_at(path)) for path in on_disk)


def test_a_live_journal_shrinks_and_stays_locked(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal = Journal(path, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), pytest.fail)
    history = journal.history
    for serial in range(1, 600):
        journal.append(
            records.Saved(serial, f"/gone/{serial}", 0, serial, 1, {"x" * 4000: (1, 1)}, "")
        )
        journal.compact_if_long()
    assert path.stat().st_size < 600_000
    assert history.progress() == read_history(path).progress() == (0, 599)
    with open(path) as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    journal.close()
