"""`safelaunch checkpoints`: which checkpoints are good, and why not."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from safelaunch.checkpoints.layouts.verify import (
    UNKNOWN_LAYOUT,
    Verdict,
    deep_read_bytes,
    find_checkpoints,
    judge_all,
)
from safelaunch.checkpoints.manager import flaw
from safelaunch.checkpoints.manifest import first_change, is_saved_over, written_s
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import UsageError
from safelaunch.journal.file import JOURNAL_NAME, read_history
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.records import SaveBegan, Saved
from safelaunch.journal.runs import folders_mentioning
from safelaunch.wording import printable


def with_journals(verdict: Verdict, histories: Sequence[History], deep: bool = False) -> Verdict:
    """A journal knows what the files cannot show: an unfinished save, and each file of one."""
    path = os.path.realpath(verdict.path)
    saves = (save for history in histories for save in history.saves.values())
    records: list[Saved | SaveBegan] = [save for save in saves if save.location == path]
    records += [each.unfinished[path] for each in histories if path in each.unfinished]
    if not records:
        return verdict
    latest = max(records, key=lambda record: record.time_s)
    is_seen = isinstance(latest, SaveBegan) or bool(latest.written)
    if verdict.problem and not (verdict.is_by_siblings or is_seen):
        return verdict
    if isinstance(latest, SaveBegan) or latest.is_cut_short:
        return Verdict(verdict.path, verdict.step, "its save was begun and has not finished")
    if is_saved_over(Path(latest.path), latest.files, latest.time_s):
        return verdict
    deep &= bool(verdict.problem)  # or its bytes have been read and found good
    problem = flaw(latest, Path(latest.path), deep) or first_change(Path(latest.path), latest.files)
    return Verdict(verdict.path, verdict.step, problem or latest.problem)


def _only_in_journals(
    folder: Path, listed: Sequence[Verdict], histories: Sequence[History]
) -> list[Verdict]:
    """Saves whose names or layout no listing would recognise."""
    top, known = Path(os.path.realpath(folder)), {os.path.realpath(each.path) for each in listed}
    saves = (save for history in histories for save in history.saves.values())
    inside = {
        Path(save.location): save.step
        for save in sorted(saves, key=lambda save: save.time_s)
        if save.written and not (save.is_private or save.is_export) and save.location not in known
    }
    return [
        Verdict(folder / path.relative_to(top), step, UNKNOWN_LAYOUT, is_unverified=True)
        for path, step in inside.items()
        if path.is_relative_to(top) and path.exists()
    ]


def _judge(folder: Path, deep: bool) -> list[Verdict]:
    if not deep:
        return judge_all(folder, deep)
    from tqdm import tqdm  # type: ignore[import-untyped]

    total_bytes = sum(map(deep_read_bytes, find_checkpoints(folder)))
    units = {"unit": "iB", "unit_scale": True, "unit_divisor": 1024}
    # `disable=None` shows it on a terminal only.
    with tqdm(desc="reading", total=total_bytes, leave=False, disable=None, **units) as bar:
        return judge_all(folder, deep, bar.update)


def show_checkpoints(argv: Sequence[str]) -> int:
    parser = Parser("checkpoints", "Say which checkpoints are good.", reads_journals=True)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--deep", action="store_true", help="read every byte, and check checksums")
    arguments = parser.parse_args(argv)
    try:
        os.listdir(arguments.folder)
    except OSError as error:
        raise UsageError(f"cannot read {arguments.folder}: {error.strerror}") from error
    state_folder = settings_of(arguments).state_dir
    runs = folders_mentioning(state_folder, os.path.realpath(arguments.folder))
    histories = [read_history(folder / JOURNAL_NAME) for folder in runs]
    verdicts = _judge(arguments.folder, arguments.deep)
    if others := _only_in_journals(arguments.folder, verdicts, histories):
        verdicts = sorted(verdicts + others, key=lambda each: written_s(each.path))
    verdicts = [with_journals(each, histories, arguments.deep) for each in verdicts]
    if arguments.json:
        rows = [
            {
                "path": str(each.path),
                "step": each.step,
                "good": not each.problem,
                "reason": each.problem,
                "unverified": each.is_unverified,
            }
            for each in verdicts
        ]
        print(json.dumps({"schema": 1, "checkpoints": rows}, indent=2))
        return 0
    names = [printable(str(each.path)) for each in verdicts]
    width = max(map(len, names), default=0)
    for name, verdict in zip(names, verdicts, strict=True):
        state = "unverified" if verdict.is_unverified else "not good"
        judgement = f"{state}: {printable(verdict.problem)}" if verdict.problem else "good"
        print(f"{name:<{width}}  {judgement}")
    if not verdicts:
        print(f"no checkpoints in {printable(str(arguments.folder))}")
    return 0
