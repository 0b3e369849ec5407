"""`safelaunch status`, on journals and heartbeats that another machine has written."""

import json
import os
import shutil
import time

import pytest

from safelaunch.cli.status import show_status
from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, Journal
from safelaunch.journal.policy import records
from safelaunch.report import standing
from safelaunch.report.journals import find_run
from tests.harness import ROOT


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    standing._watcher.cache_clear()  # these last for one command
    standing._new_file_in.cache_clear()


def saved(project, step, **fields):
    (folder := project / "out" / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    (folder / "weights").write_text("12345")
    return records.Saved(step, str(folder), 0, step, 1, {"weights": (5, 0)}, "", True, **fields)


def run_elsewhere(project, name, *later, clock_ahead_s=0, silent_s=0):
    (folder := project / ".safelaunch/runs" / name).mkdir(parents=True)
    descriptor = os.open(folder / JOURNAL_NAME, os.O_WRONLY | os.O_CREAT)
    journal = Journal(folder / JOURNAL_NAME, descriptor, pytest.fail)
    journal.append(records.RunOpened(1, "train.py", 0))
    journal.append(records.Launched(1, "node17", "", {}, slurm_job="7", has_heartbeat=True))
    journal.append(records.AttemptBegan({}, [], None, number=2))
    for record in later:
        journal.append(record)
    journal.close()
    beat_s = time.time() - silent_s
    heartbeat = {"format": 1, "host": "node17", "pid": 1, "every_s": 5, "folder": str(folder)}
    (path := folder / "heartbeat-1.json").write_text(
        json.dumps(heartbeat | {"time_s": beat_s + clock_ahead_s})
    )
    os.utime(path, (beat_s, beat_s))
    shutil.copy(ROOT / "tests/fixtures/status-format-1.json", folder / "status-1.json")
    return folder


def entries(capsys, *words):
    assert show_status(["--json", *words]) == 0
    return json.loads(capsys.readouterr().out)["runs"]


def test_a_status_file_of_format_1_is_shown(tmp_path, capsys):
    run_elsewhere(tmp_path, "aaa-1", saved(tmp_path, 20))
    show_status([])
    assert capsys.readouterr().out.splitlines() == [
        "run aaa-1 is running: training",
        "  job           train.py on node17, Slurm job 7",
        "  step          27 of 100; about 12 min 10 s left",
        "  RAM           1 GiB of 4 GiB, rising by 1 GiB an hour (at that rate, full in 3 h); "
        "the limit is Slurm job 7's",
        "  attempts      2",
        "  checkpoint    step 20, in out/checkpoint-20",
        "  a kill costs  7 steps, about 1 min 10 s",
    ]


@pytest.mark.parametrize("clock_ahead_s", [-3600, 3600])
def test_the_jobs_clock_does_not_decide_whether_it_lives(tmp_path, capsys, clock_ahead_s):
    run_elsewhere(tmp_path, "live-1", clock_ahead_s=clock_ahead_s)
    run_elsewhere(tmp_path, "dead-1", clock_ahead_s=clock_ahead_s, silent_s=1000)
    assert [run["id"] for run in entries(capsys)] == ["live-1"]
    states = {run["id"]: run["state"] for run in entries(capsys, "--all")}
    assert states == {"live-1": "running", "dead-1": "dead"}


def test_the_checkpoint_is_the_newest_that_is_whole_and_in_place(tmp_path, capsys):
    saves = [saved(tmp_path, step) for step in (10, 20, 30, 40, 50)]
    run_elsewhere(tmp_path, "aaa-1", *saves, saved(tmp_path, 30, problem="torn"), saves[0])
    shutil.rmtree(saves[4].path)
    os.truncate(f"{saves[3].path}/weights", 2)
    assert entries(capsys)[0]["checkpoint"] == saves[1].path


def test_an_output_folder_names_its_run_and_the_folder_above_it_does_not(tmp_path):
    state = tmp_path / ".safelaunch"
    trainer = run_elsewhere(tmp_path, "aaa-1", records.OutputSeen(f"{tmp_path}/all/ü", []))
    loop = run_elsewhere(tmp_path, "bbb-1", records.SaveBegan(f"{tmp_path}/all/b/step_4", False))
    assert (find_run("all/ü/", state, {}), find_run("all/b", state, {})) == (trainer, loop)
    with pytest.raises(UsageError, match="no run named 'all'"):
        find_run("all", state, {})
