"""A loop's checkpoint on disk. A tensor that several ranks have alike is in one rank's file."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, TypeVar

import torch

from safelaunch.agent.frameworks.loop.position import Position
from safelaunch.agent.graph.entries import Entry
from safelaunch.agent.graph.merge import has_peers
from safelaunch.agent.graph.rebuild import SavedGraph
from safelaunch.agent.graph.writer import Graph
from safelaunch.agent.link import link
from safelaunch.agent.state import file
from safelaunch.agent.state.process import on_training_device
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.loops import loop_file_names

Value = TypeVar("Value")
_PART = "loop"


def gather(own: Value) -> list[Value]:
    """By rank."""
    found = [own] * (torch.distributed.get_world_size() if has_peers() else 1)
    if len(found) > 1:
        with on_training_device():  # which NCCL's object collectives go through
            torch.distributed.all_gather_object(found, own)
    return found


class Draft:
    """A rank's part, before the ranks have agreed to write."""

    def __init__(self, graph: Graph, position: Position, facts: dict[str, Any]) -> None:
        self.position = position
        self._facts, self._entries = facts, graph.stored()
        self._table = graph.table.used_by(self._entries)
        self._blobs_by_digest: dict[str, str] = {}
        for blob, path in graph.paths_by_blob.items() if has_peers() else ():
            if blob in self._table.blobs:
                checksum = size_bytes = 0
                for chunk in self._table.blobs[blob]():
                    checksum, size_bytes = zlib.crc32(chunk, checksum), size_bytes + len(chunk)
                self._blobs_by_digest[f"{path} {size_bytes} {checksum}"] = blob
                link.beat()

    @property
    def doubt(self) -> str | None:
        """Why a resume from it is known not to be exact."""
        checked = (each for each in self._entries.values() if each.get("is_checked", True))
        lost = (f"we could not restore a {x['label']}" for x in checked if x.get("loss"))
        doubt: str | None = next(iter((*self._facts["doubts"], *lost)), None)
        return doubt and f"the script's own resume may be more exact: {doubt}"

    def share(self, folder: str) -> None:
        """On every rank. Each leaves out what the first rank on its disk writes."""
        rank = link.claim_rank()
        with suppress(OSError):  # `write` reports it
            self._write_position(folder)
        offers = gather(self._blobs_by_digest if rank.local_rank == 0 else {})
        is_one_disk = all(gather(os.path.exists(os.path.join(folder, loop_file_names(0)[0]))))
        first = 0 if is_one_disk else rank.rank - rank.local_rank
        theirs = offers[first] if 0 <= first < len(offers) and first != rank.rank else {}
        shared = {y: theirs[x] for x, y in self._blobs_by_digest.items() if x in theirs}
        self._facts |= {"shared": shared, "shared_with": first}
        for blob in shared:
            del self._table.blobs[blob]

    def _write_position(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, loop_file_names(link.claim_rank().rank)[0])
        with open(path, "w", encoding="utf-8") as stream:
            json.dump(vars(self.position), stream)

    def write(self, folder: str) -> None:
        self._write_position(folder)
        path = os.path.join(folder, loop_file_names(link.claim_rank().rank)[1])
        file.write(path, self._facts, {_PART: file.Part([], self._table, self._entries)})
        os.chmod(path, 0o600)  # the script's variables may hold a token


def remove_own_files(folder: str) -> None:
    """After a save that failed: they may be what fills the disk."""
    for name in loop_file_names(link.claim_rank().rank):
        with suppress(OSError):
            os.unlink(os.path.join(folder, name))


@contextmanager
def opened(folder: str) -> Iterator[tuple[SavedGraph, Mapping[str, Any]]]:
    """This rank's graph, and the facts beside it."""
    with ExitStack() as stack:

        def open_file(rank: int) -> file.StateFile:
            path = os.path.join(folder, loop_file_names(rank)[1])
            return stack.enter_context(closing(file.StateFile(path)))

        own = open_file(link.claim_rank().rank)
        shared, saved = own.facts["shared"], own.saved(_PART)
        theirs = open_file(own.facts["shared_with"]).saved(_PART) if shared else saved

        def open_blob(name: str) -> IO[bytes]:
            link.beat()
            return theirs.open_blob(shared[name]) if name in shared else saved.open_blob(name)

        entries = {int(number): Entry(**x) for number, x in own.extra(_PART).items()}
        yield SavedGraph(entries, saved.objects, open_blob), own.facts
