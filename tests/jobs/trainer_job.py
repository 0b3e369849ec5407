"""A Trainer script with dropout and shuffling. Its options give it the shapes of real scripts."""

import argparse
import json
import os
import random
import time

import common
import numpy
import process_group
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--arguments", type=json.loads, default={}, help="for TrainingArguments")
parser.add_argument("--start", help="`last`, `true` or a checkpoint, to pass to train()")
parser.add_argument("--shape", nargs="*", default=[])
parser.add_argument("--local_rank")
options = parser.parse_args()
shape = set(options.shape)
# Stands for the obvious way to retry: hand the newest checkpoint to every train() call.
plain_resume = os.environ.get("PLAIN_RESUME")
stage = ""


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        # No rank is still saving the last step when another is killed.
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        common.hold(f"step-{stage}{state.global_step + 1}")
        common.fault(f"step-{stage}{state.global_step + 1}")
        common.note_step(f"{stage}{state.global_step + 1}")

    def on_epoch_end(self, args, state, control, **kwargs):
        common.fault(f"epoch-end-{state.global_step}")

    def on_step_end(self, args, state, control, **kwargs):
        if "extra-save" in shape and state.epoch == 1:
            control.should_save = True
        if os.environ.get("PAUSE_AT") == str(state.global_step):
            control.should_save = control.should_training_stop = True


class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.evaluations = []

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluations.append(state.global_step)


class Freezing(transformers.TrainerCallback):
    done = False

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step >= 2 and not self.done:
            model.lm_head.weight.requires_grad = False
            self.done = True


class Averaging(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.helper = argparse.Namespace(shadow=[model.lm_head.weight.detach().clone()])

    def on_step_end(self, args, state, control, model, **kwargs):
        self.helper.shadow[0].data.lerp_(model.lm_head.weight.data, 0.1)


class Stream(torch.utils.data.IterableDataset):
    """Shuffled anew on each pass, like a streaming data set with a shuffle buffer."""

    def __init__(self, rows):
        self.rows = rows
        self.shuffler = random.Random(0)

    def __iter__(self):
        return iter(self.shuffler.sample(self.rows, len(self.rows)))


def random_collator(rows):
    batch = transformers.default_data_collator(rows)
    masked = torch.rand(batch["input_ids"].shape) < 0.15
    return batch | {"input_ids": batch["input_ids"].masked_fill(masked, 2)}


def load_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if "lora" in shape:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))
    return model


def make_trainer(model, train_rows, **overrides):
    values = {
        "output_dir": f"out-{time.time_ns()}" if "timestamp" in shape else "out",
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": float(os.environ.get("LEARNING_RATE", 1e-3)),
        "save_steps": 4,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
    }
    values |= options.arguments | overrides
    if "eval_strategy" in values and transformers.__version__ < "4.41":
        values["evaluation_strategy"] = values.pop("eval_strategy")
    arguments = transformers.TrainingArguments(**values)
    output = arguments.output_dir
    if "refuses-used-folder" in shape and os.path.isdir(output) and not get_last_checkpoint(output):
        assert os.listdir(output) in ([], ["notes.md"]), "the output folder is not empty"
    callbacks = [Faults(), counting]
    callbacks += [Freezing()] * ("freezing" in shape) + [Averaging()] * ("averaging" in shape)
    if "early-stopping" in shape:
        callbacks.append(transformers.EarlyStoppingCallback(3, early_stopping_threshold=10))
    return transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=Stream(train_rows) if "stream" in shape else train_rows,
        eval_dataset=common.rows(4, seed=1),
        data_collator=random_collator if "random-collator" in shape else None,
        callbacks=callbacks,
    )


def start_of(trainer):
    if plain_resume:
        return plain_resume
    if options.start == "last":
        output = trainer.args.output_dir
        return get_last_checkpoint(output) if os.path.isdir(output) else None
    return options.start == "true" or options.start


if "deepspeed" in shape:
    import deepspeed

    deepspeed.init_distributed("gloo")
if "torn-load" in shape:
    real_post_init = transformers.LlamaForCausalLM.post_init
    transformers.LlamaForCausalLM.post_init = lambda m: (common.fault("load"), real_post_init(m))[1]

world_size = int(os.environ.get("WORLD_SIZE", 1))
rows = common.rows(12 * world_size, seed=int(os.environ.get("DATA_SEED", 0)))  # 6 steps an epoch
counting = Counting()
draws = None
if "unseeded" in shape:
    words = list({f"label-{number}" for number in range(20)})
    draws = [random.random(), numpy.random.rand(), torch.rand(()).item(), words]
    rows = [common.rows(40)[index] for index in numpy.random.default_rng().permutation(40)[:12]]
    with open("draws", "a") as file:
        print(json.dumps([draws, [row["labels"].tolist() for row in rows]]), file=file)

model = load_model()
trainer = None
common.tear_saves(lambda: f"{stage}{trainer.state.global_step}")
digests = []
for stage in ("a", "b", "c") if shape & {"stages", "folds"} else ("",):
    if "folds" in shape:
        model, rows = load_model(), common.rows(12 * world_size, seed=ord(stage))
    own_folder = {"output_dir": f"out/{stage}"} if "skips-finished" in shape else {}
    if own_folder and os.path.exists(f"out/{stage}/checkpoint-12"):
        continue
    trainer = make_trainer(model, rows, **own_folder)
    output = trainer.train(resume_from_checkpoint=start_of(trainer))
    assert trainer.is_deepspeed_enabled == ("deepspeed" in shape)
    with open(f"outputs-{common.RANK}", "a") as file:
        print(json.dumps([stage, output, trainer.state.log_history]), file=file)
    digests.append([common.weights_digest(model), torch.rand(()).item(), model.training])

if torch.distributed.is_initialized():
    torch.distributed.barrier()
common.fault("final")
trainer.save_model()
common.write_result(
    weights=digests,
    step=trainer.state.global_step,
    best=os.path.basename(trainer.state.best_model_checkpoint or ""),
    evaluations=counting.evaluations,
)
process_group.leave()
