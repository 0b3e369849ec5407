"""Notes each lock that torch holds while it compiles an extension, such as DeepSpeed's ops.

The lock is a plain file. A compiler can take a GiB, and after a kill the file would make every
later attempt wait for ever.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from safelaunch.agent.hooks import on_import, wrap
from safelaunch.protocol import RUNTIME_DIR_VARIABLE
from safelaunch.protocol.process import BUILD_LOCK_PREFIX


def _note_of(baton: Any) -> str:
    name = f"{BUILD_LOCK_PREFIX}{os.getpid()}-{id(baton)}"
    return os.path.join(os.environ[RUNTIME_DIR_VARIABLE], name)


def _try_acquire(original: Callable[[Any], Any], baton: Any) -> Any:
    if is_held := original(baton):
        with suppress(OSError, KeyError):
            os.symlink(os.path.abspath(baton.lock_file_path), _note_of(baton))
    return is_held


def _release(original: Callable[[Any], None], baton: Any) -> None:
    with suppress(OSError, KeyError):
        os.unlink(_note_of(baton))  # first, since the next lock there may be another job's
    original(baton)


def _hook(module: Any) -> None:
    wrap(module.FileBaton, "release", _release)
    wrap(module.FileBaton, "try_acquire", _try_acquire)


def install() -> None:
    on_import("torch.utils.file_baton", _hook)
