"""A folder's checkpoints, ours included, as their files and the journals together show them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from safelaunch.checkpoints.layouts.verify import UNKNOWN_LAYOUT, Verdict
from safelaunch.checkpoints.link_record import links_in, read_link
from safelaunch.checkpoints.manager import flaw, output_folder_of
from safelaunch.checkpoints.manifest import first_change, is_saved_over, written_s
from safelaunch.host.files import shown
from safelaunch.journal.file import JOURNAL_NAME, read_records
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import SaveBegan, Saved
from safelaunch.journal.runs import folders_mentioning

Latest = dict[str, Saved | SaveBegan]  # by location
_ABOUT_SAVES = (Saved, SaveBegan, records.SaveDisowned, records.SetAside)
_ABOUT_FOLDERS = (records.CallBegan, records.OutputSeen)


def _note_latest(latest: Latest, history: History) -> None:
    own: Latest = {x.location: x for x in sorted(history.saves.values(), key=lambda x: x.time_s)}
    for path, record in chain(own.items(), history.unfinished.items()):
        if path not in latest or latest[path].time_s < record.time_s:
            latest[path] = record


def with_journals(
    verdict: Verdict, known: Mapping[str, Saved | SaveBegan], deep: bool = False
) -> Verdict:
    """A journal knows what the files cannot show: an unfinished save, and each file of one."""
    if (latest := known.get(os.path.realpath(verdict.path))) is None:
        return verdict
    is_seen = isinstance(latest, SaveBegan) or bool(latest.written)
    if verdict.problem and not (verdict.is_by_siblings or is_seen):
        return verdict
    if isinstance(latest, SaveBegan) or latest.is_cut_short:
        return Verdict(verdict.path, verdict.step, "its save was begun and has not finished")
    change = first_change(Path(latest.path), latest.files)
    if not (change or verdict.problem):  # it was judged when it was saved
        return Verdict(verdict.path, verdict.step, latest.problem)
    if change and is_saved_over(Path(latest.path), latest.files, latest.time_s):
        return verdict
    deep &= bool(verdict.problem)  # or its bytes have been read and found good
    problem = flaw(latest, Path(latest.path), deep) or change
    return Verdict(verdict.path, verdict.step, problem or latest.problem)


def _only_in_journals(folder: Path, listed: Iterable[Verdict], latest: Latest) -> list[Verdict]:
    """Saves whose names or layout no listing would recognise."""
    top, known = Path(os.path.realpath(folder)), {os.path.realpath(each.path) for each in listed}
    inside = {
        Path(path): save.step
        for path, save in latest.items()
        if isinstance(save, Saved)
        and save.written
        and not (save.is_private or save.is_export or path in known)
    }
    return [
        Verdict(folder / path.relative_to(top), step, UNKNOWN_LAYOUT, is_unverified=True)
        for path, step in inside.items()
        if path.is_relative_to(top) and path.exists()
    ]


def _kept_for(folder: Path, history: History) -> Iterator[Saved]:
    for save in history.saves.values():
        is_ours = save.is_emergency and not save.is_export and os.path.exists(save.path)
        if is_ours and output_folder_of(history, save.call) == folder:
            yield save


def _ours(folder: Path, kept: Iterable[Saved], deep: bool) -> Iterator[Verdict]:
    """One that is linked into the folder is listed there."""
    linked = set()
    for link in filter(None, (read_link(folder), *links_in(folder))):
        if link.record is None:
            yield Verdict(link.path, link.step, link.problem(), is_unverified=True)
        elif link.holds_checkpoint:
            save = History(link.record.past).saves[link.record.serial]
            path, problem = link.path / link.record.folders[save.serial], link.problem(deep)
            linked |= {save.time_s} if problem is None else set()
            yield Verdict(path, link.step, problem, our_kind=save.our_kind)
    for save in kept:
        if save.time_s not in linked:
            path = Path(save.path)
            problem = save.problem or flaw(save, path, deep) or first_change(path, save.files)
            yield Verdict(Path(shown(path)), save.step, problem, our_kind=save.our_kind)


def complete(
    folder: Path, verdicts: list[Verdict], state_folder: Path, deep: bool
) -> list[Verdict]:
    """Adds what the journals know to the verdicts on the folder's own files. Oldest first."""
    real_folder, latest, kept = Path(os.path.realpath(folder)), Latest(), list[Saved]()
    for run in folders_mentioning(state_folder, str(real_folder)):
        history = History(read_records(run / JOURNAL_NAME, *_ABOUT_SAVES, *_ABOUT_FOLDERS))
        _note_latest(latest, history)
        kept += _kept_for(real_folder, history)
    if others := _only_in_journals(folder, verdicts, latest):
        verdicts = sorted(verdicts + others, key=lambda each: written_s(each.path))
    verdicts = [with_journals(each, latest, deep) for each in verdicts]
    for ours in _ours(folder, kept, deep):
        saved_s, place = written_s(ours.path), len(verdicts)
        while place and _is_later(verdicts[place - 1], ours, saved_s):
            place -= 1
        verdicts.insert(place, ours)
    return verdicts


def _is_later(verdict: Verdict, ours: Verdict, saved_s: float) -> bool:
    """A copy has new times, and an epoch's number is no step, so both must say so."""
    return (verdict.step or 0) > (ours.step or 0) and written_s(verdict.path) >= saved_s
