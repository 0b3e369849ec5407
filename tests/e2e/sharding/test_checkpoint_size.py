"""The disk checks count all of a model, of which FSDP1 shows each rank a part."""

import sys

from tests import harness

# Wrapping needs no collective, so one process can be the last of four ranks.
SCRIPT = """
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from safelaunch.agent.frameworks.trainer.resume import state_bytes

torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
for use_orig_params in (False, True):
    model = torch.nn.Sequential(torch.nn.Linear(30, 50), torch.nn.Linear(50, 7))
    whole_bytes = state_bytes(model)
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model[0] = FullyShardedDataParallel(model[0], **options)
    model = FullyShardedDataParallel(model, **options)
    assert 3 * 12 * sum(weight.numel() for weight in model.parameters()) < whole_bytes
    print(whole_bytes, state_bytes(model))
"""


def test_an_fsdp1_model_counts_as_a_whole(tmp_path):
    whole_bytes = (31 * 50 + 51 * 7) * 12
    run = harness.run([sys.executable, "-c", SCRIPT], tmp_path).ok()
    assert run.stdout.split() == [str(whole_bytes)] * 4
