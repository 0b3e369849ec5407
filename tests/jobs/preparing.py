"""A `map` over a file in four shards, of which the last two take 520 MiB each."""

import os
import time
from pathlib import Path

os.environ["USE_TORCH"] = "0"  # or datasets imports it

import datasets
import numpy
import psutil

RANK = os.environ.get("RANK", "0")


def meet(name, count):
    Path(f"{name}-{os.getpid()}").touch()
    while len(list(Path().glob(f"{name}-*"))) < count:
        time.sleep(0.01)


def prepare(batch, shard):
    if os.environ.get("SAFELAUNCH_ATTEMPT", "1") == "1":
        meet("began", 4 * int(os.environ.get("WORLD_SIZE", 1)))
    # A pool's shards overlap, and none outlasts a kill. The parent's other child is its manager.
    pool = sorted(child.pid for child in psutil.Process().parent().children())
    meet(f"counted-{pool[0]}", len(pool) - 1)
    held = b"x" * ((520 if shard >= 2 else 20) << 20)
    meet(f"holds-{pool[0]}", len(pool) - 1)
    with open("shards-done", "a") as done:
        done.write(f"{shard}\n")
    return {"packed": [sum(batch["word"])], "draw": [numpy.random.rand() + len(held)]}


numpy.random.seed(0)
rows = datasets.load_from_disk("rows")
rows = rows.map(prepare, with_rank=True, batched=True, remove_columns=["word"], num_proc=4)
Path(f"result-{RANK}").write_text(repr([rows._fingerprint, rows.to_list()]))
