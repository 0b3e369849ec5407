"""Notes its first random numbers on the device. If there is a saved state, it sets that first."""

import json
from pathlib import Path

import common
import torch
from gpu_common import DEVICE, IS_GPU

generator = torch.cuda if IS_GPU else torch
assert not torch.cuda.is_initialized()
if Path("state.pt").exists():
    generator.set_rng_state(torch.load("state.pt"))  # on a GPU this is queued, as seeds are
else:
    torch.save(generator.get_rng_state(), "state-seen.pt")
with open("draws", "a") as file:
    print(json.dumps(torch.rand(4, device=DEVICE).tolist()), file=file)
common.fault("drawn")
