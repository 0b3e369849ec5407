"""What a run's records add up to."""

import math
import re
from collections.abc import Iterable
from pathlib import PurePath

from safelaunch.policy import records
from safelaunch.policy.causes import Cause
from safelaunch.policy.records import LOOP_CALL, CallBegan, Record, Saved
from safelaunch.policy.remedies.own import OWN_PREFIX

_FILE_CLOCK_LAG_S = 0.02  # file times come from a clock that lags by up to a tick


class History:
    def __init__(self, past: Iterable[Record] = ()) -> None:
        self.opened: records.RunOpened | None = None
        self.launches: list[records.Launched] = []
        self.outcome: str | None = None  # None while it runs, and after a crash
        self.stood_back: str | None = None
        self.attempts = 0
        self.first_attempt_s = 0.0
        self.attempt_began_s = math.inf  # of the latest one
        self.attempt_ended_s = -math.inf  # infinite while it runs
        self.endings: list[records.AttemptEnded] = []
        self.adjustments: dict[str, int] = {}
        self.outputs: dict[str, frozenset[str]] = {}  # what each held before the run
        self.calls: dict[int, dict[int, CallBegan]] = {}  # by call, then by rank
        self.ended_calls: dict[int, records.CallEnded] = {}
        self.saves: dict[int, Saved] = {}
        self.unfinished: dict[str, records.SaveBegan] = {}
        self.displaced: set[int] = set()  # saves whose folder was written over, or moved
        self.twins: dict[int, str] = {}
        self.script_amends_saves = False
        self.had_room = False
        self.latest_torn: str | None = None  # where it was moved to
        self.tracker_runs: dict[str, str] = {}
        self.unloadable: set[int] = set()  # saves that failed to load during the latest launch
        self.own_remedy_s = 0.0  # when a remedy of the user's last took effect
        self.set_aside: list[records.SetAside] = []  # since the newest save
        self.joined: records.Joined | None = None
        self._own_folders: set[str] = set()
        self._passed_over: set[int] = set()
        self._last_began_with: dict[str, int] = {}
        for record in past:
            self.apply(record)

    def apply(self, record: Record) -> None:
        match record:
            case records.RunOpened():
                self.opened = record
            case records.Launched():
                self.launches.append(record)
                self.outcome = None
                self.unloadable.clear()
                self._passed_over.clear()
            case records.Joined():
                self.joined = record
            case records.DiskProbed():
                self._own_folders.discard(record.folder)
                if not record.is_shared:
                    self._own_folders.add(record.folder)
            case records.PassedOver():
                self._passed_over.update(record.saves)
                for call in record.ended_calls:
                    self.ended_calls.pop(call, None)
            case records.StoodBack():
                self.stood_back = record.reason
            case records.LaunchEnded():
                self.outcome = record.outcome
            case records.AttemptBegan():
                self.attempts = record.number or self.attempts + 1
                if any(
                    name.startswith(OWN_PREFIX) and name not in self._last_began_with
                    for name in record.adjustments
                ):
                    self.own_remedy_s = record.time_s
                self._last_began_with = record.adjustments
                self.attempt_ended_s = math.inf
                self.attempt_began_s = record.time_s
                self.first_attempt_s = self.first_attempt_s or record.time_s
                self.adjustments = record.adjustments
            case records.AttemptEnded():
                self.endings.append(record)
                self.attempt_ended_s = record.time_s
                self.adjustments = record.next_adjustments
                self.had_room &= record.cause != Cause.DISK_FULL  # the user has been told
                if record.unloadable_save is not None:
                    self.unloadable.add(record.unloadable_save)
            case records.OutputSeen():
                self.outputs.setdefault(record.path, frozenset(record.names_before))
            case CallBegan():
                self.calls.setdefault(record.call, {})[record.rank] = record
            case records.CallEnded():
                self.ended_calls[record.call] = record
            case records.TrackerRun():
                self.tracker_runs[record.key] = record.run
            case _:
                self._apply_to_saves(record)

    def _apply_to_saves(self, record: Record) -> None:
        match record:
            case records.SaveBegan():
                self.unfinished[record.path] = record
                self.displaced.update(save.serial for save in self.saves_at(record.path))
            case records.SaveDisowned():
                self.unfinished.pop(record.path, None)
            case Saved():
                if earlier := self.saves.get(record.serial):
                    self.script_amends_saves |= earlier.files != record.files
                elif not record.is_adopted:
                    self.unfinished.pop(record.path, None)
                    self.ended_calls.pop(record.call, None)
                    self.set_aside.clear()
                self.saves[record.serial] = record
            case records.Kept(twin=None):
                self.twins.pop(record.serial, None)
            case records.Kept(twin=str(twin)):
                self.twins[record.serial] = twin
            case records.Compacted():
                self.displaced = set(record.displaced)
                self.script_amends_saves = record.script_amends_saves
                self.latest_torn = record.latest_torn
            case records.HadRoom():
                self.had_room = True
            case records.PutBack():
                self.displaced.discard(record.serial)
            case records.SetAside():
                self.unfinished.pop(record.path, None)
                self.displaced.update(save.serial for save in self.saves_at(record.path))
                self.set_aside.append(record)
                if record.is_disposable:
                    self.latest_torn = record.to

    def keeps_folder(self, folder: PurePath) -> bool:
        """Whether this node may move and restore files there. On a shared disk only node 0 may."""
        return self.joined is None or self.joined.node == 0 or str(folder) in self._own_folders

    def keeps(self, checkpoint: PurePath | str) -> bool:
        return self.keeps_folder(PurePath(checkpoint).parent)

    @property
    def has_passed_over(self) -> bool:
        return bool(self._passed_over)

    @property
    def has_joint_checkpoint(self) -> bool:
        """A good one that the nodes of a job saved together."""
        return any(save.mark and not save.problem for save in self.saves.values())

    def _is_ruled_out(self, save: Saved) -> bool:
        return save.serial in self.unloadable or save.serial in self._passed_over

    def is_during_attempt(self, file_time_s: float) -> bool:
        """Whether the latest attempt was running then."""
        return self.attempt_began_s - _FILE_CLOCK_LAG_S <= file_time_s <= self.attempt_ended_s

    def first_record(self, call: int) -> CallBegan:
        return next(iter(self.calls[call].values()))

    @property
    def next_serial(self) -> int:
        return max(self.saves, default=0) + 1

    def saves_at(self, path: str) -> list[Saved]:
        return [save for save in self.saves.values() if save.path == path]

    def is_torn(self, save: Saved) -> bool:
        """The engine finished, but the script had yet to add the files that it always adds."""
        return self.script_amends_saves and not save.sealed

    def candidates(self, call: int) -> list[Saved]:
        """The saves that this call could resume from, newest first."""
        saves = [save for save in self.saves.values() if save.call == call and not save.problem]
        saves = [save for save in saves if not self._is_ruled_out(save)]
        if call == LOOP_CALL:
            # Loops read their position from the folder's name, which `best` does not give.
            own = [save for save in saves if not save.is_adopted]
            if any(_is_numbered(save) for save in own):
                saves = [save for save in saves if save.is_adopted or _is_numbered(save)]
        return sorted(saves, key=lambda save: save.serial, reverse=True)

    def calls_with_saves(self) -> list[int]:
        """The one that saved last comes first."""
        newest_first = sorted(self.saves.values(), key=lambda save: save.serial, reverse=True)
        usable = (x for x in newest_first if not x.problem and x.serial not in self._passed_over)
        return list(dict.fromkeys(save.call for save in usable))

    def progress(self) -> tuple[int, int]:
        """How far the run's own checkpoints reach; it grows only with real progress."""
        saves = (save for save in self.saves.values() if not (save.problem or save.is_adopted))
        return max(((save.call, save.step) for save in saves), default=(LOOP_CALL, -1))


def _is_numbered(save: Saved) -> bool:
    return bool(re.search(r"\d", PurePath(save.path).name))
