"""A small training that takes 8 MiB more at each step, in the way that its first argument names.

The second is the number of steps. With `trainer` as a third, it is a Trainer's and not a loop.
"""

import ctypes
import gc
import logging
import os
import random
import sys
import time

import common
import process_group
import torch

LEAK, STEPS = sys.argv[1], int(sys.argv[2])
STEP_BYTES = 8 << 20
BATCH_SIZE = 2
ROWS_READ = 4096  # of 1 KiB each, for one sample
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
history, losses, total = [], [], 0


def take_from_malloc(size_bytes):
    return ctypes.memset(libc.malloc(size_bytes), 1, size_bytes)


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = {}
        count = ROWS_READ * len(self) * (LEAK == "copies")
        self.texts = [bytes(400) + b"%d" % index for index in range(count * 2)]

    def __len__(self):
        return (STEPS + 4) * BATCH_SIZE

    def __getitem__(self, index):
        if LEAK == "cache":
            self.cache[index] = torch.ones(STEP_BYTES // BATCH_SIZE // 4)
        sum(map(len, self.texts[index * ROWS_READ * 2 : (index + 1) * ROWS_READ * 2]))
        return {"x": torch.full((8,), index / 100)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        depth = 400 if LEAK in ("used_graphs", "sum") else 1
        self.layer, self.depth = torch.nn.Linear(8, 8), depth

    def forward(self, x):
        for _ in range(self.depth):
            x = self.layer(x).tanh()
        return {"loss": torch.nn.functional.dropout(x).square().mean() * random.random()}


def at_each_step(step, loss=None):
    global total
    time.sleep(float(os.environ.get("PAUSE_S", 0.04)))  # stands for waiting on a GPU
    is_filling = LEAK == "plateau" and step <= 60
    if LEAK == "list" or is_filling or (LEAK == "one_rank" and common.RANK == 1):
        history.append(torch.ones(STEP_BYTES // 4))
    elif LEAK == "graphs":  # a second loss that is only logged, so no backward pass frees it
        losses.append(model.layer(torch.ones(STEP_BYTES // 32, 8)[:BATCH_SIZE]).mean())
    elif LEAK == "used_graphs":
        losses.append(loss)
    elif LEAK == "sum":
        total += loss
    elif LEAK == "malloc":
        take_from_malloc(STEP_BYTES)
        history.append(step)  # it grows too, and is not to blame
    elif LEAK == "library":
        vars(logging).setdefault("kept", []).append(b"x" * STEP_BYTES)
    elif LEAK == "holes":  # each step's blocks are too large for the holes that the last one left
        for block in [take_from_malloc(70_000 + 256 * step) for _ in range(100)]:
            libc.realloc(ctypes.c_void_p(block), 64)
    elif LEAK in ("level", "sawtooth"):
        history.append(torch.ones(STEP_BYTES // 4 * (1 if LEAK == "sawtooth" else 5)))
        if LEAK == "level" or step % 20 == 0:
            del history[:-1]
    common.note_step(step)


torch.manual_seed(0)
random.seed(0)
gc.set_threshold(700)
model, rows = Model(), Rows()
workers = 2 * (LEAK in ("cache", "copies"))
if "trainer" in sys.argv[3:]:
    import transformers

    class Recorder(transformers.TrainerCallback):
        def __init__(self):
            self.by_step = {}

        def on_step_end(self, args, state, control, **kwargs):
            at_each_step(state.global_step)
            if LEAK == "callback":
                self.by_step[f"step {state.global_step}"] = torch.ones(STEP_BYTES // 4).numpy()

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=workers,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Recorder()]).train()
else:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(rows, BATCH_SIZE, num_workers=workers)
    for step, batch in zip(range(1, STEPS + 1), loader, strict=False):
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        at_each_step(step, loss)
common.write_result(weights=common.weights_digest(model), draw=random.random())
process_group.leave()
