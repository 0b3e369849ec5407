"""Training state that belongs to the process: the global generators, and torch's settings."""

import random
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy
import torch

from safelaunch.protocol.debug import suppress


def on_training_device() -> AbstractContextManager[object]:
    """A script may place its tensors on a GPU without making that the current one."""
    cuda = torch.cuda
    if not cuda.is_initialized() or cuda.device_count() < 2 or cuda.memory_allocated():
        return nullcontext()
    fullest = max(range(cuda.device_count()), key=cuda.memory_allocated)
    return cast(AbstractContextManager[object], cuda.device(fullest))


def global_generators() -> dict[str, Any]:
    found = {
        " global:random": vars(random)["_inst"],
        " global:numpy.random": vars(numpy.random.mtrand)["_rand"],
        " global:torch.default_generator": torch.default_generator,
    }
    if torch.cuda.is_initialized():
        with on_training_device():
            found[" global:torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def torchs_settings() -> dict[str, str]:
    found = {"dtype": str(torch.get_default_dtype()).removeprefix("torch.")}
    with suppress(RuntimeError):  # once the newer switches have been used
        found["precision"] = torch.get_float32_matmul_precision()
    return found


def set_torchs_settings(settings: Mapping[str, str]) -> None:
    if "dtype" in settings:
        torch.set_default_dtype(getattr(torch, settings["dtype"]))
    if "precision" in settings:
        torch.set_float32_matmul_precision(settings["precision"])
