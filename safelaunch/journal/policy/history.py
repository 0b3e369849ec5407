"""What a run's records add up to."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath

from safelaunch.causes import Cause
from safelaunch.journal.policy import records
from safelaunch.journal.policy.records import LOOP_CALL, OWN_PREFIX, CallBegan, Record, Saved
from safelaunch.protocol.files import Holds
from safelaunch.protocol.training import STATE_FILE_PREFIX, Trait

_FILE_CLOCK_LAG_S = 0.02  # file times come from a clock that lags by up to a tick
_DATA_TRAITS = {Trait.RANDOM_DATA, Trait.OWN_GENERATOR, Trait.UNPROBED_DATA}


class History:
    def __init__(self, past: Iterable[Record] = ()) -> None:
        self.opened: records.RunOpened | None = None
        self.launches: list[records.Launched] = []
        self.outcome: str | None = None  # None while it runs, and after a crash
        self.advice: tuple[str, ...] = ()  # that came with the outcome
        self.passive_reason: str | None = None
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
        self.backups: dict[int, str] = {}
        self.link: records.Linked | None = None
        self.link_tokens: set[str] = set()  # with those of links that are gone
        self.flushed: set[int] = set()
        self.read_back: dict[tuple[int, str, tuple[int, ...]], records.FileReadBack] = {}
        self.script_amends_saves = False
        self.had_room = False
        self.latest_torn: records.SetAside | None = None
        self.writes: dict[str, dict[str, records.FileWritten]] = {}  # by unsealed save's folder
        self.data: dict[int, dict[int, records.DataFingerprinted]] = {}  # by call, then by rank
        self.begun: list[records.AttemptBegan] = []
        self.relocated: records.Relocated | None = None
        self.tracker_runs: dict[str, str] = {}
        self.unloadable: set[int] = set()  # saves that failed to load during the latest launch
        self.own_remedy_s = 0.0  # when a remedy of the user's last took effect
        self.set_aside: list[records.SetAside] = []  # since the newest save
        self.joined: records.Joined | None = None
        self.leak: str | None = None
        self._serials_at: dict[str, list[int]] = {}  # of the saves that have lain at each path
        self._own_folders: set[str] = set()
        self._passed_over: set[int] = set()
        self._last_began_with: dict[str, int] = {}
        self._probed_traits: dict[int, set[str]] = {}
        for record in past:
            self.apply(record)

    def apply(self, record: Record) -> None:
        match record:
            case records.RunOpened():
                self.opened = record
            case records.Launched():
                self.launches.append(record)
                self.outcome, self.advice = None, ()
                self.unloadable.clear()
                self._passed_over.clear()
                self.read_back = {x: y for x, y in self.read_back.items() if not y.problem}
            case records.Relocated():
                self.relocated = record
            case records.DataFingerprinted():
                self.data.setdefault(record.call, {})[record.rank] = record
            case records.Joined():
                self.joined = record
            case records.LeakNamed():
                self.leak = record.text or None
            case records.DiskProbed():
                self._own_folders.discard(record.folder)
                if not record.is_shared:
                    self._own_folders.add(record.folder)
            case records.PassedOver():
                self._passed_over.update(record.saves)
                for call in record.ended_calls:
                    self.ended_calls.pop(call, None)
            case records.WentPassive():
                self.passive_reason = record.reason
            case records.LaunchEnded():
                self.outcome, self.advice = record.outcome, record.advice
            case records.AttemptBegan():
                self.attempts = record.number or self.attempts + 1
                if any(
                    name.startswith(OWN_PREFIX) and name not in self._last_began_with
                    for name in record.adjustments
                ):
                    self.own_remedy_s = record.time_s
                self._last_began_with = record.adjustments
                self.begun.append(record)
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
                if self.launches and not self.launches[-1].run_folder:
                    self._probed_traits[record.call] = set(record.traits) & _DATA_TRAITS
            case records.CallEnded():
                self.ended_calls[record.call] = record
            case records.Linked():
                self.link = record
                self.link_tokens.add(record.token)
            case records.Unlinked():
                self.link = None
            case records.TrackerRun():
                self.tracker_runs[record.key] = record.run
            case _:
                self._apply_to_saves(record)

    def _apply_to_saves(self, record: Record) -> None:
        match record:
            case records.SaveBegan():
                self.unfinished[record.path] = record
                if record.continues is None:
                    self.writes.pop(record.path, None)
                if self.joined or not record.is_observed:  # we do not see each of its writes
                    self.displaced.update(save.serial for save in self.saves_at(record.path))
            case records.FileWritten():
                self._apply_write(record)
            case records.SaveDisowned():
                self.unfinished.pop(record.path, None)
                self.writes.pop(record.path, None)
            case Saved():
                self._apply_save(record)
            case records.Kept(backup=None):
                self.backups.pop(record.serial, None)
            case records.Kept(backup=str(backup)):
                self.backups[record.serial] = backup
            case records.Compacted():
                self.displaced = set(record.displaced)
                self.script_amends_saves = record.script_amends_saves
            case records.Flushed():
                self.flushed.add(record.serial)
            case records.FileReadBack():
                self.read_back[record.serial, record.name, record.version] = record
            case records.HadRoom():
                self.had_room = True
            case records.PutBack():
                self.displaced.discard(record.serial)
            case records.SetAside():
                self.unfinished.pop(record.path, None)
                self.writes.pop(record.path, None)
                moved = (x for x in self.saves.values() if x.location == record.path)
                self.displaced.update(save.serial for save in moved)
                self.set_aside.append(record)
                if record.torn:
                    self.latest_torn = record

    def _apply_save(self, save: Saved) -> None:
        earlier = self.saves.get(save.serial)
        if earlier:
            if earlier.files != save.files:
                self.flushed.discard(save.serial)
            names = earlier.files.keys() ^ save.files.keys()
            self.script_amends_saves |= any(STATE_FILE_PREFIX not in name for name in names) or (
                not save.written and earlier.files != save.files
            )
        elif not save.is_adopted:
            self.ended_calls.pop(save.call, None)
            self.set_aside.clear()
        if not (save.is_adopted or save.is_cut_short or (earlier and earlier.sealed)):
            self.unfinished.pop(save.path, None)
            if save.sealed:
                self.writes.pop(save.path, None)
        self.saves[save.serial] = save
        if save.serial not in (serials := self._serials_at.setdefault(save.path, [])):
            serials.append(save.serial)

    def _apply_write(self, write: records.FileWritten) -> None:
        self.writes.setdefault(write.folder, {})[write.name] = write
        began, saves = self.unfinished.get(write.folder), self.saves_at(write.folder)
        own = began.continues if began else saves[-1].serial if saves else None
        self.displaced.update(x.serial for x in saves if write.name in x.files and x.serial != own)

    def is_in_project(self, path: PurePath | str) -> bool:
        return self.relocated is None or PurePath(path).is_relative_to(self.relocated.root)

    def owns(self, record: Saved | records.SaveBegan | records.SetAside | records.Linked) -> bool:
        """In a copy of a project, what an earlier record names outside it is the original's."""
        is_own = self.relocated is None or record.time_s > self.relocated.time_s
        return is_own or self.is_in_project(record.path)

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

    def is_during_run(self, file_time_s: float) -> bool:
        """Whether any of its attempts was running then."""
        began = [x.time_s for x in self.begun if x.time_s - _FILE_CLOCK_LAG_S <= file_time_s]
        return bool(began) and not any(began[-1] < x.time_s < file_time_s for x in self.endings)

    @property
    def has_only_safety_saves_of_one_launch(self) -> bool:
        return len(self.launches) == 1 and all(save.is_safety for save in self.saves.values())

    def save_folders(self) -> set[str]:
        """Where its checkpoints go: a Trainer's output folder, or what holds a loop's saves."""
        folders = {self.first_record(call).output_folder for call in self.calls}
        for save in self.saves.values():
            if save.call == LOOP_CALL and not save.is_adopted:
                parent = PurePath(save.location).parent
                project = parent.parent if parent.name == "checkpoints" else parent  # accelerate's
                folders |= {save.location, str(parent), str(project)}
        if self.link:
            folders.add(str(PurePath(self.link.path).parent))
        return {each for each in folders if each}

    def data_traits(self, call: int) -> set[str] | None:
        """None if no fetch was seen. Before there were fingerprints, the call's record had them."""
        if seen := self.data.get(call):
            return {trait for each in seen.values() for trait in each.traits}
        return self._probed_traits.get(call)

    def first_record(self, call: int) -> CallBegan:
        return next(iter(self.calls[call].values()))

    @property
    def next_serial(self) -> int:
        return max(self.saves, default=0) + 1

    def saves_at(self, path: str) -> list[Saved]:
        saves = (self.saves[serial] for serial in sorted(self._serials_at.get(path, ())))
        return [save for save in saves if save.path == path]

    def is_torn(self, save: Saved) -> bool:
        """The engine finished, but the script had yet to add the files that it always adds."""
        if save.written:
            began = self.unfinished.get(save.path)
            return save.is_cut_short or (began is not None and began.continues == save.serial)
        return self.script_amends_saves and not save.sealed

    def candidates(self, call: int) -> list[Saved]:
        """The saves that this call could resume from, newest first."""
        saves = [save for save in self.saves.values() if save.call == call and save.is_usable]
        saves = [save for save in saves if not self._is_ruled_out(save)]
        if call == LOOP_CALL:
            # Loops read their position from the name, which `best` does not give.
            for is_better in (_has_weights, _has_optimizer, _gives_position):
                saves = _preferring(saves, is_better)
        return sorted(saves, key=lambda save: save.serial, reverse=True)

    def calls_with_saves(self) -> list[int]:
        """The one that saved last comes first."""
        newest_first = sorted(self.saves.values(), key=lambda save: save.serial, reverse=True)
        usable = (x for x in newest_first if x.is_usable and x.serial not in self._passed_over)
        return list(dict.fromkeys(save.call for save in usable))

    def loop_checkpoints(self) -> list[Saved]:
        """Ours that a hand-written loop could resume from, newest first."""
        calls = (call for call in self.calls_with_saves() if call < LOOP_CALL)
        return [save for call in calls for save in self.candidates(call)]

    def progress(self) -> tuple[int, int]:
        """How far the run's own checkpoints reach; it grows only with real progress."""
        saves = (save for save in self.saves.values() if save.is_usable and not save.is_adopted)
        reached = ((max(save.call, LOOP_CALL), save.step) for save in saves)
        return max(reached, default=(LOOP_CALL, -1))


def _is_numbered(save: Saved) -> bool:
    return bool(re.search(r"\d", PurePath(save.location).name))


def _gives_position(save: Saved) -> bool:
    return Holds.COUNTER in save.holds or _is_numbered(save)


def _has_weights(save: Saved) -> bool:
    return Holds.WEIGHTS in save.holds or not save.holds


def _has_optimizer(save: Saved) -> bool:
    return Holds.OPTIMIZER in save.holds or not save.holds


def _preferring(saves: list[Saved], is_better: Callable[[Saved], bool]) -> list[Saved]:
    if not any(is_better(save) for save in saves if not save.is_adopted):
        return saves
    return [save for save in saves if save.is_adopted or is_better(save)]
