"""Losses that no file's own structure shows: other files, siblings and the journal tell of them."""

import os
import time

import pytest

from safelaunch.checkpoints.layouts.verify import judge_all, problem_of
from safelaunch.checkpoints.listing import with_journals
from safelaunch.checkpoints.manifest import take_manifest
from safelaunch.journal.policy.records import LOOP_CALL, Saved
from tests.unit.fake_checkpoints import SAVE_STATE, write_checkpoint, write_file

SCHEDULED = [*SAVE_STATE, "scheduler.bin"]


@pytest.fixture
def torch():
    import torch

    return torch


def write_deepspeed(torch, folder, states, others, states_name="mp_rank_00_model_states.pt"):
    write_checkpoint(folder, ["random_states_0.pkl", *(f"pytorch_model/{n}" for n in others)])
    (folder / "latest").write_text("pytorch_model")
    torch.save({"dp_world_size": 1} | states, folder / "pytorch_model" / states_name)
    return folder / "pytorch_model"


SHARD = "zero_pp_rank_0_mp_rank_00_optim_states.pt"
EXPERTS = [
    f"layer_{at}_mp_rank_00_model_states.pt" for at in ("0_expert_0", "1_expert_0", "1_expert_1")
]


@pytest.mark.parametrize(
    ("states", "names"),
    [
        ({"num_experts": [1, 2], "param_shapes": []}, [*EXPERTS, SHARD]),
        (
            {"num_experts": [1, 2], "optimizer": {"param_groups": [{"name": "ep_size_2"}]}},
            [*EXPERTS, *(f"expp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))],
        ),
        (
            {
                "module": None,
                "param_shapes": [{"0.weight": (), "12.bias": (), "tied_modules.e": ()}],
            },
            ["layer_00-model_states.pt", "layer_12-model_states.pt", SHARD],
        ),
        (
            {"module": None},
            [
                f"layer_0{layer}-model_0{part}-model_states.pt"
                for layer in (0, 1)
                for part in (0, 1)
            ],
        ),
    ],
    ids=["experts", "experts-without-zero", "pipeline", "sliced-pipeline"],
)
def test_the_model_states_name_each_expert_and_layer(torch, tmp_path, states, names):
    shards = write_deepspeed(torch, tmp_path, states, names)
    assert problem_of(tmp_path) is None
    for name in names:
        (shards / name).unlink()
        assert problem_of(tmp_path) == f"pytorch_model/{name} is missing"
        write_file(shards / name)


def test_the_optimizer_shard_names_each_nvme_file(torch, tmp_path):
    def swapped(name):
        tensor = torch.empty(0)
        tensor.ds_id = name
        return tensor

    states = {
        "param_shapes": [{"w": torch.Size([30, 10])}, {"b": torch.Size([3])}],
        "ds_config": {},
    }
    shards = write_deepspeed(torch, tmp_path, states, [SHARD], SHARD.replace("optim", "model"))
    saved = {"fp32_flat_groups": [swapped("0_1"), torch.ones(3)]}
    saved["optimizer_state_dict"] = {"state": {0: {"step": 2, "exp_avg": swapped("exp_avg-0_1")}}}
    torch.save({"optimizer_state_dict": saved}, shards / SHARD)
    paths = [shards / f"offloaded_tensors/rank00/{n}.tensor.swp" for n in ("0_1", "exp_avg-0_1")]
    paths[0].parent.mkdir(parents=True)
    for path in paths:
        path.write_bytes(bytes(2048))
    assert problem_of(tmp_path) is None
    for path in paths:
        os.truncate(path, 2047)
        assert problem_of(tmp_path).endswith(f"/{path.name} is cut short or damaged")
        path.unlink()
        assert problem_of(tmp_path).endswith(f"/{path.name} is missing")
        path.write_bytes(bytes(2048))


def problems(folder):
    return [each.problem for each in judge_all(folder, deep=False)]


@pytest.mark.parametrize("name", ["scheduler.bin", "random_states_1.pkl", "scaler.pt"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_sibling_shows_a_loss(tmp_path, name, step):
    for each in (1, 2):
        write_checkpoint(tmp_path / f"step_{each}", [*SCHEDULED, "scaler.pt"])
    (tmp_path / f"step_{step}" / name).unlink()
    found = problems(tmp_path)
    assert found.pop(step - 1) == f"{name} is missing, and step_{3 - step} has it"
    assert found == [None]


def test_another_job_in_the_same_folder_shows_no_loss(torch, tmp_path):
    write_checkpoint(tmp_path / "step_1", SCHEDULED)
    torch.save({"param_groups": [{"initial_lr": 0.1}]}, tmp_path / "step_1/optimizer.bin")
    write_checkpoint(tmp_path / "step_2", SAVE_STATE)  # its optimizer never had a scheduler
    for name in ("step_3", "step_4", "other_1"):  # on one rank
        write_checkpoint(tmp_path / name, SAVE_STATE[:-1])
    assert problems(tmp_path) == [None] * 5


@pytest.fixture
def journalled(tmp_path):
    """A save, and how `safelaunch checkpoints` judges it."""
    folder = write_checkpoint(tmp_path.resolve() / "step_1", [*SCHEDULED, "data.state"])
    save = Saved(1, str(folder), LOOP_CALL, 1, 2, take_manifest(folder), "", time_s=time.time())
    return (
        folder,
        lambda: with_journals(judge_all(tmp_path, False)[0], {save.location: save}).problem,
    )


def test_the_journal_shows_every_loss(journalled):
    folder, problem = journalled
    assert problem() is None
    for name in [*SCHEDULED, "data.state"]:
        os.truncate(folder / name, 100)
        assert name in problem()
        (folder / name).unlink()
        assert problem()
        write_file(folder / name)
    assert problem() is None


def test_the_journal_outranks_siblings_but_not_a_later_save(journalled):
    folder, problem = journalled
    write_checkpoint(folder.with_name("step_2"), [*SCHEDULED, "scaler.pt"])
    assert problems(folder.parent)[0] and problem() is None
    (folder / "data.state").unlink()
    for name in [*SCHEDULED, "scaler.pt"]:
        write_file(folder / name, fill=b"b")
        os.utime(folder / name, (time.time() + 5,) * 2)
    assert problem() is None
