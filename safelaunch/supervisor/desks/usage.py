"""What the ranks report using, added up for the remedies."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from safelaunch.policy.remedies.row import Usage
from safelaunch.protocol import Message
from safelaunch.protocol.process import FeatureFailed, Uses
from safelaunch.protocol.training import LoaderStarts
from safelaunch.supervisor.server import Rank

_SUMMED = ("allocator_slack_bytes",)


class UsageDesk:
    def __init__(self) -> None:
        self.failed_feature: str | None = None
        self._loaders: set[LoaderStarts] = set()
        self._amounts: dict[str, dict[int, int]] = defaultdict(dict)  # by name, then by rank

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case LoaderStarts():
                self._loaders.add(message)
            case Uses():
                for name, amount in message.amounts.items():
                    self._amounts[name][rank.number] = int(amount)
            case FeatureFailed():
                self.failed_feature = self.failed_feature or message.feature
            case _:
                return False
        return True

    def usage(self) -> Usage:
        loaders = self._loaders
        reducible = [loader for loader in loaders if loader.workers > loader.fewest_workers]
        largest = max(reducible, key=lambda loader: loader.workers, default=None)
        usage = Usage(
            prefetch=max((loader.prefetch for loader in loaders), default=0),
            loader_workers=largest.workers if largest else 0,
            fewest_loader_workers=largest.fewest_workers if largest else 0,
            pins=any(loader.pins for loader in loaders),
            persistent_workers=any(each.is_persistent and not each.is_iterable for each in loaders),
            stream_workers=max((each.workers for each in loaders if each.is_iterable), default=0),
        )
        amounts: dict[str, Any] = {
            name: (sum if name in _SUMMED else max)(by_rank.values())
            for name, by_rank in self._amounts.items()
        }
        return replace(usage, **amounts)
