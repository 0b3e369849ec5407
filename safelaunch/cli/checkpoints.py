"""`safelaunch checkpoints`: which checkpoints are good, and why not."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safelaunch.checkpoints.manifest import first_change, is_saved_over
from safelaunch.checkpoints.verify import (
    Verdict,
    deep_read_bytes,
    find_checkpoints,
    judge_all,
    problem_of,
)
from safelaunch.cli.console import printable
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import UsageError
from safelaunch.journal import JOURNAL_NAME, read_history
from safelaunch.policy.history import History
from safelaunch.policy.records import SaveBegan, Saved
from safelaunch.supervisor.state_folder import run_folders


def with_journals(verdict: Verdict, histories: Sequence[History]) -> Verdict:
    """A journal knows what the files cannot show: an unfinished save, and each file of one."""
    path = os.path.realpath(verdict.path)
    records: list[Saved | SaveBegan] = [save for each in histories for save in each.saves_at(path)]
    records += [each.unfinished[path] for each in histories if path in each.unfinished]
    if not records or (verdict.problem and not verdict.is_by_siblings):
        return verdict
    latest = max(records, key=lambda record: record.time_s)
    if isinstance(latest, SaveBegan):
        return replace(verdict, problem="its save was begun and has not finished")
    if is_saved_over(Path(path), latest.files, latest.time_s):
        return verdict
    problem = problem_of(verdict.path, latest.ranks) or first_change(Path(path), latest.files)
    return replace(verdict, problem=problem or latest.problem)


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
    histories = [read_history(folder / JOURNAL_NAME) for folder in run_folders(state_folder)]
    verdicts = [with_journals(each, histories) for each in _judge(arguments.folder, arguments.deep)]
    if arguments.json:
        rows = [
            {
                "path": str(each.path),
                "step": each.step,
                "good": not each.problem,
                "reason": each.problem,
            }
            for each in verdicts
        ]
        print(json.dumps({"schema": 1, "checkpoints": rows}, indent=2))
        return 0
    names = [printable(str(each.path)) for each in verdicts]
    width = max(map(len, names), default=0)
    for name, verdict in zip(names, verdicts, strict=True):
        judgement = f"not good: {printable(verdict.problem)}" if verdict.problem else "good"
        print(f"{name:<{width}}  {judgement}")
    if not verdicts:
        print(f"no checkpoints in {printable(str(arguments.folder))}")
    return 0
