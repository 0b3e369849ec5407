"""Run as a job: imports each module of the named libraries that the agent waits to hook."""

import importlib
import json
import os
import sys
from pathlib import Path

from safelaunch.agent.hooks import _watcher


def _import_hooked(libraries: list[str]) -> dict[str, str]:
    """By module, why it cannot be imported. Nothing if it can."""
    errors: dict[str, str] = {}
    # A hook may add further ones.
    while names := [
        name for name in _watcher.hooks if name.split(".")[0] in libraries and name not in errors
    ]:
        for name in names:
            try:
                importlib.import_module(name)
                errors[name] = ""
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"
    return errors


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_import_hooked(sys.argv[2:])))
    os._exit(0)
