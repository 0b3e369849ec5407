"""Saves once and waits for a file. With a checkpoint, it finishes at once."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


def save_slowly(*_):
    Path("saving").touch()
    wait_for("saved")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


is_resumed = bool(os.environ.get("SAFELAUNCH_CHECKPOINT"))
is_first = not Path("starts").exists()
with open("starts", "a") as starts:
    print("resumed" if is_resumed else "anew", file=starts)
if is_first:
    if "--slow-to-stop" in sys.argv:
        signal.signal(signal.SIGTERM, save_slowly)
    Path("out").mkdir()
    Path("out/step_1.pkl").write_bytes(pickle.dumps(1))
    Path("pid").write_text(str(os.getpid()))
    Path("waiting").touch()
    wait_for("go")
