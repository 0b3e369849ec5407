"""Two ranks' saves, played to their handler, with a kill wherever the test stops."""

import errno
import os
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from safelaunch.checkpoints.handlers.saves import SaveHandler
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.recovery import Recovery
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import AttemptBegan, AttemptEnded
from safelaunch.protocol.files import FileWrite
from safelaunch.protocol.training import SaveBegins, SaveEnded, SaveSealed
from safelaunch.sizes import GIB
from tests.unit.fake_checkpoints import SAVE_STATE, TRAINER, write_checkpoint, write_file

RANKS = [SimpleNamespace(number=number, world_size=2, answer=lambda _: None) for number in (0, 1)]


class Run:
    def __init__(self, folder):
        path = folder / "state/run/journal.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.said = []
        self.out = folder / "out"
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.journal = Journal(path, self.descriptor, self.said.append)
        self.manager = CheckpointManager(self.journal, self.said.append)
        self.journal.append(AttemptBegan({}, [], None))
        calls = SimpleNamespace(call_of=lambda _: 0)
        self.handler = SaveHandler(self.journal, self.manager, calls, self.said.append)

    def save(self, step, finishing_ranks=RANKS, fill=b"a", folder=None):
        folder = folder or self.out / f"checkpoint-{step}"
        key = f"{step}{fill}"
        for rank in RANKS:
            self.handler.handle(rank, SaveBegins(key, str(folder), step))
        for name in SAVE_STATE if folder == self.out else TRAINER:
            self.handler.handle(RANKS[0], FileWrite(str(folder / name), key))
            write_file(folder / name, fill)
        for rank in finishing_ranks:
            self.handler.handle(rank, SaveEnded(key))
            self.handler.handle(rank, SaveSealed(key))
        return folder

    def resume_point(self):
        Recovery(self.journal, self.manager).recover()
        found = self.manager.newest_good(0)
        return found and Path(found[1])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(tmp_path)
    yield run
    run.journal.close()


@pytest.mark.parametrize("rotate", [shutil.rmtree, lambda path: (path / "optimizer.pt").unlink()])
def test_rank_0_rotates_while_rank_1_is_still_saving(run, rotate):
    old = run.save(4)
    run.save(8, finishing_ranks=RANKS[:1])
    rotate(old)
    assert run.resume_point() == old
    assert os.listdir(run.out) == ["checkpoint-4"]


def test_only_the_latest_torn_save_is_kept(run):
    run.save(4, finishing_ranks=[])
    run.resume_point()
    run.save(8, finishing_ranks=[])
    assert run.resume_point() is None
    assert os.listdir("out.set-aside") == ["checkpoint-8"]


def test_someone_elses_files_beside_a_torn_save_stay_where_they_are(run):
    write_checkpoint(run.out / "checkpoint-4", [*TRAINER, "theirs.json"])
    run.save(4, finishing_ranks=[])
    run.resume_point()
    run.save(8, finishing_ranks=[])
    run.resume_point()
    assert os.listdir("out/checkpoint-4") == ["theirs.json"]


def test_a_torn_save_over_the_last_good_one_leaves_it_whole(run):
    weights = (run.save(4) / "model.safetensors").read_bytes()
    run.save(4, finishing_ranks=[], fill=b"b")
    assert (run.resume_point() / "model.safetensors").read_bytes() == weights


def test_a_checkpoint_that_another_experiment_wrote_over_is_left_alone(run):
    older, newer = run.save(4), run.save(8)
    write_checkpoint(newer, TRAINER, fill=b"b")
    assert run.resume_point() == older
    assert sorted(os.listdir(newer)) == sorted(TRAINER)


def test_one_backup_at_a_time_and_none_after_the_run(run):
    older, newer = run.save(4), run.save(8)
    assert [(each / "model.safetensors").stat().st_nlink for each in (older, newer)] == [1, 2]
    run.manager.release_all()
    assert os.listdir(run.journal.folder) == ["journal.jsonl"]


def test_a_deleted_output_folder_is_not_brought_back(run):
    run.save(4)
    shutil.rmtree(run.out)
    run.manager.forget_deleted_folders()
    assert run.resume_point() is None


def test_without_hard_links_it_says_so_and_still_resumes(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert run.save(4) == run.resume_point()
    assert "cannot hard-link checkpoints in out" in run.said[0]


def test_on_a_disk_with_room_for_one_the_backup_makes_room_for_the_next_save(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000, total=GIB))
    old = run.save(4)
    run.save(8, finishing_ranks=[])
    assert (old / "model.safetensors").stat().st_nlink == 1
    assert "too full" in run.said[0]


def test_on_a_disk_that_something_else_has_filled_the_backup_stays(run, monkeypatch):
    old = run.save(4)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000, total=GIB))
    run.save(8, finishing_ranks=[])
    shutil.rmtree(old)
    assert run.resume_point() == old


def test_the_backup_stays_if_the_save_would_not_fit_without_it_either(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100, total=GIB))
    old = run.save(4)
    run.save(8, finishing_ranks=[])
    assert (old / "model.safetensors").stat().st_nlink == 2


def test_while_the_journal_cannot_be_written_a_later_launch_keeps_a_checkpoint(run, tmp_path):
    known = run.save(4)
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), run.descriptor)
    for step in (8, 12, 16):
        shutil.rmtree(run.out / f"checkpoint-{step - 4}")
        run.save(step)
    assert len(list(tmp_path.glob("**/kept/*"))) == 2  # the file's newest, and ours
    with closing((later := Run(tmp_path)).journal):
        assert later.resume_point() == known
        for step in (8, 12, 16):  # the last has the serial of the backup that was never recorded
            newest = later.save(step, fill=b"b")
        shutil.rmtree(newest)
        assert later.resume_point() == newest


def test_other_files_in_the_folder_that_a_loop_saves_into_stay_where_they_are(run):
    write_file(run.out / "train.json")
    run.save(1, folder=run.out, finishing_ranks=[])
    run.resume_point()
    run.save(2, folder=run.out)
    write_file(run.out / "best.safetensors")
    run.save(3, folder=run.out, fill=b"b")
    write_file(run.out / "best.safetensors", fill=b"z")
    run.save(4, folder=run.out, finishing_ranks=[], fill=b"c")
    assert run.resume_point() == run.out
    assert sorted(os.listdir(run.out)) == sorted([*SAVE_STATE, "train.json", "best.safetensors"])
    assert (run.out / "model.safetensors").read_bytes().endswith(b"b")


def test_a_checkpoint_saved_after_a_crash_over_its_torn_save_is_left_alone(run):
    folder = run.save(4, finishing_ranks=[])
    crashed_s = folder.stat().st_mtime - 1
    run.journal.append(AttemptEnded("supervisor_lost", {}, {}, time_s=crashed_s))
    assert run.resume_point() is None
    assert sorted(os.listdir(folder)) == sorted(TRAINER)
