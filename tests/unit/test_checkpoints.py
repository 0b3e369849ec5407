import json
import os
import pickle

import pytest

from safelaunch.checkpoints.files import file_problem
from safelaunch.checkpoints.manifest import first_change, take_manifest
from safelaunch.checkpoints.verify import judge_all, problem_of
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
    assert verdicts == [(9, None), (10, "random_states_1.pkl is missing")]


def test_a_manifest_sees_other_weights_but_not_logs_or_file_times(tmp_path):
    folder = write_checkpoint(tmp_path / "last", SAVE_STATE)
    (folder / "train.log").write_text("1")
    manifest = take_manifest(folder)
    (folder / "train.log").write_text("12")
    os.utime(folder / "model.safetensors", (0, 0))
    assert first_change(folder, manifest) is None
    write_file(folder / "model.safetensors", fill=b"b")
    assert first_change(folder, manifest) == "model.safetensors has changed since the save"
