import fcntl
import json
import os
import pickle
import pty
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from safelaunch.checkpoints.layouts.files import file_problem
from safelaunch.checkpoints.layouts.verify import deep_read_bytes, judge_all, problem_of
from safelaunch.checkpoints.manifest import first_change, take_manifest
from safelaunch.sizes import GIB, MIB
from tests.unit.engine_files import write_sparse
from tests.unit.fake_checkpoints import (
    PEFT,
    SAVE_STATE,
    TRAINER,
    TRAINER_STATE,
    write_checkpoint,
    write_file,
)


@pytest.mark.parametrize(
    "names", [TRAINER, PEFT, SAVE_STATE], ids=["trainer", "peft", "save_state"]
)
def test_each_file_is_needed_whole(tmp_path, names):
    folder = write_checkpoint(tmp_path / "checkpoint-4", names)
    assert problem_of(folder, ranks=2) is None
    for name in names:
        size_bytes = (folder / name).stat().st_size
        for kept_bytes in (size_bytes - 1, size_bytes // 2, 0):
            os.truncate(folder / name, kept_bytes)
            assert name in problem_of(folder, ranks=2)
        (folder / name).unlink()
        if name != "optimizer.bin":  # save_state may have had no optimizer to save
            assert problem_of(folder, ranks=2)
        write_file(folder / name)


def test_every_shard_in_the_index_is_needed(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint-4", ["a.safetensors", *TRAINER_STATE])
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert problem_of(folder) == "b.safetensors is missing"


def test_only_a_deep_check_finds_zeroed_bytes(tmp_path):
    path = tmp_path / "optimizer.pt"
    write_file(path)
    path.write_bytes(path.read_bytes().replace(b"a" * 100, bytes(100), 1))
    assert (file_problem(path), file_problem(path, deep=True)) == (None, "fails its checksum")


def test_a_pickle_is_checked_without_being_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "random_states_0.pkl"
    path.write_bytes(pickle.dumps(Trap()))
    assert file_problem(path) is None
    path.write_bytes(path.read_bytes()[:-1])
    assert file_problem(path) == "is cut short or damaged"
    assert not (tmp_path / "ran").exists()


def test_the_listing_is_oldest_first_and_compares_rank_counts(tmp_path):
    write_checkpoint(tmp_path / "step_10", SAVE_STATE[:-1])
    write_checkpoint(tmp_path / "step_9", SAVE_STATE)
    (tmp_path / "runs").mkdir()
    verdicts = [(each.step, each.problem) for each in judge_all(tmp_path, deep=False)]
    assert verdicts == [(9, None), (10, "random_states_1.pkl is missing, and step_9 has it")]


def test_a_manifest_sees_other_weights_but_not_other_files_or_file_times(tmp_path):
    folder = write_checkpoint(tmp_path / "last", SAVE_STATE)
    (folder / "train.log").write_text("1")
    manifest = take_manifest(folder, SAVE_STATE)
    (folder / "train.log").write_text("12")
    os.utime(folder / "model.safetensors", (0, 0))
    assert first_change(folder, manifest) is None
    write_file(folder / "model.safetensors", fill=b"b")
    assert first_change(folder, manifest) == "model.safetensors has changed since the save"


def read_so_far_bytes():
    return psutil.Process().io_counters().read_chars


def test_verifying_100_gb_reads_next_to_nothing(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint-4", TRAINER)
    write_sparse(folder / "optimizer.pt", 100 * GIB)
    before_bytes = read_so_far_bytes()
    assert problem_of(folder) is None
    assert read_so_far_bytes() - before_bytes < MIB
    os.truncate(folder / "optimizer.pt", 99 * GIB)
    assert problem_of(folder) == "optimizer.pt is cut short or damaged"


def test_a_deep_check_reads_it_all_behind_a_progress_bar(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint-4", TRAINER)
    chunks = []
    assert problem_of(folder, deep=True, on_read=chunks.append) is None
    assert MIB < sum(chunks) == pytest.approx(deep_read_bytes(folder), rel=0.01)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [sys.executable, "-m", "safelaunch", "checkpoints", "--deep", "."]
    listing = subprocess.check_output(command, cwd=tmp_path, stderr=terminal, text=True)
    os.close(terminal)
    assert b"/1.00M" in os.read(screen, 4096) and listing.split() == ["checkpoint-4", "good"]
    os.close(screen)


def test_a_file_in_torchs_format_from_before_zip_is_needed_whole(tmp_path):
    import torch

    path = tmp_path / "optimizer.pt"
    state = {"moments": torch.ones(100), "weights": torch.ones(7).bfloat16()}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert file_problem(path) is None
    os.truncate(path, path.stat().st_size - 1)
    assert file_problem(path) == "is cut short or damaged"


def test_an_index_of_shards_is_read_without_being_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert problem_of(tmp_path) == ".metadata is no index of shards"
    assert not (tmp_path / "ran").exists()
