"""Killing a rank of a job that has no fault built in, at an exact place.

The kernel stops rank 0 whenever the job prints, or makes a file on the way to the one that we wait
for (dnotify, with SIGSTOP as its signal). We look, and then let it go on or kill. So no kill races
with the job.
"""

import fcntl
import os
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from tests import harness

_SEARCH_INTERVAL_S = 0.2  # a rank's imports take seconds


def _local_rank(process, sole_script):
    with suppress(psutil.Error):
        if sole_script:
            is_script = any(word.endswith(sole_script) for word in process.cmdline()[1:3])
            return "0" if is_script else None
        return process.environ().get("LOCAL_RANK")


def _send(rank, number):
    with suppress(psutil.NoSuchProcess):  # then the job ends, and its output says why
        rank.send_signal(number)


def _has_stopped(rank):
    with suppress(psutil.NoSuchProcess):
        return rank.status() == psutil.STATUS_STOPPED


def _is_still(rank):
    with suppress(psutil.NoSuchProcess):
        return rank.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True  # it has finished ahead of rank 0


class Killer:
    """A job with one rank is given no LOCAL_RANK, so `sole_script` names what that rank runs."""

    def __init__(self, job, folder, ranks, sole_script=None):
        self._job, self._folder = job, folder
        self._count, self._sole_script = ranks, sole_script
        self._earlier = set()

    def _wait_until(self, condition, what):
        def check():
            assert self._job.process.poll() is None, f"no {what}:\n{self._output()[-6000:]}"
            return condition()

        return harness.wait_until(check, what)

    def _output(self):
        streams = (self._job.temp / name for name in ("stdout", "stderr"))
        return "".join(path.read_text(errors="replace") for path in streams)

    def _new_ranks(self):
        """A parent is listed before its children, which inherit its variables."""
        time.sleep(_SEARCH_INTERVAL_S)
        found = {}
        for process in psutil.Process(self._job.process.pid).children(recursive=True):
            if process not in self._earlier and (rank := _local_rank(process, self._sole_script)):
                found.setdefault(int(rank), process)
        return [found[rank] for rank in sorted(found)] if len(found) == self._count else None

    @contextmanager
    def _held(self, is_there, place, file=None):
        """The next attempt's ranks, all stopped at the first moment when `is_there()`."""
        ranks = self._wait_until(self._new_ranks, "new ranks")
        watched = set()

        def watch(folder, events):
            descriptor = os.open(folder, os.O_RDONLY)
            watches.callback(os.close, descriptor)
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, ranks[0].pid)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(descriptor, fcntl.F_NOTIFY, events | fcntl.DN_MULTISHOT)
            watched.add(folder)

        def has_arrived():
            if not _has_stopped(ranks[0]):
                return False
            for other in ranks[1:]:
                _send(other, signal.SIGSTOP)
                self._wait_until(partial(_is_still, other), "stop")
            if is_there():
                return True
            for parent in Path(file).parents if file else ():
                if (folder := self._folder / parent).is_dir() and folder not in watched:
                    watch(folder, fcntl.DN_CREATE)
            for rank in ranks:
                _send(rank, signal.SIGCONT)
            return False

        with ExitStack() as watches:
            if file is None:
                watch(self._job.temp, fcntl.DN_MODIFY)
            _send(ranks[0], signal.SIGSTOP)
            self._wait_until(has_arrived, place)
        self._earlier |= {each for rank in ranks for each in (rank, *rank.children(recursive=True))}
        yield ranks
        for rank in ranks:
            _send(rank, signal.SIGCONT)

    def once_printed(self, text, rank):
        with self._held(lambda: text in self._output(), repr(text)) as ranks:
            ranks[rank].kill()

    def once_created(self, file):
        """Kills rank 0, which has opened this file and has yet to write to it."""
        with self._held((self._folder / file).exists, file, file) as ranks:
            ranks[0].kill()
