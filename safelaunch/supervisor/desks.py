"""Routes each message of an attempt to the part that answers it."""

from collections.abc import Callable, Sequence

from safelaunch.policy.records import Saved
from safelaunch.policy.remedies import Adjustments, Usage
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.process import RankInfo
from safelaunch.protocol.training import (
    LoadState,
    LoopBegins,
    SaveBegins,
    SaveEnded,
    SaveSealed,
    TrainBegins,
    TrainEnded,
    TrainEnding,
)
from safelaunch.supervisor.calls import CallDesk
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.loading import LoadDesk
from safelaunch.supervisor.loops import LoopDesk
from safelaunch.supervisor.notes import NoteDesk
from safelaunch.supervisor.saves import SaveDesk
from safelaunch.supervisor.server import Rank

MANY_NODES = "the job spans several nodes, which cannot yet agree on a checkpoint"
_TWO_TRAININGS = "the command runs several trainings at once, which we cannot tell apart"
_RESUME_REQUESTS = (
    LoadState
    | LoopBegins
    | SaveBegins
    | SaveEnded
    | SaveSealed
    | TrainBegins
    | TrainEnded
    | TrainEnding
)

Handler = Callable[[Rank, Message], bool]


class Desks:
    def __init__(
        self,
        run: RunContext,
        adjustments: Adjustments,
        handed: tuple[Saved, str] | None,
        loads: LoadDesk,
        is_memory_tight: Callable[[], bool],
        stands_back: str | None,
        others: Sequence[Handler],
    ) -> None:
        self.loads = loads
        self.stands_back = stands_back  # why we neither resume nor retry this job
        self._run = run
        self._calls = CallDesk(run, adjustments, is_memory_tight)
        self.notes = NoteDesk(run, self._calls)
        self._handlers = [
            *others,
            self.notes.handle,
            self._calls.handle,
            SaveDesk(run.journal, run.vault, self._calls, run.say).handle,
            LoopDesk(run, handed).handle,
            loads.handle,
        ]

    def handle(self, rank: Rank, message: Message) -> None:
        if isinstance(message, RankInfo) and message.world_size > message.local_world_size:
            self._stand_back(MANY_NODES)
        elif isinstance(message, TrainBegins) and self._calls.trains_twice_at_once(rank):
            self._stand_back(_TWO_TRAININGS)
        if self.stands_back and isinstance(message, _RESUME_REQUESTS):
            rank.answer(Proceed())
            return
        try:
            any(handler(rank, message) for handler in self._handlers)
        except OSError as error:
            if not isinstance(message, SaveBegins | SaveEnded | SaveSealed | TrainEnded):
                raise
            # The save then counts as unfinished, and a retry takes the one before.
            self._run.say(f"cannot follow a save: {error}")
            rank.answer(Proceed())

    def _stand_back(self, reason: str) -> None:
        if not self.stands_back:
            self.stands_back = reason
            self._run.say(f"there will be no retry or resume: {reason}")

    def usage(self) -> Usage:
        loaders = self.notes.loaders
        reducible = [loader for loader in loaders if loader.workers > loader.fewest_workers]
        largest = max(reducible, key=lambda loader: loader.workers, default=None)
        return Usage(
            unshared_copies=self.loads.unshared_copies,
            concurrent_loads=self.loads.concurrent_loads,
            prefetch=max((loader.prefetch for loader in loaders), default=0),
            loader_workers=largest.workers if largest else 0,
            fewest_loader_workers=largest.fewest_workers if largest else 0,
        )
