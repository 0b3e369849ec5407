"""What the test jobs share: data, a record of the steps taken, and SIGKILLs at chosen places."""

import atexit
import gc
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

# Imports are most of a test's time. transformers pulls in every optional library that it finds,
# so hide those that neither the command line nor WANTS gives a reason for.
for library in ("datasets", "deepspeed", "mlflow", "peft", "wandb"):
    word = {"datasets": "trl_job", "peft": "lora"}.get(library, library)
    if word not in " ".join([os.path.basename(sys.argv[0]), *sys.argv[1:], os.getenv("WANTS", "")]):
        sys.modules[library] = None
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)  # or the exit spends a second on collecting

import torch  # noqa: E402

RANK = int(os.environ.get("RANK", 0))


def fault(place):
    """FAULTS="step-5@1 save-8" kills rank 1 at the first place and rank 0 at the second, once."""
    if "SAFETY" in os.environ and place.startswith("step-"):
        __import__("safety_faults").step_begins(int(place.removeprefix("step-")))
    for entry in os.environ.get("FAULTS", "").split():
        wanted, _, rank = entry.partition("@")
        if wanted == place and int(rank or 0) == RANK and not Path(f"fired-{entry}").exists():
            Path(f"fired-{entry}").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def hold(place):
    """HOLD=step-5 waits there once, for the test to send a signal."""
    if os.environ.get("HOLD") == place and not Path(f"held-{RANK}").exists():
        Path(f"held-{RANK}").touch()
        while True:
            signal.pause()


def note_step(label):
    if RANK == 0:
        with open("steps", "a") as steps:
            steps.write(f"{label}\n")


def tear_saves(step_of_save):
    """Makes `save-N` a place: half-way through writing the optimizer's state."""
    real_save = torch.save

    def save(value, path, *args, **kwargs):
        real_save(value, path, *args, **kwargs)
        name = os.path.basename(str(path))
        if name.startswith("optimizer") or name.endswith("optim_states.pt"):
            fault(f"whole-optimizer-{step_of_save()}")
            whole = Path(path).read_bytes()
            os.truncate(path, len(whole) // 2)
            fault(f"save-{step_of_save()}")
            Path(path).write_bytes(whole)

    torch.save = save


def rows(count, seed=0):
    tokens = torch.randint(3, 128, (count, 12), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def weights_digest(model):
    digest = hashlib.sha256()
    for _, weight in sorted(model.state_dict().items()):
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def write_result(**result):
    if RANK == 0:
        Path("result.json").write_text(json.dumps(result))
