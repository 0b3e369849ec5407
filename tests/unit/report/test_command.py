"""`safelaunch report` on journals in a state folder."""

import fcntl
import json
import os
import socket
import sys
import time

import pytest

from safelaunch.cli.report import show_report
from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, Journal
from safelaunch.journal.policy import records as r
from safelaunch.journal.policy.identity import run_key
from safelaunch.journal.runs import writable_state_folder
from safelaunch.protocol import locks

BEGAN = r.AttemptBegan({}, [], None)
FINISHED = (BEGAN, r.AttemptEnded("success", {}, {}), r.LaunchEnded("success"))


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    return writable_state_folder(tmp_path / ".safelaunch", {}, print)


@pytest.fixture
def report(capsys):
    def run(*argv):
        assert show_report(list(map(str, argv))) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in argv else text

    return run


def write(state, name, *past, script="train.py", host=None, age_s=0):
    path = state / "runs" / name / JOURNAL_NAME
    path.parent.mkdir(parents=True)
    journal = Journal(path, os.open(path, os.O_WRONLY | os.O_CREAT), print)
    launch = r.Launched(os.getpid(), host or socket.gethostname(), "", {})
    for record in (r.RunOpened(1, script, 0), launch, *past):
        journal.append(record)
    journal.close()
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def test_a_run_is_the_latest_or_is_found_by_name_path_or_run_id(state, report):
    named = run_key("/elsewhere", {}, [], None, "night")
    write(state, f"{named}-1", *FINISHED, age_s=30)
    write(state, f"{named}-2", *FINISHED, age_s=20)
    path = write(state, "aaa-9", *FINISHED, age_s=10)
    write(state, "bbb-1", *FINISHED)
    assert report("--json")["run"] == "bbb-1"
    assert report("--json", "night")["run"] == f"{named}-2"
    assert {report("--json", each)["run"] for each in ("aaa-9", path, path.parent)} == {"aaa-9"}
    with pytest.raises(UsageError, match=r"no run named '\*'.*\nthe latest: bbb-1, aaa-9"):
        report("*")


def test_the_state_folder_comes_from_flag_variable_or_file(tmp_path, report, monkeypatch):
    with pytest.raises(UsageError, match=r"no run in \.safelaunch"):
        report()
    for name in ("file", "variable", "flag"):
        write(tmp_path / name, f"{name}-1", *FINISHED)
    (tmp_path / "safelaunch.yaml").write_text("state_dir: file")
    assert report("--json")["run"] == "file-1"
    monkeypatch.setenv("SAFELAUNCH_STATE_DIR", "variable")
    assert report("--json")["run"] == "variable-1"
    assert report("--json", "--state-dir", "flag")["run"] == "flag-1"


def test_a_journal_that_had_to_go_elsewhere_is_found(tmp_path, report):
    (tmp_path / "a-file").touch()
    fallback = writable_state_folder(tmp_path / "a-file", os.environ, lambda _: None)
    write(fallback, "key-1", *FINISHED)
    assert report("--json", "--state-dir", "a-file")["run"] == "key-1"


def test_the_lock_tells_a_live_run_from_a_crashed_one(state, report):
    path = write(state, "key-1", BEGAN)
    with open(path, "a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        print('{"crc":', end="", file=held, flush=True)
        assert [report("--json")[key] for key in ("state", "notes")] == ["live", []]
    assert report("--json")["state"] == "crashed"
    assert "passed over 1 damaged line" in report()


def test_a_report_that_is_probing_the_lock_does_not_make_the_run_look_live(state, report):
    with locks.probed(write(state, "key-1", BEGAN)) as is_locked:
        assert (is_locked, report("--json")["state"]) == (False, "crashed")


def test_a_run_on_another_host_is_live_while_it_writes(state, report, monkeypatch):
    write(state, "key-1", BEGAN, host="another")
    assert report("--json")["state"] == "live"
    later_s = time.time() + 600
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert report("--json")["state"] == "crashed"


def test_every_node_of_the_run_is_shown_and_none_of_another(state, report):
    second = writable_state_folder(state, {}, print, node=1)
    write(state, "key-2", r.Joined("this", 0, 2), *FINISHED, host="first", age_s=20)
    path = write(second, "key-1", r.Joined("this", 1, 2), *FINISHED, host="second", age_s=10)
    write(second, "key-2", r.Joined("later", 1, 2), *FINISHED, host="stranger", script="this")
    for run in ("key-2", path):
        assert [each["host"] for each in report("--json", run)["nodes"]] == ["first", "second"]
    assert all(each in report() for each in ("node 1 (stranger)", "no journal for 1 other node"))


def test_only_a_terminal_gets_colour_and_users_text_never_drives_it(state, report, monkeypatch):
    began = r.AttemptBegan({}, ["a\nb\x9b"], "/out/\x1b[2J\udcff")
    write(state, "key-1", began, *FINISHED[1:], script="\x1b]0;x\x07é.py")
    plain = report()
    assert plain.replace("\n", "").isprintable()
    assert all(each in plain for each in (r"\x1b]0;x\x07é.py", r"a\nb\x9b", r"\x1b[2J\udcff"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    assert report() == plain
    monkeypatch.delenv("NO_COLOR")
    assert "\x1b[32mfinished\x1b[0m" in report()


def test_bad_input_names_its_cause_and_loses_nothing(state, report, tmp_path):
    path = write(state, "key-1", *FINISHED)
    before = path.read_bytes()
    (tmp_path / JOURNAL_NAME).write_text("not a journal")
    for argv, cause in (
        (["--html", path], "not overwriting"),
        (["--html", "missing/page.html"], "cannot write missing/page.html: No such file"),
        (["--html", "page.html", "--json"], "not allowed with"),
        (["."], "holds no record"),
    ):
        with pytest.raises(UsageError, match=cause):
            report(*argv)
    assert path.read_bytes() == before
