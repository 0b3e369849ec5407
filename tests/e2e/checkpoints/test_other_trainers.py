"""Trainers whose private methods are not the ones that we know."""

from tests import harness
from tests.e2e.support import DIRECT

JOB = f"""
import os, sys
sys.path.insert(0, {str(harness.JOBS)!r})
import common, torch, transformers

class Net(torch.nn.Linear):
    def forward(self, input_ids, labels):
        return {{"loss": super().forward(input_ids.float()).square().mean()}}

class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        common.fault(f"step-{{state.global_step + 1}}")

def train(trainer_class, **settings):
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], disable_tqdm=True, num_train_epochs=2, **settings
    )
    rows = common.rows(32)
    trainer_class(Net(12, 1), arguments, train_dataset=rows, callbacks=[Faults()]).train()
"""

# As a later transformers might have it, where the Trainer's own calls give the new argument.
NEW_ARGUMENT = """
usual = transformers.Trainer._maybe_log_save_evaluate
def with_one_more(self, *args, **kwargs):
    return usual(self, *args, **kwargs)
import inspect
parameters = list(inspect.signature(usual).parameters.values())
parameters.insert(1, inspect.Parameter("tokens_seen", inspect.Parameter.POSITIONAL_OR_KEYWORD))
with_one_more.__signature__ = inspect.Signature(parameters)
transformers.Trainer._maybe_log_save_evaluate = with_one_more
train(transformers.Trainer, save_steps=4)
"""

FAILS_IN_OUR_SAVE = """
class OneRankFails(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        if common.RANK == 1:
            raise OSError("no room on this rank")
        torch.distributed.barrier()

for _ in range(2):
    train(OneRankFails, save_strategy="no")
"""


def test_an_argument_that_we_do_not_know_is_not_blamed_on_the_script(tmp_path):
    (tmp_path / "train.py").write_text(JOB + NEW_ARGUMENT)
    run = harness.safelaunch([*DIRECT, "train.py"], tmp_path, env={"FAULTS": "step-6"})
    assert (run.status, (tmp_path / "fired-step-6").exists()) == (0, True), run.stderr[-4000:]
    assert "checkpoint-4: may not be exact: we cannot have this Trainer run" in run.said


def test_a_rank_that_fails_in_our_save_of_the_end_state_leaves_no_other_waiting(tmp_path):
    (tmp_path / "train.py").write_text(JOB + FAILS_IN_OUR_SAVE)
    run = harness.safelaunch([*harness.ddp_flags(2), "train.py"], tmp_path)
    assert run.status == 0, run.stderr[-4000:]
    assert "no room on this rank" in run.stderr
    assert "failed in safelaunch's checkpoints of the end state" in run.said
    assert "attempt 2 starts from the beginning, without checkpoints of the end state" in run.said
