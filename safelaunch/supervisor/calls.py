"""Tells each `Trainer.train()` call where to start, and journals how it ended."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safelaunch.checkpoints.shelf import nearest_existing
from safelaunch.policy import sameness
from safelaunch.policy.ending import should_save_end_state
from safelaunch.policy.records import LOOP_CALL, CallBegan, CallEnded, Saved
from safelaunch.policy.remedies import Adjustments
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.training import EndPlan, TrainBegins, TrainEnded, TrainEnding, TrainPlan
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.guard import adopt, check_same_job
from safelaunch.supervisor.server import Rank
from safelaunch.supervisor.vault import shown


@dataclass(frozen=True)
class _Start:
    """Decided when the first rank asks, and then the same for all."""

    started_from: str | None  # on the call's first attempt
    checkpoint: str | None
    save: Saved | None = None  # only one that the run wrote
    ended: CallEnded | None = None
    best_checkpoint: str | None = None
    takes_no_step: bool = False


class CallDesk:
    def __init__(
        self, run: RunContext, adjustments: Adjustments, is_memory_tight: Callable[[], bool]
    ) -> None:
        self.private_folders: list[str] = []
        self._run = run
        self._adjustments = adjustments
        self._is_memory_tight = is_memory_tight
        self._calls_begun: Counter[int] = Counter()  # by rank, across a shell script's processes
        self._own_calls: dict[Rank, list[int]] = {}
        self._training: dict[Rank, int] = {}
        self._starts: dict[int, _Start] = {}
        self._end_plans: dict[int, EndPlan] = {}
        self._endings: dict[int, dict[int, TrainEnded]] = {}

    def call_of(self, rank: Rank) -> int:
        return self._training.get(rank, LOOP_CALL)

    def calls_begun(self, rank: Rank) -> int:
        return self._calls_begun[rank.number]

    def was_warned(self, call: int) -> bool:
        return any(each.cannot_resume for each in self._run.history.calls.get(call, {}).values())

    def first_step(self, rank: Rank) -> int | None:
        """The first step that this rank's call logs, if it is under way."""
        start = self._starts.get(self.call_of(rank))
        return start.save.step + 1 if start and start.save else None

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case TrainBegins():
                rank.answer(self._begin(rank, message))
            case TrainEnding():
                rank.answer(self._plan_end(self.call_of(rank), message))
            case TrainEnded():
                self._end(rank, message)
                rank.answer(Proceed())
            case _:
                return False
        return True

    def _decide(self, rank: Rank, call: int, message: TrainBegins) -> _Start:
        history, vault = self._run.history, self._run.vault
        if call not in history.calls:
            asked = message.asked_checkpoint
            if message.asked_as_call is not None:
                asked = self._starts[self._own_calls[rank][message.asked_as_call]].started_from
            if asked:
                adopt(self._run, call, asked)
            self._run.outputs.warn_of_foreign_checkpoints(Path(message.output_folder), asked)
            return _Start(asked, asked)
        started_from = next(iter(history.calls[call].values())).started_from
        if ended := history.ended_calls.get(call):
            saves = [history.saves[each] for each in (ended.save, ended.best_save) if each]
            paths = [vault.good_copy(save) for save in saves]
            if all(paths) and Path(ended.end_folder).is_dir():
                for save in saves:
                    vault.keep(save)
                best = paths[1] if ended.best_save else None
                return _Start(started_from, paths[0], saves[0], ended, best, takes_no_step=True)
        if (found := vault.newest_good(call)) is None:
            return _Start(started_from, started_from)
        save, path = found
        vault.keep(save)
        if save.is_adopted:
            return _Start(started_from, path)
        return _Start(started_from, path, save, takes_no_step=save.is_last)

    def _begin(self, rank: Rank, message: TrainBegins) -> TrainPlan:
        run = self._run
        call = self._training[rank] = self._calls_begun[rank.number]
        self._calls_begun[rank.number] += 1
        is_first_rank = call not in self._starts
        is_retry = call in run.history.calls
        if is_first_rank:
            self._starts[call] = self._decide(rank, call, message)
        self._own_calls.setdefault(rank, []).append(call)
        start = self._starts[call]
        record = CallBegan(
            call=call,
            rank=rank.number,
            description=message.description,
            traits=message.traits,
            started_from=start.started_from,
            output_folder=message.output_folder,
            cannot_resume=message.cannot_resume,
        )
        accepted = check_same_job(run, record, start.checkpoint if start.save else None)
        if is_first_rank:
            if accepted:  # a call that had finished may have further to go now
                start = self._starts[call] = _Start(
                    start.started_from, start.checkpoint, start.save
                )
            if message.cannot_resume:
                run.say(f"a retry would start this training again: {message.cannot_resume}")
            if is_retry:
                self._announce(call, start, message.traits, accepted)
        if start.save is None:
            overrides = start.checkpoint != message.asked_checkpoint
            return TrainPlan(overrides=overrides, checkpoint=start.checkpoint)
        if ended := start.ended:
            del self._training[rank]  # it saves nothing, and reports no end
        return TrainPlan(
            overrides=True,
            checkpoint=start.checkpoint,
            is_ours=True,
            takes_no_step=start.takes_no_step,
            epoch_end_pending=start.save.epoch_end_pending and not ended,
            callbacks=(ended or start.save).callbacks.get(rank.number, {}),
            end_folder=ended.end_folder if ended else None,
            best_checkpoint=start.best_checkpoint,
            result=ended.results[rank.number] if ended else {},
        )

    def _announce(self, call: int, start: _Start, traits: list[str], accepted: list[str]) -> None:
        history = self._run.history
        which = f"train() call {call + 1}" if len(history.calls) > 1 else "training"
        if start.save is None:
            if reasons := sameness.why_draws_differ(traits, self._adjustments):
                self._run.say(f"{which} starts again: {sameness.exactness(reasons)}")
            return
        all_traits = {*traits, *start.save.traits}
        reasons = sameness.why_inexact(all_traits, self._adjustments, start.takes_no_step)
        if self._run.hints.digest != history.launches[0].script_digest:
            reasons.append("the script has been edited")
        step = start.save.step
        action = (
            f"had ended at step {step} and is restored"
            if start.takes_no_step
            else f"resumes after step {step}"
        )
        source = "" if start.save.is_private else f" from {shown(start.save.path)}"
        verdict = sameness.exactness(accepted + reasons)
        self._run.say(f"{which} {action}{source}: {verdict}")

    def _plan_end(self, call: int, message: TrainEnding) -> EndPlan:
        if call not in self._end_plans:
            run = self._run
            output_folder = next(iter(run.history.calls[call].values())).output_folder
            folder = run.vault.private_folder(Path(output_folder or ".")) / f"end-{call}"
            saves = should_save_end_state(
                has_checkpoint=message.has_checkpoint,
                more_calls_expected=run.hints.trains_repeatedly or call > 0,
                is_memory_tight=self._is_memory_tight(),
                died_saving_it=any(each.is_private for each in run.history.unfinished.values()),
                state_bytes=message.state_bytes,
                free_disk_bytes=shutil.disk_usage(nearest_existing(folder)).free,
            )
            self.private_folders += [f"{folder}/"] * saves
            end_folder = run.journal.folder / f"end-{call}"
            self._end_plans[call] = EndPlan(str(end_folder), str(folder) if saves else None)
        return self._end_plans[call]

    def _end(self, rank: Rank, message: TrainEnded) -> None:
        run = self._run
        call = self._training.pop(rank)
        endings = self._endings.setdefault(call, {})
        endings[rank.number] = message
        saves = run.history.candidates(call)
        if len(endings) < rank.world_size or not saves or saves[0].step != message.step:
            return
        best = None
        if message.best_checkpoint and not saves[0].is_private:
            best = next((save for save in saves if save.path == message.best_checkpoint), None)
            if best is None:
                return
        record = CallEnded(
            call=call,
            save=saves[0].serial,
            best_save=best.serial if best else None,
            end_folder=self._end_plans[call].end_folder,
            results={number: each.result for number, each in endings.items()},
            callbacks={number: each.callbacks for number, each in endings.items()},
        )
        run.journal.append(record, durable=True)
        if best:
            run.vault.keep(best)
