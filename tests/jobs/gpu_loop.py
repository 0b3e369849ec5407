"""A hand-written loop with dropout and shuffling, on the tests' device. It has no checkpoint code.

Its trouble comes at step 6 of the first attempt. Where only a GPU has that trouble, the CPU has
the nearest thing.
"""

import argparse
import ctypes
import datetime
import json
import os
import time
from pathlib import Path

import common
import gpu_common
import process_group
import torch
import torch.distributed as dist
from gpu_common import DEVICE, IS_GPU, MIB

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="bfloat16")
parser.add_argument("--deterministic", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--trouble", help="a function here")
parser.add_argument("--blocks-mib", type=int, nargs="*", help="what `pinned` and `paged` hold")
options = parser.parse_args()
TIMEOUT_S = 5
# Past NCCL's timeout, and the minute that its watchdog then sleeps. A GPU's clock is under 3 GHz.
LONG_KERNEL_CYCLES = 80 * 3 * 10**9


def bad_index():
    torch.ones(2, device=DEVICE)[torch.tensor([5], device=DEVICE)].sum().item()


def refused_by_the_driver():
    """With PYTORCH_NO_CUDA_MEMORY_CACHING, the error is CUDA's and not the allocator's."""
    if not IS_GPU:
        raise RuntimeError("CUDA error: out of memory")
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.empty(2 * total_bytes, dtype=torch.uint8, device=DEVICE)


def blocked_in_a_sync():
    """Either way it spins in C, without the GIL and deaf to Python's signal handlers."""
    if IS_GPU:
        torch.cuda._sleep(LONG_KERNEL_CYCLES)
        torch.cuda.synchronize()
    else:
        libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        libc.pthread_spin_lock(lock)


def late_for_a_collective():
    """NCCL takes one rank a GPU, so there the collective waits behind a kernel."""
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT_S))
    total = torch.ones(1, device=DEVICE)
    dist.all_reduce(total, group=group)
    if IS_GPU:
        torch.cuda._sleep(LONG_KERNEL_CYCLES)
    elif common.RANK == 1:
        time.sleep(10 * TIMEOUT_S)
    dist.all_reduce(total, group=group)
    total.item()


def charged_bytes():
    """All that the kernel charges to the job's cgroup, but for what it can drop."""
    from safelaunch.host.files import read_counters
    from safelaunch.memory.cgroups.reading import own_cgroup

    if not (group := own_cgroup()) or not group.path.name.startswith("safelaunch-"):
        return None
    stat = read_counters(group.path / "memory.stat")
    if group.version == 1:
        return int(group.read("memory.usage_in_bytes")) - stat["cache"] + stat["shmem"]
    droppable_bytes = stat["file"] - stat["shmem"] + stat["slab_reclaimable"]
    return int(group.read("memory.current")) - droppable_bytes


def hold(allocate):
    def wait_to_be_measured(moment):
        Path("draft").write_text(json.dumps(charged_bytes()))
        os.rename("draft", moment)
        gpu_common.wait_for(f"go-{moment}")

    wait_to_be_measured("before")
    blocks = [allocate(mib * MIB).fill_(1) for mib in options.blocks_mib]
    wait_to_be_measured("after")
    del blocks


def pinned():
    hold(lambda size_bytes: torch.empty(size_bytes, dtype=torch.uint8, pin_memory=IS_GPU))


def paged():
    """A paged optimizer's state, once it has been paged out to the host."""
    from bitsandbytes.functional import get_paged

    hold(lambda size_bytes: get_paged(size_bytes // 4, dtype=torch.float32))


if options.deterministic:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
if "RANK" in os.environ:
    dist.init_process_group("nccl" if IS_GPU else "gloo")
torch.manual_seed(0)
layers = torch.nn.Embedding(128, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 128)
model = torch.nn.Sequential(*layers).to(DEVICE)
forward = torch.compile(model, backend=gpu_common.COMPILER) if options.compile else model
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(DEVICE, 16.0, growth_interval=3, enabled=options.dtype == "float16")
loader = torch.utils.data.DataLoader(common.rows(14), batch_size=2, shuffle=True, pin_memory=IS_GPU)

step = 0
while step < 12:
    for batch in loader:
        step += 1
        gpu_common.begin_step(step)
        if options.trouble and step == 6 and os.environ["SAFELAUNCH_ATTEMPT"] == "1":
            Path("troubled").touch()
            globals()[options.trouble]()
        tokens = batch["input_ids"].to(DEVICE, non_blocking=True)
        with torch.autocast(DEVICE, getattr(torch, options.dtype)):
            loss = torch.nn.functional.cross_entropy(
                forward(tokens).flatten(0, 1), tokens.flatten()
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 12:
            break
gpu_common.finish(model, loss_scale=scaler.get_scale())
process_group.leave()
