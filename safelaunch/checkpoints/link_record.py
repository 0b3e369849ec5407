"""Finding the links in an output folder, and judging each by its own record."""

import json
import re
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct

from safelaunch.checkpoints.layouts.needs import names_in
from safelaunch.checkpoints.manager import flaw
from safelaunch.checkpoints.manifest import first_change
from safelaunch.checkpoints.policy.links import (
    FORMAT,
    NAME_PREFIX,
    RECORD_NAME,
    LinkRecord,
    moved,
    stays_inside,
)
from safelaunch.journal.policy.history import History
from safelaunch.protocol.debug import log_swallowed

_NAME = re.compile(rf"{NAME_PREFIX}(\d+)(\.\d+)?")


class Link(Struct, frozen=True):
    path: Path
    step: int
    record: LinkRecord | None
    why_unread: str | None = None

    @property
    def holds_checkpoint(self) -> bool:
        """If not, the script's own was the newest, and this is only the record of its run."""
        return self.record is None or self.record.serial in self.record.folders

    def problem(self, deep: bool = False) -> str | None:
        """Why a resume could not go on from it. `deep` reads every byte."""
        if (record := self.record) is None:
            return self.why_unread
        if change := first_change(self.path, record.files):
            return change
        saves = History(record.past).saves
        copies = {serial: self.path / name for serial, name in record.folders.items()}
        if not self.holds_checkpoint:
            newest = saves[record.serial]
            path = moved(newest.path, record, self.path.parent, Path.cwd()) or newest.path
            copies[newest.serial] = Path(path)
            if change := first_change(Path(path), newest.files):
                return f"in {Path(path).name}, {change}"
        return next(filter(None, (flaw(saves[x], copy, deep) for x, copy in copies.items())), None)


def _checksum(body: object) -> int:
    return zlib.crc32(json.dumps(body).encode())


def encode(record: LinkRecord) -> bytes:
    body = msgspec.to_builtins(record, str_keys=True)
    return json.dumps({"format": FORMAT, "crc": _checksum(body), "link": body}).encode() + b"\n"


def read_record(path: Path) -> LinkRecord | str:
    """The one in this folder, or why there is none."""
    try:
        document = json.loads((path / RECORD_NAME).read_bytes())
        if document["format"] > FORMAT:
            return "a newer safelaunch wrote it: upgrade"
        if document["crc"] == _checksum(document["link"]):
            record = msgspec.convert(document["link"], LinkRecord, str_keys=True)
            history = History(record.past)
            is_complete = history.launches and {record.serial, *record.folders} <= {*history.saves}
            if is_complete and stays_inside(record):
                return record
    except FileNotFoundError:
        log_swallowed()
        return f"{RECORD_NAME} is missing"
    except OSError as error:
        log_swallowed()
        return f"{RECORD_NAME} cannot be read ({error.strerror})"
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        log_swallowed()
    return f"{RECORD_NAME} is damaged"


def _is_left_over(path: Path) -> bool:
    """What the user added to a link stays when the link is taken away."""
    names = names_in(path)
    return bool(names) and RECORD_NAME not in names and not any((path / x).is_dir() for x in names)


def read_link(path: Path) -> Link | None:
    """None if it is none. The name says only where to look: without a record, it is not whole."""
    if not (name := _NAME.fullmatch(path.name)) or not path.is_dir():
        return None
    if isinstance(record := read_record(path), str):
        return None if _is_left_over(path) else Link(path, int(name[1]), None, record)
    return Link(path, record.step, record)


def links_in(output_folder: Path) -> list[Link]:
    """Lowest step first."""
    links = filter(None, (read_link(output_folder / name) for name in names_in(output_folder)))
    return sorted(links, key=lambda link: (link.step, link.path))
