"""Fingerprints of samples that training fetches anyway, and whether fetching draws random numbers.

No code of the script's runs for this. A fetch may happen in a loader worker, so what it finds goes
to a file in the runtime folder, which the rank reads.
"""

import base64
import functools
import hashlib
import json
import os
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.hooks import apply
from safelaunch.protocol import RUNTIME_DIR_VARIABLE
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.training import SAMPLES_PREFIX, Trait

_FIRST_BATCHES = 4  # are all looked at, and after them each 2^n-th
_SAMPLES_OF_A_BATCH = 4
_MOST_SAMPLES = 64
_MOST_PASSES = 3  # a script may peek at a batch before it trains
_MOST_DATA_SETS = 64


class _Notes:
    """Of one data set. A reference would keep it alive, and a list takes no weak one."""

    def __init__(self, dataset: Any) -> None:
        name = f"{SAMPLES_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"
        self.path = os.path.join(os.environ[RUNTIME_DIR_VARIABLE], name)
        self.first_mark = mark_of(dataset)
        self.passes = 0


_notes: dict[tuple[int, type, int], _Notes] = {}


def _key_of(dataset: Any) -> tuple[int, type, int]:
    return id(dataset), type(dataset), len(dataset) if hasattr(dataset, "__len__") else 0


def _begin_pass(dataset: Any) -> _Notes | None:
    """None if this pass is not worth a look."""
    notes = _notes.pop(key := _key_of(dataset), None) or _Notes(dataset)
    _notes[key] = notes
    if len(_notes) > _MOST_DATA_SETS:
        _drop(next(iter(_notes)))
    notes.passes += 1
    return notes if notes.passes <= _MOST_PASSES else None


def _drop(key: tuple[int, type, int]) -> None:
    if notes := _notes.pop(key, None):
        with suppress(FileNotFoundError):
            os.unlink(notes.path)


def look_anew(dataset: Any) -> None:
    """Before a training: a data set that has been freed may have had this one's id."""
    _drop(_key_of(dataset))


def digest(value: Any) -> str:
    """Journals hold these, so what it gives for a value must not change."""
    if isinstance(value, Mapping):
        parts = sorted(f"{key}:{digest(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        parts = [digest(item) for item in value]
    elif value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    elif hasattr(value, "detach"):
        return digest(value.detach().cpu().double().numpy())
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        return hashlib.sha256(value.tobytes()).hexdigest()[:16]
    else:
        return type(value).__name__
    return hashlib.sha256(",".join(parts).encode(errors="replace")).hexdigest()[:16]


def random_states() -> dict[str, Any]:
    """Of the global generators, as JSON values."""
    states = {"python": random.getstate(), "torch": sys.modules["torch"].get_rng_state().tolist()}
    if numpy := sys.modules.get("numpy"):
        kind, key, *rest = numpy.random.get_state()
        states["numpy"] = [kind, key.tolist(), *rest]
    return states


def set_random_states(packed: str) -> None:
    import numpy
    import torch

    states = json.loads(zlib.decompress(base64.b64decode(packed)))
    if python := states.get("python"):
        random.setstate((python[0], tuple(python[1]), python[2]))
    if "numpy" in states:
        numpy.random.set_state(tuple(states["numpy"]))
    if "torch" in states:
        torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, MethodType):
        return [holder.__self__]
    if isinstance(holder, FunctionType):
        named = (holder.__globals__.get(name) for name in holder.__code__.co_names)
        return [*named, *(cell.cell_contents for cell in holder.__closure__ or ())]
    if isinstance(holder, type | ModuleType):
        return []
    return list(getattr(holder, "__dict__", {}).values())


def own_state(holder: Any, with_numbers: bool = False, depth: int = 3) -> Iterator[str]:
    """Of the generators that it, or what it wraps, keeps. A counter may seed a generator too."""
    kind = f"{type(holder).__module__.partition('.')[0]}.{type(holder).__name__}"
    if isinstance(holder, random.Random):
        yield str(hash(holder.getstate()[1]))
    elif kind == "numpy.Generator":
        yield digest(holder.bit_generator.state)
    elif kind in ("numpy.RandomState", "torch.Generator"):
        yield digest(holder.get_state())
    elif with_numbers and kind in ("builtins.int", "builtins.float"):
        yield repr(holder)
    elif with_numbers and kind == "multiprocessing.Synchronized":
        yield repr(holder.value)
    elif depth:
        for value in _held_by(holder):
            yield from own_state(value, with_numbers, depth - 1)


def mark_of(dataset: Any) -> str:
    """A data set whose numbers have changed, such as its epoch, may give other samples."""
    numbers = (value for value in _held_by(dataset) if type(value) in (int, float))
    return digest([*numbers])


class _Collate:
    """Stands in for a loader's collator, and so goes wherever its fetches happen."""

    def __init__(self, collate: Callable[[Any], Any], path: str, dataset_mark: str) -> None:
        self.collate, self.path, self.dataset_mark = collate, path, dataset_mark
        self.batches = 0

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _hook_fetches()  # in a worker that was spawned


class _Fetch:
    """One batch, from before its samples are read until they have been collated."""

    def __init__(self, fetcher: Any, indices: Any, stand_in: _Collate) -> None:
        self._fetcher, self._stand_in = fetcher, stand_in
        self._indices = list(indices) if fetcher.auto_collation else [indices]
        self._is_as_at_first = mark_of(fetcher.dataset) == stand_in.dataset_mark
        self._random_before = random_states()
        self._dataset_before = [*own_state(fetcher.dataset)]
        self._numbers_before = [*own_state(fetcher.dataset, with_numbers=True)]
        self._collator_before = [*own_state(stand_in.collate, with_numbers=True)]
        self._found: dict[str, Any] = {}

    def collate(self, samples: Any) -> Any:
        with suppress(Exception):  # a sample may be anything
            self._fingerprint(samples if self._fetcher.auto_collation else [samples])
        return self._stand_in.collate(samples)

    def _fingerprint(self, samples: Any) -> None:
        dataset = self._fetcher.dataset
        if not self._is_as_at_first or [*own_state(dataset)] != self._dataset_before:
            return
        if not isinstance(samples, list) or len(samples) != len(self._indices):
            return
        now = random_states()
        drawn = {name: state for name, state in self._random_before.items() if now[name] != state}
        if drawn and self._stand_in.batches > 1:  # their states are large, so one batch must do
            return
        found = {
            "indices": [index.__index__() for index in self._indices[:_SAMPLES_OF_A_BATCH]],
            "digests": [digest([each]) for each in samples[:_SAMPLES_OF_A_BATCH]],
            "in_worker": sys.modules["torch"].utils.data.get_worker_info() is not None,
        }
        if drawn:
            found["random"] = base64.b64encode(zlib.compress(json.dumps(drawn).encode())).decode()
            # Read as a batch, a sample's draws may depend on how many others there are.
            found["batch"] = [index.__index__() for index in self._indices]
        if hasattr(dataset, "set_epoch"):
            found["epoch"] = getattr(dataset, "epoch", 0).__index__()
        self._found = found

    def report(self) -> None:
        has_own = self._dataset_before != [*own_state(self._fetcher.dataset)]
        has_own |= self._collator_before != [*own_state(self._stand_in.collate, with_numbers=True)]
        traits = [Trait.RANDOM_DATA] * (has_own or random_states() != self._random_before)
        numbers = [*own_state(self._fetcher.dataset, with_numbers=True)]
        traits += [Trait.COUNTING_DATA] * (numbers != self._numbers_before)
        line = json.dumps([traits + [Trait.OWN_GENERATOR] * has_own, self._found])
        descriptor = os.open(self._stand_in.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, line.encode() + b"\n")
        finally:
            os.close(descriptor)


def _fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    stand_in, watched = fetcher.collate_fn, None
    if isinstance(stand_in, _Collate):
        stand_in.batches += 1
        if stand_in.batches <= _FIRST_BATCHES or stand_in.batches.bit_count() == 1:
            with suppress(Exception):  # then the data counts as not seen
                watched = _Fetch(fetcher, indices, stand_in)
    if watched is None:
        return original(fetcher, indices)
    fetcher.collate_fn = watched.collate
    try:
        batch = original(fetcher, indices)
    finally:
        fetcher.collate_fn = stand_in
    with suppress(Exception):
        watched.report()
    return batch


@functools.cache
def _hook_fetches() -> None:
    import torch.utils.data  # noqa: F401 (a spawned worker has no import hook)

    apply(patches.FETCH, _fetch)


def is_stream(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset) or hasattr(dataset, "_ex_iterable")


def fetched_from(dataset: Any) -> tuple[list[str], list[dict[str, Any]]] | None:
    """The data's traits, and the fingerprints of some batches. None if no fetch was seen."""
    traits: set[str] = set()
    batches: list[dict[str, Any]] = []
    indices: set[int] = set()
    if (notes := _notes.get(_key_of(dataset))) is None:
        return None
    try:
        with open(notes.path, "rb") as file:
            lines = [json.loads(line) for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        log_swallowed()
        return None
    for found_traits, batch in lines:
        traits.update(found_traits)
        # A collator may change a sample in place, so only its first fetch counts.
        is_new = batch and indices.isdisjoint(batch["indices"]) and len(indices) < _MOST_SAMPLES
        if is_new and not ("random" in batch and batches):
            batches.append(batch)
            indices.update(batch["indices"])
    return sorted(traits), batches


def fingerprints_of(dataset: Any) -> dict[str, Any] | None:
    """For a checkpoint to carry. They hold only for a data set with the same `mark_of`."""
    found = fetched_from(dataset)
    return {"mark": _notes[_key_of(dataset)].first_mark, "batches": found[1]} if found else None


def collator_for_a_pass(loader: Any) -> Any:
    if is_stream(loader.dataset) or not (notes := _begin_pass(loader.dataset)):
        return loader.collate_fn
    _hook_fetches()
    return _Collate(loader.collate_fn, notes.path, notes.first_mark)
