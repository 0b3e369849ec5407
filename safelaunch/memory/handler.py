"""Tells the ranks how much RAM is left and what fits in it, and keeps their word on saving some."""

from pathlib import Path

from safelaunch.host.files import nearest_existing
from safelaunch.loading.scratch import SCRATCH_VARIABLE, free_disk_bytes
from safelaunch.memory.gauge import Gauge
from safelaunch.memory.policy import gathering
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.memory import AskHeadroom, GatherInFile, Gathering, Headroom, MayHelp
from safelaunch.ranks.server import Rank
from safelaunch.sizes import format_size


class MemoryHandler:
    def __init__(self, gauge: Gauge) -> None:
        self.advice_by_rank: dict[int, tuple[str, ...]] = {}
        self._gauge = gauge
        self._announced_folders: set[str | None] = set()

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case AskHeadroom():
                rank.answer(Headroom(self._gauge.headroom_bytes()))
            case Gathering():
                rank.answer(self._where_to_gather(rank, message))
            case MayHelp():
                self.advice_by_rank[rank.number] = tuple(message.advice)
            case _:
                return False
        return True

    def _where_to_gather(self, rank: Rank, request: Gathering) -> Message:
        ranks = rank.info.local_world_size if rank.info else 1
        headroom_bytes = self._gauge.headroom_bytes()
        if gathering.fits(request, ranks, headroom_bytes):
            return Proceed()
        size_bytes = ranks * request.projected_bytes
        others = [nearest_existing(Path(request.output_folder)), Path.cwd()]
        folder = gathering.folder_for(size_bytes, free_disk_bytes(others))
        if folder in self._announced_folders:
            return GatherInFile(folder, None)
        self._announced_folders.add(folder)
        why = (
            f"an evaluation would take about "
            f"{format_size(gathering.peak_bytes(request, ranks))} of host RAM, and "
            f"{format_size(gathering.room_bytes(request, ranks, headroom_bytes))} is free"
        )
        if request.has_run_out:
            why = "an evaluation has run out of host RAM before"
        what = f"its predictions go to a temporary file in {folder}"
        if folder is None:
            what = (
                f"no disk has room for {format_size(size_bytes)}, so its predictions stay in RAM, "
                f"in one copy; {SCRATCH_VARIABLE} names other folders"
            )
        return GatherInFile(folder, f"{why}: {what}")
