"""Journals how each `Trainer.train()` call ended, so that a retry need not train it again."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.guard import Peers
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.policy.calls import can_save_end_state
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import CallEnded
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.training import EndPlan, TrainEnded, TrainEnding
from safelaunch.ranks.server import Rank


class CallEndHandler:
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        calls: CallHandler,
        nodes: Peers,
        is_wanted: Callable[[], bool],
    ) -> None:
        self._history = journal.history
        self._journal = journal
        self._manager = manager
        self._calls = calls
        self._nodes = nodes
        self._is_wanted = is_wanted
        self._votes: dict[int, tuple[bool, bool]] = {}
        self._endings: dict[int, dict[int, TrainEnded]] = defaultdict(dict)

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case TrainEnding():
                call = self._calls.call_of(rank)
                if call not in self._votes:
                    self._votes[call] = self._vote(call, message)
                self._nodes.vote_on_save(
                    f"end {call}",
                    *self._votes[call],
                    lambda yes: rank.answer(self._plan(call, yes)),
                )
            case TrainEnded():
                call = self._calls.leave(rank)
                self._endings[call][rank.number] = message
                if len(self._endings[call]) * self._nodes.count == rank.world_size:
                    self._record(call, message)
                rank.answer(Proceed())
            case _:
                return False
        return True

    def _private_folder(self, call: int) -> Path:
        output_folder = Path(self._history.first_record(call).output_folder or ".")
        return self._manager.mover.private_folder(output_folder) / f"end-{call}"

    def _vote(self, call: int, message: TrainEnding) -> tuple[bool, bool]:
        """Whether this node can save the end state, and whether it has reason to."""
        can = can_save_end_state(
            rank_can=message.can_save,
            died_saving_it=any(each.is_private for each in self._history.unfinished.values()),
            state_bytes=message.state_bytes,
            free_disk_bytes=room_on_disk_bytes(self._private_folder(call)),
        )
        return can, call > 0 or self._is_wanted()

    def _plan(self, call: int, saves: bool) -> EndPlan:
        folder = str(self._private_folder(call)) if saves else None
        return EndPlan(str(self._journal.folder / f"end-{call}"), folder)

    def _record(self, call: int, message: TrainEnded) -> None:
        endings = self._endings[call]
        saves = self._history.candidates(call)
        if not saves or saves[0].step != message.step:
            return
        best = None
        if message.best_checkpoint and not saves[0].is_end_state:
            best = next((save for save in saves if save.path == message.best_checkpoint), None)
            if best is None:
                return
        record = CallEnded(
            call=call,
            save=saves[0].serial,
            best_save=best.serial if best else None,
            end_folder=self._plan(call, saves=False).end_folder,
            results={number: each.result for number, each in endings.items()},
            callbacks={},
        )
        self._journal.append(record, durable=True)
        if best:
            self._manager.keep(best)
