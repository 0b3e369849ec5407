"""One module moves and deletes, and only what the journal shows to be the run's."""

import ast
import os
from contextlib import closing

import pytest

from safelaunch.checkpoints.mover import Mover
from safelaunch.journal.file import Journal
from safelaunch.journal.policy import records
from tests.harness import ROOT
from tests.unit.fake_checkpoints import write_file


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / ".safelaunch/runs/ab-1/journal.jsonl"
    path.parent.mkdir(parents=True)
    with closing(Journal(path, os.open(path, os.O_WRONLY | os.O_CREAT), pytest.fail)) as journal:
        journal.append(records.AttemptBegan({}, [], None))
        yield journal


def test_no_other_module_moves_or_deletes_a_jobs_files():
    moving = {"rename", "unlink", "rmtree", "rmdir", "removedirs", "move"}
    for package in ("checkpoints", "multinode", "supervisor", "failures", "cli"):
        for path in (ROOT / "safelaunch" / package).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            used = {ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute)}
            found = {
                x for x in used if x.split(".")[-1] in moving or x in ("os.replace", "os.remove")
            }
            # The runtime folder is a launch's own, and lies outside the user's folders.
            assert bool(found) == (path.name in ("mover.py", "runtime.py")), (path, found)


@pytest.mark.parametrize(
    "name",
    [
        "out/checkpoint-4",
        "out/kept/1",
        ".safelaunch/runs/ab-2/kept/1",
        ".safelaunch/runs/ab-1/kept/../../ab-2",
        "out.set-aside/.kept-ab-2/1",
        "out.set-aside/.kept-ab-10/1",
        "original/.safelaunch/runs/ab-1/kept/1",
    ],
)
def test_what_is_not_in_a_folder_of_the_runs_is_not_removed(tmp_path, journal, name):
    (journal.folder / "kept").mkdir()
    write_file(tmp_path / name / "optimizer.pt")
    Mover(journal).remove_private(tmp_path / name)
    assert (tmp_path / name / "optimizer.pt").exists()


def test_a_link_in_our_folder_leads_to_no_removal(tmp_path, journal):
    write_file(tmp_path / "out/checkpoint-4/optimizer.pt")
    (journal.folder / "kept").mkdir()
    (journal.folder / "kept/1").symlink_to(tmp_path / "out")
    Mover(journal).remove_private(journal.folder / "kept/1/checkpoint-4")
    assert (tmp_path / "out/checkpoint-4/optimizer.pt").exists()


def test_a_copy_leaves_the_originals_backup_on_a_shared_output_disk(tmp_path, journal):
    backup = tmp_path / "scratch/out.set-aside/.kept-ab-1/1"
    write_file(backup / "optimizer.pt")
    mover = Mover(journal)
    journal.append(records.Relocated(str(tmp_path / "copy"), "1234"))
    mover.remove_private(backup)
    assert backup.exists()
    journal.history.relocated = None
    mover.remove_private(backup)
    assert not (tmp_path / "scratch/out.set-aside").exists()


def test_only_files_that_a_save_announced_are_set_aside(tmp_path, journal):
    folder = tmp_path / "out/step_4"
    journal.append(records.SaveBegan(str(folder), existed=False, is_observed=True))
    journal.append(records.FileWritten(str(folder), "ours.pt", None, is_added=False))
    for name in ("ours.pt", "optimizer.bin"):
        write_file(folder / name)
    target = Mover(journal).set_aside(folder, ["ours.pt", "optimizer.bin"], folder.parent)
    assert (os.listdir(target), os.listdir(folder)) == (["ours.pt"], ["optimizer.bin"])


def test_a_torn_save_that_a_release_set_aside_by_a_listing_is_never_deleted(tmp_path, journal):
    write_file(earlier := tmp_path / "out.set-aside/epoch_0/generations.pt")
    journal.append(records.SetAside(str(tmp_path / "out/epoch_0"), str(earlier.parent), True))
    folder = tmp_path / "out/epoch_1"
    journal.append(records.SaveBegan(str(folder), existed=False, is_observed=True))
    journal.append(records.FileWritten(str(folder), "a.pt", None, is_added=False))
    write_file(folder / "a.pt")
    assert Mover(journal).set_aside(folder, ["a.pt"], folder.parent, torn=["a.pt"])
    assert earlier.exists()
