"""`safelaunch checkpoints`: which checkpoints are good, and why not."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from safelaunch.checkpoints.layouts.verify import (
    Verdict,
    deep_read_bytes,
    find_checkpoints,
    judge_all,
)
from safelaunch.checkpoints.listing import complete
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import UsageError
from safelaunch.wording import printable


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
    verdicts = _judge(arguments.folder, arguments.deep)
    verdicts = complete(arguments.folder, verdicts, state_folder, arguments.deep)
    if arguments.json:
        rows = [
            {
                "path": str(each.path),
                "step": each.step,
                "good": not each.problem,
                "reason": each.problem,
                "unverified": each.is_unverified,
            }
            | ({"ours": each.our_kind} if each.our_kind else {})
            for each in verdicts
        ]
        print(json.dumps({"schema": 1, "checkpoints": rows}, indent=2))
        return 0
    names = [printable(str(each.path)) for each in verdicts]
    width = max(map(len, names), default=0)
    for name, verdict in zip(names, verdicts, strict=True):
        state = "unverified" if verdict.is_unverified else "not good"
        judgement = f"{state}: {printable(verdict.problem)}" if verdict.problem else "good"
        whose = f" (our {verdict.our_kind} of step {verdict.step})" if verdict.our_kind else ""
        print(f"{name:<{width}}  {judgement}{whose}")
    if not verdicts:
        print(f"no checkpoints in {printable(str(arguments.folder))}")
    return 0
