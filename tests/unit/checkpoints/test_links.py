"""The link in the output folder loses nothing, wherever its making or removal is cut short."""

import errno
import json
import os
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from safelaunch.causes import Cause
from safelaunch.checkpoints import linking
from safelaunch.checkpoints.importing import Importer
from safelaunch.checkpoints.layouts.verify import find_checkpoints
from safelaunch.checkpoints.link_record import links_in
from safelaunch.checkpoints.linking import Linker, take_link_away
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.manifest import first_change, take_manifest
from safelaunch.checkpoints.policy.links import RECORD_NAME
from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, Journal, read_records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import CallBegan, Launched, RunOpened, Saved
from safelaunch.journal.policy.rewriting import compacted
from safelaunch.journal.watcher import RunWatcher
from safelaunch.sizes import MIB
from tests import harness

LAUNCH = Launched(1, "host", "digest", {})
LARGE = "checkpoint-27/optimizer.pt"


def new_journal(folder):
    folder.mkdir(parents=True)
    path = folder / JOURNAL_NAME
    return Journal(path, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), print)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """Of a run that has a rescue checkpoint."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/checkpoint-20").mkdir(parents=True)
    with closing(new_journal(tmp_path / "state/runs/key-1")) as journal:
        (kept := journal.folder / "kept/rescue-1/checkpoint-27").mkdir(parents=True)
        with zipfile.ZipFile(kept / "optimizer.pt", "w") as archive:
            archive.writestr(zipfile.ZipInfo("optimizer/data.pkl"), bytes(2 * MIB))
        (kept / "trainer_state.json").write_text("{}")
        ours = {"sealed": True, "is_private": True, "is_emergency": True}
        journal.append(RunOpened(1, "train.py", seed=7))
        journal.append(LAUNCH)
        journal.append(CallBegan(0, 0, {"rate": "0.1"}, [], None, str(tmp_path / "out")))
        journal.append(Saved(1, str(kept), 0, 27, None, take_manifest(kept), "boot", **ours))
        yield journal


def link(journal):
    return Linker(journal, CheckpointManager(journal, print)).link(Cause.TERMINATED, is_stop=True)


def assert_is_kept(journal):
    (save,) = journal.history.saves.values()
    assert first_change(Path(save.path), save.files) is None


def importer(script="train.py", digest="digest", is_one_node=True):
    launch = Launched(2, "other", digest, {})
    options = {"resume": True, "is_one_node": is_one_node}
    return Importer(Path("state"), launch, script, frozenset(), RunWatcher(), print, **options)


def test_no_search_for_a_checkpoint_takes_it_for_one(journal):
    link(journal)
    assert find_checkpoints(Path("out")) == [Path("out/checkpoint-20")]
    assert max(Path("out").iterdir(), key=os.path.getmtime) == Path("out/checkpoint-20")
    assert History(compacted(read_records(journal.path), ())).link == journal.history.link


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_while_linking_leaves_nothing_that_passes_for_whole(journal, monkeypatch, renames):
    left, real = iter(range(renames)), os.rename

    def rename(*paths):
        if next(left, None) is None:
            raise SystemExit
        real(*paths)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", rename)
        link(journal)
    assert [each.problem() for each in links_in(Path("out"))] == [f"{RECORD_NAME} is missing"]
    take_link_away(journal, print)
    assert os.listdir("out") == ["checkpoint-20"]
    assert_is_kept(journal)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("room_on_disk_bytes", lambda _: MIB, "no room for a copy"), ("_MOST_COPYING_S", -1, "takes")],
)
def test_a_copy_that_cannot_be_made_leaves_nothing(journal, monkeypatch, name, value, cause):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(linking, name, value)
    (line,) = link(journal)
    assert line.startswith("cannot link it into out") and cause in line
    assert os.listdir("out") == ["checkpoint-20"]
    assert_is_kept(journal)


def test_what_the_user_added_or_changed_stays(journal):
    link(journal)
    top, said = Path("out/safelaunch-27"), []
    data = bytearray((top / LARGE).read_bytes())
    data[10_000] = 1  # between two samples
    (top / LARGE).unlink()
    theirs = {LARGE: data, "checkpoint-27/trainer_state.json": b"[]", "checkpoint-27/notes": b"x"}
    for name, content in theirs.items():
        (top / name).write_bytes(content)
    os.utime(top / LARGE, (1, 1))
    take_link_away(journal, said.append)
    assert {str(x.relative_to(top)): x.read_bytes() for x in top.rglob("*/*")} == theirs
    assert said[0].startswith("out/safelaunch-27 stays")
    assert "linked as out/safelaunch-27.2" in link(journal)[0]
    assert_is_kept(journal)


def test_a_link_that_the_user_moved_and_pointed_to_stays(journal):
    link(journal)
    Path("out/safelaunch-27").symlink_to(Path("out/safelaunch-27").rename("archive").absolute())
    take_link_away(journal, print)
    assert [each.problem() for each in links_in(Path("out"))] == [None]


def test_the_last_copy_is_moved_and_not_deleted(journal):
    link(journal)
    shutil.rmtree(journal.folder / "kept")
    take_link_away(journal, print)
    assert os.listdir("out") == ["checkpoint-20"]
    assert_is_kept(journal)


@pytest.mark.parametrize(
    ("options", "saved_since", "cause"),
    [
        ({"script": "next.py", "digest": "other"}, "runs", "another script"),
        ({"is_one_node": False}, "runs", "this job has several"),
        ({}, "checkpoint-30", "out/checkpoint-30 has been saved there since"),
    ],
)
def test_a_whole_link_may_be_refused(journal, options, saved_since, cause):
    link(journal)
    Path("out", saved_since).mkdir()
    with pytest.raises(UsageError, match=cause):
        importer(**options).check(*links_in(Path("out")))


def test_format_1_is_imported_and_a_later_one_refused(journal, tmp_path):
    (top := tmp_path / "copy/safelaunch-27").mkdir(parents=True)
    shutil.copytree(journal.history.saves[1].path, top / "checkpoint-27")
    fixture = shutil.copy(harness.ROOT / "tests/fixtures/link-format-1.json", top / RECORD_NAME)
    (found,) = links_in(top.parent)
    with closing(new_journal(tmp_path / "state/runs/other-1")) as new:
        importer().fill(new, found, importer().check(found))
        take_link_away(new, print)
    assert_is_kept(new)
    assert not top.exists()
    call = new.history.first_record(0)
    assert (call.description, call.output_folder) == ({"rate": "0.1"}, str(top.parent))
    assert new.history.opened.seed == 7

    top.mkdir()
    fixture.write_text(json.dumps({"format": 2}))
    assert links_in(top.parent)[0].problem() == "a newer safelaunch wrote it: upgrade"
