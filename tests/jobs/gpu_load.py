"""gpu_load.py MODEL WAY: loads bf16 weights as fp32, and each rank reports its private host RAM.

`moved` loads on the host, casts and moves. `direct` and `quantised` load straight to the device.
"""

import json
import sys
import threading
import time
from pathlib import Path

import common
import torch
import transformers
import transformers.models.llama.modeling_llama
from gpu_common import DEVICE, private_bytes

folder, way = sys.argv[1:]
report = {"peak_bytes": 0}


def follow_the_peak():
    while "loaded_bytes" not in report:
        report["peak_bytes"] = max(report["peak_bytes"], private_bytes() - before_bytes)
        time.sleep(0.002)


def note_the_size_that_the_agent_gives(link):
    real_ask = link.ask

    def ask(request, *args, **kwargs):
        if type(request).__name__ == "WantToLoad":
            report["sized_bytes"] = request.copy_bytes
        return real_ask(request, *args, **kwargs)

    link.ask = ask


if agent := sys.modules.get("safelaunch.agent.link"):
    note_the_size_that_the_agent_gives(agent.link)
more = {} if way == "moved" else {"device_map": {"": DEVICE}}
if way == "quantised":
    import bitsandbytes  # noqa: F401  (is no part of the load)

    more["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True)
torch.ones(1).half().to(DEVICE).float()  # nor is CUDA's own memory
before_bytes = private_bytes()
threading.Thread(target=follow_the_peak, daemon=True).start()
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **more)
report["loaded_bytes"] = private_bytes() - before_bytes
report["copy_bytes"] = 4 * model.num_parameters()
if way == "moved":
    model = model.half().to(DEVICE)
    report["moved_bytes"] = private_bytes() - before_bytes
report["devices"] = sorted({weight.device.type for weight in model.parameters()})
report["weights"] = common.weights_digest(model)
Path(f"rank-{common.RANK}.json").write_text(json.dumps(report))
