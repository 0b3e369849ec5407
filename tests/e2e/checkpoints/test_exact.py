"""Exact is earned: state outside the checkpoint, the data's position, and redone steps."""

import json
import re
import sys

from tests import harness
from tests.e2e.support import result_in, undisturbed, with_faults
from tests.hidden_state_scripts import HEAD, WRITTEN

JOBS = {"PYTHONPATH": harness.JOBS}
PLAIN = """
hiding.train(transformers.Trainer(hiding.Model(), hiding.arguments(), train_dataset=hiding.rows()))
"""
QUICK_SHARE = (
    "hook-behind-a-flag",
    "removed-hook",
    "anchor-weights",
    "counted-epochs",
    "draws-at-each-save",
    "timers-and-logs",
    "random-data-in-workers",
    "seeded-stream",
    "lora-and-unfrozen",
    "bf16-view-in-closure",
    "state-dict-in-module",
    "counter-in-collator",
    "generator-in-helper",
)


def job_in(folder, text, **arguments):
    (folder / "train.py").write_text(HEAD + text)
    return [folder / "train.py", json.dumps(arguments)]


def compared(tmp_path, job, faults, ranks=1, **options):
    """Whether it ended as an undisturbed run does, and what we said."""
    expected = undisturbed(tmp_path / "reference", job, ranks, env=JOBS, **options)
    run = with_faults(tmp_path / "ours", job, faults, ranks, env=JOBS, **options)
    return result_in(tmp_path / "ours") == expected, run.said


def test_a_quick_share_of_the_generated_scripts():
    run = harness.run([sys.executable, "-m", "tests.hidden_state", "0", *QUICK_SHARE], harness.ROOT)
    assert run.status == 0, (run.stdout + run.stderr)[-8000:]
    *lines, total = run.stdout.splitlines()
    assert total.startswith("13 scripts: 12 bit for bit, 0 wrong after 'exact'"), run.stdout
    assert int(re.search(r"a plain resume: (\d+)", total)[1]) <= 3
    doubted = [line for line in lines if "may not be exact" in line]
    assert len(doubted) == 2, run.stdout
    assert "`model.middle._forward_hooks` changed and was not restored" in run.stdout


def test_redone_steps_are_compared(tmp_path):
    """What lies in a file is beyond the census."""
    text = """
def drift(name):
    step = str(trainer.state.global_step)
    return step == os.environ.get(name) and any(x.startswith("fired") for x in os.listdir())
def collate(rows):
    return transformers.default_data_collator(rows[:: -1 if drift("OTHER_DATA") else 1])
class Drifting(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] + drift("OTHER_LOSS")
trainer = Drifting(hiding.Model(), hiding.arguments(), collate, hiding.rows())
hiding.train(trainer)
"""
    job = job_in(tmp_path, text, save_steps=6, max_steps=12)

    def said(name, **env):
        return with_faults(tmp_path / name, job, "step-12", env=JOBS | env).said

    assert "steps 7 to 11 came out as before" in said("same")
    assert "step 10 did not come out as before: its data differs" in said("data", OTHER_DATA=8)
    assert "step 9 did not come out as before: its data is the same, and its arithmetic" in said(
        "loss", OTHER_LOSS=8
    )


def test_three_ranks_sum_in_the_same_order(tmp_path):
    job = job_in(tmp_path, PLAIN, ddp_find_unused_parameters=False, save_steps=4, max_steps=8)
    is_same, said = compared(tmp_path, job, "step-7@2", ranks=3)
    assert is_same
    assert "from out/checkpoint-4: exact" in said
    env = JOBS | {"PLAIN_RESUME": tmp_path / "reference/out/checkpoint-4"}
    assert undisturbed(tmp_path / "plain", job, 3, env=env) != result_in(tmp_path / "reference")


def test_a_stream_that_the_first_rank_reads_for_both(tmp_path):
    job = job_in(tmp_path, WRITTEN["seeded-stream"], save_steps=3)
    is_same, said = compared(tmp_path, job, "step-8 step-11@1", ranks=2)
    assert (is_same, said.count(": exact")) == (True, 2), said


def test_winding_on_skips_indices(tmp_path):
    text = """
class Rows(list):
    def __getitem__(self, index):
        print(file=open("reads", "a"))
        return super().__getitem__(index)
rows = Rows(hiding.common.rows(400))
hiding.train(transformers.Trainer(hiding.Model(), hiding.arguments(), train_dataset=rows))
"""
    job = job_in(tmp_path, text, save_steps=100, max_steps=101, dataloader_num_workers=1)
    said = with_faults(tmp_path / "ours", job, "step-101", env=JOBS).said
    assert "from out/checkpoint-100: exact" in said
    # Each sample once, and some dozens for the check that the data is the same.
    assert 202 <= len((tmp_path / "ours/reads").read_text()) < 300


def test_an_old_trainers_scaler_and_random_collator(tmp_path, old_python):
    text = WRITTEN["random-collator"].replace("hiding.train(", "trainer = (")
    text += """
trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
class Watch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.dropout.p = 1 / trainer.accelerator.scaler.get_scale()
trainer.add_callback(Watch())
hiding.train(trainer)
"""
    is_same, said = compared(tmp_path, job_in(tmp_path, text), "step-6 step-8", python=old_python)
    assert (is_same, said.count(": exact")) == (True, 2), said
