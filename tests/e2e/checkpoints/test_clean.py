"""`safelaunch clean` frees only what is ours, and `checkpoints` lists ours beside the script's."""

import json
import os
import shutil

import pytest

from tests import harness
from tests.e2e.steering import ask
from tests.e2e.support import DIRECT, contents, made, span, steps_in, trainer_job

ENV = {"FAULTS": "save-4", "SAFETY": "stop=7"}


def launch(folder):
    return harness.start_safelaunch([*DIRECT, *trainer_job()], folder, env=ENV)


def clean(folder, *words):
    done = ask(folder, "clean", *words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def listed(folder):
    rows = json.loads(ask(folder, "checkpoints", "--json", "out").stdout)["checkpoints"]
    return [(row["path"], row["good"], row.get("ours")) for row in rows]


def run_in(folder):
    return next(folder.glob(".safelaunch/runs/*-1")).name


def end_in_report(folder):
    return json.loads(ask(folder, "report", "--json").stdout)["ended_s"]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in contents(folder)}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Killed inside its first save, and stopped at step 7. `clean` came while it ran."""
    job = launch(folder := tmp_path_factory.mktemp("stopped"))
    job.wait_for(folder / "waited-stop=7-0")
    before = files_in(folder)
    listing, named = clean(folder), ask(folder, "clean", "out")
    assert ": running\n" in listing
    assert "removed" not in listing
    assert named.returncode == 2
    assert "is running" in named.stderr
    assert files_in(folder) >= before
    job.process.terminate()
    assert job.finish().status == 143
    (folder / "out.set-aside/checkpoint-4/notes.md").write_text("mine")
    (folder / "out/safelaunch-7/notes.md").write_text("mine")
    return folder


def test_ours_is_listed_once_wherever_it_lies(tmp_path, stopped):
    scripts = ("out/checkpoint-4", True, None)
    linked = ("out/safelaunch-7/checkpoint-7", True, "rescue checkpoint")
    assert listed(stopped) == [scripts, linked]
    assert "good (our rescue checkpoint of step 7)" in ask(stopped, "checkpoints", "out").stdout
    shutil.copytree(stopped / "out", tmp_path / "out")
    assert listed(tmp_path) == [scripts, linked]
    os.truncate(tmp_path / linked[0] / "optimizer.pt", 1000)
    assert listed(tmp_path) == [scripts, (linked[0], False, linked[2])]

    (stopped / "out/safelaunch-7").rename(stopped / "elsewhere")
    _, (path, *rest) = listed(stopped)
    (stopped / "elsewhere").rename(stopped / "out/safelaunch-7")
    assert path.startswith(".safelaunch/runs/")
    assert rest == [True, "rescue checkpoint"]


def test_a_folder_is_not_ours_by_its_name(tmp_path):
    made(made(tmp_path / "out") / "safelaunch-3")
    assert "unverified" in (listing := ask(tmp_path, "checkpoints", "out").stdout)
    assert "our " not in listing


def test_an_unfinished_run_keeps_all_until_it_is_named(stopped):
    before = contents(stopped)
    listing = clean(stopped)
    assert "MiB  rescue checkpoint of step 7: .safelaunch/runs/" in listing
    assert "freed nothing" in listing
    assert "would free nothing" not in (listing := clean(stopped, "--dry-run", "out"))
    assert listing.count("would go") == 3
    assert contents(stopped) == before


def test_a_named_run_loses_only_ours_and_goes_on_from_the_scripts(tmp_path, stopped):
    originals = contents(stopped)
    copy = shutil.copytree(stopped, tmp_path / "copy")
    before, ended = files_in(copy), end_in_report(copy)
    assert clean(copy, run_in(copy)).count("  removed ") == 3
    assert contents(stopped) == originals
    assert end_in_report(copy) == ended
    gone = before - files_in(copy)
    assert not [x for x in gone if x.startswith("out/checkpoint-4") or "notes.md" in x]
    assert [x for x in files_in(copy) if "checkpoint-7" in x] == []
    assert "out.set-aside/checkpoint-4/optimizer.pt" in gone
    assert "freed nothing" in clean(copy, run_in(copy))

    run = harness.safelaunch(["--resume", *DIRECT, *trainer_job()], copy).ok()
    assert "resumes after step 4 from out/checkpoint-4: exact" in run.said
    assert steps_in(copy).endswith(f"7 {span(5, 12)}")


def test_a_finished_run_is_cleaned_unasked_and_can_still_be_reported(tmp_path):
    harness.safelaunch([*DIRECT, *trainer_job()], tmp_path, env={"FAULTS": "save-8"}).ok()
    torn, output = tmp_path / "out.set-aside/checkpoint-8/optimizer.pt", contents(tmp_path / "out")
    report = ask(tmp_path, "report").stdout
    assert torn.exists()
    assert "freed nothing" not in (listing := clean(tmp_path))
    assert "torn save: out.set-aside/checkpoint-8" in listing
    assert not torn.exists()
    assert contents(tmp_path / "out") == output
    assert ask(tmp_path, "report").stdout == report


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_users_run_stays(tmp_path, stopped):
    copy = shutil.copytree(stopped, tmp_path / "copy")
    os.chown(next(copy.glob(".safelaunch/runs/*/journal.jsonl")), 1234, 1234)
    before, refused = contents(copy), ask(copy, "clean", run_in(copy))
    assert refused.returncode == 2
    assert "is another user's" in refused.stderr
    assert contents(copy) == before


def test_with_no_run_it_says_so(tmp_path):
    assert clean(tmp_path) == "nothing to free: there is no run in .safelaunch\n"
    assert ask(tmp_path, "clean", "").returncode == 2
    assert not os.listdir(tmp_path)
