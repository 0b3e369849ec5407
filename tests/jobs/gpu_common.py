"""What the jobs of tests/gpu share: their device, a SIGTERM at a chosen step, and their result."""

import os
import signal
import sys
import time
from pathlib import Path

import common
import torch

DEVICE = os.environ["SAFELAUNCH_TEST_DEVICE"]
IS_GPU = DEVICE == "cuda"
# Inductor takes a minute on the CPU, and graph breaks are Dynamo's.
COMPILER = "inductor" if IS_GPU else "aot_eager"
MIB = 1 << 20


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def begin_step(step):
    common.fault(f"step-{step}")
    if os.environ.get("SIGTERM_AT") == str(step):
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for("go")
    common.note_step(step)


def private_bytes():
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def finish(model, **result):
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        result["graphs"] = dynamo.counters["stats"]["unique_graphs"]
        result["graph_breaks"] = sum(dynamo.counters["graph_break"].values())
    if IS_GPU:
        result["gpu_peak_bytes"] = torch.cuda.max_memory_allocated()
        segments = torch.cuda.memory_snapshot()
        result["has_expandable_segments"] = any(each["is_expandable"] for each in segments)
    devices = sorted({weight.device.type for weight in model.parameters()})
    common.write_result(weights=common.weights_digest(model), devices=devices, **result)
