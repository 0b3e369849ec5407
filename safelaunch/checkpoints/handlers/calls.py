"""Tells each `Trainer.train()` call where to start."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from safelaunch.checkpoints.handlers.guard import Peers, ResumeGuard
from safelaunch.checkpoints.handlers.verdicts import Resumed, Verdicts
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.manifest import written_s
from safelaunch.checkpoints.policy import resume as exactness
from safelaunch.checkpoints.policy.calls import (
    CallStart,
    has_census,
    identify_call,
    train_plan,
    was_paused,
)
from safelaunch.checkpoints.policy.resume import edits_since
from safelaunch.errors import DifferentJobError
from safelaunch.host.files import shown
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.policy.records import LOOP_CALL, CallBegan, DataFingerprinted
from safelaunch.protocol import Message, Proceed
from safelaunch.protocol.training import (
    DataCheck,
    DataSeen,
    DataToCheck,
    StateRestored,
    StepsRedone,
    TrainBegins,
    TrainStarted,
    Trait,
    WhichData,
)
from safelaunch.ranks.server import Rank
from safelaunch.remedies.row import Adjustments


class CallHandler:
    def __init__(
        self,
        journal: Journal,
        manager: CheckpointManager,
        guard: ResumeGuard,
        hints: ScriptHints,
        nodes: Peers,
        say: Callable[[str], None],
        adjustments: Callable[[], Adjustments],
    ) -> None:
        self._history = journal.history
        self._journal = journal
        self._manager = manager
        self._guard = guard
        self._hints = hints
        self._nodes = nodes
        self._say = say
        self._adjustments = adjustments
        self._calls: list[int] = []  # in the order in which this attempt makes them
        self._begun: dict[int, int] = defaultdict(int)  # by rank, across a shell script's processes
        self._calls_of_process: dict[Rank, list[int]] = defaultdict(list)
        self._training: dict[Rank, int] = {}
        self._starts: dict[int, CallStart] = {}
        self._asked_on_retry: dict[int, str | None] = {}  # by call
        self._verdicts = Verdicts(nodes, say, adjustments)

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
        match message:
            case WhichData():
                rank.answer(self._data_to_check(rank, message.output_folder))
            case DataSeen():
                self._note_data(rank, message)
            case TrainBegins():
                call = self._begin(rank, message)
                answer = partial(self._answer, rank, call, message.asked_checkpoint)
                self._nodes.once_same(call, self._starts[call].identity, answer)
            case StateRestored() | StepsRedone():
                self._verdicts.add(self.latest_call(rank), rank, message)
                if rank.awaits_answer:
                    rank.answer(Proceed())
            case TrainStarted():
                self._confirm(self.latest_call(rank), message.step)
                rank.answer(Proceed())
            case _:
                return False
        return True

    def _next_call(self, rank: Rank, output_folder: str) -> int:
        begun = self._begun[rank.number]
        if begun < len(self._calls):
            return self._calls[begun]
        return identify_call(
            self._history, self._calls, output_folder, self._hints.trains_repeatedly
        )

    def _data_to_check(self, rank: Rank, output_folder: str | None) -> DataToCheck:
        history = self._history
        call = self._next_call(rank, output_folder) if output_folder else LOOP_CALL
        recorded = history.calls.get(call, {}).get(rank.number)
        if recorded is None or all(save.is_adopted for save in history.candidates(call)):
            return DataToCheck()
        seen = history.data.get(call, {}).get(rank.number)
        batches, is_of_a_view = (seen.batches, seen.is_of_a_view) if seen else ([], False)
        return DataToCheck(batches, is_of_a_view, list(recorded.description))

    def _note_data(self, rank: Rank, message: DataSeen) -> None:
        call = self.call_of(rank)
        earlier = self._history.data.get(call, {}).get(rank.number)
        traits = sorted({*message.traits, *(earlier.traits if earlier else ())})
        if not earlier or (earlier.traits, earlier.batches) != (traits, message.batches):
            batches, is_of_a_view = message.batches, message.is_of_a_view
            self._journal.append(
                DataFingerprinted(call, rank.number, traits, batches, is_of_a_view)
            )
        if call in self._starts and self._starts[call].save is None:
            self._warn_of_other_draws(call, traits)

    def _confirm(self, call: int, step: int) -> None:
        """Once the Trainer has loaded: only now is the resume seen."""
        start = self._starts.get(call)
        if start and start.save and step != start.save.step:
            raise DifferentJobError(
                f"stopping: the Trainer was given {shown(start.checkpoint or '')}, of step "
                f"{start.save.step}, and begins at step {step}\n--fresh starts anew"
            )

    def _answer(self, rank: Rank, call: int, asked_checkpoint: str | None) -> None:
        start = self._starts[call]
        steps_file = str(self._journal.folder / f"steps-{call}-{rank.number}")

        def answer(uses_census: bool) -> None:
            plan = train_plan(
                self._history,
                start,
                rank.number,
                asked_checkpoint=asked_checkpoint,
                steps_file=steps_file,
                uses_census=uses_census,
            )
            rank.answer(plan)

        if start.save is None:
            answer(False)
            return
        count = rank.world_size // self._nodes.count
        ranks_here = range(self._nodes.number * count, (self._nodes.number + 1) * count)
        self._nodes.vote_on_save(f"census {call}", has_census(start.save, ranks_here), True, answer)

    def _has_other_batches(self, start: CallStart) -> bool:
        """Than the attempt that saved, or than the last one."""
        since_s = start.save.time_s if start.save else self._history.attempt_began_s
        before = [each for each in self._history.begun if each.time_s < since_s][-1:]
        now = self._adjustments().get("micro_batch")
        return any(each.adjustments.get("micro_batch") != now for each in before)

    def _begin(self, rank: Rank, message: TrainBegins) -> int:
        is_first_rank = self._begun[rank.number] == len(self._calls)
        if is_first_rank:
            self._guard.other_runs.check_folder(message.output_folder)
            call = self._next_call(rank, message.output_folder)
            self._calls.append(call)
            is_retry = call in self._history.calls
            start = self._retry(call, message) if is_retry else self._first(rank, call, message)
            self._starts[call] = replace(start, is_retry=is_retry)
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
        data_traits = self._history.data_traits(call)
        checkpoint = start.checkpoint if start.save else None
        accepted = self._guard.check_same_job(record, checkpoint, message.data_check)
        if is_first_rank:
            if accepted:  # a call that had finished may have further to go now
                start = replace(start, ended=None, takes_no_step=False)
            has_changed = bool(accepted) or self._has_other_batches(start)
            start = self._starts[call] = replace(start, settings_changed=has_changed)
            self._announce(call, start, message, accepted, data_traits)
        if start.ended:
            self.leave(rank)  # it saves nothing, and reports no end
        return call

    def _first(self, rank: Rank, call: int, message: TrainBegins) -> CallStart:
        asked = message.asked_checkpoint
        if message.asked_as_call is not None:
            earlier = self._calls_of_process[rank][message.asked_as_call]
            at_first = self._starts[earlier].started_from
            if asked and asked == self._asked_on_retry.get(earlier) and asked != at_first:
                self._say(
                    f"{self._which(call)} does not start from {shown(asked)}: the script looked "
                    "that up for an earlier call, and on its first attempt it was not there"
                )
                asked = at_first
        if asked:
            self._guard.adopt(call, asked)
        elif not self._history.saves:
            self._guard.check_nothing_is_trained_over(Path(message.output_folder))
        self._guard.outputs.warn_of_foreign_checkpoints(Path(message.output_folder), asked)
        return CallStart(asked, asked)

    def _retry(self, call: int, message: TrainBegins) -> CallStart:
        history, manager = self._history, self._manager
        started_from = history.first_record(call).started_from
        self._asked_on_retry[call] = message.asked_checkpoint
        self._check_nobody_carried_on(message.asked_checkpoint)
        ended = history.ended_calls.get(call)
        if ended and not was_paused(history, history.saves[ended.save]):
            saves = [history.saves[each] for each in (ended.save, ended.best_save) if each]
            paths = [manager.good_copy(save) for save in saves]
            if all(paths) and Path(ended.end_folder).is_dir():
                for save in saves:
                    manager.keep(save)
                best = paths[1] if ended.best_save else None
                return CallStart(started_from, paths[0], saves[0], ended, best, takes_no_step=True)
        if (found := manager.newest_good(call)) is None:
            return CallStart(started_from, started_from)
        save, path = found
        manager.keep(save)
        if save.is_emergency:
            manager.mover.move_created_back()
        if save.is_adopted:
            return CallStart(started_from, path)
        if was_paused(history, save):
            return CallStart(started_from, path, save, was_paused=True)
        return CallStart(started_from, path, save, takes_no_step=save.is_last)

    def _check_nobody_carried_on(self, asked: str | None) -> None:
        """Between two launches, the user may have trained further without us."""
        history = self._history
        launched_s = history.launches[-1].time_s
        ends_s = [ending.time_s for ending in history.endings if ending.time_s < launched_s]
        if not asked or not ends_s or self._guard.resume_was_asked_for:
            return
        if ends_s[-1] < written_s(Path(asked)) < launched_s and not any(
            self._manager.good_copy(save) == asked for save in history.saves_at(asked)
        ):
            raise DifferentJobError(
                f"not resuming: the script asks for {shown(asked)}, which something else has "
                "saved since this run was cut short\n"
                "launch again with --fresh to start from there, or with --resume to ignore it"
            )

    def _which(self, call: int) -> str:
        return f"train() call {call + 1}" if call or len(self._history.calls) > 1 else "training"

    def _warn_of_other_draws(self, call: int, traits: Collection[str]) -> None:
        if reasons := exactness.why_draws_differ(traits, self._adjustments()):
            self._say(f"{self._which(call)} may differ from a plain launch: {reasons[0]}")

    def _announce(
        self,
        call: int,
        start: CallStart,
        message: TrainBegins,
        accepted: list[str],
        data_traits: set[str] | None,
    ) -> None:
        save = start.save
        if message.cannot_resume:
            self._guard.warn_of_sudden_kill(f"would start again: {message.cannot_resume}")
        if save is None:
            self._warn_of_other_draws(call, message.traits)
            return
        traits = {*message.traits, *save.traits, *[Trait.PAUSED] * start.was_paused}
        if data_traits is None and Trait.STREAMING not in traits:
            data_traits = {Trait.UNPROBED_DATA}
        traits |= data_traits or set()
        if message.data_check == DataCheck.NEVER_REPEATS:
            traits |= {Trait.RANDOM_DATA, Trait.OWN_GENERATOR}
        if start.ended or not save.epoch_end_pending:
            traits.discard(Trait.NO_EPOCH_END_REPLAY)
        reasons = []
        if save.is_emergency and self._history.script_amends_saves:
            reasons.append(f"the {save.our_kind} lacks the files that the script adds to its own")
        action = f"resumes after step {save.step}"
        if start.takes_no_step:
            action = f"had ended at step {save.step} and is restored"
        source = "" if save.is_private else f" from {shown(save.path)}"
        reasons += edits_since(self._history, self._hints, save)
        heading = f"{self._which(call)} {action}{source}"
        self._verdicts.expect(
            call, Resumed(heading, traits, accepted, reasons, start.takes_no_step)
        )
