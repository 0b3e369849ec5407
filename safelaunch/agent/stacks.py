"""This process's Python stack, written on request and at a crash. Neither needs the GIL."""

import faulthandler
import os

from safelaunch.agent.link import link
from safelaunch.protocol.rescue import STACK_SIGNAL, stack_file_name


def install(runtime_folder: str) -> None:
    path = os.path.join(runtime_folder, stack_file_name(os.getpid()))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    # Walking the frames of a thread that is running could crash a healthy job.
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)

    def record_crashes() -> None:
        if not faulthandler.is_enabled():
            faulthandler.enable(descriptor, all_threads=False)

    if link.rank_info:
        record_crashes()
    else:
        link.on_becoming_a_rank.append(record_crashes)
