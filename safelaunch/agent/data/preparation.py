"""`datasets.map` in less RAM: the same shards, fewer at a time, and the ranks in turn."""

import fcntl
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from safelaunch.agent import patches
from safelaunch.agent.features import Feature, best_effort, is_off
from safelaunch.agent.hooks import patched
from safelaunch.agent.link import link
from safelaunch.agent.loading.turns import before_any_wait
from safelaunch.protocol import RUNTIME_DIR_VARIABLE
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.locks import StillHeldError, lock_after_writer
from safelaunch.protocol.memory import MayHelp
from safelaunch.protocol.process import Prepares

_TURN_FILE_NAME = "data-turn"
_LONGEST_SILENCE_S = 600  # of the rank whose turn it is
# Once each process has got this many through, a batch is not what fills the RAM by its size alone.
_BATCHES_THAT_FITTED = 2

_is_mapping = False


@dataclass(frozen=True)
class MapCall:
    place: str
    processes: int  # its `num_proc`, and so its shards
    shards_at_once: int
    batch_setting: str  # the one that says how many rows a process holds
    batch_rows: int
    is_result_in_ram: bool

    def have_batches_fitted(self, rows_done: int) -> bool:
        return rows_done >= _BATCHES_THAT_FITTED * self.batch_rows * self.shards_at_once

    def advice(self, rows_done: int) -> list[str]:
        """The likeliest first, if RAM runs out after so many rows."""
        call = f"the map at {self.place}"
        batch = [f"give {call} a {self.batch_setting} below {self.batch_rows}"]
        batch *= self.batch_rows > 1
        to_disk = [f"give {call} a cache_file_name and no keep_in_memory: its result stays in RAM"]
        to_disk *= self.is_result_in_ram
        if not self.have_batches_fitted(rows_done):
            return batch + to_disk
        return (to_disk or [f"look for what the function of {call} keeps from row to row"]) + batch


def _place_in_the_script() -> str:
    """The innermost line of the user's, or else of the library that prepares data for them."""
    passed_over = {"datasets", "safelaunch", *sys.stdlib_module_names}
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in passed_over
    ]
    place = min(places, key=lambda each: "-packages/" in each)
    return place.removeprefix(os.getcwd() + os.sep)


def _describe(arguments: Mapping[str, Any]) -> MapCall:
    dataset = arguments["self"]
    processes = max(1, min(arguments["num_proc"] or 1, len(dataset)))
    shard_rows = -(-len(dataset) // processes)
    # A batch is written as it is. Single rows wait in the writer, as Python objects.
    setting = "batch_size" if arguments["batched"] else "writer_batch_size"
    has_file = dataset.cache_files or arguments["cache_file_name"]
    return MapCall(
        place=_place_in_the_script(),
        processes=processes,
        shards_at_once=min(processes, link.adjustments.get("data_shards", processes)),
        batch_setting=setting,
        batch_rows=min(max(0, arguments[setting] or 0) or shard_rows, shard_rows),
        is_result_in_ram=bool(arguments["keep_in_memory"] or not has_file),
    )


@contextmanager
def _turn() -> Iterator[Callable[[], None]]:
    """Gives a function by which to show the waiting ranks that the work goes on."""
    with open(os.path.join(os.environ[RUNTIME_DIR_VARIABLE], _TURN_FILE_NAME), "ab") as file:
        try:
            lock_after_writer(file.fileno(), _LONGEST_SILENCE_S)
        except StillHeldError:
            log_swallowed()
            link.notice(
                "preparing data out of turn: the rank whose turn it is has made no progress "
                f"for {_LONGEST_SILENCE_S:g} s"
            )
        give_up = partial(fcntl.flock, file, fcntl.LOCK_UN)  # for the processes forked since, too
        try:
            with before_any_wait(give_up):
                yield partial(os.utime, file.fileno())
        finally:
            give_up()


def _in_waves(
    at_once: int, original: Callable[..., Any], pool: Any, function: Any, *, kwargs_iterable: Any
) -> Iterator[Any]:
    """Each shard still gets a new process, with the parent's random state and none of its heap."""
    shards = list(kwargs_iterable)
    pool.terminate()
    for first in range(0, len(shards), at_once):
        wave = shards[first : first + at_once]
        with pool._ctx.Pool(len(wave)) as workers:
            yield from original(workers, function, kwargs_iterable=wave)
            workers.close()
            workers.join()


def _following_progress(call: MapCall, show_work: Callable[[], None] | None) -> Callable[..., Any]:
    rows_done = 0

    def update(original: Callable[..., Any], bar: Any, n: int = 1) -> Any:
        nonlocal rows_done
        had_fitted, rows_done = call.have_batches_fitted(rows_done), rows_done + (n or 0)
        if call.have_batches_fitted(rows_done) != had_fitted:
            link.tell(MayHelp(call.advice(rows_done)))
        with suppress(OSError):
            if show_work:
                show_work()
        return original(bar, n)

    return update


def _begin(call: MapCall, stack: ExitStack) -> None:
    takes_turns = "data_turns" in link.adjustments and not is_off(Feature.TURNS)
    show_work = stack.enter_context(_turn()) if takes_turns else None
    if call.shards_at_once < call.processes:
        stack.enter_context(patched(patches.MAP_SHARDS, partial(_in_waves, call.shards_at_once)))
    stack.enter_context(patched(patches.MAP_PROGRESS, _following_progress(call, show_work)))
    link.tell(Prepares(call.place, call.processes, call.shards_at_once))
    link.tell(MayHelp(call.advice(0)))


def map_rows(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _is_mapping
    if _is_mapping:  # inside another's function, or beside it on a thread
        return original(*args, **kwargs)
    fewer = link.adjustments.get("data_processes")
    if fewer and isinstance(kwargs.get("num_proc"), int):
        kwargs["num_proc"] = min(kwargs["num_proc"], fewer)
    _is_mapping = True
    try:
        with ExitStack() as stack:
            with best_effort(Feature.DATA_PROCESSES), suppress(TypeError):  # datasets reports it
                bound = inspect.signature(original).bind(*args, **kwargs)
                bound.apply_defaults()
                _begin(_describe(bound.arguments), stack)
            result = original(*args, **kwargs)
            # Not after an exception: this is then where the rank failed.
            link.tell(Prepares("", 0, 0))
            link.tell(MayHelp([]))
            return result
    finally:
        _is_mapping = False
