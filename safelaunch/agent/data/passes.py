"""A hand-written loop's passes over its loaders: how each began, and how to get to its place again.

The script keeps torch's own iterators. Each carries a note of what its order was drawn from.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from safelaunch.agent.data import samples
from safelaunch.agent.data.position import Source, checksum_of, quick_checksum_of, start_after
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.link import link
from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.kinds import Kind, is_a, kind_of
from safelaunch.agent.state.process import global_generators
from safelaunch.protocol.training import Trait

_NOTE = "_safelaunch_pass"
_MOST_OBJECTS = 64  # that a loader's state is looked for in
_SEQUENCES = (list, numpy.ndarray, torch.Tensor)

State = dict[tuple[str, ...], Any]  # by the attributes that lead there from the loader
_live: "weakref.WeakSet[Any]" = weakref.WeakSet()
_skipping: "weakref.WeakKeyDictionary[Any, tuple[Any, int]]" = weakref.WeakKeyDictionary()
_is_winding = False


def _places_in(loader: Any) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """The path, holder and value of what may decide a pass: its order, and its workers' draws."""
    yield from (((name,), None, each) for name, each in global_generators().items())
    dataset = loader.dataset
    waiting: list[tuple[tuple[str, ...], Any]] = [((), loader)]
    seen = {id(loader)}
    for path, holder in waiting:
        has_order = path[:1] != ("dataset",) or samples.is_stream(dataset)
        for name, value in slots.attributes_of(holder).items():
            kind = type(value)
            is_number = kind in (int, float) and holder is not loader
            if is_number or is_a(value, kinds.GENERATORS) or (has_order and kind in _SEQUENCES):
                yield (*path, name), holder, value
            elif kind_of(kind) is Kind.OBJECT and len(seen) < _MOST_OBJECTS:
                is_code = is_a(value, (type, torch.nn.Module, *kinds.CALLABLES))
                if not is_code and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(((*path, name), value))


def _state_of(loader: Any) -> State:
    found: State = {}
    for path, _, value in _places_in(loader):
        if is_a(value, kinds.GENERATORS):
            found[path] = contents.generator_state(value)
        elif type(value) is not list or not value or type(value[0]) in kinds.PLAIN:
            found[path] = _copy(value)
    return found


def _copy(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value.detach().clone()
    return value.copy() if type(value) in _SEQUENCES else value


def _set_state(loader: Any, state: State) -> None:
    for path, holder, value in list(_places_in(loader)):
        if path in state and is_a(value, kinds.GENERATORS):
            contents.set_generator_state(value, state[path])
        elif path in state:
            slots.set_slot(holder, f".{path[-1]}", _copy(state[path]), {})


def _shape_of(loader: Any) -> dict[str, int | None]:
    sampler = loader.batch_sampler
    length = None if samples.is_stream(loader.dataset) else len(loader.dataset)
    size = getattr(sampler, "batch_size", None)
    return {"the data's length": length, "the batch size": size if type(size) is int else None}


class _Note:
    def __init__(self, loader: Any, beginning: State, skipped: int = 0) -> None:
        # A loader keeps its persistent iterator, and a cycle would keep the workers alive.
        self.loader = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        self.beginning, self.skipped = beginning, skipped
        self.first_draw: State | None = None  # without workers, the order is drawn only then
        self.source: Source | None = None
        self.batch_checksum: int | None = None
        self.thread = threading.get_ident()  # that fetches
        epoch = (
            getattr(loader.dataset, "epoch", 0) if hasattr(loader.dataset, "set_epoch") else None
        )
        self.epoch = epoch if type(epoch) is int and samples.is_stream(loader.dataset) else None

    def attach(self, iterator: Any) -> None:
        if not iterator._num_workers:
            self.source = Source(iterator, samples.is_stream(iterator._dataset))
            iterator._sampler_iter = self._noting_first_draw(iterator._sampler_iter)
        vars(iterator)[_NOTE] = self
        _live.add(iterator)

    def _noting_first_draw(self, sampler: Iterator[Any]) -> Iterator[Any]:
        self.thread = threading.get_ident()
        with best_effort(Feature.LOOP_CHECKPOINTS):
            self.first_draw = self.first_draw or _state_of(self.loader())
        yield from sampler

    def checksum(self) -> int | None:
        return checksum_of(self.source.latest) if self.source else self.batch_checksum


def begin(original: Callable[[Any], Any], loader: Any) -> Any:
    note = None
    if not _is_winding:
        with best_effort(Feature.LOOP_CHECKPOINTS):
            whole, skipped = _skipping.get(loader, (loader, 0))
            note = _Note(whole, _state_of(whole), skipped)
    iterator = original(loader)
    if note and is_a(iterator, _BaseDataLoaderIter):
        with best_effort(Feature.LOOP_CHECKPOINTS):
            note.attach(iterator)
    return iterator


def note_batch(iterator: Any, batch: Any) -> None:
    if note := vars(iterator).get(_NOTE):
        note.batch_checksum, note.thread = quick_checksum_of(batch), threading.get_ident()


def _base_of(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)


def note_skipping(loader: Any, whole: Any, count: int) -> None:
    """accelerate's `skip_first_batches` has made `loader`. Its pass counts as one of `whole`."""
    _skipping[loader] = whole, count
    _skipping[_base_of(loader)] = _base_of(whole), 0 if samples.is_stream(whole.dataset) else count


def without_skipping(value: Any) -> Any:
    is_a_loader = _skipping and type(value).__module__.startswith(("accelerate.", "torch.utils."))
    return next((y[0] for x, y in _skipping.items() if x is value), value) if is_a_loader else value


def loader_of(value: Any) -> Any:
    """None unless this is an iterator whose beginning we saw."""
    note = vars(value).get(_NOTE) if is_a(value, _BaseDataLoaderIter) else None
    return note.loader() if note else None


def in_other_threads() -> list[Any]:
    """The iterators that a thread of the script's reads ahead from."""
    return [each for each in _live if vars(each)[_NOTE].thread != threading.get_ident()]


@dataclass
class Place:
    """Stored with these names."""

    fetched: int
    checksum: int | None
    shape: dict[str, int | None]
    traits: list[str]
    fingerprints: dict[str, Any] | None
    epoch: int | None
    beginning: State
    first_draw: State | None


def place_of(iterator: Any) -> Place:
    note = vars(iterator)[_NOTE]
    loader = note.loader()
    fetched = samples.fetched_from(loader.dataset)
    return Place(
        fetched=note.skipped + iterator._num_yielded,
        checksum=note.checksum() if iterator._num_yielded else None,
        shape=_shape_of(loader),
        traits=fetched[0] if fetched else [Trait.UNPROBED_DATA],
        fingerprints=samples.fingerprints_of(loader.dataset),
        epoch=note.epoch,
        beginning=note.beginning,
        first_draw=note.first_draw,
    )


def differences(loader: Any, place: Place) -> list[str]:
    now = _shape_of(loader)
    return [f"{x} was {y} and is now {now[x]}" for x, y in place.shape.items() if now[x] != y]


def end(iterator: Any) -> None:
    """Its workers would take memory beside those of the pass that replaces it."""
    if hasattr(type(iterator), "_shutdown_workers"):
        iterator._shutdown_workers()


@contextmanager
def _winding() -> Iterator[None]:
    global _is_winding
    _is_winding = True
    try:
        yield
    finally:
        _is_winding = False


def _wind_on(loader: Any, place: Place, skipped: int) -> Any:
    loader._iterator = None  # persistent workers
    if place.epoch is not None:
        loader.dataset.set_epoch(place.epoch)
    _set_state(loader, place.beginning)
    note = _Note(loader, place.beginning)
    with _winding():
        iterator = start_after(loader, functools.partial(DataLoader.__iter__, loader), skipped)
    note.first_draw, iterator._num_yielded = place.first_draw, skipped
    note.attach(iterator)
    _set_state(loader, place.first_draw or {})
    for left in range(place.fetched - skipped, 0, -1):
        if note.source:
            note.source.collates = left == 1
        next(iterator, None)
        link.beat()
    return iterator


def wind_on(loader: Any, place: Place) -> tuple[Any, bool]:
    """A new pass at that place, and whether its last batch shows that it has arrived."""
    workers = loader.num_workers
    skipped = max(0, place.fetched - 1)
    skipped -= skipped % max(1, workers)  # so each batch goes to the same worker
    # A worker's draws and counters depend on all that it has fetched in this pass.
    if samples.is_stream(loader.dataset) or (workers and place.traits):
        skipped = 0
    iterator = _wind_on(loader, place, skipped)
    has_arrived = place.checksum in (None, vars(iterator)[_NOTE].checksum())
    if has_arrived or not (workers and skipped):
        return iterator, has_arrived
    end(iterator)
    iterator = _wind_on(loader, place, 0)
    return iterator, place.checksum == vars(iterator)[_NOTE].checksum()
