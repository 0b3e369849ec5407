"""Reading how runs stand, in a time that hardly depends on how long their journals are."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, parse
from safelaunch.journal.heartbeat import heartbeat_path, latest_claim, parse_heartbeat
from safelaunch.journal.mailbox import read_status
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.liveness import Liveness, Sighting, is_recent, judge
from safelaunch.journal.policy.records import Record, Saved
from safelaunch.journal.policy.status import Figures
from safelaunch.journal.watcher import RunWatcher, written_s
from safelaunch.protocol.debug import suppress
from safelaunch.report.journals import is_node_0s, other_parts
from safelaunch.report.policy.standing import Standing, state_of

_RecordT = TypeVar("_RecordT", bound=Record)
_OUTLINE = (
    records.RunOpened,
    records.Joined,
    records.Launched,
    records.AttemptBegan,
    records.AttemptEnded,
    records.LaunchEnded,
)
_watcher = functools.cache(RunWatcher)


class _Life(NamedTuple):
    is_live: bool
    silent_s: float | None = None  # where nothing surer than its heartbeat's age shows that


def _backwards(data: bytes, kind: type[_RecordT]) -> Iterator[tuple[int, _RecordT]]:
    """Each record of this kind with its offset, the last first."""
    mark, at = f'"record":{{"kind":"{kind.__struct_config__.tag}"'.encode(), len(data)
    while (at := data.rfind(mark, 0, at)) >= 0:
        start, end = data.rfind(b"\n", 0, at) + 1, data.find(b"\n", at)
        for record in parse(data[start : end if end >= 0 else None])[0]:
            if isinstance(record, kind):
                yield at, record


def _outline(data: bytes) -> History:
    """Of the latest launch and attempt alone."""
    latest = filter(None, (next(_backwards(data, kind), None) for kind in _OUTLINE))
    return History(record for _, record in sorted(latest, key=lambda found: found[0]))


def _journal_of(folder: Path) -> bytes:
    try:
        with open(f"{folder}/{JOURNAL_NAME}", "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"cannot read {folder / JOURNAL_NAME}: {error.strerror}") from error


def outline_of(folder: Path) -> History:
    return _outline(_journal_of(folder))


@functools.cache
def _new_file_in(folder: str) -> os.stat_result | None:
    """It shows our uid and the time as the file system has them."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno())
    return None


def other_owner(folder: Path) -> int | None:
    """The uid of the run's owner, unless that is us."""
    with suppress(OSError):
        uid = os.stat(f"{folder}/{JOURNAL_NAME}").st_uid
        is_ours = uid == os.geteuid() or (
            (new := _new_file_in(os.path.dirname(folder))) and new.st_uid == uid
        )
        return None if is_ours else uid
    return None


def _is_alike(recorded: str, folder: str) -> bool:
    """A project may be mounted elsewhere here. A copy of it has another name."""
    return recorded.split("/")[-4:] == folder.split("/")[-4:]


def _life(folder: Path, claim: int, sighting: Sighting) -> _Life:
    if (liveness := judge(sighting)) in (Liveness.LIVE, Liveness.DEAD):
        return _Life(liveness.is_live)
    heartbeat, new = sighting.heartbeat, _new_file_in(os.path.dirname(folder))
    silent_s = sighting.now_s - heartbeat.time_s
    # The file system's clock is the same for all machines, but a copy's files are young.
    if new and _is_alike(heartbeat.folder, os.path.abspath(folder)):
        silent_s = new.st_mtime - written_s(heartbeat_path(folder, claim))
    return _Life(is_recent(heartbeat, silent_s), max(0, silent_s))


def _life_of(folder: Path, claim: tuple[int, bytes], outline: Callable[[], History]) -> _Life:
    """Does not wait, and reads the journal only of a run that has no heartbeat."""
    if heartbeat := parse_heartbeat(claim[1]):
        return _life(folder, claim[0], _watcher().by_heartbeat(folder, heartbeat))
    if (history := outline()).outcome is not None:
        return _Life(False)
    look = _watcher().look(folder, history)
    return _life(folder, claim[0], look.sighting) if look.sighting else _Life(look.liveness.is_live)


def _looks_live(folder: Path) -> bool:
    with suppress(UsageError):
        return _life_of(folder, latest_claim(folder), lambda: outline_of(folder)).is_live
    return False


def _is_in_place(save: Saved) -> bool:
    with suppress(OSError):
        sizes = ((os.stat(f"{save.path}/{x}").st_size, y[0]) for x, y in save.files.items())
        return bool(save.files) and all(now == then for now, then in sizes)
    return False


def _newest_checkpoint(data: bytes) -> Saved | None:
    seen: set[int] = set()
    newest: Saved | None = None
    for _, save in _backwards(data, Saved):
        if newest and save.serial <= newest.serial:
            break
        # A later record of a save replaces the earlier, and may follow a newer save's.
        is_whole = save.is_usable and not (save.is_cut_short or save.is_end_state)
        if save.serial not in seen and is_whole and _is_in_place(save):
            newest = save
        seen.add(save.serial)
    return newest


def _journalled_figures(data: bytes) -> Figures:
    for _, sample in _backwards(data, records.Sampled):
        used_bytes, limit_bytes = sample.used_bytes, sample.limit_bytes
        return Figures(0, sample.phase, sample.step, used_bytes=used_bytes, limit_bytes=limit_bytes)
    return Figures()


def standing_of(folder: Path) -> Standing:
    """As this one node's files tell it."""
    history = _outline(data := _journal_of(folder))
    claim, path = latest_claim(folder), os.path.abspath(folder)
    is_live, silent_s = _life_of(folder, claim, lambda: history)
    status = read_status(folder, claim[0]) if claim[0] else None
    heartbeat = parse_heartbeat(claim[1]) if is_live else None
    figures = status.figures if status and status.figures.attempt else _journalled_figures(data)
    is_in_attempt = history.attempt_ended_s == float("inf")
    if is_live and is_in_attempt and status and status.figures.attempt != history.attempts:
        figures = Figures()
    if not is_in_attempt and history.endings and history.endings[-1].last_step:
        figures = msgspec.structs.replace(figures, step=history.endings[-1].last_step)
    is_stopping = (status and status.is_stopping) or (heartbeat and heartbeat.is_stopping)
    return Standing(
        id=os.path.basename(path),
        folder=path,
        state=state_of(history.outcome, is_live),
        outcome=history.outcome,
        script=history.opened.script if history.opened else None,
        launch=next(iter(history.launches), None),
        joined=history.joined,
        attempts=history.attempts,
        last_cause=history.endings[-1].cause if history.endings else None,
        is_in_attempt=is_in_attempt,
        is_stopping=is_live and bool(is_stopping),
        silent_s=silent_s,
        figures=figures,
        checkpoint=_newest_checkpoint(data),
    )


def _fullness(part: Standing) -> float:
    return (part.figures.used_bytes or 0) / (part.figures.limit_bytes or 1)


def _across_nodes(parts: Sequence[Standing]) -> Standing:
    """Node 0 speaks for the run, with the memory of the fullest node."""
    first = min(parts, key=lambda part: part.joined.node if part.joined else 0)
    if len(parts) == 1:
        return first
    fullest = max(parts, key=_fullness)
    names = ("used_bytes", "limit_bytes", "limit_source", "growth_bytes_per_hour")
    memory = {name: getattr(fullest.figures, name) for name in names}
    return replace(
        first,
        figures=msgspec.structs.replace(first.figures, **memory),
        memory_node=fullest.joined.node if fullest.joined else 0,
    )


def standings_of(folders: Sequence[Path]) -> list[Standing]:
    """One for each run of which these folders are parts."""
    parts: dict[str, list[Standing]] = {}
    for folder in folders:
        with suppress(UsageError):  # removed meanwhile
            part = standing_of(folder)
            parts.setdefault(part.joined.run if part.joined else part.folder, []).append(part)
    return list(map(_across_nodes, parts.values()))


def _whole(folder: Path) -> Standing:
    part = standing_of(folder)
    others = other_parts(folder.absolute(), part.joined) if part.joined else ()
    return _across_nodes([part, *map(standing_of, others)])


def live_or_first(folders: Sequence[Path]) -> list[Standing]:
    """The live runs among these, or else the first run."""
    live = list(filter(_looks_live, folders))
    runs = {run.folder: run for run in map(_whole, filter(is_node_0s, live))}
    known = {run.joined.run for run in runs.values() if run.joined}
    for part in standings_of([each for each in live if not is_node_0s(each)]):
        if not (part.joined and part.joined.run in known):
            run = _whole(Path(part.folder))
            runs[run.folder] = run
    return [run for run in runs.values() if run.is_live] or [_whole(folders[0])]
