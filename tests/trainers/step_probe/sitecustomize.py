"""Watches a script that we must not edit: its steps, and its weights after each of them.

STOPS="4 12" has SIGTERM come during those steps, once each.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

RANK = int(os.environ.get("LOCAL_RANK", 0))
STEPS = Path(f"steps-{RANK}")


def before_step(*_):
    step = len(STEPS.read_text().splitlines()) + 1 if STEPS.exists() else 1
    if str(step) in os.environ.get("STOPS", "").split():
        link = sys.modules["safelaunch.agent.link"].link
        while not link.slot.defers_signals:
            time.sleep(0.01)
        if RANK == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        while not link.step_state.target:
            time.sleep(0.01)


def after_step(optimizer, *_):
    digest = hashlib.sha256()
    for group in optimizer.param_groups:
        for weight in group["params"]:
            digest.update(weight.detach().numpy().tobytes())
    with STEPS.open("a") as steps:
        steps.write(digest.hexdigest() + "\n")


if "LOCAL_RANK" in os.environ or sys.orig_argv[1].endswith(os.getenv("SOLE_SCRIPT", "/")):
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
if "LOCAL_RANK" in os.environ and "PROBE_SEED" in os.environ:
    import torch

    torch.manual_seed(int(os.environ["PROBE_SEED"]) + RANK)
