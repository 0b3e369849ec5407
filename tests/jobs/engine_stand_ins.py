"""What the engines need to run on a CPU, and a stand-in for a GPU that is nearly full."""

import os
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

_LONGEST_FLATTENING_S = 2


def _copy_as_from_a_gpu():
    """FSDP1 frees or reuses a buffer once it has "moved" it to the host, even from the host."""
    from torch.distributed.fsdp import _flat_param, _optim_utils

    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(
        *args[:-1], cpu_offload=False
    )
    _flat_param.FlatParamHandle.to_cpu = lambda _: nullcontext()


def start_on_cpu(engine):
    if engine.startswith("deepspeed"):
        import deepspeed

        deepspeed.init_distributed("gloo")
        dist.barrier()
        buffers = f"deepspeed_allreduce_buffer_*_{os.environ['MASTER_PORT']}_*"
        for buffer in Path("/dev/shm").glob(buffers):
            buffer.unlink(missing_ok=True)  # DeepSpeed's CPU back end never removes these
    else:
        dist.init_process_group("gloo")
        _copy_as_from_a_gpu()
    # accelerate drops FSDP on a CPU unless it takes the CPU for a GPU.
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)


@contextmanager
def full_device(host_copy_bytes):
    """ZeRO-1/2 takes its path through host RAM, and the copies there are those of a larger model.

    Where the host is the device, no real model's set-up can outweigh its own training.
    """
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    real_flatten = DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned

    def flatten(optimizer, weights, *args, **kwargs):
        if not optimizer.bit16_groups_flat:  # the first group has all the large weights
            assert kwargs["use_cpu_data"]
            copies = torch.ones(host_copy_bytes, dtype=torch.uint8)
            Path(f"flattening-{dist.get_rank()}").touch()
            # A large model takes long enough for all ranks to get here, unless they take turns.
            deadline_s = time.monotonic() + _LONGEST_FLATTENING_S
            while time.monotonic() < deadline_s:
                if len(list(Path().glob("flattening-*"))) == dist.get_world_size():
                    break
                time.sleep(0.01)
            del copies
        return real_flatten(optimizer, weights, *args, **kwargs)

    with (
        patch.object(get_accelerator(), "available_memory", lambda: 0),
        patch.object(DeepSpeedZeroOptimizer, "flatten_dense_tensors_aligned", flatten),
    ):
        yield
