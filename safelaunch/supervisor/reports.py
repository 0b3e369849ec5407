"""What the ranks report in passing: folders, tracker runs, notices, and what they use."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.guard import ResumeGuard
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import TrackerRun
from safelaunch.protocol import Message, Notice, Phase, Proceed
from safelaunch.protocol.loading import WantToLoad
from safelaunch.protocol.process import FeatureFailed, Prepares, Uses
from safelaunch.protocol.training import (
    LoaderStarts,
    ModelSaved,
    OutputFolder,
    TrackerOpened,
    TrackerOpens,
    TrackerPlan,
)
from safelaunch.ranks.server import Rank
from safelaunch.remedies.row import Usage

_SUMMED = ("allocator_slack_bytes",)


class NoteHandler:
    def __init__(
        self, journal: Journal, guard: ResumeGuard, calls: CallHandler, say: Callable[[str], None]
    ) -> None:
        self.model_folder: str | None = None
        self._history = journal.history
        self._journal = journal
        self._guard = guard
        self._say = say
        self._calls = calls
        self._trackers_opened: Counter[str] = Counter()

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case Notice():
                self._say(message.text)
            case ModelSaved() if rank.number == 0:
                self.model_folder = message.path
            case OutputFolder():
                self._guard.outputs.note(Path(message.path))
                self._guard.other_runs.check_folder(message.path)
                rank.answer(Proceed())
            case TrackerOpens() if rank.phase in (Phase.TRAIN, Phase.EVALUATE, Phase.SAVE):
                # A resumed attempt skips some of these, so none can be matched.
                rank.answer(Proceed())
            case TrackerOpens():
                place = f"{message.tracker}/{rank.number}/{self._calls.latest_call(rank)}"
                self._trackers_opened[place] += 1
                key = f"{place}/{self._trackers_opened[place]}"
                first_step = self._calls.first_step(rank) if rank.phase != Phase.FINAL else None
                rank.answer(TrackerPlan(key, self._history.tracker_runs.get(key), first_step))
            case TrackerOpened():
                if self._history.tracker_runs.get(message.key) != message.run:
                    self._journal.append(TrackerRun(message.key, message.run))
            case _:
                return False
        return True


class UsageHandler:
    def __init__(self) -> None:
        self.failed_feature: str | None = None
        self._copy_bytes = 0
        self._loaders: set[LoaderStarts] = set()
        self._maps: dict[int, Prepares] = {}  # under way, by pid
        self._amounts: dict[str, dict[int, int]] = defaultdict(dict)  # by name, then by rank

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case LoaderStarts():
                self._loaders.add(message)
            case Prepares():
                self._maps[rank.pid] = message
            case Uses():
                for name, amount in message.amounts.items():
                    self._amounts[name][rank.number] = int(amount)
            case WantToLoad():
                self._copy_bytes = max(self._copy_bytes, message.copy_bytes)
                return False  # it is answered elsewhere
            case FeatureFailed():
                self.failed_feature = self.failed_feature or message.feature
            case _:
                return False
        return True

    @property
    def collective_timeout_s(self) -> int:
        """The shortest of any rank's, or 0 while there is no process group."""
        return min(self._amounts.get("collective_timeout_s", {}).values(), default=0)

    def usage(self) -> Usage:
        loaders = self._loaders
        reducible = [loader for loader in loaders if loader.workers > loader.fewest_workers]
        largest = max(reducible, key=lambda loader: loader.workers, default=None)
        maps = [each for each in self._maps.values() if each.place]
        usage = Usage(
            copy_bytes=self._copy_bytes,
            prefetch=max((loader.prefetch for loader in loaders), default=0),
            loader_workers=largest.workers if largest else 0,
            fewest_loader_workers=largest.fewest_workers if largest else 0,
            pins=any(loader.pins for loader in loaders),
            persistent_workers=any(each.is_persistent and not each.is_iterable for each in loaders),
            stream_workers=max((each.workers for each in loaders if each.is_iterable), default=0),
            data_place=maps[0].place if maps else "",
            data_ranks=len(maps),
            data_processes=max((each.processes for each in maps), default=0),
            data_shards=max((each.shards_at_once for each in maps), default=0),
        )
        amounts: dict[str, Any] = {
            name: (sum if name in _SUMMED else max)(by_rank.values())
            for name, by_rank in self._amounts.items()
        }
        return replace(usage, **amounts)
