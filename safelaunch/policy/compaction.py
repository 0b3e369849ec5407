"""A shorter journal that adds up to the same, for a run that lasts for weeks."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from safelaunch.policy import records
from safelaunch.policy.history import History
from safelaunch.policy.records import Record, Sampled

_NEWEST_SAVES_KEPT = 3
_MOST_OF_A_KIND = 300  # of attempts and launches; the first is kept too
_MOST_SAMPLES = 1500
_RESTATED = (
    records.CallEnded,
    records.Compacted,
    records.Kept,
    records.PutBack,
    records.SaveBegan,
    records.SaveDisowned,
)
_CAPPED = (
    records.AttemptBegan,
    records.AttemptEnded,
    records.Estimated,
    records.Launched,
    records.LaunchEnded,
    records.SetAside,
)


def _needed_saves(history: History, on_disk: Collection[str]) -> set[int]:
    needed = set(history.twins)
    for ended in history.ended_calls.values():
        needed |= {ended.save, ended.best_save or ended.save}
    for call in {save.call for save in history.saves.values()}:
        serials = sorted(serial for serial, save in history.saves.items() if save.call == call)
        needed.update(serials[-_NEWEST_SAVES_KEPT:])
        needed.update(save.serial for save in history.candidates(call)[:1])
    latest_at = {save.path: serial for serial, save in sorted(history.saves.items())}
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
    for kind in _CAPPED:
        of_kind = [each for each in past if isinstance(each, kind)]
        wanted += of_kind[:1] + of_kind[-_MOST_OF_A_KIND:]
    chosen = set(map(id, wanted))
    selective = (*_CAPPED, *_RESTATED, Sampled, records.Saved, records.CallBegan)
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
        *(records.Kept(serial, twin) for serial, twin in history.twins.items()),
        records.Compacted(
            sorted(history.displaced & serials), history.script_amends_saves, history.latest_torn
        ),
    ]
