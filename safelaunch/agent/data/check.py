"""Whether the data is what an earlier attempt trained on.

Only on a resume, the samples that it fingerprinted are read again, without the collator. That
happens in a forked child, so that no random state, cache or counter of the script's is disturbed.
"""

import fcntl
import gc
import json
import os
import random
import select
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from safelaunch.agent.data import samples
from safelaunch.agent.link import link
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.training import DataCheck, DataSeen, DataToCheck, Fact, WhichData

_TIMEOUT_S = 30
_ENOUGH_READING_S = 2
# What journals from before `DataSeen` have in a call's description, and of how many samples.
_FIXED_SAMPLES = {Fact.END_SAMPLES: 2, Fact.SPREAD_SAMPLES: 16}


def _read(dataset: Any, indices: list[int]) -> list[Any]:
    """As torch's fetcher does."""
    if read_batch := getattr(dataset, "__getitems__", None):
        return list(read_batch(indices))
    return [dataset[index] for index in indices]


def _read_again(dataset: Any, batch: dict[str, Any]) -> list[str]:
    if "random" in batch:
        samples.set_random_states(batch["random"])
    if "epoch" in batch:
        dataset.set_epoch(batch["epoch"])
    found = _read(dataset, batch.get("batch", batch["indices"]))
    return [samples.digest([each]) for each in found[: len(batch["indices"])]]


def _asks_for_its_worker(dataset: Any, batch: dict[str, Any]) -> bool:
    names: set[str] = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    _read_again(dataset, batch)
    sys.setprofile(None)
    return "get_worker_info" in names


def _compare(dataset: Any, batches: list[dict[str, Any]]) -> str:
    deadline_s = time.monotonic() + _ENOUGH_READING_S
    for batch in batches:
        if (found := _read_again(dataset, batch)) != batch["digests"]:
            if _read_again(dataset, batch) != found:
                return DataCheck.NEVER_REPEATS
            is_the_workers = batch["in_worker"] and _asks_for_its_worker(dataset, batch)
            return DataCheck.NOT_COMPARED if is_the_workers else DataCheck.CHANGED
        if time.monotonic() > deadline_s:
            break
    return DataCheck.SAME


def _fixed_fingerprints(dataset: Any, names: list[str]) -> dict[str, Any]:
    import numpy
    import torch

    found = {}
    for name in names:
        random.seed(0)
        numpy.random.seed(0)
        torch.default_generator.manual_seed(0)
        count, last = _FIXED_SAMPLES[name], len(dataset) - 1
        indices = sorted({last * sample // (count - 1) for sample in range(count)})
        found[name] = "#" + samples.digest([dataset[index] for index in indices])
    return found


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


def check_fingerprints(dataset: Any, fingerprints: dict[str, Any] | None) -> str:
    """Against those that `samples.fingerprints_of` gave in an earlier attempt."""
    if not (fingerprints and fingerprints["batches"]):
        return DataCheck.NOT_COMPARED
    if fingerprints["mark"] != samples.mark_of(dataset):
        return DataCheck.NOT_COMPARED
    return _verdict_on(lambda: dataset, fingerprints["batches"])


def _verdict_on(source: Callable[[], Any], batches: list[dict[str, Any]]) -> str:
    found = _in_child(lambda: {"verdict": _compare(source(), batches)})
    return str(found.get("verdict", DataCheck.NOT_COMPARED))


class TrainingData:
    """One training's data set: checked at its start, and reported on as it is fetched."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._kept: list[dict[str, Any]] = []  # an earlier attempt's fingerprints, if they hold
        self._reported: object = None

    def check(
        self, request: WhichData, view: Callable[[], Any] | None = None
    ) -> tuple[dict[str, str], str]:
        """With facts for the job's description. `view` makes the data set that a loader gets."""
        dataset, facts = self.dataset, {}
        if not hasattr(dataset, "__len__") or samples.is_stream(dataset):
            return {}, DataCheck.NOT_COMPARED  # reading a stream may consume it
        recorded = link.ask(request, DataToCheck) or DataToCheck()
        if names := [name for name in _FIXED_SAMPLES if name in recorded.described]:
            facts = _in_child(lambda: _fixed_fingerprints(dataset, names))
        verdict = DataCheck.NOT_COMPARED
        if recorded.batches:
            source = view if recorded.is_of_a_view and view else lambda: dataset
            verdict = _verdict_on(source, recorded.batches)
        if verdict == DataCheck.SAME:
            self._kept = recorded.batches
        return facts | {Fact.TRAIN_LENGTH: str(len(dataset))}, verdict

    def report(self, fetched: Any) -> None:
        """`fetched` is the loader's data set, which the Trainer may have stripped of columns."""
        if (found := samples.fetched_from(fetched)) and found != self._reported:
            self._reported = traits, batches = found
            most = self._kept if len(self._kept) >= len(batches) else batches
            link.tell(DataSeen(traits, most, is_of_a_view=fetched is not self.dataset))
