"""Reading how runs stand, in a time that hardly depends on how long their journals are."""

import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, parse
from safelaunch.journal.heartbeat import heartbeat_path, latest_claim, parse_heartbeat
from safelaunch.journal.mailbox import read_status
from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.liveness import Liveness, is_recent
from safelaunch.journal.policy.records import Record, Saved
from safelaunch.journal.policy.status import Figures
from safelaunch.journal.watcher import Look, RunWatcher, written_s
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
        return (folder / JOURNAL_NAME).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {folder / JOURNAL_NAME}: {error.strerror}") from error


def outline_of(folder: Path) -> History:
    return _outline(_journal_of(folder))


@functools.cache
def _new_file_in(folder: Path) -> os.stat_result | None:
    """It shows our uid and the time as the file system has them."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno())
    return None


def other_owner(folder: Path) -> int | None:
    """The uid of the run's owner, unless that is us."""
    with suppress(OSError):
        uid = (folder / JOURNAL_NAME).stat().st_uid
        is_ours = uid == os.geteuid() or (
            (new := _new_file_in(folder.parent)) and new.st_uid == uid
        )
        return None if is_ours else uid
    return None


def _silent_s(folder: Path, look: Look) -> float | None:
    """By the file system's clock, since ours and the job's may disagree."""
    if look.sighting is None or look.liveness in (Liveness.LIVE, Liveness.DEAD):
        return None
    heartbeat, new = look.sighting.heartbeat, _new_file_in(folder.parent)
    is_original = Path(heartbeat.folder).parts[-4:] == folder.absolute().parts[-4:]
    if new and is_original:  # a copy's files are as young as the copy
        return max(0, new.st_mtime - written_s(heartbeat_path(folder, look.claim[0])))
    return max(0, look.sighting.now_s - heartbeat.time_s)


def _is_live(look: Look, silent_s: float | None) -> bool:
    if look.sighting is None or silent_s is None:
        return look.liveness.is_live
    return is_recent(look.sighting.heartbeat, silent_s)


def _looks_live(folder: Path) -> bool:
    heartbeat = parse_heartbeat(latest_claim(folder)[1])
    if heartbeat and heartbeat.has_ended:
        return False
    with suppress(UsageError):
        history = outline_of(folder)
        if heartbeat or history.outcome is None:
            look = RunWatcher().look(folder, history)
            return _is_live(look, _silent_s(folder, look))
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
    claim, contents = latest_claim(folder)
    heartbeat, is_live, silent_s = parse_heartbeat(contents), False, None
    if history.outcome is None or (heartbeat and not heartbeat.has_ended):
        look = RunWatcher().look(folder, history)
        silent_s = _silent_s(folder, look)
        is_live = _is_live(look, silent_s)
    status = read_status(folder, claim)
    figures = status.figures if status and status.figures.attempt else _journalled_figures(data)
    is_in_attempt = history.attempt_ended_s == float("inf")
    if is_live and is_in_attempt and status and status.figures.attempt != history.attempts:
        figures = Figures()
    if not is_in_attempt and history.endings and history.endings[-1].last_step:
        figures = msgspec.structs.replace(figures, step=history.endings[-1].last_step)
    is_stopping = (status and status.is_stopping) or (heartbeat and heartbeat.is_stopping)
    return Standing(
        id=folder.absolute().name,
        folder=str(folder.absolute()),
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
