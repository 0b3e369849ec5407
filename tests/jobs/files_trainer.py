"""A small Trainer script: one epoch of 12 steps, with a save at every fourth."""

import argparse
import os
import sys

import common
import files_parts as parts
import transformers
import yaml

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--logging_steps", type=int, default=1)
parser.add_argument("--save_steps", type=int, default=4)
parser.add_argument("--save_total_limit", type=int)
parser.add_argument("--dataloader_num_workers", type=int, default=0)
parser.add_argument("--config")
parser.add_argument("--shape", nargs="*", default=[])
options = parser.parse_args()
shape = set(options.shape)
learning_rate = os.environ.get("LR", "0.001")
loss_weight = 1
if options.config:
    with open(options.config) as file:
        loss_weight = yaml.safe_load(file)["loss_weight"]


class Net(parts.Net):
    def forward(self, x):
        return {"loss": loss_weight * super().forward(x)["loss"]}


class Events(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        parts.wait_if_asked(state.global_step + 1)
        common.fault(f"step-{state.global_step + 1}")
        common.note_step(state.global_step + 1)

    def on_train_end(self, args, state, control, model, **kwargs):
        if "saves-at-end" in shape:
            trainer._save_checkpoint(model, None)


def note_loads(event, arguments):
    if event == "open" and str(arguments[0]).endswith("trainer_state.json") and arguments[1] == "r":
        parts.note("loaded", os.path.realpath(arguments[0]))


def make_trainer(max_steps):
    arguments = transformers.TrainingArguments(
        # Without the flag, nothing short of running the script shows the folder.
        output_dir=options.output_dir or os.path.join("sweep", learning_rate.replace(".", "_")),
        use_cpu=True,
        max_steps=max_steps,
        per_device_train_batch_size=2,
        learning_rate=float(learning_rate),
        logging_steps=options.logging_steps,
        save_steps=options.save_steps,
        save_total_limit=options.save_total_limit,
        dataloader_num_workers=options.dataloader_num_workers,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=parts.Rows(augments="augments" in shape),
        data_collator=parts.MaskingCollator() if "masks" in shape else parts.collate,
        callbacks=[Events()],
    )


model = Net()
common.tear_saves(lambda: trainer.state.global_step)
sys.addaudithook(note_loads)
if "rounds" in shape:
    for last_step in (4, 8, 12):
        trainer = make_trainer(last_step)
        trainer.train(resume_from_checkpoint="newest" if last_step > 4 else None)
        os.symlink(f"{trainer.args.output_dir}/checkpoint-{last_step}", "newest.next")
        os.replace("newest.next", "newest")
else:
    trainer = make_trainer(parts.STEPS)
    trainer.train(resume_from_checkpoint="continues" in shape or None)
common.write_result(weights=common.weights_digest(model))
