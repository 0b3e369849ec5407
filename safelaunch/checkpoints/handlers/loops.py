"""Hand-written loops: sees which checkpoint the script loads, and whether it counts on from it."""

import os
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoints.handlers.guard import Peers, ResumeGuard
from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.layouts.verify import step_of
from safelaunch.checkpoints.manifest import first_change, take_manifest, written_s
from safelaunch.checkpoints.policy import resume as exactness
from safelaunch.checkpoints.policy.resume import (
    edits_since,
    variables_changed_since,
    why_loop_cannot_resume,
)
from safelaunch.checkpoints.policy.saves import has_counted_back, has_lost_count, series_of
from safelaunch.checkpoints.unseen import holds_state
from safelaunch.errors import DifferentJobError
from safelaunch.host.files import shown
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import LOOP_CALL, CallBegan, Saved
from safelaunch.protocol import Message
from safelaunch.protocol.files import FileRead, FileRename, FileWrite
from safelaunch.protocol.loops import LoopResumes
from safelaunch.protocol.training import LoadState, LoopBegins, LoopPlan, SaveBegins, StateToLoad
from safelaunch.ranks.server import Rank


def _state_files(save: Saved, copy: str) -> set[str]:
    return {str(Path(copy, name)) for name in save.written or save.files}


class LoopHandler:
    def __init__(
        self,
        history: History,
        guard: ResumeGuard,
        hints: ScriptHints,
        nodes: Peers,
        say: Callable[[str], None],
        checkpoint_dir: Path | None,
        handed: tuple[Saved, str] | None,
    ) -> None:
        self.has_ignored_checkpoint = False
        self._history = history
        self._guard = guard
        self._hints = hints
        self._nodes = nodes
        self._say = say
        self._checkpoint_dir = checkpoint_dir
        self._handed = handed
        self._handed_path = handed[0].within(handed[1]) if handed else None
        self._began = self._has_loaded = False
        self._has_earlier_saves = bool(history.saves)
        self._read: dict[str, None] = {}  # by any rank, in order
        self._resumed: Saved | None = None

    def where_to_look(self) -> tuple[list[str], str | None]:
        """The folders where a checkpoint may be read, and where `torch.save` may write one."""
        named = str(self._checkpoint_dir) if self._checkpoint_dir else None
        folders = [named] if named else []
        if self._handed:
            save, copy = self._handed
            folders += [str(Path(save.within(each)).parent) for each in (save.path, copy)]
        if self._guard.resume_was_asked_for:
            folders += self._history.outputs
        has_file_saves = self._nodes.count == 1 and not self._hints.saves_state
        return folders, named if has_file_saves else None

    def handle(self, rank: Rank, message: Message) -> bool:
        match message:
            case FileRead():
                self._note_read(message)
            case LoadState():
                self._has_loaded = True
                path = message.path or self._handed_path
                save = self._own_save(path)
                step = save.step if save else step_of(Path(path)) if path else None
                rank.answer(StateToLoad(path, step or 0, is_resume=save is not None))
            case LoopBegins():
                loaded = message.loaded_checkpoint or self._loaded_from_files()
                save = self._own_save(loaded)
                self._begin(rank, message, loaded, save)
                start = save.mark if save else loaded and Path(loaded).name
                plan = LoopPlan(save.step if save else None, knows_step=self._knows_step(save))
                self._nodes.once_same(LOOP_CALL, start, lambda: rank.answer(plan))
            case LoopResumes():  # from a checkpoint of ours, whatever the script has loaded
                self._began = self._has_loaded = True
                return False
            case SaveBegins(is_of_files=False, is_private=False) if self._began or not message.step:
                self._before_replacing(message.path)
                self._before_save(Path(message.path), message.step)
                return False  # the save itself is followed elsewhere
            case FileWrite():
                self._before_replacing(message.path)
                if not message.is_added and (message.holds or not message.key):
                    self._before_file_write(message, rank.step or 0)
                return False
            case FileRename():
                self._before_replacing(message.target)
                return False
            case _:
                return False
        return True

    def _knows_step(self, resumed: Saved | None) -> bool:
        """Not where the script may have loaded a checkpoint that we did not see."""
        may_resume = self._has_loaded or self._hints.loop_can_resume or self._checkpoint_dir
        return bool(resumed or self._history.attempts == 1 or not may_resume)

    def _note_read(self, message: FileRead) -> None:
        self._read[message.path] = None
        if not message.has_torch and (save := self._own_save(self._loaded_from_files())):
            self._say(f"attempt {self._history.attempts} resumes from {shown(save.location)}")

    def _loaded_from_files(self) -> str | None:
        """What the script has read by itself, where it does not call `load_state`."""
        history = self._history
        copies = [self._handed] if self._handed else []
        copies += ((save, save.path) for save in history.candidates(LOOP_CALL))
        for save, copy in copies:
            if not _state_files(save, copy).isdisjoint(self._read):
                return save.within(copy)
        paths = (path for path in reversed(self._read) if os.path.isfile(path))
        return next((path for path in paths if holds_state(Path(path))), None)

    def _has_loaded_nothing(self) -> bool:
        return not self._has_loaded and (self._began or self._loaded_from_files() is None)

    def _before_replacing(self, path: str) -> None:
        """A script that saves before its first step shows early that it ignores the checkpoint."""
        if self._handed and not (self._began or self.has_ignored_checkpoint):
            save = self._handed[0]
            is_its_place = path == save.location or path in _state_files(save, save.path)
            if is_its_place and self._has_loaded_nothing():
                self._check_unverified(None, None)

    def _own_save(self, path: str | None) -> Saved | None:
        """By its contents, since the script may have copied it, or changed a note beside it."""
        if path is None or (self._handed and path == self._handed_path):
            return self._handed[0] if self._handed and path else None
        history = self._history
        saves = [x for x in history.candidates(LOOP_CALL) if x.entry == "." or x.location == path]
        for save in [x for x in history.saves.values() if x.location == path][::-1] + saves[:1]:
            copy = Path(save.path if save.location == path else path)
            state = {name: save.files[name] for name in save.written or save.files}
            is_whole = not (save.is_adopted or save.problem or history.is_torn(save))
            is_displaced = save.serial in history.displaced and history.keeps(save.path)
            if is_whole and not is_displaced and state and take_manifest(copy, state) == state:
                return save
        return None

    def _check_unverified(self, loaded: str | None, started_from: str | None) -> bool:
        """For a script that has loaded none of this run's saves: whether it has a newer state."""
        history = self._history
        is_newer = loaded and loaded != started_from
        if is_newer and written_s(Path(loaded or "")) >= history.first_attempt_s > 0:
            return history.attempts > 1
        if self._handed_path:
            self.has_ignored_checkpoint = True
            found = f"the script loaded {shown(loaded) if loaded else 'no checkpoint'}"
            found += f", where this run's last good one is {shown(self._handed_path)}"
            if self._hints.loop_can_resume or self._checkpoint_dir:
                raise DifferentJobError(
                    f"stopping: {found}\n"
                    "name its resume flag with --resume-flag=FLAG, or start anew with --fresh"
                )
            self._say(f"not seen to resume: {found}")  # a restart is what the user asked for
        elif LOOP_CALL in history.calls and is_newer:
            raise DifferentJobError(
                f"stopping: the script loaded {shown(loaded or '')}, which is not this run's\n"
                "launch again with --fresh to start a new run from there"
            )
        return False

    def _begin(
        self, rank: Rank, message: LoopBegins, loaded: str | None, save: Saved | None
    ) -> None:
        history = self._history
        is_first_rank, self._began = not self._began, True
        recorded = next(iter(history.calls.get(LOOP_CALL, {}).values()), None)
        started_from = recorded.started_from if recorded else loaded
        is_unverified = save is None and self._check_unverified(loaded, started_from)
        self._resumed, self._has_loaded = save, loaded is not None
        if not (self._has_loaded or self._has_earlier_saves):
            named = [self._checkpoint_dir] if self._checkpoint_dir else []
            for folder in (*map(Path, history.outputs), *named):
                self._guard.check_nothing_is_trained_over(folder)
        record = CallBegan(LOOP_CALL, rank.number, message.description, [], started_from)
        checkpoint = save.location if save else None
        accepted = self._guard.check_same_job(record, checkpoint, message.data_check)
        if not is_first_rank:
            return
        if recorded is None and message.loaded_checkpoint and not is_unverified:
            self._guard.adopt(LOOP_CALL, message.loaded_checkpoint)
        if save and loaded:
            reasons = accepted + exactness.why_inexact(save.traits, {}, False)
            reasons += edits_since(history, self._hints, save)
            if loaded == save.location and (change := first_change(Path(save.path), save.files)):
                reasons.append(change)
            self._say(f"training resumes from {shown(loaded)}: {exactness.verdict(reasons)}")
        elif is_unverified and loaded:
            verdict = exactness.verdict(["it is unverified, since we did not see its save finish"])
            self._say(f"training resumes from {shown(loaded)}: {verdict}")
        elif reason := why_loop_cannot_resume(history, self._hints, bool(self._checkpoint_dir)):
            self._guard.warn_of_sudden_kill(
                f"could not resume this training: {reason}", is_loop=True
            )

    def _before_save(self, path: Path, step: int) -> None:
        resumed = self._resumed
        self._guard.other_runs.give_way(str(path), is_save=True)
        if not self._has_earlier_saves and self._has_loaded_nothing():
            if not self._history.saves:
                self._guard.other_runs.check_save(str(path))
            self._guard.check_nothing_is_trained_over(path.parent, series_of(path.name))
        if resumed is None or step <= resumed.step + 1:
            return
        earlier = [x for x in self._history.saves.values() if x.serial <= resumed.serial]
        changed = variables_changed_since(self._history, self._hints, resumed.time_s)
        if (
            changed
            and not self._guard.resume_was_asked_for
            and str(path.parent) not in self._history.save_folders()
        ):
            raise DifferentJobError(
                f"stopping: ${changed[0]} has changed, and so has the output folder\n"
                "launch again with --fresh to start anew, or with --resume to continue all the same"
            )
        self._check_count([x.location for x in earlier if not x.is_adopted], path)

    def _before_file_write(self, message: FileWrite, step: int) -> None:
        path, history = Path(message.path), self._history
        if message.key:
            folder = path.parent
            is_entry = (
                self._resumed.entry != "." if self._resumed else str(folder) in history.outputs
            )
            self._before_save(
                path if is_entry or series_of(path.name) != path.name else folder, step
            )
            resumed = self._resumed
            is_its_place = resumed and message.path == resumed.location and step > resumed.step + 1
            if resumed and is_its_place and has_counted_back(resumed.counters, message.counters):
                self._warn_of_lost_count(resumed, path, "with a count that it had passed")
        elif self._resumed and step > self._resumed.step + 1:  # it is about to be written over
            alike = (x for x in names_in(path.parent) if series_of(x) == series_of(path.name))
            times_s = {str(path.parent / name): written_s(path.parent / name) for name in alike}
            first_s, last_s = history.first_attempt_s, self._resumed.time_s
            earlier = [each for each, time_s in times_s.items() if first_s <= time_s <= last_s]
            if len(earlier) > 1:
                self._check_count(sorted(earlier, key=times_s.__getitem__), path)

    def _check_count(self, earlier: list[str], path: Path) -> None:
        if self._resumed and has_lost_count(earlier, str(path)):
            self._warn_of_lost_count(self._resumed, path, "which it had passed")

    def _warn_of_lost_count(self, resumed: Saved, path: Path, sign: str) -> None:
        self._say(
            f"the script seems to have lost count: it loaded {shown(resumed.location)}, "
            f"and now saves {shown(path)}, {sign}\n"
            "it will then take more steps than it was asked to, and save over its earlier files"
        )
        self._resumed = None  # once is enough
