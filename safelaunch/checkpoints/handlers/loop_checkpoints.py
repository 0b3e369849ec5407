"""Our own checkpoints of a hand-written loop: where a training's end goes, and the resume."""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from safelaunch.causes import Cause
from safelaunch.checkpoints.handlers.guard import Peers, ResumeGuard
from safelaunch.checkpoints.handlers.verdicts import Resumed, Verdicts
from safelaunch.checkpoints.manager import CheckpointManager, shown_save
from safelaunch.checkpoints.policy.calls import can_save_end_state
from safelaunch.checkpoints.policy.loops import Copy, changes_since
from safelaunch.errors import DifferentJobError
from safelaunch.host.files import shown
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, CallBegan, call_of_training
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.disk import room_on_disk_bytes
from safelaunch.protocol.emergency import EmergencyPlan
from safelaunch.protocol.loops import LoopEnds, LoopGivesWay, LoopMisfits, LoopResumes
from safelaunch.protocol.training import StateRestored
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Rank

_RANKS_END_WITHIN_S = 60  # of each other. One may be evaluating alone, and then wait for the rest.


class LoopCheckpointHandler:
    def __init__(
        self,
        history: History,
        manager: CheckpointManager,
        guard: ResumeGuard,
        hints: ScriptHints,
        nodes: Peers,
        registry: RankRegistry,
        say: Callable[[str], None],
        verdicts: Verdicts,
        checkpoints: Sequence[Copy],
        has_fallback: bool,
    ) -> None:
        self._history = history
        self._manager = manager
        self._guard = guard
        self._hints = hints
        self._nodes = nodes
        self._registry = registry
        self._say = say
        self._verdicts = verdicts
        self._pending = {save.call: (save, path) for save, path in checkpoints}
        self._all = dict(self._pending)
        self._has_fallback = has_fallback
        self._resuming: dict[Rank, int] = {}  # the call
        self._ending: dict[Rank, LoopEnds] = {}
        self._ending_since_s = 0.0
        self._declined: set[int] = set()

    def folders(self) -> list[str]:
        """For a process that starts now."""
        return [path for _, path in self._pending.values()]

    def have_settings_changed(self) -> bool:
        saves = (save for save, _ in self._all.values())
        return any(changes_since(self._history, self._hints, save) for save in saves)

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case LoopResumes():
                self._resume(rank, message)
            case StateRestored() if rank in self._resuming:
                call = self._resuming.pop(rank)
                self._pending.pop(call, None)
                self._verdicts.add(call, rank, message)
                rank.answer(Proceed())
            case LoopGivesWay():
                self._pending.clear()
                ours = shown_save(*list(self._all.values())[-1])
                self._say(
                    f"the script has loaded {shown(message.path)}, which is newer than {ours}"
                )
                rank.answer(Proceed())
            case LoopMisfits():
                self._refuse(message.reason)
            case LoopEnds():
                self._ending[rank], self._ending_since_s = message, time.monotonic()
                self.tick()
            case _:
                return False
        return True

    def _resume(self, rank: Rank, message: LoopResumes) -> None:
        history, call = self._history, call_of_training(message.training)
        save, _ = self._all[call]
        self._resuming[rank] = call
        recorded = history.calls.get(LOOP_CALL, {}).get(rank.number)
        description = (recorded.description if recorded else {}) | message.description
        started_from = recorded.started_from if recorded else None
        record = CallBegan(LOOP_CALL, rank.number, description, [], started_from)
        accepted = self._guard.check_same_job(record, save.path, message.data_check)
        is_one_of_several = message.training or save.is_end_state
        which = f"training {message.training + 1}" if is_one_of_several else "training"
        action = f"resumes after step {save.step}"
        if save.is_end_state:
            action = f"had ended at step {save.step} and is restored"
        changes = changes_since(history, self._hints, save)
        resumed = Resumed(f"{which} {action}", set(message.traits), accepted, changes, False)
        self._verdicts.expect(call, resumed)
        self._nodes.once_same(call, save.mark, lambda: rank.answer(Proceed()))

    def _refuse(self, reason: str) -> NoReturn:
        name = shown_save(*list(self._all.values())[-1])
        if self._has_fallback:
            raise DifferentJobError(f"cannot resume from {name}: {reason}", Cause.BAD_CHECKPOINT)
        raise DifferentJobError(
            f"not resuming from {name}: {reason}\n"
            "launch it as it was then to continue, or with --fresh to start anew"
        )

    def check_resumed(self) -> None:
        """When the job has ended well."""
        if self._pending:
            self._refuse("the script has ended without getting to where it was saved")

    def tick(self) -> None:
        """A save waits for every rank, so it must be one that they all get to."""
        if not self._ending:
            return
        first, message = next(iter(self._ending.items()))
        if len(self._ending) * self._nodes.count == first.world_size:
            are_together = len({(x.step, y.training) for x, y in self._ending.items()}) == 1
        else:
            is_alone = any(not each.boundaries for each in self._registry.ranks())
            is_late = time.monotonic() > self._ending_since_s + _RANKS_END_WITHIN_S
            if not (is_alone or is_late or message.training in self._declined):
                return
            are_together = False
        ranks, self._ending = list(self._ending), {}
        folder = self._manager.mover.private_folder(self._manager.output_folder(LOOP_CALL))
        folder /= f"end-{message.training}-{self._history.attempts}"
        can = can_save_end_state(
            rank_can=are_together and message.training not in self._declined,
            died_saving_it=any(each.is_private for each in self._history.unfinished.values()),
            state_bytes=message.state_bytes,
            free_disk_bytes=room_on_disk_bytes(folder),
        )

        def answer(all_can: bool) -> None:
            for rank in ranks:
                rank.answer(EmergencyPlan(str(folder) if all_can else None))

        self._declined.add(message.training)  # to a rank that comes later
        self._nodes.vote_on_save(f"loop end {message.training}", can, True, answer)
