"""Trainers with a command of their own, which starts the launcher."""

import yaml

from tests import harness
from tests.e2e.checkpoints.test_trl import trl_flags
from tests.trainers.trial import Trial, trainer_arguments, write_rows


def written(path, document):
    path.write_text(yaml.safe_dump(document))
    return path


def test_trl_dpo_with_two_ranks(tmp_path, python_of):
    words = trl_flags(tmp_path, "prompt", "chosen", "rejected", ranks=2)
    launcher = ["--nproc_per_node", 2, "--master_port", harness.free_port()]
    command = ["trl", "dpo", *words, *launcher]
    env = {"PYTHONPATH": f"{harness.ROOT}/tests/trainers/idle_at_end:{harness.JOBS}"}
    Trial(tmp_path, command, ranks=2, python=python_of("examples"), env=env).check_is_exact()


def axolotl_train(folder, **more):
    """All weights, since axolotl seeds nothing before it draws a LoRA adapter's."""
    data = write_rows(folder / "train.jsonl", 24, "text")
    config = {
        "base_model": str(harness.tiny_model()),
        "datasets": [{"path": str(data), "type": "completion"}],
        "dataset_num_proc": 1,
        "seed": 42,
        "sequence_len": 16,
        "output_dir": "out",
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_steps": 18,
        "learning_rate": 0.001,
        "optimizer": "adamw_torch",
        "logging_steps": 1,
        "save_steps": 4,
        "save_total_limit": 5,
        "bf16": False,
        "fp16": False,
        "max_memory": {"cpu": "1GiB"},  # or each of several ranks loads onto "its GPU"
    }
    return ["axolotl", "train", written(folder / "config.yaml", config | more)]


def test_axolotl_with_two_ranks(tmp_path, python_of):
    command = [*axolotl_train(tmp_path), "--launcher", "accelerate", "--", *harness.ddp_flags(2)]
    env = {"ACCELERATE_USE_CPU": "true"}
    Trial(tmp_path, command, 2, python_of("axolotl"), env=env).check_is_exact()


def test_axolotl_with_sample_packing(tmp_path, python_of):
    command = [*axolotl_train(tmp_path, sample_packing=True), "--launcher", "python"]
    trial = Trial(tmp_path, command, 1, python_of("axolotl"), sole_script="axolotl")
    trial.check_is_exact()
    checkpoint = tmp_path / "undisturbed/out/checkpoint-8"
    by_hand = trial.plain("by-hand", "--resume-from-checkpoint", checkpoint)
    assert by_hand != trial.weights_in("undisturbed")


def test_llama_factory(tmp_path, python_of):
    data = write_rows(tmp_path / "data/train.jsonl", 24, "instruction", "input", "output")
    (data.parent / "dataset_info.json").write_text('{"words": {"file_name": "train.jsonl"}}')
    config = trainer_arguments(ranks=2) | {
        "model_name_or_path": str(harness.tiny_model()),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_dropout": 0.1,
        "dataset_dir": str(data.parent),
        "dataset": "words",
        "template": "default",
        "overwrite_cache": True,
        "overwrite_output_dir": True,  # as in its examples, where it turns its own resume off
        "plot_loss": True,
    }
    command = ["llamafactory-cli", "train", written(tmp_path / "config.yaml", config)]
    env = {"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": 2}
    python = python_of("llamafactory")
    weights = "adapter_model.safetensors"
    Trial(tmp_path, command, 2, python, env=env, weights=weights).check_is_exact()
