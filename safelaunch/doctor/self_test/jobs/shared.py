"""What both jobs share: the data, the record of their steps, and their part in a fault."""

import gc
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from safelaunch.doctor.self_test.policy import SAVE_EVERY_STEPS, STEPS_FILE, WEIGHTS_FILE, Case

VOCABULARY = 128
IS_ON_CPU = not torch.cuda.is_available()

_RANK = int(os.environ.get("RANK", 0))
_STEPS_PATH = Path(STEPS_FILE.format(rank=_RANK))
# Only the first process is disturbed.
_CASE = Case.UNDISTURBED if _STEPS_PATH.exists() else Case(sys.argv[1])
_LEAK_BYTES_PER_STEP = int(sys.argv[2])
# A real step takes time. A signal's job slows further, so that it is still there to get it.
_STEP_S = {Case.UNDISTURBED: 0.01, Case.LEAK: 0.1}
_STEP_S_BEFORE_A_SIGNAL = 0.5
_UNUSED_LIBRARIES = (
    *("bitsandbytes", "datasets", "deepspeed", "mlflow", "peft"),
    *("sklearn", "torchaudio", "torchvision", "wandb"),
)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Halves a job's time. The libraries import each optional one that they find."""
    for library in _UNUSED_LIBRARIES:
        sys.modules.setdefault(library, None)  # type: ignore[arg-type]
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def make_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)


def tokens() -> Any:
    """An epoch has 9 batches of 4 on each rank, so that no save falls on an epoch's end."""
    rows = 36 * int(os.environ.get("WORLD_SIZE", 1))
    return torch.randint(VOCABULARY, (rows, 16), generator=torch.Generator().manual_seed(0))


def leaked() -> list[bytes]:
    """For the script to hold on to."""
    return [b"x" * _LEAK_BYTES_PER_STEP] if _CASE is Case.LEAK and _RANK == 0 else []


def end_step(step: int) -> None:
    with _STEPS_PATH.open("a") as file:
        file.write(f"{os.getpid()} {step}\n")
    time.sleep(_STEP_S.get(_CASE, _STEP_S_BEFORE_A_SIGNAL * (step > SAVE_EVERY_STEPS)))


def finish(model: Any) -> None:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.detach().cpu().numpy().tobytes())
    Path(WEIGHTS_FILE.format(rank=_RANK)).write_text(digest.hexdigest())
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
