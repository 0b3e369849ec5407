"""A loader's place in its pass over the data, and how another process gets to that place.

That process begins the pass from the same state, and winds on: past indices where it can, and by
fetching where the draws or a stream need it. The last batch then shows whether it has arrived.
"""

import collections
import ctypes
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from safelaunch.agent.data.samples import is_stream
from safelaunch.agent.state.summaries import Summariser
from safelaunch.protocol.debug import log_swallowed

_QUICK_BYTES = 2048
_BUDGET = 1024
_MOST_CHECKSUMS = 4096  # of batches that no step has taken yet

_summariser = Summariser(reads_devices=False)


def checksum_of(batch: Any) -> int:
    """It reads nothing that is on a device."""
    try:
        return _summariser.of(batch, _BUDGET)
    except Exception:  # a batch may be anything
        log_swallowed()
        return 0


def quick_checksum_of(batch: Any) -> int:
    """For every fetch: of the start of the first field."""
    fields = batch if type(batch) is dict else getattr(batch, "__dict__", {}).get("data")
    first: Any = next(iter(fields.values()), None) if type(fields) is dict else batch
    try:
        if type(first) is torch.Tensor and first.is_cpu and first.is_contiguous():
            start = ctypes.c_char * min(first.nbytes, _QUICK_BYTES)
            return zlib.crc32(start.from_address(first.data_ptr()))
    except RuntimeError:  # a sparse one
        log_swallowed()
    return checksum_of(first)


@dataclass
class Place:
    """Stored with these names."""

    fetched: int
    ahead: int  # of those, how many no step had taken yet
    workers: int
    batch_checksum: int | None
    source_checksum: int | None  # of its indices or samples, which no collator has drawn on


class Source:
    """Notes what a loader without workers makes its latest batch from."""

    def __init__(self, iterator: Any, is_of_a_stream: bool) -> None:
        self.latest: Any = None
        self.collates = True
        if is_of_a_stream:
            self._collate = iterator._dataset_fetcher.collate_fn
            iterator._dataset_fetcher.collate_fn = self._note_samples
        else:
            iterator._sampler_iter = self._noting(iterator._sampler_iter)

    def _noting(self, sampler: Iterator[Any]) -> Iterator[Any]:
        for self.latest in sampler:
            yield self.latest

    def _note_samples(self, samples: Any) -> Any:
        if not self.collates:
            return None
        self.latest = quick_checksum_of(samples[-1] if type(samples) is list else samples)
        return self._collate(samples)


class Pass:
    """Stands in for a loader's iterator. accelerate's loaders read `look_ahead` batches ahead."""

    def __init__(self, loader: Any, iterator: Iterator[Any], look_ahead: int) -> None:
        self.fetched = 0
        self.has_ended = False
        self.latest: collections.deque[Any] = collections.deque(maxlen=look_ahead)
        self.checksums: collections.deque[int] = collections.deque(maxlen=_MOST_CHECKSUMS)
        self._iterator, self._workers = iterator, loader.num_workers
        self._to_hand_over: list[Any] = []
        self._checksum: int | None = None
        self._source = None if self._workers else Source(iterator, is_stream(loader.dataset))

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        try:
            batch = self._to_hand_over.pop(0) if self._to_hand_over else next(self._iterator)
        except StopIteration:
            self.has_ended = True
            raise
        self.fetched += 1
        self.latest.append(batch)
        self.checksums.append(quick_checksum_of(batch))
        if not self.latest:  # by the time of a save, its step may have changed it
            self._checksum = checksum_of(batch)
        return batch

    def ahead(self) -> list[Any]:
        """The last ones before the end may be too few for all ranks, and wait for their turn."""
        count = len(self.latest)
        if self.has_ended and count:
            count = self.fetched % (self.latest.maxlen or 1)
        return list(self.latest)[len(self.latest) - count :]

    def place(self) -> Place:
        source = checksum_of(self._source.latest) if self._source and self.fetched else None
        batch = checksum_of(self.latest[-1]) if self.latest else self._checksum
        return Place(self.fetched, len(self.ahead()), self._workers, batch, source)

    def fetch_up_to(self, place: Place, on_fetch: Callable[[], None]) -> None:
        while self.fetched < place.fetched and not self.has_ended:
            if self._source:
                self._source.collates = self.fetched >= place.fetched - max(1, place.ahead)
            next(self, None)
            on_fetch()
        if self._source:
            self._source.collates = True
        self.checksums.clear()

    def is_at(self, place: Place) -> bool:
        here = self.place()
        has_source = here.source_checksum is not None and place.source_checksum is not None
        name = "source_checksum" if has_source else "batch_checksum"
        return here.fetched == place.fetched and getattr(here, name) == getattr(place, name)

    def hand_over_again(self, batches: list[Any]) -> None:
        self._to_hand_over = batches
        self.fetched -= len(batches)
        self.latest.clear()


class _Skipping:
    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(iter(self._sampler), self._count, None)


def start_after(loader: Any, start: Callable[[], Any], count: int) -> Any:
    """Workers are given their first indices as they start, so the sampler itself must skip."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    vars(loader)[name] = _Skipping(sampler, count) if count else sampler
    try:
        iterator = start()
    finally:
        vars(loader)[name] = sampler
    iterator._index_sampler = sampler  # persistent workers use it for the next pass
    return iterator


def wind_on(
    loader: Any,
    start: Callable[[], Any],
    place: Place,
    *,
    look_ahead: int,
    by_fetching: bool,
    on_fetch: Callable[[], None],
) -> Pass:
    """`start` makes the loader's own iterator."""
    skipped = 0
    if not (by_fetching or is_stream(loader.dataset)):
        skipped = max(0, place.fetched - max(1, place.ahead))
        skipped -= skipped % max(1, loader.num_workers)  # so each batch goes to the same worker
    found = Pass(loader, start_after(loader, start, skipped), look_ahead)
    found.fetched = skipped
    found.fetch_up_to(place, on_fetch)
    return found
