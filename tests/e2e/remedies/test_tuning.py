"""Remedies that reach into the script's own calls."""

import json

from tests import harness
from tests.e2e.loops import support as loops
from tests.e2e.support import DIRECT, endings_in

# A host copy of each file stands for a GPU's. The CPU's own save makes none.
SCRIPT = """
import os, sys
sys.path.insert(0, sys.argv[1])
import common, safetensors.torch, torch, transformers

def save_file(tensors, *args, **kwargs):
    if sum(each.nbytes for each in tensors.values()) > 48 << 20:
        raise MemoryError
    safetensors.torch.save_file(tensors, *args, **kwargs)

transformers.modeling_utils.safe_save_file = save_file
config = transformers.LlamaConfig(
    vocab_size=128, hidden_size=512, intermediate_size=2048, num_hidden_layers=4
)
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=1, save_steps=1, report_to=[], optim="sgd"
)
model = transformers.LlamaForCausalLM(config)
trainer = transformers.Trainer(model, arguments, train_dataset=common.rows(2))
trainer.train()
trainer.save_model()
"""


def test_checkpoints_and_then_the_final_model_go_into_smaller_files(tmp_path):
    run = harness.safelaunch([*DIRECT, "-c", SCRIPT, harness.JOBS], tmp_path).ok()
    assert endings_in(tmp_path) == ["out_of_memory", "out_of_memory", "success"]
    assert "saving checkpoints in files of 32 MiB" in run.said
    assert "saving the final model in files of 32 MiB" in run.said
    for folder in ("out", "out/checkpoint-1"):
        assert len(list((tmp_path / folder).glob("model-*.safetensors"))) == 3


def test_the_allocator_and_the_loaders_change_in_the_tables_order(tmp_path):
    script = """
import ctypes, json, os, torch
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([0])
options = {"num_workers": 2, "prefetch_factor": 1}
rows = torch.utils.data.DataLoader([0], persistent_workers=True, **options)
stream = torch.utils.data.DataLoader(Stream(), **options)
list(rows), list(stream)
kept = [bytearray(100_000) for _ in range(1000)][-1]  # it holds the heap open
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
optimizer.step(), optimizer.step()
threshold = os.environ.get("MALLOC_MMAP_THRESHOLD_")
print(json.dumps([threshold, rows.persistent_workers, stream.num_workers]), flush=True)
if stream.num_workers > 1:
    raise MemoryError
"""
    flags = [
        "--retries",
        5,
        "--allow-remedies",
        "stream_workers",
        "--disable-remedies",
        "loader_workers",
    ]
    run = harness.safelaunch([*flags, *DIRECT, "-c", script], tmp_path).ok()
    assert list(map(json.loads, run.stdout.splitlines())) == [
        [None, True, 2],
        ["131072", True, 2],
        ["131072", False, 2],
        ["131072", False, 1],
    ]


def test_a_loader_stops_pinning(tmp_path):
    """With no GPU here, the script says that it has one while its loader starts."""
    script = """
import torch
from unittest import mock
loader = torch.utils.data.DataLoader([0], pin_memory=True)
gpu = {"current_device": lambda: 0, "default_generators": [torch.Generator()]}
with mock.patch.multiple("torch.cuda", is_initialized=lambda: True, **gpu):
    list(loader)
if loader.pin_memory:
    raise MemoryError
"""
    run = harness.safelaunch([*DIRECT, "-c", script], tmp_path).ok()
    assert endings_in(tmp_path) == ["out_of_memory", "success"]
    assert "not pinning the loaders' batches" in run.said


PILES_UP_WORKERS = """
import gc, time

class Cached(parts.Noisy):
    def __getitem__(self, index):
        parts.leaked[:] = parts.leaked or [b"x" * (12 << 20)]
        return super().__getitem__(index)

def evaluate():
    loader = parts.loader(dataset=Cached(1), num_workers=1, persistent_workers=True)
    vars(sys).setdefault("prepared", []).append(loader)  # as accelerate keeps them
    list(loader)

model = parts.Net()
optimizer = torch.optim.SGD(model.parameters())
gc.collect()  # as in any script, what the imports made is old by now
for step in range(32):
    evaluate()
    time.sleep(0.3)
    parts.loss_of(model, torch.ones(2, 2, 8)).backward()
    optimizer.step()
"""


def test_a_series_of_rescues_offers_its_cure_and_uses_it_once_allowed(cgroups, tmp_path):
    typed = loops.script(tmp_path, PILES_UP_WORKERS)
    flags = ["--memory-limit=550M", "--disable-remedies=prefetch,allocator"]
    offered = loops.launch(tmp_path / "offered", typed, flags).ok()
    assert endings_in(tmp_path / "offered").count("rescued") >= 2
    assert "--allow-remedies loader_persistence would retry starting" in offered.said
    used = loops.launch(tmp_path / "used", typed, [*flags, "--allow-remedies=loader_persistence"])
    assert endings_in(tmp_path / "used") == ["rescued", "success"], used.said
    assert "starting loader workers anew for each epoch" in used.ok().said
