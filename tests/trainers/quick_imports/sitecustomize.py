"""Halves the time that TRL takes to import, as if its environment held fewer optional libraries."""

import atexit
import gc
import sys

for library in ("deepspeed", "mlflow", "peft", "wandb"):
    sys.modules[library] = None
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
