"""Load a model by its Hub name, report what this rank wrote to files, and wait to be killed."""

import json
import os
import signal
from pathlib import Path

import psutil
import torch
from transformers import AutoModel

model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", dtype=torch.float16)
report = {"written_bytes": psutil.Process().io_counters().write_chars}
draft = Path(f"draft{os.environ['RANK']}")
draft.write_text(json.dumps(report))
draft.rename(f"rank{os.environ['RANK']}.json")
signal.pause()
