"""Answers DeepSpeed's and FSDP's ranks: turns at set-up, and how to save and resume."""

from collections.abc import Callable

from safelaunch.policy.engine_usage import EngineUsage
from safelaunch.policy.remedy import Adjustments
from safelaunch.protocol import Message
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.server import Rank


class EngineDesk:
    def __init__(
        self,
        run: RunContext,
        adjustments: Callable[[], Adjustments],
        headroom_bytes: Callable[[], int],
    ) -> None:
        self.least_save_spike_bytes = 0  # what the lightest save adds, on this node

    def handle(self, rank: Rank, message: Message) -> bool:
        return False

    def drop(self, rank: Rank) -> None:
        """The rank's connection has ended."""

    def usage(self) -> EngineUsage:
        return EngineUsage()
