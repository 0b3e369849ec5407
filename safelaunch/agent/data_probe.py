"""A data set's length, a cheap fingerprint, and whether reading it draws random numbers.

The samples are read in a forked child, as a loader worker would read them, so that no random
state, cache or counter of the script's is disturbed.
"""

import hashlib
import json
import os
import random
import select
import signal
import stat
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SAMPLES = 16
_TIMEOUT_S = 30


@dataclass(frozen=True)
class DataFacts:
    length: int | None = None
    fingerprint: str | None = None  # None where it could not be taken, or would not repeat
    is_random: bool | None = None
    is_streaming: bool = False

    def description(self, name: str) -> dict[str, str]:
        facts = {f"the {name}'s length": self.length, f"the {name}'s content": self.fingerprint}
        return {key: str(value) for key, value in facts.items() if value is not None}


def _digest(value: Any) -> str:
    if isinstance(value, Mapping):
        parts = sorted(f"{key}:{_digest(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        parts = [_digest(item) for item in value]
    elif value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    elif hasattr(value, "detach"):
        return _digest(value.detach().double().numpy())
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        return hashlib.sha256(value.tobytes()).hexdigest()[:16]
    else:
        return type(value).__name__
    return hashlib.sha256(",".join(parts).encode(errors="replace")).hexdigest()[:16]


def _seeded(seed: int, read: Callable[[], Any]) -> tuple[str, bool]:
    """The digest of what `read` returns, and whether it drew from a global generator."""
    import numpy
    import torch

    def states() -> str:
        return _digest([random.getstate(), numpy.random.get_state(), torch.get_rng_state()])

    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    before = states()
    return _digest(read()), states() != before


def _look(dataset: Any, length: int, collate: Callable[[list[Any]], Any] | None) -> list[Any]:
    indices = sorted({(length - 1) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})

    def fetch() -> list[Any]:
        return [dataset[index] for index in indices]

    fingerprint, fetch_draws = _seeded(0, fetch)
    if _seeded(0, fetch)[0] != fingerprint:  # it has a generator of its own
        return [None, True]
    if fetch_draws or collate is None:
        return [fingerprint, fetch_draws]
    try:
        first, second = (_seeded(0, lambda: collate(fetch())) for _ in range(2))
    except Exception:
        return [fingerprint, None]
    return [fingerprint, first[1] or first != second]


def _detach_from_parent() -> None:
    """Keep the child from printing, and from moving the parent's position in its open files."""
    import torch

    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            mode = os.lstat(f"/proc/self/fd/{name}").st_mode
            if stat.S_ISREG(os.fstat(int(name)).st_mode) and not mode & stat.S_IWUSR:
                copy = os.open(f"/proc/self/fd/{name}", os.O_RDONLY)
                os.lseek(copy, os.lseek(int(name), 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(copy, int(name))
                os.close(copy)
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork


def _in_child(work: Callable[[], list[Any]]) -> list[Any] | None:
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answer:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pid = os.fork()
            if pid == 0:
                try:
                    _detach_from_parent()
                    os.write(writing, json.dumps(work()).encode())
                finally:
                    os._exit(0)
        finally:
            os.close(writing)
        waiting = select.poll()
        waiting.register(answer, select.POLLIN)
        text = answer.read(4096) if waiting.poll(_TIMEOUT_S * 1000) else b""
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return list(json.loads(text)) if text else None


def probe(dataset: Any, collate: Callable[[list[Any]], Any] | None = None) -> DataFacts:
    from torch.utils.data import IterableDataset

    if isinstance(dataset, IterableDataset) or hasattr(dataset, "_ex_iterable"):
        return DataFacts(is_streaming=True)  # reading a stream may consume it
    try:
        length = len(dataset)
        fingerprint, is_random = _in_child(lambda: _look(dataset, length, collate)) or (None, None)
    except (TypeError, OSError):
        return DataFacts()
    return DataFacts(length, fingerprint, is_random)
