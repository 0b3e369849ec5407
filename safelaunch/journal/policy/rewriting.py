"""A journal rewritten: shorter, for a run that lasts for weeks, or for a project that has moved."""

from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import Record, Sampled

_NEWEST_SAVES_KEPT = 3
_MOST_OF_A_KIND = 300  # of attempts and launches; the first is kept too
_MOST_SAMPLES = 1500
_RESTATED = (
    records.CallEnded,
    records.Compacted,
    records.FileReadBack,
    records.FileWritten,
    records.Flushed,
    records.Kept,
    records.Linked,
    records.PutBack,
    records.SaveBegan,
    records.SaveDisowned,
    records.Unlinked,
)
_CAPPED = (
    records.AttemptBegan,
    records.AttemptEnded,
    records.Estimated,
    records.Launched,
    records.LaunchEnded,
    records.LeakNamed,
    records.SetAside,
)

_PATH_FIELDS: dict[type, tuple[str, ...]] = {
    records.AttemptBegan: ("resumed_from",),
    records.CallBegan: ("started_from", "output_folder"),
    records.CallEnded: ("end_folder",),
    records.DiskProbed: ("folder",),
    records.FileWritten: ("folder",),
    records.Kept: ("backup",),
    records.Launched: ("run_folder",),
    records.Linked: ("path",),
    records.OutputSeen: ("path",),
    records.SaveBegan: ("path",),
    records.SaveDisowned: ("path",),
    records.Saved: ("path",),
    records.SetAside: ("path", "to"),
}


def _needed_saves(history: History, on_disk: Collection[str]) -> set[int]:
    needed = {*history.backups, *(history.link.folders if history.link else ())}
    for ended in history.ended_calls.values():
        needed |= {ended.save, ended.best_save or ended.save}
    for call in {save.call for save in history.saves.values()}:
        serials = sorted(serial for serial, save in history.saves.items() if save.call == call)
        needed.update(serials[-_NEWEST_SAVES_KEPT:])
        needed.update(save.serial for save in history.candidates(call)[:1])
    latest_at = {save.location: serial for serial, save in sorted(history.saves.items())}
    return needed | {serial for path, serial in latest_at.items() if path in on_disk}


def _thinned(samples: Sequence[Sampled]) -> list[Sampled]:
    """The highest in each of so many equal stretches of time."""
    if len(samples) <= _MOST_SAMPLES:
        return list(samples)
    stretch_s = (samples[-1].time_s - samples[0].time_s) / _MOST_SAMPLES or 1
    highest: dict[int, Sampled] = {}
    for sample in samples:
        key = int((sample.time_s - samples[0].time_s) // stretch_s)
        highest[key] = max(highest.get(key, sample), sample, key=lambda each: each.used_bytes)
    return list(highest.values())


def compacted(past: Sequence[Record], on_disk: Collection[str]) -> list[Record]:
    """`on_disk` holds those of the saves' paths that still exist."""
    history = History(past)
    wanted: list[Record] = [history.saves[each] for each in _needed_saves(history, on_disk)]
    wanted += _thinned([each for each in past if isinstance(each, Sampled)])
    wanted += [each for ranks in history.calls.values() for each in ranks.values()]
    wanted += [each for ranks in history.data.values() for each in ranks.values()]
    wanted += filter(None, [history.latest_torn])
    for kind in _CAPPED:
        of_kind = [each for each in past if isinstance(each, kind)]
        wanted += of_kind[:1] + of_kind[-_MOST_OF_A_KIND:]
    chosen = set(map(id, wanted))
    selective: tuple[type, ...] = (*_CAPPED, *_RESTATED, Sampled, records.Saved, records.CallBegan)
    selective += (records.DataFingerprinted,)
    kept: list[Record] = []
    attempts = 0
    for record in past:
        is_kept = id(record) in chosen or not isinstance(record, selective)
        if isinstance(record, records.AttemptBegan):
            attempts = record.number or attempts + 1
            record = replace(record, number=attempts)
        if is_kept:
            kept.append(record)
    serials = {each.serial for each in kept if isinstance(each, records.Saved)}
    return [
        *kept,
        *history.ended_calls.values(),
        *history.unfinished.values(),
        *filter(None, [history.link]),
        *(write for writes in history.writes.values() for write in writes.values()),
        *(records.Kept(serial, backup) for serial, backup in history.backups.items()),
        *map(records.Flushed, sorted(history.flushed & serials)),
        *(each for each in history.read_back.values() if each.serial in serials),
        records.Compacted(sorted(history.displaced & serials), history.script_amends_saves, None),
    ]


def _paths_in(record: Record) -> dict[str, str]:
    values = {name: getattr(record, name) for name in _PATH_FIELDS.get(type(record), ())}
    return {name: value for name, value in values.items() if value}


def with_paths(record: Record, moved: Callable[[str], str]) -> Record:
    return replace(record, **{name: moved(path) for name, path in _paths_in(record).items()})


def last_location(past: Sequence[Record], run_name: str) -> PurePath | None:
    """Where the run's folder lay. Before launches recorded that, only paths in it show it."""
    for record in reversed(past):
        for path in map(PurePath, _paths_in(record).values()):
            for folder in (path, *path.parents):
                if folder.parts[-2:] == ("runs", run_name):
                    return folder
    return None


def roots(old: PurePath, new: PurePath, cwd: PurePath) -> tuple[PurePath, PurePath]:
    """What has moved, from where to where: the project, if it holds the run's folder as it did."""
    inner = new.relative_to(cwd).parts if new.is_relative_to(cwd) else ()
    if inner and old.parts[-len(inner) :] == inner:
        return PurePath(*old.parts[: -len(inner)]), cwd
    return old, new


def relocated(past: Sequence[Record], old_root: PurePath, new_root: PurePath) -> list[Record]:
    def moved(path: str) -> str:
        is_inside = PurePath(path).is_relative_to(old_root)
        return str(new_root / PurePath(path).relative_to(old_root)) if is_inside else path

    return [with_paths(record, moved) for record in past]
