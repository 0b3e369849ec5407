"""A save across nodes. It is a checkpoint once every node has written and verified its part.

Node 0 opens it, and leaves a marker by which the others see whether they share its disk. When all
have written, each verifies and protects it. Only when all have done so is an older one released.
"""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from safelaunch.checkpoints import shelf
from safelaunch.checkpoints.verify import problem_of
from safelaunch.peers.council import Council
from safelaunch.peers.waits import Waits
from safelaunch.policy.agreement import Flag, Mark, SaveOpened, Verified, Written, as_text
from safelaunch.policy.miscount import why_misnamed
from safelaunch.policy.records import DiskProbed, Saved
from safelaunch.protocol import Message
from safelaunch.protocol.training import SaveBegins, SaveSealed
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.calls import CallDesk
from safelaunch.supervisor.desks.saves import Save, SaveDesk
from safelaunch.supervisor.server import Rank

_MARKER_PREFIX = ".marker-"
_NOT_ALL_RANKS = "on several nodes, every rank must call save_state"
_LOCAL_DISK_HINT = (
    "; on node-local disks each node must save its own copy, as with save_on_each_node"
)


def marker_folder(run: RunContext, path: Path, is_private: bool) -> Path:
    """On the save's disk, but not among the script's checkpoints, which its rotation counts."""
    return path.parent if is_private else run.vault.private_folder(path.parent)


def remove_markers_in(folder: Path) -> None:
    for marker in folder.glob(f"{_MARKER_PREFIX}*"):
        shelf.remove(marker)
    shelf.remove_if_empty(folder, folder.parent)


def _look_afresh(path: Path) -> None:
    """NFS trusts what it knows of a folder for up to a minute, unless the folder is opened."""
    for folder in reversed(path.parents[:3]):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


class SharedSaveDesk(SaveDesk):
    def __init__(self, run: RunContext, calls: CallDesk, council: Council, waits: Waits) -> None:
        super().__init__(run.journal, run.vault, calls, run.say)
        self._run = run
        self._council = council
        self._waits = waits
        self._marks: dict[tuple[int, str], Mark] = {}
        self._saves_at_step: Counter[tuple[int, int]] = Counter()
        self._markers: dict[Mark, Path] = {}
        self._shares_disk: dict[Mark, bool] = {}
        self._unfinished: set[Mark] = set()
        self._latest: list[Mark] = []  # the last two, oldest first

    def _ranks_here(self, rank: Rank) -> range:
        count = rank.world_size // self._council.nodes
        return range(self._council.node * count, (self._council.node + 1) * count)

    def mark_of(self, rank: Rank, message: SaveBegins) -> Mark:
        call = self._calls.call_of(rank)
        if (key := (call, message.key)) not in self._marks:
            earlier = self._saves_at_step[call, message.step]
            self._saves_at_step = Counter({(call, message.step): earlier + 1})
            mark = self._marks[key] = (self._run.history.attempts, call, message.step, earlier)
            self._unfinished.add(mark)
            self._latest = [*self._latest[-1:], mark]
            if self._council.node:
                self._waits.add(lambda: self.is_open(mark), lambda: self._probe(mark, message))
        return self._marks[key]

    def is_open(self, mark: Mark) -> bool:
        return self._council.verdict(mark, SaveOpened) is not None

    def has_finished(self, before: Mark | None = None) -> bool:
        """Whether the latest save, or the one before this, has finished on every node."""
        earlier = [mark for mark in self._latest if mark != before]
        return not earlier or earlier[-1] not in self._unfinished

    def _marker(self, mark: Mark, message: SaveBegins) -> Path:
        folder = marker_folder(self._run, Path(message.path), message.is_private)
        return folder / (_MARKER_PREFIX + "_".join(map(str, mark)))

    def _begin(self, rank: Rank, key: tuple[int, str], message: SaveBegins) -> None:
        mark = self.mark_of(rank, message)
        super()._begin(rank, key, message)
        if self._council.node == 0 and not self.is_open(mark):
            marker, has_marker = self._marker(mark, message), False
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
                has_marker = True
            self._markers[mark] = marker
            self._shares_disk[mark] = True
            self._council.offer(mark, SaveOpened(has_marker))

    def _probe(self, mark: Mark, message: SaveBegins) -> None:
        path = Path(message.path)
        opened = self._council.verdict(mark, SaveOpened)
        history = self._run.history
        is_shared = not history.keeps(path)
        if opened and opened.has_marker:
            _look_afresh(marker := self._marker(mark, message))
            is_shared = marker.exists()
        if is_shared == history.keeps(path):
            self._journal.append(DiskProbed(str(path.parent), is_shared), durable=True)
        self._shares_disk[mark] = is_shared

    def handle(self, rank: Rank, message: Message) -> bool:
        if isinstance(message, SaveSealed) and message.at_next_step and self._council.node == 0:
            mark = self._marks.get((self._calls.call_of(rank), message.key))
            if mark and mark in self._unfinished:  # any node that takes part has begun by now
                self._council.offer(("sealed", *mark), Flag())
        return super().handle(rank, message)

    def answer_for_absence(self) -> None:
        """Of saves that node 0's ranks have made without ours."""
        for topic in self._council.take_news(Flag):
            mark = tuple(each for each in topic[1:] if isinstance(each, int))
            is_unknown = mark not in self._unfinished and not self._council.verdict(mark, Written)
            if topic[0] == "sealed" and is_unknown:
                self._council.offer(mark, Written(took_part=False, shares_disk=False))
                self._council.offer(mark, Verified(None))

    def _advance(self, key: tuple[int, str], save: Save, world_size: int) -> None:
        if min(len(save.endings), len(save.sealed_ranks)) < save.expected_ranks:
            return
        del self._saves[key]
        mark, council = self._marks.pop(key), self._council

        def offer() -> None:
            took_part = len(save.endings) == len(save.ranks)
            council.offer(mark, Written(took_part, self._shares_disk.pop(mark)))

        self._waits.add(lambda: mark in self._shares_disk, offer)
        self._waits.add(
            lambda: council.verdict(mark, Written), lambda: self._verify(mark, save, world_size)
        )

    def _verify(self, mark: Mark, save: Save, world_size: int) -> None:
        council = self._council
        try:
            problem = self._record(mark, save, world_size).problem
        except Exception as error:  # the other nodes are waiting
            problem = f"{type(error).__name__}: {error}"
        council.offer(mark, Verified(problem and as_text(problem)))
        self._waits.add(lambda: council.verdict(mark, Verified), lambda: self._conclude(mark, save))

    def _record(self, mark: Mark, save: Save, world_size: int) -> Saved:
        written = self._council.verdict(mark, Written) or Written(False, False)
        path = Path(save.path)
        if marker := self._markers.pop(mark, None):
            shelf.remove(marker)
            shelf.remove_if_empty(marker.parent, marker.parent.parent)
        _look_afresh(path)
        only_ranks = None if written.shares_disk else tuple(save.ranks)
        record = self._first_record(save, path, len(save.ranks))
        copy = save.whole_copy()
        problem = problem_of(copy, world_size, only_ranks=only_ranks)
        if problem and only_ranks and self._council.node:
            problem += _LOCAL_DISK_HINT
        problem = problem or why_misnamed(self._journal.history, record)
        save.record = replace(
            record,
            ranks=world_size,
            mark=mark,
            only_ranks=only_ranks,
            sealed=True,
            files=save.manifest(copy),
            problem=problem if written.took_part else _NOT_ALL_RANKS,
            callbacks={rank: states for rank, states in save.callbacks.items() if states},
        )
        self._journal.append(save.record, durable=True)
        if not save.record.problem:
            self._vault.protect(save.record, copy)
        return save.record

    def _conclude(self, mark: Mark, save: Save) -> None:
        self._unfinished.discard(mark)
        verdict = self._council.verdict(mark, Verified)
        if save.record and verdict and verdict.problem:
            save.record = replace(save.record, problem=verdict.problem)
            self._journal.append(save.record, durable=True)
        if save.record:
            self._vault.unprotect_bad()
            self._finish(save, save.record, Path(save.path))
