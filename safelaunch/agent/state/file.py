"""A rank's state file: a ZIP archive with `index.json` and a member for each run of raw bytes."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Mapping
from typing import IO, Any

from safelaunch.agent.state.changes import Change
from safelaunch.agent.state.encoding import Table
from safelaunch.agent.state.restore import Saved
from safelaunch.protocol.debug import suppress

FORMAT_VERSION = 1
_INDEX = "index.json"
_DEFAULTS = vars(Change([], "", "", -1)) | {"key": None}


@dataclasses.dataclass
class Part:
    """Changes against one baseline, with the objects that they need."""

    changes: list[Change]
    table: Table
    extra: Any = None  # a further encoded value

    def trimmed(self) -> Table:
        return self.table.used_by([[change.value for change in self.changes], self.extra])

    def frozen(self) -> "Part":
        """A copy that the script's further work does not change."""
        table = self.trimmed()
        copies = {name: list(map(bytes, blob())) for name, blob in table.blobs.items()}
        blobs = {name: chunks.__iter__ for name, chunks in copies.items()}
        return Part(self.changes, Table(table.objects, dict(blobs)), self.extra)


def _stored(change: Change) -> dict[str, Any]:
    fields = vars(change).items()
    return {name: x for name, x in fields if x != _DEFAULTS[name] or name == "value"}


def write(path: str, facts: Mapping[str, Any], parts: Mapping[str, Part]) -> None:
    """Leaves no file if it fails."""
    index: dict[str, Any] = {"format": FORMAT_VERSION, "facts": facts, "parts": {}}
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in parts.items():
                table = part.trimmed()
                changes = list(map(_stored, part.changes))
                stored = {"changes": changes, "objects": table.objects, "extra": part.extra}
                index["parts"][name] = stored
                for number, blob in table.blobs.items():
                    with archive.open(f"{name}/{number}", "w", force_zip64=True) as member:
                        for chunk in blob():
                            member.write(memoryview(chunk).cast("B"))
            archive.writestr(_INDEX, json.dumps(index, separators=(",", ":")))
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


class StateFile:
    """Each member's checksum is checked as it is read."""

    def __init__(self, path: str | IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(path)
        index = json.loads(self._archive.read(_INDEX))
        if index["format"] > FORMAT_VERSION:
            raise ValueError(f"{path} is in format {index['format']}, of a newer safelaunch")
        self.facts: dict[str, Any] = index["facts"]
        self._parts: dict[str, Any] = index["parts"]

    def close(self) -> None:
        self._archive.close()

    def extra(self, name: str) -> Any:
        return self._parts[name]["extra"]

    def saved(self, name: str) -> Saved:
        part = self._parts[name]
        changes = [Change(**stored) for stored in part["changes"]]
        return Saved(changes, part["objects"], lambda blob: self._archive.open(f"{name}/{blob}"))
