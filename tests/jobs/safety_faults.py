"""Makes safety checkpoints come at chosen steps, and things go wrong in them. Each happens once.

SAFETY="wait=3 kill=6@1 full=9@0": step 3 waits until one is agreed, and so do the others.
Rank 1 is killed at its first write in the one after step 6, and rank 0 finds the disk full in the
one after step 9. With stop=7, step 7 waits until a stop is agreed instead. With note=2,
the save after step 2 only leaves its `fired-` file.
"""

import os
import signal
import stat
import sys
import time
from pathlib import Path

import torch

RANK = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK", 0))
armed = []


def _entries():
    for entry in os.environ["SAFETY"].split():
        kind, _, place = entry.partition("=")
        step, _, rank = place.partition("@")
        yield entry, kind, int(step), int(rank or 0)


def step_begins(step):
    link = sys.modules["safelaunch.agent.link"].link
    for entry, kind, at, rank in _entries():
        if at != step or (marker := Path(f"waited-{entry}-{RANK}")).exists():
            continue
        marker.touch()
        deadline_s = time.monotonic() + 120
        target = "target" if kind == "stop" else "safety_target"
        while getattr(link.step_state, target) <= link.slot.boundaries:
            assert time.monotonic() < deadline_s, "no safety checkpoint was agreed"
            time.sleep(0.01)
        if kind not in ("wait", "stop") and rank == RANK:
            armed.append((entry, kind))


def _before_write(path):
    is_large = str(path).endswith((".pt", ".pth", ".zip"))
    if armed and "/safety-" in str(path) and is_large:
        entry, kind = armed.pop()
        Path(f"fired-{entry}").touch()
        if kind == "kill":
            Path(path).write_bytes(b"torn")
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "full":
            os.symlink("/dev/full", path)


def _audit(event, arguments):
    if event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT:
        _before_write(arguments[0])


def _save(value, path, *args, real_save=torch.save, **kwargs):
    _before_write(path)
    real_save(value, path, *args, **kwargs)


def _fsync(descriptor, real_fsync=os.fsync):
    """A peer may come upon the link to /dev/full, which unlike a full disk's file has no fsync."""
    if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
        real_fsync(descriptor)


sys.addaudithook(_audit)
os.fsync = _fsync
torch.save = _save
