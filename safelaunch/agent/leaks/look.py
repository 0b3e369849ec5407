"""One look at this process, and what has grown since the two before it."""

import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from safelaunch.agent import heap
from safelaunch.agent.leaks import sizes, sweep
from safelaunch.agent.leaks.bounds import Bounds
from safelaunch.agent.leaks.tally import Node, Tally, stack_roots
from safelaunch.agent.state import slots
from safelaunch.protocol.debug import log
from safelaunch.protocol.leaks import LOOKS_COMPARED, Grown, Holder
from safelaunch.protocol.step_state import SharedStepState

_TALLY_CPU_S = 1
_TALLY_BYTES = 64 << 20
_SWEEP_CPU_S = 3
_MOST_HOLDERS = 4  # by each measure
# A value is passed over for its parts if those with this share each have nearly all between them.
_PART_SHARE = 0.4
_NEARLY_ALL = 0.85


@dataclass
class _Look:
    number: int
    step: int
    own_bytes: int
    copied_bytes: int  # less a constant
    malloc: heap.Usage | None
    amounts_by_path: dict[int, tuple[float, float]]


@dataclass
class _Earlier:
    looks: list[_Look] = field(default_factory=list)
    sweeps: list[tuple[_Look, sweep.Swept]] = field(default_factory=list)
    can_sweep: bool = True

    def add(self, look: _Look, oldest_number: int) -> None:
        def is_comparable(other: _Look) -> bool:
            return other.number >= oldest_number and other.step < look.step

        self.looks = [*filter(is_comparable, self.looks), look][-LOOKS_COMPARED:]
        self.sweeps = [each for each in self.sweeps if is_comparable(each[0])]

    def sweep_if_needed(self, bounds: Bounds) -> None:
        if self.can_sweep and len(self.sweeps) < 2:
            shares_pages = bool(sys.modules["multiprocessing"].active_children())
            swept = sweep.sweep(bounds, shares_pages)
            self.sweeps += [(self.looks[-1], swept)] if swept else []
            self.can_sweep = swept is not None


@functools.cache
def _earlier_in(pid: int) -> _Earlier:
    """A fork inherits its parent's."""
    return _Earlier()


def _counters(name: str) -> dict[str, int]:
    """In bytes."""
    with open(f"/proc/self/{name}", encoding="ascii", errors="replace") as file:
        rows = [line.split() for line in file if line.endswith(" kB\n")]
    return {row[0].rstrip(":"): int(row[1]) << 10 for row in rows}


def _own_and_copied_bytes(is_worker: bool) -> tuple[int, int]:
    """A page that is copied stays in the resident size, and adds to the private one."""
    status = _counters("status")
    own_bytes = status["RssAnon"] + status.get("VmSwap", 0)
    if not is_worker:  # the other figure takes a walk through the page tables
        return own_bytes, 0
    rollup = _counters("smaps_rollup")
    return own_bytes, rollup["Private_Dirty"] - rollup["Anonymous"] - status["RssShmem"]


def _steady_rate(looks: Sequence[_Look], amounts: Sequence[float]) -> float:
    if any(after <= before for before, after in pairwise(amounts)):
        return 0.0
    return (amounts[-1] - amounts[0]) / (looks[-1].step - looks[0].step)


def _deepest(node: Node, amount: Callable[[Node], float]) -> Iterator[Node]:
    whole = amount(node)
    parts = [each for each in node.children if each.name and amount(each) >= whole * _PART_SHARE]
    if sum(map(amount, parts)) < whole * _NEARLY_ALL:
        yield node
    else:
        for each in parts:
            yield from _deepest(each, amount)


def _largest(roots: Sequence[Node], amount: Callable[[Node], float]) -> list[Node]:
    found = [each for root in roots if amount(root) > 0 for each in _deepest(root, amount)]
    return sorted(found, key=amount, reverse=True)[:_MOST_HOLDERS]


def _holder(node: Node, bytes_per_step: float = 0, unsized_per_step: float = 0) -> dict[str, Any]:
    name, has_graphs = slots.shown(list(node.name)), node.graph_nodes > 0
    is_unread = has_graphs and (node.has_long_graph or not sizes.SHOWS_SAVED_TENSORS)
    rates = bytes_per_step, unsized_per_step
    return vars(Holder(name, node.file, node.contents, *rates, has_graphs, is_unread))


def _growing_holders(tally: Tally, looks: Sequence[_Look]) -> list[dict[str, Any]]:
    def rate(node: Node, index: int) -> float:
        amounts = [each.amounts_by_path.get(node.path or 0) for each in looks]
        known = [each[index] for each in amounts if each]
        return _steady_rate(looks, known) if len(known) == len(looks) else 0.0

    def in_bytes(node: Node) -> float:
        return rate(node, 0)

    def in_unsized(node: Node) -> float:
        """A graph that is too long to count is taken to have grown: `total += loss` makes one."""
        return rate(node, 1) or node.has_long_graph * node.graph_nodes / max(1, looks[-1].step)

    roots = [root for group in tally.groups for root in group]
    nodes = dict.fromkeys([*_largest(roots, in_bytes), *_largest(roots, in_unsized)])
    return [_holder(each, in_bytes(each), in_unsized(each)) for each in nodes]


def _compare(earlier: _Earlier, tally: Tally, is_worker: bool) -> Grown:
    looks, found = earlier.looks, dict[str, Any]()
    if mallocs := [each.malloc for each in looks if each.malloc]:
        found["malloc_used_bytes_per_step"] = _steady_rate(looks, [x.used_bytes for x in mallocs])
        found["malloc_free_bytes_per_step"] = _steady_rate(looks, [x.free_bytes for x in mallocs])
    if is_worker and (largest := _largest(tally.groups[0], lambda node: node.object_bytes)):
        found["most_objects_in"] = _holder(largest[0])
    if len(earlier.sweeps) > 1:
        (then, before), (now, after) = earlier.sweeps
        amounts = before.size_bytes, after.size_bytes
        found["python_bytes_per_step"] = _steady_rate((then, now), amounts)
        gains = {kind: count - before.unsized.get(kind, 0) for kind, count in after.unsized.items()}
        if gains and gains[kind := max(gains, key=gains.__getitem__)] > 1:
            found["unsized_type"] = kind
    return Grown(
        pid=os.getpid(),
        look=looks[-1].number,
        own_bytes_per_step=_steady_rate(looks, [each.own_bytes for each in looks]),
        copied_bytes_per_step=_steady_rate(looks, [each.copied_bytes for each in looks]),
        holders=_growing_holders(tally, looks),
        **found,
    )


def _take(state: SharedStepState, step: int, workers_fetcher: Any) -> Grown | None:
    earlier = _earlier_in(os.getpid())
    is_worker, number, most_bytes = workers_fetcher is not None, state.looks, state.look_bytes

    def must_yield() -> bool:
        return bool(state.target)

    roots = [[("", " :dataset", workers_fetcher.dataset)]] if is_worker else []
    bounds = Bounds(_TALLY_CPU_S, min(most_bytes, _TALLY_BYTES), must_yield)
    # A fork may have inherited one of autograd's locks from a thread that it lacks.
    tally = Tally(roots + stack_roots(), bounds, with_graphs=not is_worker)
    own_bytes, copied_bytes = _own_and_copied_bytes(is_worker)
    look = _Look(number, step, own_bytes, copied_bytes, heap.usage(), tally.amounts_by_path())
    earlier.add(look, state.oldest_look)
    if state.wants_sweep and not is_worker:
        earlier.sweep_if_needed(Bounds(_SWEEP_CPU_S, most_bytes, must_yield))
    return (
        _compare(earlier, tally, is_worker) if len(earlier.looks) > 1 and not must_yield() else None
    )


def take(state: SharedStepState, step: int, workers_fetcher: Any) -> Grown | None:
    """None from the first look, and from one that gives way to a rescue."""
    if state.target:
        return None
    began_s, was_collecting = time.thread_time(), gc.isenabled()
    gc.disable()  # our own objects must not set off a collection, and so the script's finalizers
    try:
        with torch._C.DisableTorchFunction():
            grown = _take(state, step, workers_fetcher)
    finally:
        if was_collecting:
            gc.enable()
    log(f"a look at what grows took {time.thread_time() - began_s:.3f} s of CPU: {grown}")
    return grown
