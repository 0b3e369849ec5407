"""Saves across nodes, and after a failure the newest checkpoint that is good on every node.

Node 0 opens it, and leaves a marker by which the others see whether they share its disk. When all
have written, each verifies and protects it. Only when all have done so is an older one released.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.saves import SaveHandler
from safelaunch.checkpoints.handlers.transaction import Save
from safelaunch.checkpoints.manager import CheckpointManager, flaw, shown_save
from safelaunch.checkpoints.policy.saves import why_misnamed
from safelaunch.checkpoints.read_back import ReadBack
from safelaunch.host.files import look_afresh_above
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import CallEnded, DiskProbed, PassedOver, Saved
from safelaunch.multinode.coordinator import Coordinator
from safelaunch.multinode.policy.agreement import (
    Doubted,
    Flag,
    Mark,
    Newest,
    OfferT,
    Ready,
    SaveOpened,
    Verified,
    Written,
    as_text,
)
from safelaunch.protocol import Message
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.training import SaveBegins, SaveSealed
from safelaunch.ranks.server import Rank

MARKER_PREFIX = ".marker-"
_NOT_ALL_RANKS = "on several nodes, every rank must call save_state"
_LOCAL_DISK_HINT = (
    "; on node-local disks each node must save its own copy, as with save_on_each_node"
)

_SAVED_WITHOUT_THE_OTHERS = (1 << 62,)  # above every real mark, so that it is passed over


class Waits:
    def __init__(self, best_effort: Callable[[], AbstractContextManager[None]]) -> None:
        self._failing_alone = best_effort
        self._waiting: list[tuple[Callable[[], object], Callable[[], None], float]] = []

    def add(
        self,
        is_ready: Callable[[], object],
        action: Callable[[], None],
        patience_s: float = math.inf,
    ) -> None:
        """The action also runs once the patience is used up."""
        self._waiting.append((is_ready, action, time.monotonic() + patience_s))

    def run_due(self) -> None:
        """In the order in which they came. One action may make another due."""
        while due := next((x for x in self._waiting if self._is_due(x[0], x[2])), None):
            self._waiting.remove(due)
            with self._failing_alone():
                due[1]()

    def _is_due(self, is_ready: Callable[[], object], deadline_s: float) -> bool:
        with self._failing_alone():
            return bool(is_ready()) or time.monotonic() > deadline_s
        return True  # a condition that fails might never come true

    def clear(self) -> None:
        self._waiting.clear()


def marker_folder(manager: CheckpointManager, path: Path, is_private: bool) -> Path:
    """On the save's disk, but not among the script's checkpoints, which its rotation counts."""
    return path.parent if is_private else manager.mover.private_folder(path.parent)


def _marker_name(mark: Mark) -> str:
    return MARKER_PREFIX + "_".join(map(str, mark))


class SharedSaveHandler(SaveHandler):
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        calls: CallHandler,
        say: Callable[[str], None],
        coordinator: Coordinator,
        waits: Waits,
    ) -> None:
        super().__init__(journal, manager, calls, say)
        self._history = journal.history
        self._coordinator = coordinator
        self._waits = waits
        self._marks: dict[tuple[int, str], Mark] = {}
        self._saves_at_step: Counter[tuple[int, int]] = Counter()
        self._markers: dict[Mark, Path] = {}
        self._shares_disk: dict[Mark, bool] = {}
        self._unfinished: set[Mark] = set()
        self._latest: list[Mark] = []  # the last two, oldest first

    def _ranks_here(self, rank: Rank) -> range:
        count = rank.world_size // self._coordinator.nodes
        return range(self._coordinator.node * count, (self._coordinator.node + 1) * count)

    def mark_of(self, rank: Rank, message: SaveBegins) -> Mark:
        call = self._calls.call_of(rank)
        if (key := (call, message.key)) not in self._marks:
            earlier = self._saves_at_step[call, message.step]
            self._saves_at_step = Counter({(call, message.step): earlier + 1})
            mark = self._marks[key] = (self._history.attempts, call, message.step, earlier)
            self._unfinished.add(mark)
            self._latest = [*self._latest[-1:], mark]
            if self._coordinator.node:
                self._waits.add(lambda: self.is_open(mark), lambda: self._probe(mark, message))
        return self._marks[key]

    def is_open(self, mark: Mark) -> bool:
        return self._coordinator.verdict(mark, SaveOpened) is not None

    def has_finished(self, before: Mark | None = None) -> bool:
        """Whether the latest save, or the one before this, has finished on every node."""
        earlier = [mark for mark in self._latest if mark != before]
        return not earlier or earlier[-1] not in self._unfinished

    def _sees_marker(self, mark: Mark, message: SaveBegins) -> bool:
        """In any place that node 0 may have chosen. To choose, we would write beside its ranks."""
        home = Path(message.path).parent
        folders = [home] if message.is_private else self._manager.mover.folders_beside(home)
        for marker in (folder / _marker_name(mark) for folder in folders):
            look_afresh_above([marker])
            if marker.exists():
                return True
        return False

    def _begin(self, rank: Rank, key: tuple[int, str], message: SaveBegins) -> None:
        mark = self.mark_of(rank, message)
        super()._begin(rank, key, message)
        if self._coordinator.node == 0 and not self.is_open(mark):
            folder = marker_folder(self._manager, Path(message.path), message.is_private)
            marker, has_marker = folder / _marker_name(mark), False
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
                has_marker = True
            self._markers[mark] = marker
            self._shares_disk[mark] = True
            self._coordinator.offer(mark, SaveOpened(has_marker))

    def _probe(self, mark: Mark, message: SaveBegins) -> None:
        path = Path(message.path)
        opened = self._coordinator.verdict(mark, SaveOpened)
        history = self._history
        is_shared = not history.keeps(path)
        if opened and opened.has_marker:
            with suppress(OSError):  # the other nodes wait for our word
                is_shared = self._sees_marker(mark, message)
        if is_shared == history.keeps(path):
            self._journal.append(DiskProbed(str(path.parent), is_shared), durable=True)
        self._shares_disk[mark] = is_shared

    def handle(self, rank: Rank, message: Message) -> bool:
        if isinstance(message, SaveSealed) and message.at_next_step and self._coordinator.node == 0:
            mark = self._marks.get((self._calls.call_of(rank), message.key))
            if mark and mark in self._unfinished:  # any node that takes part has begun by now
                self._coordinator.offer(("sealed", *mark), Flag())
        return super().handle(rank, message)

    def answer_for_absence(self) -> None:
        """Of saves that node 0's ranks have made without ours."""
        for topic in self._coordinator.take_news(Flag):
            mark = tuple(each for each in topic[1:] if isinstance(each, int))
            is_unknown = mark not in self._unfinished and not self._coordinator.verdict(
                mark, Written
            )
            if topic[0] == "sealed" and is_unknown:
                self._coordinator.offer(mark, Written(took_part=False, shares_disk=False))
                self._coordinator.offer(mark, Verified(None))

    def _advance(self, key: tuple[int, str], save: Save, world_size: int) -> None:
        if min(len(save.endings), len(save.sealed_ranks)) < save.expected_ranks:
            return
        del self._saves[key]
        mark, coordinator = self._marks.pop(key), self._coordinator

        def offer() -> None:
            took_part = len(save.endings) == len(save.ranks)
            renamed_to = os.path.relpath(save.path, save.renamed_from) if save.renamed_from else ""
            coordinator.offer(
                mark, Written(took_part, self._shares_disk.pop(mark), as_text(renamed_to))
            )

        self._waits.add(lambda: mark in self._shares_disk, offer)
        self._waits.add(
            lambda: coordinator.verdict(mark, Written), lambda: self._verify(mark, save, world_size)
        )

    def _verify(self, mark: Mark, save: Save, world_size: int) -> None:
        coordinator = self._coordinator
        try:
            problem = self._record(mark, save, world_size).problem
        except Exception as error:  # the other nodes are waiting
            log_swallowed()
            problem = f"{type(error).__name__}: {error}"
        coordinator.offer(mark, Verified(problem and as_text(problem)))
        self._waits.add(
            lambda: coordinator.verdict(mark, Verified), lambda: self._conclude(mark, save)
        )

    def _record(self, mark: Mark, save: Save, world_size: int) -> Saved:
        written = self._coordinator.verdict(mark, Written) or Written(False, False)
        if written.renamed_to and written.shares_disk and not save.renamed_from:
            target = os.path.normpath(os.path.join(save.path, written.renamed_to))
            self._rename_folder(save, save.path, target)  # a rank of node 0's did that
        path = Path(save.path)
        if marker := self._markers.pop(mark, None):
            self._manager.mover.remove_private(marker)
        look_afresh_above([path])
        only_ranks = None if written.shares_disk else tuple(save.ranks)
        record = self._first_record(save, path, len(save.ranks))
        copy = save.whole_copy()
        record = replace(record, ranks=world_size, mark=mark, only_ranks=only_ranks, sealed=True)
        record = self._described(save, record, copy)
        problem = flaw(record, copy)
        if problem and only_ranks and self._coordinator.node:
            problem += _LOCAL_DISK_HINT
        problem = save.problem or problem or why_misnamed(self._journal.history, record)
        save.record = replace(record, problem=problem if written.took_part else _NOT_ALL_RANKS)
        self._journal.append(save.record, durable=True)
        if not save.record.problem:
            self._manager.protect(save.record, copy)
        return save.record

    def _conclude(self, mark: Mark, save: Save) -> None:
        self._unfinished.discard(mark)
        verdict = self._coordinator.verdict(mark, Verified)
        if save.record and verdict and verdict.problem:
            save.record = replace(save.record, problem=verdict.problem)
            self._journal.append(save.record, durable=True)
        if save.record:
            self._manager.unprotect_bad()
            self._finish(save, save.record, Path(save.path))


class Agree(Protocol):
    def __call__(self, offer: OfferT, meanwhile: Callable[[], None] | None = None, /) -> OfferT: ...


def _mark(save: Saved) -> Mark:
    return save.mark or _SAVED_WITHOUT_THE_OTHERS


def remove_markers(history: History, manager: CheckpointManager) -> None:
    """Call it only once no node can still be looking for one."""
    for began in history.unfinished.values():
        folder = marker_folder(manager, Path(began.path), began.is_private)
        for marker in folder.glob(f"{MARKER_PREFIX}*"):
            manager.mover.remove_private(marker)


def _can_restore(history: History, manager: CheckpointManager, ended: CallEnded) -> bool:
    saves = (history.saves[each] for each in (ended.save, ended.best_save) if each)
    return all(map(manager.good_copy, saves)) and Path(ended.end_folder).is_dir()


def _pass_over(journal: Journal, newest: list[Saved], verdict: Newest) -> list[str]:
    history = journal.history
    too_new = [
        save.serial
        for call, bound in verdict.marks.items()
        for save in history.candidates(call)
        if not save.is_adopted and _mark(save) > bound
    ]
    # A call's end can be restored only from its newest save.
    unended = [
        call
        for call, ended in history.ended_calls.items()
        if call not in verdict.ended_calls or ended.save in too_new
    ]
    if too_new or unended:
        journal.append(PassedOver(too_new, unended))
    why = f"node {verdict.lacking_node} has no good copy"
    return [
        f"{shown_save(save, save.path)} is passed over: {why}"
        for save in newest
        if save.serial in too_new
    ]


def recover_together(
    journal: Journal,
    manager: CheckpointManager,
    node: int,
    clear: Callable[[], list[str]],
    read_back: ReadBack,
    restore: Callable[[], list[str]],
    agree: Agree,
) -> list[str]:
    history = journal.history
    agree(Ready())
    if node == 0:
        remove_markers(history, manager)
    lines = clear()
    # By now each node has moved its own ranks' files.
    doubted = agree(Doubted.newest_of(save.mark for save in read_back.in_doubt())).marks
    # Node 0 may read for long. After a failure of this launch's, it will have done so already.
    is_taking_over = history.attempt_began_s < history.launches[-1].time_s
    meanwhile = read_back.stop_if_asked if doubted and is_taking_over else None
    while True:  # each turn rules out at least one save
        read_back.run(doubted)
        lines += restore()
        agree(Ready(), meanwhile)  # a shared disk is at rest before anyone judges it
        found = filter(None, map(manager.newest_good, history.calls_with_saves()))
        newest = [save for save, _ in found if not save.is_adopted]
        ended = (
            call
            for call, each in history.ended_calls.items()
            if _can_restore(history, manager, each)
        )
        verdict = agree(Newest({save.call: _mark(save) for save in newest}, frozenset(ended)))
        lines += _pass_over(journal, newest, verdict)
        if verdict.lacking_node is None:
            return lines
