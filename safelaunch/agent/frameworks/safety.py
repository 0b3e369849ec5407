"""A rank's part in a safety checkpoint, which must neither fail the job nor change it."""

import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from safelaunch.agent.files import tracker
from safelaunch.agent.link import link, was_raised_while_waiting
from safelaunch.agent.state.kinds import is_users
from safelaunch.agent.state.process import global_generators
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.debug import log_swallowed, suppress
from safelaunch.protocol.safety import SafetyPlan, SafetySaveEnded

_MOST_PROBLEM_CHARACTERS = 300


def _random_states() -> list[tuple[Callable[[Any], object], Any]]:
    """Each global generator's state, with what sets it."""
    return [
        (each.setstate, each.getstate())
        if isinstance(each, random.Random)
        else (each.set_state, each.get_state())
        for each in global_generators().values()
    ]


def _has_scripts_code(stack: Iterable[tuple[FrameType, int]]) -> bool:
    return any(is_users(frame.f_globals.get("__name__")) for frame, _ in stack)


def _script_has_a_thread() -> bool:
    others = (y for x, y in sys._current_frames().items() if x != threading.get_ident())
    return any(_has_scripts_code(traceback.walk_stack(frame)) for frame in others)


def _flush_to_disk(folder: str) -> None:
    """The one before is about to be removed, and the machine may be what dies next."""
    for parent, _, names in os.walk(folder, topdown=False):
        for name in (*names, "."):
            with suppress(FileNotFoundError):  # another rank's, which it has renamed
                descriptor = os.open(os.path.join(parent, name), os.O_RDONLY)
                try:
                    with suppress(*[OSError] * (name == ".")):  # not every folder can be
                        os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            link.beat()


class SafetySave:
    def __init__(self, plan: SafetyPlan) -> None:
        self.folder, self.must_be_exact = plan.folder, plan.must_be_exact
        self.problem: str | None = None
        self._has_cut_script_short = False
        # A thread of the script's goes on drawing, and would get the same numbers twice.
        self._random_states = [] if _script_has_a_thread() else _random_states()

    def undo_random_draws(self) -> None:
        for set_state, state in self._random_states:
            set_state(state)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # as torch's CheckpointException is
            if isinstance(error, KeyboardInterrupt | SystemExit) or was_raised_while_waiting(error):
                raise
            log_swallowed()
            self._has_cut_script_short |= _has_scripts_code(traceback.walk_tb(error.__traceback__))
            # torch answers a full disk with a second, obscure error.
            first = error.__context__ if isinstance(error.__context__, OSError) else error
            text = f"{type(first).__name__}: {first}".partition("\n")[0]
            self.problem = self.problem or text[:_MOST_PROBLEM_CHARACTERS]

    @contextmanager
    def writing(self, folder: str) -> Iterator[None]:
        with self.noting_failure():
            yield
            _flush_to_disk(folder)

    def _write_file(self, path: str, write: Callable[[], Any]) -> Any:
        """An engine's collectives follow its writes, so a rank whose write fails must go on."""
        if not path.startswith(self.folder + "/"):
            return write()
        with self.noting_failure():
            return write()
        with suppress(OSError):  # the small files that follow need its space
            os.unlink(path)
        return None

    def run(self, write: Callable[["SafetySave"], str | None]) -> None:
        """`write` returns why it has not saved, if it has not."""
        with link.during(Phase.SAVE):
            tracker.guard_write = self._write_file
            try:
                with self.noting_failure():
                    self.problem = write(self) or self.problem
            finally:
                tracker.guard_write = None
            self.undo_random_draws()
            link.ask(SafetySaveEnded(self.problem, self._has_cut_script_short), Proceed)
