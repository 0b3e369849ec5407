"""Saves on shared file systems, and their resume under another boot."""

import errno
import itertools
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from safelaunch.checkpoints import flush, manager, read_back
from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.manifest import stamps_in
from safelaunch.checkpoints.read_back import ReadBack, ReadingStopped
from safelaunch.checkpoints.unseen import record_unseen_saves
from safelaunch.journal.file import read_records
from safelaunch.journal.policy.records import AttemptBegan, Joined, Launched, OutputSeen
from safelaunch.journal.policy.rewriting import compacted
from safelaunch.multinode.policy.agreement import Doubted
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.training import SaveEnded, SaveSealed
from safelaunch.sizes import GIB
from tests.unit.checkpoints.test_manager import RANKS, Run
from tests.unit.fake_checkpoints import TRAINER, write_file


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fdatasync", id)
    with closing((run := Run(tmp_path)).journal):
        yield run


@pytest.fixture
def flushed(monkeypatch):
    paths = []
    monkeypatch.setattr(os, "fsync", lambda x: paths.append(Path(f"/proc/self/fd/{x}").resolve()))
    return paths


@pytest.fixture
def relaunch(tmp_path, monkeypatch):
    """Returns the names of the files that it read in full, and what it said."""

    def launch(stop_at=None, doubted_elsewhere=(), boot="another"):
        names = []

        def noting(path, deep=False, *more):
            names.extend([path.name] * deep)
            return file_problem(path, deep, *more)

        def wait_for_stop(_):
            return signal.SIGTERM if names[-1] == stop_at else None

        monkeypatch.setattr(read_back, "file_problem", noting)
        for module in (read_back, manager, flush) if boot else ():
            monkeypatch.setattr(module, "boot_id", lambda: boot)
        with closing((later := Run(tmp_path)).journal):
            later.journal.append(Launched(1, "host", "", {}))
            reader = ReadBack(later.journal, later.manager, wait_for_stop, later.said.append)
            reader.run(doubted_elsewhere)
        return names, later.said

    return launch


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_flushed_save_is_not_read_even_after_the_journal_is_shortened(run, flushed, relaunch):
    folder = run.save(4)
    run.manager.flusher.finish()
    copies = (folder, Path(run.journal.history.backups[1]))
    assert {copy / name for copy in copies for name in TRAINER} <= set(flushed)
    run.journal.rewrite(compacted(read_records(run.journal.path), ()))
    assert relaunch() == ([], [])


def test_in_training_a_save_is_flushed_once_the_kernel_has_written_it(run, flushed, monkeypatch):
    run.save(4)
    run.manager.flusher.tick()
    assert run.manager.flusher._current is None
    monkeypatch.setattr(flush.time, "time", lambda: run.journal.history.saves[1].time_s + 40)
    while not run.journal.history.flushed:
        run.manager.flusher.tick()
    assert run.out / "checkpoint-4/optimizer.pt" in flushed


def test_after_a_failed_flush_only_the_newest_is_read_and_only_once(run, relaunch, monkeypatch):
    run.save(4), run.save(8)
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    run.manager.flusher.finish()
    assert relaunch(boot=None) == ([], [])
    names, said = relaunch()
    assert (names, "out/checkpoint-8" in said[0]) == (sorted(TRAINER), True)
    assert relaunch(boot="a third") == ([], [])


def test_a_reading_that_was_stopped_goes_on_where_it_was(run, relaunch):
    run.save(4)
    with pytest.raises(ReadingStopped):
        relaunch(stop_at="rng_state_1.pth")
    assert relaunch()[0] == ["rng_state_1.pth", "scheduler.pt", "trainer_state.json"]


def test_a_save_that_is_only_found_after_a_lost_machine_is_read_too(run, relaunch):
    run.journal.append(AttemptBegan({}, [], None, boot_id="the lost one's"))
    write_file(run.out / "step_4/state.pt")
    record_unseen_saves(run.journal, run.out)
    assert relaunch(boot=None)[0] == ["state.pt"]


def test_a_long_reading_shows_its_progress_ever_less_often(monkeypatch):
    monkeypatch.setattr(read_back.time, "monotonic", itertools.count().__next__)
    progress = read_back._Progress(600 * GIB, (said := []).append)
    for _ in range(600):
        progress.advance(GIB)
    assert said[0] == "read 5 GiB of 600 GiB; about 10 min to go"
    assert (said[-1], len(said)) == ("read 560 GiB of 600 GiB; about 40 s to go", 13)


def test_node_0_alone_reads_what_any_node_doubts(run, flushed, relaunch):
    run.save(4)
    run.manager.flusher.finish()
    verdict = Doubted.combine([Doubted(frozenset()), Doubted(frozenset([()]))])
    run.journal.append(Joined("ab", 1, 2))
    assert relaunch(doubted_elsewhere=verdict.marks)[0] == []
    run.journal.append(Joined("ab", 0, 2))
    assert relaunch(doubted_elsewhere=verdict.marks)[0] == sorted(TRAINER)


def test_where_a_link_to_the_state_folder_is_refused_the_backup_lies_by_the_output(
    run, monkeypatch
):
    def link(source, target, real=os.link):  # as between two GPFS filesets
        in_state = {Path(each).is_relative_to(run.journal.folder) for each in (source, target)}
        return (refusing(errno.EXDEV) if len(in_state) == 2 else real)(source, target)

    monkeypatch.setattr(os, "link", link)
    shutil.rmtree(folder := run.save(4))
    assert run.manager.mover.private_folder(run.out).parent.name == "out.set-aside"
    assert (run.resume_point(), run.said, os.listdir(run.out)) == (folder, [], [folder.name])


def test_a_size_that_nfs_remembers_does_not_make_a_file_cut_short(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(b"begun")
    remembered = {path: path.stat()}
    write_file(path)

    def forgetting(name, *more, real=os.open):
        remembered.pop(name, None)
        return real(name, *more)

    monkeypatch.setattr(os, "open", forgetting)
    monkeypatch.setattr(Path, "stat", lambda x, **more: remembered.get(x) or os.stat(x, **more))
    assert file_problem(path) is None


def test_a_pipe_beside_a_save_is_never_opened(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *more: opened.append(path) or real(path, *more))
    assert set(stamps_in(tmp_path)) == {"file", "pipe"}
    assert [path.name for path in opened if path.parent == tmp_path] == ["file"]


@pytest.mark.parametrize("name", [".nfs0000000000b869e300000001", ".fuse_hidden0000001a00000002"])
def test_a_deleted_file_that_was_still_open_is_no_part_of_a_save(run, name):
    folder = run.save(4, finishing_ranks=[])
    (folder / name).write_text("the weights that were there before")
    for rank, message in itertools.product(RANKS, (SaveEnded, SaveSealed)):
        run.handler.handle(rank, message("4b'a'"))
    (folder / name).unlink()
    assert (run.resume_point(), name in run.journal.history.saves[1].files) == (folder, False)


@pytest.mark.parametrize(("total_bytes", "is_full"), [(0, False), (GIB, True)])
def test_a_store_that_reports_no_size_is_not_full(tmp_path, monkeypatch, total_bytes, is_full):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0, total=total_bytes))
    assert (room_on_disk_bytes(tmp_path / "not/yet") < GIB) == is_full


def test_where_no_folder_can_be_renamed_its_files_go_aside_and_come_back(run, monkeypatch):
    def rename(source, target, real=os.rename):
        return (refusing(errno.ENOTSUP) if source.is_dir() else real)(source, target)

    monkeypatch.setattr(os, "rename", rename)
    run.journal.append(OutputSeen(str(run.out), []))
    write_file(events := run.out / "runs/today/events.json")
    target = run.manager.mover.set_aside_created(run.out, ["runs"], "attempt-1")
    assert (os.listdir(run.out), (target / "runs/today/events.json").exists()) == ([], True)
    run.manager.mover.move_created_back()
    assert (events.exists(), target.exists()) == (True, False)
