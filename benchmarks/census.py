"""What the census and the check on redone steps add to a Trainer's steps and saves."""

import json
import re
import statistics
import sys
import tempfile

from benchmarks.verdicts import conclude
from safelaunch.sizes import MIB
from tests import harness
from tests.e2e.support import DIRECT

PAIRS = 3
MOST_PER_STEP_US = 100
MOST_PER_SAVE_S = 0.3
MOST_SHARE_OF_SAVE = 0.05
MOST_PEAK_RATIO = 1.01  # two runs of one job differ by about that
HIDDEN_MIB = 512
# A model of one weight, so that what we add to a step stands out from the noise of computing.
BARE_STEPS = """
import statistics, sys, time
sys.path.insert(0, sys.argv[1])
import common, torch, transformers
times_s = []
class Model(torch.nn.Linear):
    def forward(self, input_ids, labels):
        times_s.append(time.perf_counter())
        return {"loss": self.weight.sum()}
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=2000, save_strategy="no", logging_strategy="no",
    per_device_train_batch_size=1, disable_tqdm=True, report_to=[],
)
row = dict.fromkeys(("input_ids", "labels"), torch.arange(512))
transformers.Trainer(Model(1, 1), arguments, train_dataset=[row] * 2000).train()
print(statistics.quantiles((b - a for a, b in zip(times_s, times_s[1:])), n=10)[:1])
"""
# As many modules and weights as a 7B Llama with LoRA on each linear layer.
SAVES = """
import json, re, sys, time
import peft, torch, transformers
class Row:
    __slots__ = ("number",)
    def __init__(self, number):
        self.number = number
def collate(rows):
    return dict.fromkeys(("input_ids", "labels"), torch.tensor([[x.number % 64, 1] for x in rows]))
def peak_bytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
class Watch(transformers.TrainerCallback):
    hidden = torch.ones(int(sys.argv[2]) << 18)
    def on_step_end(self, *args, **kwargs):
        self.hidden.add_(1)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        self.before_bytes = peak_bytes()
        self.began_s = time.perf_counter()
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step:
            seconds = time.perf_counter() - self.began_s
            print(json.dumps([seconds, peak_bytes(), peak_bytes() - self.before_bytes]))
shape = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=32)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **shape))
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=7, save_steps=1, logging_strategy="no", disable_tqdm=True,
    report_to=[], remove_unused_columns=False,
)
rows = list(map(Row, range(int(sys.argv[1]))))
transformers.Trainer(model, arguments, collate, rows, callbacks=[Watch()]).train()
"""


def lines_of(script, *arguments):
    """Of a plain run, and of one under safelaunch."""
    for command in (["python"], ["safelaunch", *DIRECT]):
        with tempfile.TemporaryDirectory() as folder:
            run = harness.run([*command, "-c", script, *arguments], folder).ok()
        yield [
            json.loads(line)
            for line in run.stdout.splitlines()
            if re.fullmatch(r"\[[\d., e-]+\]", line)
        ]


def step():
    pairs = [[x[-1][0] for x in lines_of(BARE_STEPS, harness.JOBS)] for _ in range(PAIRS)]
    plain_us, ours_us = (1e6 * min(side) for side in zip(*pairs, strict=True))
    text = f"a step: {ours_us - plain_us:.0f} us added to {plain_us:.0f} us"
    return ours_us - plain_us <= MOST_PER_STEP_US, text


def saves_of(rows, hidden_mib):
    """For each side: the usual seconds, the usual peak, and the most that any save has risen."""
    for lines in lines_of(SAVES, rows, hidden_mib):
        times_s, peaks_bytes, rises_bytes = zip(*lines, strict=True)
        yield statistics.median(times_s), statistics.median(peaks_bytes), max(rises_bytes)


def memory_verdicts(plain, ours):
    (_, plain_bytes, plain_rise_bytes), (_, ours_bytes, ours_rise_bytes) = plain, ours
    ratio = ours_bytes / plain_bytes
    is_no_more = ours_rise_bytes - plain_rise_bytes <= (MOST_PEAK_RATIO - 1) * plain_bytes
    rises = f"{ours_rise_bytes / MIB:.1f} MiB, against {plain_rise_bytes / MIB:.1f} MiB"
    return [
        (is_no_more, f"its rise over the step before: {rises}"),
        (ratio <= MOST_PEAK_RATIO, f"its peak: x{ratio:.3f} of {plain_bytes / MIB:.0f} MiB"),
    ]


def save(rows):
    plain, ours = saves_of(rows, 0)
    added_s, most_s = ours[0] - plain[0], max(MOST_PER_SAVE_S, MOST_SHARE_OF_SAVE * plain[0])
    text = f"a save with {rows:,} rows: {added_s:.3f} s added to {plain[0]:.3f} s"
    return [(added_s <= most_s, text), *memory_verdicts(plain, ours)]


def save_of_hidden_state():
    verdicts = memory_verdicts(*saves_of(1000, HIDDEN_MIB))
    return [(is_met, f"with {HIDDEN_MIB} MiB of hidden state, {x}") for is_met, x in verdicts]


if __name__ == "__main__":
    sys.exit(conclude([step(), *save(1000), *save(10_000_000), *save_of_hidden_state()]))
