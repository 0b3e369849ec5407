"""What the hand-written loops share. None of them has any checkpoint code, unless it says so.

STOPS="4 12"   SIGTERM comes during these steps, once each
KILLS="9"      rank 0 is killed as that step begins, once
LEAK_MIB=10    each step keeps that much
"""

import atexit
import gc
import hashlib
import json
import os
import random
import signal
import socket
import struct
import sys
import time
from pathlib import Path

WANTED = os.getenv("WANTS", "transformers" * ("lightning" in sys.argv[0]))
WANTED += " transformers" * ("deepspeed" in WANTED)
for library in ("datasets", "deepspeed", "mlflow", "peft", "transformers", "wandb"):
    if library not in WANTED:
        sys.modules[library] = None  # their imports would be most of a test's time
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
sys.path.append(str(Path(__file__).parents[1]))

import numpy  # noqa: E402
import process_group  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

RANK = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK", 0))
RANKS = int(
    os.environ.get("WORLD_SIZE") or os.environ.get("DEVICES", 1)
)  # the latter for Lightning
EPOCHS, STEPS_PER_EPOCH, BATCH = int(os.environ.get("EPOCHS", 3)), 6, 2
STEPS = EPOCHS * STEPS_PER_EPOCH
leaked = []


def seed(number=0):
    random.seed(number + RANK)
    numpy.random.seed(number + RANK)
    torch.manual_seed(number + RANK)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = int(os.environ.get("WIDTH", 16))
        hidden = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 8))

    def forward(self, x):
        return self.layers(x)


class Noisy(torch.utils.data.Dataset):
    """Its augmentation draws on all three global generators."""

    def __init__(self, batches=STEPS_PER_EPOCH):
        draws = torch.Generator().manual_seed(int(os.environ.get("DATA_SEED", 0)))
        self.rows = torch.randn(batches * BATCH * RANKS, 8, generator=draws)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row * (1 + random.random() / 10) + torch.randn(
            8
        ) / 10 + numpy.random.rand() / 10, row


def loader(batches=STEPS_PER_EPOCH, **options):
    options = {"shuffle": "sampler" not in options, "batch_size": BATCH} | options
    return torch.utils.data.DataLoader(options.pop("dataset", None) or Noisy(batches), **options)


def accelerator(**options):
    from accelerate import Accelerator

    return Accelerator(cpu=True, **options)


def ddp(model):
    if RANKS == 1:
        return model
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(model)


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def _is_due(variable, step):
    marker = Path(f"fired-{variable}-{step}")
    if RANK or str(step) not in os.environ.get(variable, "").split() or marker.exists():
        return False
    marker.touch()
    return True


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def begins(step):
    """Call it before the step's forward pass. A SIGTERM then makes this step the last."""
    if "SAFETY" in os.environ:
        __import__("safety_faults").step_begins(step)
    if _is_due("KILLS", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if _is_due("STOPS", step):
        link = sys.modules["safelaunch.agent.link"].link
        wait_until(lambda: link.slot.defers_signals)
        peer = link._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        os.kill(struct.unpack("3i", peer)[0], signal.SIGTERM)  # the supervisor
        wait_until(lambda: link.step_state.target)
    if leak_mib := int(os.environ.get("LEAK_MIB", 0)):
        leaked.append(b"x" * (leak_mib << 20))
        time.sleep(0.1)  # stands for waiting on a GPU
    log(step, "steps")


def log(text, name="epochs"):
    if RANK == 0:
        with open(name, "a") as file:
            file.write(f"{text}\n")


def digest(*models):
    found = hashlib.sha256()
    for model in models:
        for weight in model.state_dict().values() if isinstance(model, nn.Module) else model:
            found.update(weight.detach().float().numpy().tobytes())
    return found.hexdigest()


def finish(*models, **more):
    if RANK == 0:
        Path("result.json").write_text(json.dumps({"weights": digest(*models)} | more))
    process_group.leave()
