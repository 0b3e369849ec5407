"""Where in the script a checkpoint was made. Each process reads that before it runs the script."""

import glob
import json
import os
from dataclasses import dataclass, field
from typing import Any

from safelaunch.agent.state.source import Line
from safelaunch.protocol.loops import loop_file_names

FORMAT_VERSION = 1


@dataclass
class Position:
    """Stored with these names."""

    training: int  # how many others the process had begun before
    step: int
    world_size: int
    # The statement that each call is in, outermost first, and last the loop's header.
    stack: list[Line] = field(default_factory=list)  # empty in a Lightning fit
    packages: list[str] = field(default_factory=list)  # installed ones whose calls count there
    is_end: bool = False  # of that loop, and otherwise the top of its body
    returns_at: Line | None = None
    yields: list[Line] = field(default_factory=list)  # of the generators that are under way
    steps_at: list[Line] = field(default_factory=list)  # where optimizers have been seen to step
    loopless_steps: int = 0  # that the process had taken outside any loop
    written: list[str] = field(default_factory=list)  # the files that the training writes to
    buckets: list[list[list[int]]] = field(default_factory=list)  # of each DDP model
    logs: int = 0  # calls of `accelerator.log` since the step
    format: int = FORMAT_VERSION


def _lines(value: Any) -> Any:
    return value and [tuple(each) for each in value]


def read_position(folder: str) -> Position:
    """This rank's, or any if this process is no rank yet."""
    paths = [os.path.join(folder, loop_file_names(os.environ.get("RANK", 0))[0])]
    if not os.path.exists(paths[0]):
        paths = sorted(glob.glob(os.path.join(glob.escape(folder), loop_file_names("*")[0])))
    with open(paths[0], encoding="utf-8") as file:
        stored = json.load(file)
    if stored["format"] > FORMAT_VERSION:
        raise ValueError(f"{paths[0]} is in format {stored['format']}, of a newer safelaunch")
    stored |= {name: _lines(stored[name]) for name in ("stack", "yields", "steps_at")}
    return Position(**stored | {"returns_at": stored["returns_at"] and tuple(stored["returns_at"])})
