"""Routes each message of an attempt to the part that answers it."""

from collections.abc import Callable, Sequence

from safelaunch.checkpoints.other_runs import OtherRunError
from safelaunch.errors import DifferentJobError
from safelaunch.journal.policy.history import History
from safelaunch.multinode.one_node import Nodes
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.emergency import AtTarget, MayStop
from safelaunch.protocol.files import FileRead, FileRename, FileWrite
from safelaunch.protocol.loops import LoopEnds, LoopResumes
from safelaunch.protocol.process import RankInfo
from safelaunch.protocol.training import (
    AboutToRotate,
    DataSeen,
    LoadState,
    LoopBegins,
    SaveBegins,
    SaveEnded,
    SaveSealed,
    TrainBegins,
    TrainEnded,
    TrainEnding,
    TrainStarted,
    WhichData,
)
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank

_RESUME_REQUESTS = (
    AboutToRotate
    | AtTarget
    | DataSeen
    | FileRead
    | FileRename
    | FileWrite
    | LoadState
    | MayStop
    | LoopBegins
    | LoopEnds
    | SaveBegins
    | SaveEnded
    | SaveSealed
    | TrainBegins
    | TrainEnded
    | TrainEnding
    | TrainStarted
    | WhichData
)


class Router:
    def __init__(
        self,
        handlers: Sequence[Callable[[Rank, Message], bool]],
        on_disconnect: Sequence[Callable[[Rank], None]],
        history: History,
        registry: RankRegistry,
        nodes: Nodes,
        say: Callable[[str], None],
    ) -> None:
        """Each handler returns whether it has dealt with the message."""
        self._handlers = handlers
        self._on_disconnect = on_disconnect
        self._history = history
        self._registry = registry
        self._nodes = nodes
        self._say = say
        self._training: dict[int, Rank] = {}  # by rank number
        self._looping: dict[int, Rank] = {}

    def handle(self, rank: Rank, message: Message | None) -> None:
        if message is None:
            for drop in self._on_disconnect:
                drop(rank)
            return
        if reason := self._reason_to_go_passive(rank, message):
            self._nodes.go_passive(reason)
        self._nodes.in_turn(rank, message, lambda: self._route(rank, message))

    def _route(self, rank: Rank, message: Message) -> None:
        if self._history.passive_reason and isinstance(message, _RESUME_REQUESTS):
            if rank.awaits_answer:
                rank.answer(Proceed())
            return
        try:
            if not any(handler(rank, message) for handler in self._handlers) and rank.awaits_answer:
                rank.answer(Proceed())
        except (DifferentJobError, OtherRunError):
            raise
        except Exception as error:
            log_swallowed()
            self._go_on_without(rank, message, f"{type(error).__name__}: {error}")

    def _go_on_without(self, rank: Rank, message: Message, error: str) -> None:
        """A failure of ours must neither end a healthy job, nor let a resume go wrong."""
        if isinstance(message, TrainBegins | LoadState | LoopBegins | LoopResumes):
            if any(not save.is_adopted for save in self._history.saves.values()):
                raise DifferentJobError(f"stopping, since we cannot tell where to resume: {error}")
            self._nodes.go_passive(f"we lost track of the training ({error})")
        self._say(f"going on without following {type(message).__name__}: {error}")
        if rank.awaits_answer:
            rank.answer(Proceed())

    def _reason_to_go_passive(self, rank: Rank, message: Message) -> str | None:
        nodes = self._nodes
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
            isinstance(message, LoopBegins | LoopResumes)
            and self._looping.setdefault(rank.number, rank) is not rank
        ):
            return "the command runs several hand-written loops, which we cannot tell apart"
        if (
            isinstance(message, SaveBegins)
            and rank.step
            and self._registry.is_short_of_ranks(nodes.count)
        ):
            return "some of the job's ranks do not run under this safelaunch"
        return None
