"""Routes each message of an attempt to the part that answers it."""

from collections.abc import Callable
from dataclasses import replace

from safelaunch.policy.records import Saved
from safelaunch.policy.remedies.row import Adjustments, Usage
from safelaunch.policy.remedies.table import merged
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.loading import WantToLoad
from safelaunch.protocol.process import RankInfo
from safelaunch.protocol.rescue import AtTarget, MayStop
from safelaunch.protocol.training import (
    AboutToRotate,
    LoadState,
    LoopBegins,
    SaveBegins,
    SaveEnded,
    SaveSealed,
    TrainBegins,
    TrainEnded,
    TrainEnding,
)
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.call_ends import CallEndDesk
from safelaunch.supervisor.desks.calls import CallDesk
from safelaunch.supervisor.desks.engines import EngineDesk
from safelaunch.supervisor.desks.guard import DifferentJobError
from safelaunch.supervisor.desks.loading import LoadDesk
from safelaunch.supervisor.desks.loops import LoopDesk
from safelaunch.supervisor.desks.notes import NoteDesk
from safelaunch.supervisor.desks.rescue import Rescue
from safelaunch.supervisor.desks.usage import UsageDesk
from safelaunch.supervisor.planning import Planner
from safelaunch.supervisor.roster import Roster
from safelaunch.supervisor.server import Rank

_RESUME_REQUESTS = (
    AboutToRotate
    | AtTarget
    | LoadState
    | MayStop
    | LoopBegins
    | SaveBegins
    | SaveEnded
    | SaveSealed
    | TrainBegins
    | TrainEnded
    | TrainEnding
)


class Desks:
    def __init__(
        self,
        run: RunContext,
        adjustments: Adjustments,
        handed: tuple[Saved, str] | None,
        loads: LoadDesk,
        is_memory_tight: Callable[[], bool],
        roster: Roster,
        planner: Planner,
        headroom_bytes: Callable[[], int],
    ) -> None:
        self.loads = loads
        self._roster = roster
        self._training: dict[int, Rank] = {}  # by rank number
        self._looping: dict[int, Rank] = {}
        self._run = run
        self._copy_bytes = 0

        def adjustments_now() -> Adjustments:
            return merged(adjustments, planner.late_adjustments)

        self._calls = CallDesk(run, adjustments_now)
        self.engines = EngineDesk(run, adjustments_now, headroom_bytes)
        self.notes = NoteDesk(run, self._calls)
        self.uses = UsageDesk()
        self.rescue = Rescue(run, roster, self._calls, roster.board)
        self._handlers = [
            roster.handle,
            planner.handle,
            self.notes.handle,
            self.uses.handle,
            self.rescue.handle,
            self._calls.handle,
            CallEndDesk(run, self._calls, is_memory_tight).handle,
            run.nodes.save_desk(run, self._calls).handle,
            LoopDesk(run, handed).handle,
            loads.handle,
            self.engines.handle,
        ]

    def handle(self, rank: Rank, message: Message) -> None:
        if isinstance(message, WantToLoad):
            self._copy_bytes = max(self._copy_bytes, message.copy_bytes)
        if reason := self._reason_to_stand_back(rank, message):
            self._run.stand_back(reason)
        self._run.nodes.in_turn(rank, message, lambda: self._route(rank, message))

    def _route(self, rank: Rank, message: Message) -> None:
        if self._run.history.stood_back and isinstance(message, _RESUME_REQUESTS):
            rank.answer(Proceed())
            return
        try:
            if not any(handler(rank, message) for handler in self._handlers) and rank.awaits_answer:
                rank.answer(Proceed())
        except DifferentJobError:
            raise
        except Exception as error:
            self._step_aside(rank, message, f"{type(error).__name__}: {error}")

    def _step_aside(self, rank: Rank, message: Message, error: str) -> None:
        """A failure of ours must neither end a healthy job, nor let a resume go wrong."""
        if isinstance(message, TrainBegins | LoadState | LoopBegins):
            if any(not save.is_adopted for save in self._run.history.saves.values()):
                raise DifferentJobError(f"stopping, since we cannot tell where to resume: {error}")
            self._run.stand_back(f"we lost track of the training ({error})")
        self._run.say(f"going on without following {type(message).__name__}: {error}")
        if rank.awaits_answer:
            rank.answer(Proceed())

    def _reason_to_stand_back(self, rank: Rank, message: Message) -> str | None:
        nodes = self._run.nodes
        is_training = isinstance(message, TrainBegins | LoopBegins | LoadState | SaveBegins)
        info = message if isinstance(message, RankInfo) else rank.info if is_training else None
        if info and (reason := nodes.why_misplaced(info, is_training)):
            return reason
        if isinstance(message, TrainBegins | LoopBegins):
            earlier = self._training.get(rank.number, rank)
            self._training[rank.number] = rank
            if earlier is not rank and earlier.is_connected:
                return "the command runs several trainings at once, which we cannot tell apart"
        if (
            isinstance(message, LoopBegins)
            and self._looping.setdefault(rank.number, rank) is not rank
        ):
            return "the command runs several hand-written loops, which we cannot tell apart"
        if (
            isinstance(message, SaveBegins)
            and rank.step
            and self._roster.is_short_of_ranks(nodes.count)
        ):
            return "some of the job's ranks do not run under this safelaunch"
        return None

    def usage(self) -> Usage:
        return replace(
            self.uses.usage(),
            engine=self.engines.usage(),
            copy_bytes=self._copy_bytes,
            unshared_copies=self.loads.unshared_copies,
            concurrent_loads=self.loads.concurrent_loads,
        )
