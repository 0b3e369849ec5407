"""A Trainer script whose evaluation gathers logits, from batches of differing lengths."""

import argparse
import json
import os
import zlib

import common
import numpy
import process_group
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--rows", type=int, default=101, help="of 4 MiB of logits each, at 32 tokens")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--vocabulary", type=int, default=32_768)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--arguments", type=json.loads, default={}, help="for TrainingArguments")
parser.add_argument("--beams", type=int, help="generate with T5, and gather tokens")
parser.add_argument("--predict", action="store_true", help="after the training")
parser.add_argument("--engine", choices=["deepspeed", "fsdp"], help="ZeRO-3, or FSDP2")
options = parser.parse_args()


class Steps(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        common.note_step(state.global_step + 1)


def rows(count, seed):
    """The longest is in the middle, so that batches both before and after it need padding."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(options.tokens // 2, options.tokens, (count,), generator=generator)
    lengths[count // 2] = options.tokens
    return [torch.randint(3, options.vocabulary, (x,), generator=generator) for x in lengths]


def collate(batch):
    labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def described(value):
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(described, value)]
    checksum = zlib.crc32(numpy.ascontiguousarray(value))
    return [type(value).__name__, str(value.dtype), value.shape, value.flags.writeable, checksum]


def checksum_of(*values):
    return zlib.crc32(json.dumps(described(values)).encode())


def hog_once(step):
    """HOG_AT=20 takes all the RAM in that step's evaluation, once."""
    if os.getenv("HOG_AT") == str(step) and common.RANK == 0 and not os.path.exists("hogged"):
        open("hogged", "w").close()
        return [bytes([1]) * 2**24 for _ in range(2**9)]
    return None


def compute_metrics(evaluation):
    hog_once(trainer.state.global_step)
    predictions, labels = evaluation.predictions, evaluation.label_ids
    metrics = {"checksum": checksum_of(predictions, labels), "draw": torch.rand(()).item()}
    if isinstance(predictions, numpy.ndarray) and not options.beams:
        predictions[:, 0, 0] = 1e9
        metrics["accuracy"] = float((predictions.argmax(-1) == labels).mean())
    return metrics


transformers.set_seed(0)
values = {
    "output_dir": "out",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "max_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "report_to": [],
    "disable_tqdm": True,
} | options.arguments
if options.engine:
    import engine_stand_ins

    engine_stand_ins.start_on_cpu(options.engine)
    zero = {"stage": 3, "reduce_bucket_size": 1e6, "stage3_prefetch_bucket_size": 0}
    values |= {
        "deepspeed": {
            "deepspeed": {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
        },
        "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    }[options.engine] | {"optim": "adamw_torch"}
if transformers.__version__ < "4.41":
    values["evaluation_strategy"] = values.pop("eval_strategy")
if options.beams:
    config = transformers.T5Config(
        vocab_size=options.vocabulary, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    model, kind = transformers.T5ForConditionalGeneration(config), transformers.Seq2SeqTrainer
    arguments = transformers.Seq2SeqTrainingArguments(
        predict_with_generate=True, generation_num_beams=options.beams, **values
    )
else:
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=2 * options.width,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
        use_cache=False,
    )
    model, kind = transformers.LlamaForCausalLM(config), transformers.Trainer
    arguments = transformers.TrainingArguments(**values)
trainer = kind(
    model=model,
    args=arguments,
    train_dataset=rows(12 * arguments.world_size, seed=0),  # 6 steps an epoch
    eval_dataset=rows(options.rows, seed=1),
    data_collator=collate,
    compute_metrics=compute_metrics,
    callbacks=[Steps()],
)
trainer.train()
evaluations = [each for each in trainer.state.log_history if "eval_loss" in each]
timings = ("runtime", "per_second", "preparation_time")
result = {
    "weights": None if options.engine else common.weights_digest(model),  # a rank has a shard
    "metrics": [{x: y for x, y in each.items() if not x.endswith(timings)} for each in evaluations],
}
if options.predict:
    result["predicted"] = checksum_of(*trainer.predict(trainer.eval_dataset)[:2])
common.write_result(**result)
if common.RANK == 0:
    with open("evaluation_s", "w") as file:
        print(sum(each["eval_runtime"] for each in evaluations), file=file)
process_group.leave()
