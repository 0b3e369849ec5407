"""Follows the Trainer's passes over its data, and takes the place of its skipping on a resume."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.data import samples
from safelaunch.agent.data.position import Pass, Place, wind_on
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.frameworks.trainer.describe import is_mid_epoch
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.training import Trait

_SIGN_OF_LIFE_S = 10  # to the ranks that wait in a collective while the first one winds on


@dataclass
class Target:
    """Where a resume must get to in its first pass."""

    place: Place
    is_comparable: bool  # the batches are as large as they were, and for as many ranks
    is_random: bool
    restore_beginning: Callable[[], None]
    arrive: Callable[[Pass, Place, bool], None]


def _has_length(loader: Any) -> bool:
    try:
        len(loader)
    except TypeError:
        log_swallowed()
        return False
    return True


class Passes:
    def __init__(self, trainer: Any, stack: ExitStack, on_beginning: Callable[[], None]) -> None:
        self.current: Pass | None = None
        self.number = 0  # of the current pass, or between two of the next
        self.target: Target | None = None
        self._trainer, self._stack, self._on_beginning = trainer, stack, on_beginning
        self._loader = loader = trainer.callback_handler.train_dataloader
        self._base = vars(loader).get("base_dataloader", loader)
        self._is_awaited = self._replaces_skipping = False
        self._is_followed = False  # not a loader that goes through its data in its own way
        self._trainers_count = 0
        self._is_shared = type(loader).__name__ == "DataLoaderDispatcher"  # rank 0 reads for all
        reads_for_each = self._is_shared and not loader.split_batches
        self._stride = trainer.args.world_size if reads_for_each else 1
        self._look_ahead = self._stride * hasattr(loader, "end_of_dataloader")
        stack.enter_context(patched(patches.LOADER_PASS, self._iterate))
        stack.enter_context(patched(patches.TRAINER_SKIP, self._skip))
        stack.callback(self.epoch_ends)

    @functools.cached_property
    def has_length(self) -> bool:
        return _has_length(self._loader)

    def is_inside(self) -> bool:
        """Whether the next step takes its data from the pass that is under way."""
        if self.has_length or not self._is_followed:
            return is_mid_epoch(self._trainer.state)
        return self.current is not None and not getattr(self._loader, "end_of_dataloader", False)

    def is_random(self) -> bool:
        found = samples.fetched_from(self._base.dataset)
        return found is None or not {Trait.RANDOM_DATA, Trait.COUNTING_DATA}.isdisjoint(found[0])

    def next_number(self) -> int:
        return self.number + (self.current is not None and not self.is_inside())

    def take_checksum(self) -> int | None:
        """Of the batch that a step is given."""
        if not (self.current and (checksums := self.current.checksums)):
            return None
        found = checksums.popleft()
        if self._stride > 1:
            for _ in range(min(self._stride - 1, len(checksums))):
                found ^= checksums.popleft()
        return found

    def resume(self, number: int, target: Target | None) -> None:
        """Without a length, the Trainer takes all earlier steps for one pass, and numbers it 0."""
        self.number, self.target, self._is_followed = number, target, True
        self._replaces_skipping = target is not None or not self.has_length
        if not self.has_length and hasattr(self._loader, "set_epoch"):
            self._stack.enter_context(patched(patches.LOADER_EPOCH, self._set_epoch, self._loader))

    def _set_epoch(self, original: Callable[[int], None], _: int) -> None:
        original(self.number)

    def _skip(self, original: Callable[..., Any], loader: Any, num_batches: int = 0) -> Any:
        if not (self._replaces_skipping and loader is self._loader and self._is_awaited):
            return original(loader, num_batches)
        self._replaces_skipping, self._trainers_count = False, num_batches
        return loader

    def epoch_begins(self) -> None:
        """After the callbacks, which may go through the data themselves."""
        self._is_awaited = True

    def step_begins(self) -> None:
        self._is_awaited = self._replaces_skipping = False
        self.target = None

    def epoch_ends(self) -> None:
        self.number += self.current is not None
        self.current = None

    def _iterate(self, original: Callable[[Any], Any], loader: Any) -> Any:
        if not (self._is_awaited and loader is self._base):
            return original(loader)
        self._is_awaited, self._is_followed = False, True
        if target := self.target:
            self.target = None
            self.current = self._wind_on(functools.partial(original, loader), target)
            return self.current
        self._on_beginning()
        iterator = original(loader)
        with best_effort(Feature.CENSUS):
            self.current = Pass(loader, iterator, self._look_ahead)
        return self.current or iterator

    def _wind_on(self, start: Callable[[], Any], target: Target) -> Pass:
        place, loader = target.place, self._base
        count = self._trainers_count * self._stride
        reads = not (self._is_shared and self._trainer.args.process_index)
        is_counted_alike = count == place.fetched - place.ahead or not (self.has_length and reads)
        is_known = target.is_comparable and is_counted_alike and count > 0
        if not is_known:
            place = replace(place, fetched=count * reads, ahead=0)
        # A worker's draws and counters depend on all that it has fetched in this pass.
        has_same_workers = is_known and 0 < place.workers == loader.num_workers
        has_draws = has_same_workers and target.is_random
        may_skip = not (has_draws or samples.is_stream(loader.dataset))
        on_fetch = self._keep_others_waiting()
        for by_fetching in [False] * may_skip + [True] * (has_same_workers or not may_skip):
            loader._iterator = None  # persistent workers
            target.restore_beginning()
            self._on_beginning()
            found = wind_on(
                loader,
                start,
                place,
                look_ahead=self._look_ahead,
                by_fetching=by_fetching,
                on_fetch=on_fetch,
            )
            if has_arrived := is_known and found.is_at(place):
                break
        while self._is_shared and not self._tell_others(has_finished=True):
            link.beat()
        target.arrive(found, place, has_arrived)
        return found

    def _keep_others_waiting(self) -> Callable[[], None]:
        due_s = time.monotonic() + _SIGN_OF_LIFE_S

        def on_fetch() -> None:
            nonlocal due_s
            link.beat()
            if self._is_shared and time.monotonic() > due_s:
                self._tell_others(has_finished=False)
                due_s = time.monotonic() + _SIGN_OF_LIFE_S

        return on_fetch

    def _tell_others(self, has_finished: bool) -> bool:
        """Returns the first rank's word."""
        from accelerate.utils import broadcast_object_list

        return bool(broadcast_object_list([has_finished])[0])
