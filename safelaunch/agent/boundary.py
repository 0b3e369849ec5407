"""What a rank does between two steps: give memory back if asked, and look for the agreed stop."""

import gc
import sys
from contextlib import suppress

from safelaunch.agent import heap
from safelaunch.agent.hooks import stepping_aside
from safelaunch.agent.link import link
from safelaunch.protocol import Proceed
from safelaunch.protocol.process import Uses
from safelaunch.protocol.rescue import MayStop

_reliefs_done = 0


def _report_allocator_slack() -> None:
    if (slack_bytes := heap.slack_bytes()) is not None:
        link.tell(Uses({"allocator_slack_bytes": slack_bytes}))


def _give_memory_back() -> None:
    gc.collect()
    if empty_pinned_cache := getattr(sys.modules["torch"]._C, "_host_emptyCache", None):
        empty_pinned_cache()
    heap.trim()


def pass_boundary() -> bool:
    """Whether all ranks stop here. Every rank must call this at the same places."""
    global _reliefs_done
    board, slot = link.board, link.slot
    if board is None or slot is None:
        return False
    is_asked = board.reliefs != _reliefs_done
    if is_asked or slot.boundaries.bit_count() == 1:  # ever more rarely: it walks the heap
        _reliefs_done = board.reliefs
        with stepping_aside("trimming the allocator"):
            _report_allocator_slack()
            if is_asked:
                _give_memory_back()
    return board.pass_boundary(slot)


def offer_to_stop(step: int) -> None:
    """If the supervisor takes the offer, this process is killed before the answer comes."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    link.ask(MayStop(step), Proceed)
