"""bar_job.py MODEL ENDING: a Trainer with its progress bar, whose last rank ends it at step 3."""

import os
import signal
import sys
import time

import common
import psutil
import transformers

model_folder, ending = sys.argv[-2:]


class End(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step > 3:
            time.sleep(0.1)  # or training could be over before the signal is heeded
        if state.global_step != 3 or args.process_index != args.world_size - 1:
            return
        if ending == "error":
            raise KeyError("mine")
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        parents = psutil.Process().parents()
        next(each for each in parents if each.cmdline()[1:3] == ["-m", "safelaunch"]).terminate()


transformers.Trainer(
    model=transformers.AutoModelForCausalLM.from_pretrained(model_folder),
    args=transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=400, save_steps=2, disable_tqdm=False, report_to=[]
    ),
    train_dataset=common.rows(32),
    callbacks=[End()],
).train()
