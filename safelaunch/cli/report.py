"""`safelaunch report`: what happened in a run."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from safelaunch.cli.console import show
from safelaunch.cli.parser import Parser, settings_of
from safelaunch.errors import UsageError
from safelaunch.report.document import as_document
from safelaunch.report.journals import find_run, read_run
from safelaunch.report.page import DOCTYPE, as_page
from safelaunch.report.policy.run import summarize
from safelaunch.report.words import as_text


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("report", "Say what happened in a run.", reads_journals=True)
    about = "a run folder's name or path, or a --run-id (default: the latest run here)"
    parser.add_argument("run", metavar="RUN", nargs="?", help=about)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--html", metavar="FILE", type=Path, help="write a page with charts")
    return parser.parse_args(argv)


def _holds_something_else(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm") or not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(DOCTYPE)) not in (b"", DOCTYPE.encode())


def _write_page(path: Path, page: str) -> None:
    try:
        if _holds_something_else(path):  # as in `--html train.py`, with FILE forgotten
            raise UsageError(f"not overwriting {path}, which is no HTML page: name another file")
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _wants_colour() -> bool:
    is_refused = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused


def show_report(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    state_folder = settings_of(arguments).state_dir
    summary = summarize(read_run(find_run(arguments.run, state_folder, os.environ)), os.path.exists)
    if arguments.html:
        _write_page(arguments.html, as_page(summary))
    elif arguments.json:
        print(json.dumps(as_document(summary), indent=2))
    else:
        show(as_text(summary, use_colour=_wants_colour()))
    return 0
