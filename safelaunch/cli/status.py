"""`safelaunch status`: what the runs here are doing."""

import json
import os
from collections.abc import Sequence

from safelaunch.cli.console import show
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.cli.steering import own_runs
from safelaunch.report.standing import live_or_first, standings_of
from safelaunch.report.status import as_entry, as_lines, as_table


def show_status(argv: Sequence[str]) -> int:
    parser = Parser("status", "Say what the runs here are doing.", reads_journals=True)
    parser.add_run("the live runs here, or else the latest")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--all", action="store_true", help="list every run, the latest first")
    arguments = parser.parse_args(argv)
    folders = own_runs(arguments.run, settings_of(arguments).state_dir, os.environ)
    runs = standings_of(folders) if arguments.all else live_or_first(folders)
    if arguments.json:
        print(json.dumps({"schema": 1, "runs": list(map(as_entry, runs))}, indent=2))
    else:
        show(as_table(runs) if arguments.all else "\n\n".join(map(as_lines, runs)))
    return 0
