"""A rank's Python stack, written on request and at a crash.

A signal can land while a frame is half made, and faulthandler then crashes the process. So a
thread answers requests, holding the GIL. The signal is for a hung rank that will not give it up.
"""

import faulthandler
import json
import os
import resource
import time

from safelaunch.agent.features import (
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.agent.process import collectives
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.emergency import (
    COLLECTIVES_PREFIX,
    RUNS_PYTHON_LINE,
    STACK_SIGNAL,
    stack_file_name,
    stack_request_name,
)

_TIME_TO_TAKE_THE_GIL_S = 0.02


def _is_python_running() -> bool:
    """A sleep blocks this thread once, and a second time if another has taken the GIL."""
    waits_before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    time.sleep(_TIME_TO_TAKE_THE_GIL_S)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - waits_before > 1


def _answer_requests(request_fifo: str, descriptor: int) -> None:
    with suppress(OSError):
        while True:
            os.close(os.open(request_fifo, os.O_RDONLY))  # waits until the other end is opened
            if _is_python_running():
                os.write(descriptor, RUNS_PYTHON_LINE.encode())
            faulthandler.dump_traceback(descriptor, all_threads=True)
            if counts := collectives.started_by_group():
                os.write(descriptor, f"{COLLECTIVES_PREFIX}{json.dumps(counts)}\n".encode())


def _start_answering(request_fifo: str, descriptor: int) -> None:
    with suppress(FileExistsError):  # the script has replaced itself by exec
        os.mkfifo(request_fifo, 0o600)
    collectives.install()
    collectives.start_thread(_answer_requests, request_fifo, descriptor)


def install(runtime_folder: str) -> None:
    path = os.path.join(runtime_folder, stack_file_name(os.getpid()))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def as_a_rank() -> None:
        with best_effort("the ranks' stacks"):
            if not faulthandler.is_enabled():
                # NCCL's watchdog aborts from a thread that has no Python stack of its own.
                faulthandler.enable(descriptor, all_threads=True)
            _start_answering(
                os.path.join(runtime_folder, stack_request_name(os.getpid())), descriptor
            )

    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)
    if link.rank_info:
        as_a_rank()
    else:
        link.on_becoming_a_rank.append(as_a_rank)
