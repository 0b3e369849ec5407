"""devices.py FILE: writes down the GPUs that torch sees."""

import json
import sys
from pathlib import Path

import torch

count = torch.cuda.device_count() if torch.cuda.is_available() else 0
versions = {}
if count:
    versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
devices = {
    "gpus": [torch.cuda.get_device_name(index) for index in range(count)],
    "versions": {name: version for name, version in versions.items() if version},
}
Path(sys.argv[1]).write_text(json.dumps(devices))
