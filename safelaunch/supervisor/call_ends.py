"""Journals how each `Trainer.train()` call ended, so that a retry need not train it again."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints.shelf import nearest_existing
from safelaunch.policy.ending import should_save_end_state
from safelaunch.policy.records import CallEnded
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.training import EndPlan, TrainEnded, TrainEnding
from safelaunch.supervisor.calls import CallDesk
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.server import Rank


class CallEndDesk:
    def __init__(
        self, run: RunContext, calls: CallDesk, is_memory_tight: Callable[[], bool]
    ) -> None:
        self._run = run
        self._calls = calls
        self._is_memory_tight = is_memory_tight
        self._plans: dict[int, EndPlan] = {}
        self._endings: dict[int, dict[int, TrainEnded]] = defaultdict(dict)

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case TrainEnding():
                call = self._calls.call_of(rank)
                if call not in self._plans:
                    self._plans[call] = self._plan(call, message)
                rank.answer(self._plans[call])
            case TrainEnded():
                call = self._calls.leave(rank)
                self._endings[call][rank.number] = message
                if len(self._endings[call]) == rank.world_size:
                    self._record(call, message)
                rank.answer(Proceed())
            case _:
                return False
        return True

    def _plan(self, call: int, message: TrainEnding) -> EndPlan:
        run = self._run
        output_folder = Path(run.history.first_record(call).output_folder or ".")
        folder = run.vault.private_folder(output_folder) / f"end-{call}"
        saves = should_save_end_state(
            has_checkpoint=message.has_checkpoint,
            more_calls_expected=run.hints.trains_repeatedly or call > 0,
            is_memory_tight=self._is_memory_tight(),
            died_saving_it=any(each.is_private for each in run.history.unfinished.values()),
            state_bytes=message.state_bytes,
            free_disk_bytes=shutil.disk_usage(nearest_existing(folder)).free,
        )
        return EndPlan(str(run.journal.folder / f"end-{call}"), str(folder) if saves else None)

    def _record(self, call: int, message: TrainEnded) -> None:
        run, endings = self._run, self._endings[call]
        saves = run.history.candidates(call)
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
            end_folder=self._plans[call].end_folder,
            results={number: each.result for number, each in endings.items()},
            callbacks={number: each.callbacks for number, each in endings.items()},
        )
        run.journal.append(record, durable=True)
        if best:
            run.vault.keep(best)
