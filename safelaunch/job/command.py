"""A launch command, split as its launcher would split it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    launcher: str  # accelerate, torchrun, deepspeed or none
    launcher_args: tuple[str, ...]  # as typed, less our own flags
    # The launcher's flags that were given, by argparse destination (`num_processes`,
    # `nproc_per_node`, `num_gpus`). A switch is True; a value is the text as typed.
    options: Mapping[str, str | bool]
    script: str  # a path, a module, or a program; under `none`, the command's first word
    script_args: tuple[str, ...]

    @property
    def is_module(self) -> bool:
        return bool(self.options.get("module"))

    @property
    def is_program(self) -> bool:
        return self.launcher == "none" or bool(self.options.get("no_python"))
