"""The example scripts of transformers and accelerate."""

import shutil
from pathlib import Path

from tests import harness
from tests.trainers.trial import Trial, flags, trainer_arguments, write_rows

LOOP = {"at_step_6": "epoch 0:", "torn_file": "step_12/optimizer.bin"}


def launch(script, *words):
    return ["accelerate", "launch", *harness.ddp_flags(2), script, *words]


def text_flags(folder):
    return flags(
        model_name_or_path=harness.tiny_model(),
        train_file=write_rows(folder / "train.json", 24, "text"),
        validation_file=write_rows(folder / "validation.json", 4, "text"),
        block_size=6,
    )


def glue_inputs(tmp_path):
    """accelerate's examples name a model, data and a metric. A folder comes before the Hub."""
    inputs = tmp_path / "inputs"
    shutil.copytree(harness.tiny_model(), inputs / "bert-base-cased")
    for split, rows in (("train", 6 * 2 * 16), ("validation", 8)):
        path = inputs / f"nyu-mll/glue/{split}.jsonl"
        write_rows(path, rows, "sentence1", "sentence2", idx=int, label=lambda row: row % 2)
    (inputs / "nyu-mll/glue/README.md").write_text(
        "---\nconfigs:\n- config_name: mrpc\n  data_files:\n"
        "  - {split: train, path: train.jsonl}\n"
        "  - {split: validation, path: validation.jsonl}\n---\n"
    )
    (inputs / "glue").mkdir()
    shutil.copy(Path(__file__).with_name("accuracy_metric.py"), inputs / "glue/glue.py")
    return inputs


def check_is_the_scripts_own_resume(trial):
    reason = "the script's own resume code"
    said = trial.check_is_its_own_resume("step_", "--resume_from_checkpoint", reason)
    at_step_8 = "step_8/model.safetensors"
    assert trial.weights_in("by-hand-4", at_step_8) != trial.weights_in("undisturbed", at_step_8)
    return said


def test_run_clm(tmp_path, python_of, example):
    script = example("transformers", "pytorch/language-modeling/run_clm.py")
    command = launch(script, "--do_train", *text_flags(tmp_path), *flags(**trainer_arguments(2)))
    Trial(tmp_path, command, ranks=2, python=python_of("examples")).check_is_exact()


def test_run_clm_no_trainer(tmp_path, python_of, example):
    script = example("transformers", "pytorch/language-modeling/run_clm_no_trainer.py")
    words = flags(
        output_dir="out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        checkpointing_steps=4,
        seed=0,
    )
    command = launch(script, *text_flags(tmp_path), *words)
    env = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}  # or this accelerate skips its random state
    trial = Trial(tmp_path, command, 2, python_of("no-trainer"), env=env, **LOOP)
    check_is_the_scripts_own_resume(trial)


def test_accelerates_checkpointing_example(tmp_path, python_of, example):
    script = example("accelerate", "by_feature/checkpointing.py")
    inputs = glue_inputs(tmp_path)
    command = launch(script, "--cpu", *flags(output_dir="out", checkpointing_steps=4))
    # Resumed in its second epoch, it counts six steps short. So the third kill finds step 18's
    # weights in step_12, which is also the last that it writes.
    options = LOOP | {"weights": "step_12/model.safetensors", "at_step_18": "epoch 2:"}
    trial = Trial(tmp_path, command, 2, python_of("examples"), inputs=inputs, **options)
    said = check_is_the_scripts_own_resume(trial)
    assert "a retry goes back to step 8" in said
    assert said.count("training resumes from out/step_8") == 1  # then from our links to it
