"""What the ranks report in passing: folders, tracker runs and lines for the user."""

from collections import Counter
from pathlib import Path

from safelaunch.policy.records import TrackerRun
from safelaunch.protocol import Message, Notice, Phase, Proceed
from safelaunch.protocol.training import (
    ModelSaved,
    OutputFolder,
    TrackerOpened,
    TrackerOpens,
    TrackerPlan,
)
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.desks.calls import CallDesk
from safelaunch.supervisor.server import Rank


class NoteDesk:
    def __init__(self, run: RunContext, calls: CallDesk) -> None:
        self.model_folder: str | None = None
        self._run = run
        self._calls = calls
        self._trackers_opened: Counter[str] = Counter()

    def handle(self, rank: Rank, message: Message) -> bool:
        run = self._run
        match message:
            case Notice():
                run.say(message.text)
            case ModelSaved() if rank.number == 0:
                self.model_folder = message.path
            case OutputFolder():
                run.outputs.note(Path(message.path))
                rank.answer(Proceed())
            case TrackerOpens() if rank.phase in (Phase.TRAIN, Phase.EVALUATE, Phase.SAVE):
                # A resumed attempt skips some of these, so none can be matched.
                rank.answer(Proceed())
            case TrackerOpens():
                place = f"{message.tracker}/{rank.number}/{self._calls.latest_call(rank)}"
                self._trackers_opened[place] += 1
                key = f"{place}/{self._trackers_opened[place]}"
                first_step = self._calls.first_step(rank) if rank.phase != Phase.FINAL else None
                rank.answer(TrackerPlan(key, run.history.tracker_runs.get(key), first_step))
            case TrackerOpened():
                if run.history.tracker_runs.get(message.key) != message.run:
                    run.journal.append(TrackerRun(message.key, message.run))
            case _:
                return False
        return True
