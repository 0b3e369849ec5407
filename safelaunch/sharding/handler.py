"""Answers DeepSpeed's and FSDP's ranks: turns at set-up, and how to save and resume."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safelaunch.errors import DifferentJobError
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL
from safelaunch.loading.scratch import SCRATCH_VARIABLE, free_disk_bytes
from safelaunch.protocol import Message, Phase, Proceed
from safelaunch.protocol.engines import (
    AboutToRead,
    AboutToSave,
    Flattened,
    HowToRead,
    LoadsWhole,
    LowMemorySave,
    ReadsZeroSettings,
    SaveCost,
    ShardAtLoad,
    WantToFlatten,
    ZeroSettings,
)
from safelaunch.ranks.server import Rank
from safelaunch.remedies.engines import LIGHT_ENGINE, NVME_OFFLOAD, ZERO_INIT
from safelaunch.remedies.row import Adjustments, EngineUsage
from safelaunch.settings import Settings
from safelaunch.sharding import policy as engine_settings
from safelaunch.sharding import policy as engine_spikes
from safelaunch.sizes import format_size
from safelaunch.wording import plural

_LOW_MEMORY_WAYS = {
    Phase.SAVE: "saving without a host copy of the model",
    Phase.RESUME: "mapping the checkpoint in place of reading it whole",
}


class FlatteningQueue:
    """A holder gives its turn up before any collective, so those who wait cannot block it."""

    def __init__(self) -> None:
        self.most_at_once: int | None = None
        self._holders: set[Rank] = set()
        self._waiting: list[Rank] = []

    @property
    def is_idle(self) -> bool:
        return not self._holders

    def join(self, rank: Rank) -> None:
        self._waiting.append(rank)
        self._admit()

    def leave(self, rank: Rank) -> None:
        self._holders.discard(rank)
        if rank in self._waiting:
            self._waiting.remove(rank)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (
            self.most_at_once is None or len(self._holders) < self.most_at_once
        ):
            rank = self._waiting.pop(0)
            self._holders.add(rank)
            rank.answer(Proceed())


def _local_ranks(rank: Rank) -> int:
    return rank.info.local_world_size if rank.info else 1


def _record(ranks: set[Rank], rank: Rank, belongs: bool) -> None:
    (ranks.add if belongs else ranks.discard)(rank)


class EngineHandler:
    def __init__(
        self,
        settings: Settings,
        history: History,
        say: Callable[[str], None],
        adjustments: Callable[[], Adjustments],
        headroom_bytes: Callable[[], int],
    ) -> None:
        self._settings = settings
        self._history = history
        self._say = say
        self._adjustments = adjustments
        self._headroom_bytes = headroom_bytes
        is_disabled = LIGHT_ENGINE in self._settings.disable_remedies
        self._setting = "off" if is_disabled else self._settings.light_engine
        self._usage = EngineUsage(has_nvme_folder=self._settings.nvme_dir is not None)
        self._flattening = FlatteningQueue()
        self._low_memory_phases: set[str] = set()  # once it is on for one rank, it is for all
        self._save_costs: dict[Rank, SaveCost] = {}
        self._can_spill = self._setting != "off"
        self._resumes = False
        # By each rank's latest spike, which one rank may have made before another was told not to.
        self._heavy_ranks: set[Rank] = set()
        self._whole_readers: set[Rank] = set()
        self._times_asked: Counter[tuple[Rank, AboutToSave]] = Counter()
        self._spill_folders: dict[AboutToSave, tuple[int, str | None]] = {}

    @property
    def least_save_spike_bytes(self) -> int:
        """The least that a save adds, on this node."""
        costs = self._save_costs.values()
        return sum(cost.low_memory_bytes if self._can_spill else cost.plain_bytes for cost in costs)

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case ReadsZeroSettings():
                rank.answer(self._zero_settings(rank, message))
            case LoadsWhole():
                self._usage = replace(self._usage, loaded_whole=True)
                rank.answer(ShardAtLoad() if ZERO_INIT in self._adjustments() else Proceed())
            case SaveCost():
                self._note_cost(rank, message)
            case WantToFlatten():
                self._queue(rank, message.size_bytes)
            case Flattened():
                self._flattening.leave(rank)
            case AboutToSave():
                rank.answer(self._how_to_save(rank, message))
            case AboutToRead():
                rank.answer(self._how_to_read(rank, message.size_bytes * _local_ranks(rank)))
            case _:
                return False
        return True

    def drop(self, rank: Rank) -> None:
        """The rank's connection has ended."""
        self._flattening.leave(rank)
        self._save_costs.pop(rank, None)

    def usage(self) -> EngineUsage:
        history = self._history
        # A hand-written loop shows that it resumes only after its engine is set up.
        is_trainer = bool(history.calls) and LOOP_CALL not in history.calls
        has_checkpoint = bool(history.saves or history.passive_reason) or self._resumes
        return replace(
            self._usage,
            had_its_way=bool(self._heavy_ranks) and self._setting == "auto",
            read_whole_files=bool(self._whole_readers),
            has_nothing_to_resume=is_trainer and not has_checkpoint,
        )

    def _zero_settings(self, rank: Rank, request: ReadsZeroSettings) -> ZeroSettings:
        adjustments, folder = self._adjustments(), self._settings.nvme_dir
        if NVME_OFFLOAD in adjustments and folder is None:
            raise DifferentJobError(
                "this run offloads to NVMe, and its checkpoints load only that way\n"
                "launch again with --nvme-dir, or with --fresh to start anew"
            )
        section = engine_settings.adjusted(
            request.section, adjustments, os.path.abspath(folder) if folder else None
        )
        self._resumes |= rank.phase == Phase.RESUME
        zero = engine_settings.usage_of(section, request.trains_on_host, request.pins_by_default)
        if zero.stage >= self._usage.zero.stage:  # a reference model's engine has a lower one
            is_one_node = 1 < rank.world_size == _local_ranks(rank)
            self._usage = replace(
                self._usage, zero=zero, can_relay=is_one_node and request.loads_own_shard
            )
        return ZeroSettings(section)

    def _note_cost(self, rank: Rank, cost: SaveCost) -> None:
        known = self._save_costs.get(rank, cost)
        self._save_costs[rank] = max(known, cost, key=lambda each: each.low_memory_bytes)

    def _queue(self, rank: Rank, size_bytes: int) -> None:
        if self._flattening.is_idle:  # or the headroom would be short of the holders' copies
            is_forced = LIGHT_ENGINE in self._adjustments()
            most = engine_spikes.ranks_at_once(
                self._setting, is_forced, size_bytes, self._headroom_bytes()
            )
            self._flattening.most_at_once = most
            if most is not None and most < _local_ranks(rank):
                self._say(f"ZeRO flattens the weights on {plural(most, 'rank')} at a time")
        _record(self._heavy_ranks, rank, self._flattening.most_at_once != 1)
        self._flattening.join(rank)

    def _is_low_memory(self, rank: Rank, phase: str, spike_bytes: int) -> bool:
        if phase not in self._low_memory_phases:
            is_forced, free_bytes = LIGHT_ENGINE in self._adjustments(), self._headroom_bytes()
            if engine_spikes.is_low_memory(self._setting, is_forced, spike_bytes, free_bytes):
                self._low_memory_phases.add(phase)
                self._say(
                    f"{_LOW_MEMORY_WAYS[phase]} (up to {format_size(spike_bytes)} less;"
                    f" {format_size(free_bytes)} is free)"
                )
        is_low_memory = phase in self._low_memory_phases
        _record(self._heavy_ranks, rank, not is_low_memory)
        return is_low_memory

    def _how_to_save(self, rank: Rank, request: AboutToSave) -> Message:
        if not request.spike_bytes:  # such a rank follows the others, and decides nothing
            is_forced = LIGHT_ENGINE in self._adjustments()
            is_low_memory = engine_spikes.is_always_low_memory(self._setting, is_forced)
            return (
                LowMemorySave(None)
                if is_low_memory or Phase.SAVE in self._low_memory_phases
                else Proceed()
            )
        self._times_asked[rank, request] += 1
        if not self._is_low_memory(rank, Phase.SAVE, request.spike_bytes):
            return Proceed()
        if not request.spill_bytes:
            return LowMemorySave(None)
        # The first rank to ask chooses for the node, since its spill lowers what the others see.
        ordinal = self._times_asked[rank, request]
        if self._spill_folders.get(request, (0, None))[0] != ordinal:
            self._spill_folders[request] = (ordinal, self._find_room(request))
        return LowMemorySave(self._spill_folders[request][1])

    def _find_room(self, request: AboutToSave) -> str | None:
        free_bytes = free_disk_bytes([*map(Path, self._history.outputs), Path.cwd()])
        folder = engine_spikes.spill_folder(free_bytes, request.spill_bytes)
        self._can_spill = folder is not None
        if folder is None:
            self._say(
                f"no disk has room for a light save's {format_size(request.spill_bytes)}, so they"
                f" stay in RAM; {SCRATCH_VARIABLE} names other folders"
            )
        return folder

    def _how_to_read(self, rank: Rank, spike_bytes: int) -> Message:
        self._resumes = True
        is_mapped = self._is_low_memory(rank, Phase.RESUME, spike_bytes)
        _record(self._whole_readers, rank, not is_mapped)
        return Proceed() if self._setting == "off" else HowToRead(is_mapped)
