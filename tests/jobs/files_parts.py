"""What the files_* jobs share: a model, data that count their use, and one deterministic step."""

import multiprocessing
import random
import time
from pathlib import Path

import common
import torch

WIDTH = 600  # makes the weights over a MiB, as a real model's are
STEPS = 12


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return {"loss": (self.layer(x) - x).square().mean()}


def note(name, line):
    """Appends, so that it works from any process and outlives a kill."""
    with open(name, "a") as file:
        file.write(f"{line}\n")


def row(number):
    # No random generator, whose numbers might differ on another CPU: a fixture has their digest.
    return (torch.arange(WIDTH) * (number + 1) % 251).float() / 256


class Rows(torch.utils.data.Dataset):
    """A number in the file `data-version` changes every sample, and nothing else."""

    def __init__(self, augments=False):
        version = Path("data-version")
        self.offset = int(version.read_text()) if version.exists() else 0
        self.augments = augments

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        note("calls", "getitem")
        x = row(index) + self.offset
        if self.augments:
            x = x.roll(random.randrange(WIDTH)) + torch.rand(WIDTH) / 10
        return {"x": x}


def collate(rows):
    note("calls", "collate")
    return {"x": torch.stack([each["x"] for each in rows])}


class MaskingCollator:
    """Its count is in shared memory, so even a forked child's call changes the later batches."""

    def __init__(self):
        self.batches = multiprocessing.Value("i", 0)

    def __call__(self, rows):
        batch = collate(rows)
        self.batches.value += 1
        batch["x"][:, self.batches.value :: 7] = 0
        return batch


def wait_if_asked(step):
    """With a file `hold-6`, step 6 waits until the test removes it."""
    if (request := Path(f"hold-{step}")).exists():
        Path("held").touch()
        while request.exists():
            time.sleep(0.01)


def batch_of(step):
    return torch.stack([row(step), row(step + STEPS)])


def take_step(step, model, optimizer, backward=torch.Tensor.backward, batch=None):
    common.fault(f"step-{step}")
    backward(model(batch_of(step) if batch is None else batch)["loss"])
    optimizer.step()
    optimizer.zero_grad()
    common.note_step(step)
