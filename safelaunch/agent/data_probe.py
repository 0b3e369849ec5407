"""A data set's length, a cheap fingerprint, and whether reading it draws random numbers.

The samples are read in a forked child, as a loader worker would read them, so that no random
state, cache or counter of the script's is disturbed.
"""

import fcntl
import gc
import hashlib
import json
import os
import random
import select
import signal
import stat
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

_SAMPLES = 16
_SLOW_READ_S = 0.1  # for two samples; then we read no more than those
_TIMEOUT_S = 30
_OWN_GENERATOR = {"is_random": True, "has_own_generator": True}

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class DataFacts:
    length: int | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)  # only those that would repeat
    is_random: bool | None = None
    has_own_generator: bool = False  # which no checkpoint holds, even between epochs
    is_streaming: bool = False

    def description(self, name: str) -> dict[str, str]:
        facts = {part: f"#{digest}" for part, digest in self.fingerprints.items()}
        if self.length is not None:
            facts["length"] = str(self.length)
        return {f"the {name}'s {part}": value for part, value in facts.items()}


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


def _seeded(read: Callable[[], Any]) -> tuple[str, bool]:
    """The digest of what `read` returns, and whether it drew from a global generator."""
    import numpy
    import torch

    def states() -> str:
        return _digest([hash(random.getstate()), numpy.random.get_state(), torch.get_rng_state()])

    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    before = states()
    return _digest(read()), states() != before


def _look(dataset: Any, length: int, collate: Collate | None) -> dict[str, Any]:
    def reader(samples: int) -> Callable[[], list[Any]]:
        indices = sorted({(length - 1) * sample // (samples - 1) for sample in range(samples)})
        return lambda: [dataset[index] for index in indices]

    read_ends = reader(2)
    ends, is_random = _seeded(read_ends)
    began_s = time.monotonic()
    if _seeded(read_ends)[0] != ends:  # it has a generator of its own
        return _OWN_GENERATOR
    fingerprints = {"first or last sample": ends}
    if time.monotonic() - began_s < _SLOW_READ_S:
        fingerprints["content"], is_random = _seeded(reader(_SAMPLES))
    if collate and not is_random:
        try:
            first, second = (_seeded(lambda: collate(read_ends())) for _ in range(2))
        except Exception:
            return {"fingerprints": fingerprints}
        if first != second:
            return {"fingerprints": fingerprints} | _OWN_GENERATOR
        is_random = first[1]
    return {"fingerprints": fingerprints, "is_random": is_random}


def _generator_states(holder: Any, depth: int = 3) -> list[Any]:
    """Of the random generators that an object, or one that it wraps, keeps as attributes."""
    import numpy
    import torch

    if isinstance(holder, random.Random):
        return [hash(holder.getstate()[1])]
    if isinstance(holder, numpy.random.Generator):
        return [holder.bit_generator.state]
    if isinstance(holder, numpy.random.RandomState | torch.Generator):
        return [holder.get_state()]
    is_data = depth > 0 and not isinstance(holder, type | ModuleType)
    attributes = getattr(holder, "__dict__", {}).values() if is_data else ()
    return [state for value in attributes for state in _generator_states(value, depth - 1)]


def _look_for_own_generators(
    dataset: Any, length: int, collate: Collate | None, collator: object
) -> dict[str, Any]:
    """A rare augmentation may not show in a few samples, but it moves its generator."""
    before = [_digest(_generator_states(each)) for each in (dataset, collator)]
    facts = _look(dataset, length, collate)
    after = [_digest(_generator_states(each)) for each in (dataset, collator)]
    if before[0] != after[0]:
        return _OWN_GENERATOR
    return facts | (_OWN_GENERATOR if before != after else {})


def _detach_from_parent(keep: int) -> None:
    """The child must not print, move the parent's position in a file, or speak on its sockets."""
    import torch

    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nowhere}:
        with suppress(OSError):
            is_write_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            mode = os.fstat(descriptor).st_mode
            if descriptor <= 2 or is_write_only or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(nowhere, descriptor)
            elif stat.S_ISREG(mode):
                copy = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(copy, descriptor)
                os.close(copy)
    gc.disable()  # collecting would touch, and so copy, every object of the parent's
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork


def _in_child(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answer:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pid = os.fork()
            if pid == 0:
                try:
                    _detach_from_parent(keep=writing)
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
    return dict(json.loads(text)) if text else {}


def probe(dataset: Any, collate: Collate | None = None, collator: object = None) -> DataFacts:
    from torch.utils.data import IterableDataset

    if isinstance(dataset, IterableDataset) or hasattr(dataset, "_ex_iterable"):
        return DataFacts(is_streaming=True)  # reading a stream may consume it
    try:
        length = len(dataset)
        return DataFacts(
            length,
            **_in_child(lambda: _look_for_own_generators(dataset, length, collate, collator)),
        )
    except (TypeError, OSError):
        return DataFacts()
