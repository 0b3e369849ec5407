"""How a test job leaves its process group."""

import re
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist


def _is_gloo_idle():
    time.sleep(0.01)  # hands the GIL to a thread that waits for it
    for stat in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # the thread has ended
            if re.search(r"\(pt_gloo_runloop\) [^S]", stat.read_text()):
                return False
    return True


def leave():
    if not dist.is_initialized():
        return
    dist.barrier()
    dist.destroy_process_group()
    wait_until_idle()


def wait_until_idle():
    """A gloo thread that still frees its last work's tensors as Python exits aborts the process."""
    deadline_s = time.monotonic() + 60
    while not _is_gloo_idle():
        assert time.monotonic() < deadline_s
