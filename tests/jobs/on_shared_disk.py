"""`safelaunch`, with a faster heartbeat and a file system that behaves as the variables say.

It changes this process alone, which acts only in its own TMPDIR and cgroup.
"""

import errno
import fcntl
import os
import sys
import time
from pathlib import Path

from safelaunch.cli.main import main
from safelaunch.host import mounts
from safelaunch.journal.policy import liveness

flock, read_bytes, wall_s, file_system_of = (
    fcntl.flock,
    Path.read_bytes,
    time.time,
    mounts.file_system_of,
)
locks = os.environ.get("TEST_LOCKS")


def imitated_flock(file, how):
    if locks == "refused":  # Lustre with no `flock` option
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if locks != "granted-to-all":  # as a node-local lock looks from another node
        flock(file, how)


def read_unless_locked(path):
    """flock(2): on SMB, I/O on a locked file through another descriptor fails with EACCES."""
    with open(path, "rb") as file:
        try:
            flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path)) from None
    return read_bytes(path)


fcntl.flock = imitated_flock
if locks == "mandatory":
    Path.read_bytes = read_unless_locked
if kind := os.environ.get("TEST_FILE_SYSTEM"):
    mounts.file_system_of = lambda x: file_system_of(x) if x.is_relative_to("/sys") else kind
if skew_s := float(os.environ.get("TEST_CLOCK_SKEW_S", 0)):
    time.time = lambda: wall_s() + skew_s
liveness.BEAT_EVERY_S = float(os.environ.get("TEST_BEAT_EVERY_S", liveness.BEAT_EVERY_S))
sys.exit(main())
