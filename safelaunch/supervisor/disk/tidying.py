"""Putting the output folders in order between attempts."""

import os
from pathlib import Path

from safelaunch.policy.records import LOOP_CALL
from safelaunch.supervisor.context import RunContext
from safelaunch.supervisor.disk.settling import Settler
from safelaunch.supervisor.disk.unseen import record_unseen_saves


def settle(run: RunContext) -> list[str]:
    if (folder := run.settings.checkpoint_dir) and run.nodes.count == 1:
        record_unseen_saves(run.journal, Path(os.path.realpath(folder)))
    elif folder and not (run.hints.saves_state or set(run.history.calls) - {LOOP_CALL}):
        run.stand_back("on several nodes, we cannot judge saves by --checkpoint-dir alone")
    return run.nodes.settle(Settler(run.journal, run.vault).settle)


def clear(run: RunContext) -> list[str]:
    history = run.history
    if history.stood_back:
        return []
    found = filter(None, map(run.vault.newest_good, history.calls_with_saves()))
    newest = [save for save, _ in found]
    folders = [save.path for save in newest if not save.is_private]
    if any(save.is_rescue for save in newest):  # beside it may lie saves of the weights alone
        public = (save.path for save in history.saves.values() if not save.is_private)
        folders += filter(os.path.exists, public)
    return run.outputs.clear_leftovers(folders)
