"""Tells each `Trainer.train()` call where to start."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safelaunch.checkpoints.manifest import written_s
from safelaunch.policy import exactness
from safelaunch.policy.calls import CallStart, identify_call, train_plan, was_paused
from safelaunch.policy.records import LOOP_CALL, CallBegan
from safelaunch.policy.remedies.row import Adjustments
from safelaunch.policy.same_job import edits_since
from safelaunch.protocol import Message
from safelaunch.protocol.training import TrainBegins, TrainPlan, Trait
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.guard import DifferentJobError, adopt, check_same_job
from safelaunch.supervisor.naming import shown
from safelaunch.supervisor.server import Rank


class CallDesk:
    def __init__(self, run: RunContext, adjustments: Callable[[], Adjustments]) -> None:
        self._run = run
        self._adjustments = adjustments
        self._calls: list[int] = []  # in the order in which this attempt makes them
        self._begun: dict[int, int] = defaultdict(int)  # by rank, across a shell script's processes
        self._calls_of_process: dict[Rank, list[int]] = defaultdict(list)
        self._training: dict[Rank, int] = {}
        self._starts: dict[int, CallStart] = {}

    def call_of(self, rank: Rank) -> int:
        return self._training.get(rank, LOOP_CALL)

    def leave(self, rank: Rank) -> int:
        return self._training.pop(rank)

    def latest_call(self, rank: Rank) -> int:
        begun = self._begun[rank.number]
        return self._calls[begun - 1] if begun else LOOP_CALL

    def first_step(self, rank: Rank) -> int | None:
        """The first step that this rank's call logs, if it is under way."""
        start = self._starts.get(self.call_of(rank))
        return start.save.step + 1 if start and start.save else None

    def handle(self, rank: Rank, message: Message) -> bool:
        if not isinstance(message, TrainBegins):
            return False
        plan = self._begin(rank, message)
        call = self.latest_call(rank)
        self._run.nodes.once_same(call, self._starts[call].identity, lambda: rank.answer(plan))
        return True

    def _begin(self, rank: Rank, message: TrainBegins) -> TrainPlan:
        run = self._run
        is_first_rank = self._begun[rank.number] == len(self._calls)
        if is_first_rank:
            call = identify_call(
                run.history, self._calls, message.output_folder, run.hints.trains_repeatedly
            )
            self._calls.append(call)
            is_retry = call in run.history.calls
            self._starts[call] = (
                self._retry(call, message) if is_retry else self._first(rank, call, message)
            )
        self._begun[rank.number] += 1
        call = self._training[rank] = self.latest_call(rank)
        self._calls_of_process[rank].append(call)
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
                start = self._starts[call] = replace(start, ended=None, takes_no_step=False)
            self._announce(call, start, message, accepted)
        if start.ended:
            self.leave(rank)  # it saves nothing, and reports no end
        return train_plan(start, rank.number, message.asked_checkpoint)

    def _first(self, rank: Rank, call: int, message: TrainBegins) -> CallStart:
        asked = message.asked_checkpoint
        if message.asked_as_call is not None:
            asked = self._starts[self._calls_of_process[rank][message.asked_as_call]].started_from
        if asked:
            adopt(self._run, call, asked)
        self._run.outputs.warn_of_foreign_checkpoints(Path(message.output_folder), asked)
        return CallStart(asked, asked)

    def _retry(self, call: int, message: TrainBegins) -> CallStart:
        history, vault = self._run.history, self._run.vault
        started_from = history.first_record(call).started_from
        self._check_nobody_carried_on(message.asked_checkpoint)
        ended = history.ended_calls.get(call)
        if ended and not was_paused(history, history.saves[ended.save]):
            saves = [history.saves[each] for each in (ended.save, ended.best_save) if each]
            paths = [vault.good_copy(save) for save in saves]
            if all(paths) and Path(ended.end_folder).is_dir():
                for save in saves:
                    vault.keep(save)
                best = paths[1] if ended.best_save else None
                return CallStart(started_from, paths[0], saves[0], ended, best, takes_no_step=True)
        if (found := vault.newest_good(call)) is None:
            return CallStart(started_from, started_from)
        save, path = found
        vault.keep(save)
        if save.is_rescue:
            self._run.outputs.put_back_leftovers()
        if save.is_adopted:
            return CallStart(started_from, path)
        if was_paused(history, save):
            return CallStart(started_from, path, save, was_paused=True)
        return CallStart(started_from, path, save, takes_no_step=save.is_last)

    def _check_nobody_carried_on(self, asked: str | None) -> None:
        """Between two launches, the user may have trained further without us."""
        history = self._run.history
        launched_s = history.launches[-1].time_s
        ends_s = [ending.time_s for ending in history.endings if ending.time_s < launched_s]
        if not asked or not ends_s or self._run.settings.resume:
            return
        if ends_s[-1] < written_s(Path(asked)) < launched_s and not any(
            self._run.vault.good_copy(save) == asked for save in history.saves_at(asked)
        ):
            raise DifferentJobError(
                f"not resuming: the script asks for {shown(asked)}, which something else has "
                "saved since this run was cut short\n"
                "launch again with --fresh to start from there, or with --resume to ignore it"
            )

    def _announce(
        self, call: int, start: CallStart, message: TrainBegins, accepted: list[str]
    ) -> None:
        run, save = self._run, start.save
        which = f"train() call {call + 1}" if len(run.history.calls) > 1 else "training"
        if message.cannot_resume:
            run.say(f"after a sudden kill, a retry would start again: {message.cannot_resume}")
        if save is None:
            if reasons := exactness.why_draws_differ(message.traits, self._adjustments()):
                run.say(f"{which} may differ from a plain launch: {reasons[0]}")
            return
        traits = {*message.traits, *save.traits, *[Trait.PAUSED] * start.was_paused}
        reasons = exactness.why_inexact(traits, self._adjustments(), start.takes_no_step)
        if save.is_rescue and run.history.script_amends_saves:
            reasons.append("the rescue checkpoint lacks the files that the script adds to its own")
        action = f"resumes after step {save.step}"
        if start.takes_no_step:
            action = f"had ended at step {save.step} and is restored"
        source = "" if save.is_private else f" from {shown(save.path)}"
        verdict = exactness.verdict(accepted + reasons + edits_since(run.history, run.hints, save))
        run.say(f"{which} {action}{source}: {verdict}")
