"""The checkpoints that this process is to go on from. It is made before the script begins."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from safelaunch.agent import patches
from safelaunch.agent.frameworks.loop.kept_files import KeptFiles
from safelaunch.agent.frameworks.loop.position import Position, read_position
from safelaunch.agent.hooks import apply
from safelaunch.agent.link import link
from safelaunch.agent.state.source import Line
from safelaunch.protocol import CHECKPOINT_VARIABLE, Phase, Proceed
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.loops import LoopMisfits


def misfit(reason: str) -> NoReturn:
    """The supervisor ends the attempt, so that no `finally` of the script's saves what is there."""
    link.claim_rank()
    link.ask(LoopMisfits(reason), Proceed)
    raise RuntimeError(f"safelaunch cannot resume this script: {reason}")


class Resumption:
    def __init__(self, folders: Sequence[str]) -> None:
        """One for each training, in order. All but the last are of a training's end, as a rule."""
        self._pending = [(folder, read_position(folder)) for folder in folders]
        positions = [position for _, position in self._pending]
        self.lines: set[Line] = {x for each in positions for x in (*each.stack, *each.yields)}
        self._files = KeptFiles(path for each in positions for path in each.written)
        self.newer_file: str | None = None  # with a state that the script has loaded by itself
        saved_s = max(each.stat().st_mtime for each in os.scandir(folders[-1]))
        self._since_s = saved_s, time.time()
        self._groupings = [grouping for each in positions[::-1] for grouping in each.buckets]
        if self._groupings:
            apply(patches.LOOP_BUCKETS, self._assign_buckets)

    def _assign_buckets(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from safelaunch.agent.state.buckets import Assigner

        fitting = (x for x in self._groupings if sum(map(len, x)) == len(args[0]))
        return Assigner(next(fitting, []))(original, *args, **kwargs)

    @property
    def next(self) -> tuple[str, Position] | None:
        return self._pending[0] if self._pending else None

    @property
    def is_replaying(self) -> bool:
        """From the start of the training's outermost loop until the saved position."""
        return self._files.keeps_all

    def note_loaded(self, file: Any) -> None:
        """Where we see a script's saves, the supervisor has chosen between them and ours."""
        path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        if isinstance(path, str | os.PathLike) and CHECKPOINT_VARIABLE not in os.environ:
            with suppress(OSError):
                if self._since_s[0] < os.path.getmtime(path) < self._since_s[1]:
                    self.newer_file = os.path.abspath(path)

    def give_way(self) -> int:
        """Returns the step that our last checkpoint had got to."""
        step = self._pending[-1][1].step
        self._pending.clear()
        self._files.close()
        return step

    def begin_replay(self) -> None:
        self._files.keeps_all = link.is_loading_checkpoint = True
        link.claim_rank()
        link.enter(Phase.RESUME)

    def arrive(self) -> None:
        _, position = self._pending.pop(0)
        if not self._pending:
            self._files.close()
        follows = [each for _, each in self._pending[:1] if each.training == position.training + 1]
        # What lies between two trainings has been done too.
        self._files.keeps_all = link.is_loading_checkpoint = position.is_end and bool(follows)
