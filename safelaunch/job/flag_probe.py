"""Run as a script, in the launcher's interpreter: writes the launcher's flags to a JSON file.

It runs the real launcher up to the point where that would parse its arguments.
"""

import argparse
import gc
import json
import os
import runpy
import sys
from typing import Any, NoReturn


def _write_flags(parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            parser = action.choices["launch"]
            break
    flags = {
        spelling: [action.dest, action.nargs != 0]
        for spelling, action in parser._option_string_actions.items()
    }
    packages = (sys.modules.get(name) for name in ("accelerate", "deepspeed", "torch"))
    sources = [package.__file__ for package in packages if package]
    with open(answer_path, "w", encoding="utf-8") as answer:
        json.dump({"flags": flags, "abbreviates": parser.allow_abbrev, "sources": sources}, answer)
    os._exit(0)


if __name__ == "__main__":
    answer_path, program = sys.argv[1:]
    sys.path[0] = os.path.dirname(program)
    sys.argv = [program]
    argparse.ArgumentParser.parse_args = _write_flags  # type: ignore[assignment]
    gc.disable()  # it would only slow the imports
    runpy.run_path(program, run_name="__main__")
