"""One save while it is under way: who takes part, and which files are its own."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from safelaunch.checkpoints.manifest import Stamp, list_files, mirror, stamps_in
from safelaunch.journal.policy.records import Saved
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.training import SaveEnded


def renamed(path: str, source: str, target: str) -> str:
    is_affected = path == source or path.startswith(source + "/")
    return target + path[len(source) :] if is_affected else path


@dataclass
class Save:
    call: int
    step: int
    ranks: range  # of this node
    expected_ranks: int
    paths: dict[int, str] = field(default_factory=dict)  # by rank
    endings: dict[int, SaveEnded] = field(default_factory=dict)
    sealed_ranks: set[int] = field(default_factory=set)
    is_private: bool = False
    is_emergency: bool = False
    is_safety: bool = False
    is_of_files: bool = False
    was_empty: bool = False
    renamed_from: str | None = None
    moved_to: str | None = None  # the folder that the script moves its files to, one by one
    before: dict[str, Stamp] = field(default_factory=dict)  # the files in `path` as it began
    written: dict[str, list[str]] = field(default_factory=dict)  # by name: what each holds
    counters: dict[str, dict[str, int]] = field(default_factory=dict)  # by name
    added: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    sheltered: Path | None = None  # links to its files, made before the Trainer's rotation
    record: Saved | None = None

    @property
    def path(self) -> str:
        """The first rank's, which has the weights."""
        return self.paths.get(self.ranks[0]) or next(iter(self.paths.values()))

    @property
    def problem(self) -> str | None:
        return next((each.problem for each in self.endings.values() if each.problem), None)

    def whole_copy(self) -> Path:
        """Rotation by number deletes a new checkpoint at once, if a higher one lies beside it."""
        path = Path(self.path)
        if self.sheltered is None or (path / "trainer_state.json").exists():
            return path
        with suppress(OSError):  # what other ranks have written since
            mirror(path, self.sheltered, list_files(path))
        return self.sheltered

    def listed(self, copy: Path, expected: set[str]) -> set[str]:
        """Files that another node, another program or native code may have written for it.

        One that was there before, and has changed, may as well be a log.
        """
        logs = {os.path.relpath(each, self.path) for each in self.logs}
        changed = {name for name, now in stamps_in(copy).items() if now != self.before.get(name)}
        return {name for name in changed if name not in self.before or name in expected} - logs
