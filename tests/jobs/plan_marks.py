"""What the estimate's benchmark reads from a run, beside its memory.

With PHASE_LOG set, rank 0 appends the time at which each phase begins, and writes next to that
file what it would tell a supervisor.
"""

import json
import os
import time
from pathlib import Path

from transformers import TrainerCallback

from safelaunch.agent.facts import describe_trainer

LOG = os.environ.get("PHASE_LOG") if os.environ.get("RANK", "0") == "0" else None


def mark(phase):
    if LOG:
        with open(LOG, "a") as log:
            print(time.time(), phase, file=log)


class MarkPhases(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        mark("train")

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_evaluate or control.should_save:
            mark("evaluate" if control.should_evaluate else "save")

    def on_evaluate(self, args, state, control, **kwargs):
        mark("save" if control.should_save else "train")


def watch(trainer):
    trainer.add_callback(MarkPhases())
    if LOG:
        facts = describe_trainer(trainer, resumes=bool(trainer.args.resume_from_checkpoint))
        name = os.path.basename(facts.model_name)  # the record is kept, and the folder is not
        fields = [name, facts.tensors, facts.trainable_parameters, facts.settings]
        Path(LOG).with_name("facts.json").write_text(json.dumps(fields))
