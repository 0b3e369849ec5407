"""What may and may not differ between the attempts of a run, and what a failed one leaves."""

import json

from tests import harness
from tests.e2e.support import (
    DIRECT,
    made,
    result_in,
    span,
    steps_in,
    trainer_job,
    undisturbed,
    with_faults,
)

NAMED = ["--run-id", "one"]


def cut_short(folder, job):
    run = harness.safelaunch(
        [*NAMED, "--retries", "0", *DIRECT, *job], folder, env={"FAULTS": "step-10"}
    )
    assert run.status == 137, run.stderr


def test_a_resume_that_would_train_differently_stops_and_names_the_difference(tmp_path):
    cut_short(tmp_path, trainer_job())
    env = {"LEARNING_RATE": "0.5", "DATA_SEED": "1"}
    run = harness.safelaunch([*NAMED, *DIRECT, *trainer_job()], tmp_path, env=env)
    assert run.status == 2
    assert "learning_rate was 0.001 and is now 0.5" in run.said
    assert "the training data's content is not the same" in run.said

    run = harness.safelaunch([*NAMED, *harness.ddp_flags(2), *trainer_job()], tmp_path)
    assert run.status == 2
    assert "the world size was 1 and is now 2" in run.said
    assert "the training data's length was 12 and is now 24" in run.said
    assert steps_in(tmp_path) == span(1, 9)

    harmless = trainer_job(logging_steps=3, dataloader_num_workers=1, save_steps=5, run_name="x")
    run = harness.safelaunch([*NAMED, *DIRECT, *harmless], tmp_path).ok()
    assert "from out/checkpoint-8: exact" in run.said
    assert result_in(tmp_path) == undisturbed(tmp_path / "reference", trainer_job())

    longer = trainer_job(num_train_epochs=3)
    run = harness.safelaunch([*NAMED, "--resume", *DIRECT, *longer], tmp_path).ok()
    assert "may not be exact: num_train_epochs was 2 and is now 3" in run.said
    assert steps_in(tmp_path) == f"{span(1, 9)} {span(9, 18)}"


def test_progress_made_without_us_is_not_trained_over(tmp_path):
    job = trainer_job(start="last", save_total_limit=1)
    cut_short(tmp_path, job)
    undisturbed(tmp_path, job)
    run = harness.safelaunch([*NAMED, *DIRECT, *job], tmp_path)
    assert run.status == 2
    assert "out/checkpoint-12, which something else has saved since" in run.said
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-12"]


def test_an_edited_script_is_not_resumed_unasked(tmp_path):
    source, *arguments = trainer_job()
    script = tmp_path / "job.py"
    script.write_text(source.read_text())
    for helper in ("common.py", "process_group.py"):
        (tmp_path / helper).symlink_to(harness.JOBS / helper)
    cut_short(tmp_path, [script, *arguments])
    script.write_text(source.read_text() + "# edited\n")
    run = harness.safelaunch([*NAMED, *DIRECT, script, *arguments], tmp_path)
    assert run.status == 2
    assert "the script has been edited" in run.said

    harness.safelaunch([*NAMED, "--fresh", *DIRECT, script, *arguments], tmp_path).ok()
    assert steps_in(tmp_path) == f"{span(1, 9)} {span(1, 12)}"


def test_with_no_checkpoint_only_what_the_attempt_made_is_moved_aside(tmp_path):
    job = trainer_job("refuses-used-folder", report_to=["tensorboard"])
    (made(tmp_path / "out") / "notes.md").write_text("mine")
    run = with_faults(tmp_path, job, "step-3")
    assert "what the run had made in out is moved to out.set-aside/attempt-1" in run.said
    assert [path.name for path in (tmp_path / "out.set-aside/attempt-1").iterdir()] == ["runs"]
    assert (tmp_path / "out/notes.md").read_text() == "mine"


def test_an_output_folder_with_a_timestamp_from_each_rank(tmp_path):
    expected = undisturbed(tmp_path / "reference", trainer_job(), ranks=2)
    folder = tmp_path / "ours"
    run = with_faults(folder, trainer_job("timestamp"), "step-10", ranks=2)
    assert result_in(folder) == expected
    assert steps_in(folder) == f"{span(1, 9)} {span(9, 12)}"
    (final,) = folder.glob("out-*/model.safetensors")
    assert f"the final model is in {final.parent.name}" in run.said


READ_TRACKERS = """
import glob, json, mlflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
client = mlflow.MlflowClient()
runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
losses = [client.get_metric_history(run.info.run_id, "loss") for run in runs]
boards = [EventAccumulator(folder).Reload() for folder in glob.glob("out*/runs/*")]
print(json.dumps({
    "mlflow": [sorted({metric.step for metric in history}) for history in losses],
    "tensorboard": [[event.step for event in board.Scalars("train/loss")] for board in boards],
    "wandb": [folder.rpartition("-")[2] for folder in glob.glob("wandb/offline-run-*")],
}))
"""


def test_a_retry_continues_the_same_run_in_each_tracker(tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": tmp_path}
    env |= {"MLFLOW_TRACKING_URI": tmp_path.as_uri() + "/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    job = trainer_job("timestamp", report_to=["tensorboard", "wandb", "mlflow"])
    with_faults(tmp_path, job, "step-11", env=env)
    found = json.loads(harness.run(["python", "-c", READ_TRACKERS], tmp_path, env=env).ok().stdout)
    assert found["mlflow"] == found["tensorboard"] == [list(range(1, 13))]
    assert (len(found["wandb"]), len(set(found["wandb"]))) == (2, 1)
