"""Public hand-written loops, stopped twice by SIGTERM. Each step must leave the same weights."""

import random
import shutil
from pathlib import Path

import numpy
from PIL import Image

from tests import harness
from tests.trainers.test_examples import glue_inputs, launch, text_flags
from tests.trainers.trial import Trial, flags

PROBE = Path(__file__).with_name("step_probe")


def check_is_exact(trial, stops=(4, 12)):
    """In epochs of six steps, that is in mid-epoch and at an epoch's last step."""
    probe = {"PYTHONPATH": PROBE, "SOLE_SCRIPT": trial.sole_script or "/"}
    plain, ours = trial.options("undisturbed", probe), trial.options("ours", probe)
    harness.run(trial.command, **plain).ok()
    ours["env"]["STOPS"] = " ".join(map(str, stops))
    runs = [harness.safelaunch(trial.our_words(), **ours) for _ in range(len(stops) + 1)]
    print(*(run.said for run in runs), sep="\n")
    assert [run.status for run in runs] == [143] * len(stops) + [0], runs[-1].stderr[-4000:]
    for step, run in zip(stops, runs[1:], strict=True):
        assert f"training resumes after step {step}: exact" in run.said
    weights = (plain["cwd"] / "steps-0").read_text().split()
    assert len(set(weights)) > stops[-1]
    assert (ours["cwd"] / "steps-0").read_text().split() == weights
    return runs


def test_accelerates_nlp_example(tmp_path, python_of, example):
    command = launch(example("accelerate", "nlp_example.py"), "--cpu")
    inputs = glue_inputs(tmp_path)
    check_is_exact(Trial(tmp_path, command, 2, python_of("examples"), inputs=inputs))


def test_run_clm_no_trainer_with_its_own_saves(tmp_path, python_of, example):
    script = example("transformers", "pytorch/language-modeling/run_clm_no_trainer.py")
    words = flags(
        output_dir="out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        checkpointing_steps=3,
        seed=0,
    )
    command = launch(script, *text_flags(tmp_path), *words)
    env = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}
    trial = Trial(tmp_path, command, 2, python_of("no-trainer"), env=env)
    runs = check_is_exact(trial)
    assert "Resumed from checkpoint" in runs[1].stdout  # its own resume code has run too
    assert trial.weights_in("ours") == trial.weights_in("undisturbed")


def test_diffusers_unconditional_example(tmp_path, python_of, example):
    script = example("diffusers", "unconditional_image_generation/train_unconditional.py")
    inputs, draws = tmp_path / "inputs", numpy.random.default_rng(0)
    (inputs / "images").mkdir(parents=True)
    for number in range(24):
        pixels = draws.integers(0, 256, (10, 12, 3), numpy.uint8)
        Image.fromarray(pixels).save(inputs / f"images/{number}.png")
    (inputs / "unet.json").write_text(
        '{"sample_size": 8, "block_out_channels": [32], "layers_per_block": 1, "dropout": 0.1,'
        ' "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}'
    )
    words = flags(
        train_data_dir="images",
        model_config_name_or_path="unet.json",
        output_dir="out",
        resolution=8,
        train_batch_size=2,
        eval_batch_size=1,
        num_epochs=3,
        lr_warmup_steps=2,
        ddpm_num_inference_steps=2,
        checkpointing_steps=3,
        dataloader_num_workers=1,
    )
    command = launch(script, *words, "--random_flip", "--use_ema")
    weights = "unet/diffusion_pytorch_model.safetensors"  # the average
    env = {"ACCELERATE_USE_CPU": "true", "PROBE_SEED": 0}  # it sets no seed
    trial = Trial(tmp_path, command, 2, python_of("diffusers"), None, env, inputs, weights)
    runs = check_is_exact(trial)
    assert "Resuming from checkpoint checkpoint-3" in runs[1].stdout
    assert trial.weights_in("ours") == trial.weights_in("undisturbed")


def test_nanogpt(tmp_path, checkout):
    inputs = shutil.copytree(checkout("nanogpt", "train.py").parent, tmp_path / "inputs")
    (inputs / "data/words").mkdir(parents=True)
    for name in ("train.bin", "val.bin"):
        tokens = numpy.random.default_rng(0).integers(0, 64, 1000, numpy.uint16)
        tokens.tofile(inputs / "data/words" / name)
    settings = {"dataset": "words", "device": "cpu", "compile": False, "dtype": "float32"}
    settings |= {"n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 8, "dropout": 0.1}
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 2, "warmup_iters": 2}
    settings |= {"max_iters": 18, "eval_interval": 6, "eval_iters": 2}
    command = ["python", "train.py", *(f"--{name}={value}" for name, value in settings.items())]
    check_is_exact(Trial(tmp_path, command, 1, sole_script="train.py", inputs=inputs))


def test_lightnings_transformer_example(tmp_path, example):
    script = example("lightning", "pytorch/basics/transformer.py")
    # It sets 4,000 blocks of 35 words aside, and downloads nothing if the file is there.
    words = random.Random(0).choices("abcdefgh", k=(4000 + 6 * 20 + 1) * 35)
    (tmp_path / "inputs/data").mkdir(parents=True)
    (tmp_path / "inputs/data/wikitext-2.txt").write_text(" ".join(words))
    command, inputs = ["python", script], tmp_path / "inputs"
    check_is_exact(Trial(tmp_path, command, 1, sole_script="transformer.py", inputs=inputs))
