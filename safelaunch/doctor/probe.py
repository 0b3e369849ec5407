"""Run as a job: imports each module that the agent patches, and writes down what fitted."""

import importlib
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from safelaunch.agent import hooks
from safelaunch.agent.patches import PATCHES, Patch
from safelaunch.protocol.debug import log_swallowed


def _import_error(module: str) -> Exception | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        log_swallowed()
        return error
    return None


def _row(patch: Patch, error: Exception | None) -> dict[str, object]:
    """With the fields of PatchFit."""
    problem, remark = hooks.problems.get(patch), None
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and missing.partition(".")[0] != patch.library:
        remark = f"unused without {missing}"
    elif error and not (missing and hooks.predates(patch)):
        problem = f"{type(error).__name__}: {error}"
    elif not problem and hooks.found_targets.get(patch) is None:
        remark = "not in this version"
    return {
        "library": patch.library,
        "module": patch.module,
        "target": hooks.found_targets.get(patch) or patch.target,
        "feature": patch.feature.name.lower(),
        "problem": problem,
        "remark": remark,
        "is_imported": error is None,
    }


def _rows() -> list[dict[str, object]]:
    installed = [each for each in PATCHES if each.library in sys.modules or find_spec(each.library)]
    errors = {name: _import_error(name) for name in dict.fromkeys(x.module for x in installed)}
    return [_row(patch, errors[patch.module]) for patch in installed]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_rows()))
    os._exit(0)
