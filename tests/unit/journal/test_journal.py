import errno
import os
import resource
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import pytest

from safelaunch.journal.file import Journal, parse, read_history
from safelaunch.journal.policy import identity as continuation
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "journal-format-1.jsonl"


@contextmanager
def files_limited_to(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_format_1_opens_whole():
    data = FORMAT_1.read_bytes()
    found, damaged_lines = parse(data)
    assert (len(found), damaged_lines) == (data.count(b"\n"), 0)
    history = History(found)
    assert history.opened.format == 1
    assert [ending.cause for ending in history.endings] == ["killed", "killed", "success"]
    assert history.candidates(0)[0].step == 12


def test_format_1_opens_whole_with_a_rescue_on_several_nodes():
    data = FORMAT_1.with_name("journal-format-1-rescue.jsonl").read_bytes()
    found, damaged_lines = parse(data)
    assert (len(found), damaged_lines) == (data.count(b"\n"), 0)
    history = History(found)
    assert (history.saves[2].is_emergency, history.saves[2].mark) == (True, (1, 2))
    assert [save.step for save in history.candidates(0)] == [40]
    assert (history.attempts, history.adjustments) == (2, {"allocator": 128})


def test_format_1_opens_whole_with_a_leak_and_advice():
    found, damaged_lines = parse(FORMAT_1.with_name("journal-format-1-leak.jsonl").read_bytes())
    history = History(found)
    assert (damaged_lines, history.outcome) == (0, "out_of_memory")
    assert history.leak.startswith("`history` in leak_job.py grew")
    assert history.advice[0] == f"stop the growth: {history.leak}"


def test_format_1_opens_whole_with_a_flushed_save_and_one_that_was_read():
    found, damaged_lines = parse(FORMAT_1.with_name("journal-format-1-flushed.jsonl").read_bytes())
    history = History(found)
    assert (damaged_lines, history.flushed, history.begun[0].boot_id) == (0, {1}, "first")
    assert [each.problem for each in history.read_back.values()] == [None, "fails its checksum"]


def test_format_1_opens_whole_with_a_link_that_was_made_again():
    found, damaged_lines = parse(FORMAT_1.with_name("journal-format-1-linked.jsonl").read_bytes())
    assert (damaged_lines, History(found[:-1]).link) == (0, None)
    link = History(found).link
    assert (link.path, link.folders) == ("/job/out/safelaunch-9", {2: "step-9"})


def test_every_kind_of_record_has_a_fixture():
    fixtures = FORMAT_1.parent.glob("journal-*.jsonl")
    kinds = {type(record) for path in fixtures for record in parse(path.read_bytes())[0]}
    assert kinds == set(records.Record.__subclasses__())


def test_a_journal_cut_at_any_byte_keeps_its_whole_lines_and_takes_more(tmp_path):
    lines = FORMAT_1.read_bytes().splitlines(keepends=True)
    data = b"".join(sorted(lines, key=len)[:3])
    path = tmp_path / "journal.jsonl"
    for size_bytes in range(len(data)):
        path.write_bytes(data[:size_bytes])
        journal = Journal(path, os.open(path, os.O_WRONLY | os.O_APPEND), pytest.fail)
        journal.append(records.LaunchEnded("last"))
        journal.close()
        *before, last = parse(path.read_bytes())[0]
        assert before == parse(data)[0][: data[: size_bytes + 1].count(b"\n")]
        assert last.outcome == "last"


def test_a_flipped_digit_is_not_believed():
    line = next(each for each in FORMAT_1.read_bytes().splitlines() if b'"step":4' in each)
    assert parse(line.replace(b'"step":4', b'"step":5')) == ([], 1)


def test_odd_values_come_back_as_they_were(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal = Journal(path, os.open(path, os.O_WRONLY | os.O_CREAT), pytest.fail)
    callbacks = {1: {"Best/1": {"loss": float("inf")}}}
    save = records.Saved(
        1, os.fsdecode(b"/out/\xff\n"), 0, 4, 2, {"a": (1, 2)}, "", callbacks=callbacks
    )
    journal.append(save)
    journal.close()
    assert msgspec.structs.replace(read_history(path).saves[1], time_s=0.0) == save


def test_a_full_disk_costs_only_the_file(tmp_path):
    (tmp_path / "journal.jsonl").touch()
    said = []
    journal = Journal(tmp_path / "journal.jsonl", os.open("/dev/full", os.O_WRONLY), said.append)
    journal.append(records.LaunchEnded("success"))
    journal.close()
    assert journal.history.outcome == "success"
    assert "No space left on device" in said[0]


def test_what_the_disk_refused_is_written_once_it_has_room(tmp_path):
    path, said = tmp_path / "journal.jsonl", []
    journal = Journal(path, os.open(path, os.O_WRONLY | os.O_CREAT), said.append)
    with files_limited_to(20):
        journal.append(records.LaunchEnded("first"))
        journal.append(records.LaunchEnded("second"))
        assert not journal.catch_up()
    journal.close()
    found, damaged_lines = parse(path.read_bytes())
    assert ([each.outcome for each in found], damaged_lines) == (["first", "second"], 0)
    assert len(said) == 1


def test_ports_addresses_and_node_ranks_are_no_part_of_a_runs_identity():
    def key(options, *words, task=None):
        return continuation.run_key("/work", options, ["x.py", *words], task, None)

    assert key({"main_process_port": "1", "machine_rank": "0"}, "--master-port", "5") == key({})
    others = [key({"num_processes": "2"}), key({}, "--lr=1"), key({}, task="3")]
    assert len({key({}), *others}) == 4


@pytest.mark.parametrize(
    "outcome, continues",
    [
        (None, True),
        ("terminated", True),
        ("out_of_memory", True),
        ("different_job", True),
        ("success", False),
        ("script_error", False),
        ("interrupted", False),
    ],
)
def test_which_endings_the_same_command_continues(outcome, continues):
    past = History([records.Launched(1, "host", "digest", {})])
    past.outcome = outcome
    rest = {"is_requeue": False, "fresh": False, "script_digest": "digest", "has_checkpoint": True}
    choice = continuation.choose(past, resume=False, **rest)
    assert (choice.continues, "--resume" in (choice.notice or "")) == (continues, not continues)
    assert continuation.choose(past, resume=True, **rest).continues


def test_format_1_opens_whole_with_seen_writes_and_a_copied_project():
    data = FORMAT_1.with_name("journal-format-1-copied.jsonl").read_bytes()
    found, damaged_lines = parse(data)
    assert (len(found), damaged_lines) == (data.count(b"\n"), 0)
    history = History(found)
    assert history.relocated.root == "/home/user/copy"
    assert [(save.step, save.is_emergency) for save in history.candidates(0)] == [
        (12, False),
        (6, True),
    ]
    assert "optimizer.pt" in history.saves[1].written
    assert history.data[0][0].batches


def test_a_file_that_goes_stale_after_a_write_does_not_fail_the_append(tmp_path, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    path = tmp_path / "journal.jsonl"
    with closing(Journal(path, os.open(path, os.O_WRONLY | os.O_CREAT), pytest.fail)) as journal:
        with monkeypatch.context() as patches:
            patches.setattr(os, "fstat", stale)
            journal.append(records.HadRoom())
        assert journal.history.had_room
