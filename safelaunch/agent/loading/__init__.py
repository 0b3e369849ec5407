"""Loading models: one shared copy of the weights a node where that can be had, else turns."""

from functools import partial
from importlib import import_module
from typing import Any

from safelaunch.agent.hooks import on_import

# Library module, and our module and function that hook it. Ours are imported only when needed.
_HOOKS = (
    ("torch", "loaders", "hook_torch_load"),
    ("transformers.modeling_utils", "loaders", "hook_transformers"),
    ("diffusers.models.modeling_utils", "loaders", "hook_diffusers"),
    ("torch.distributed.utils", "broadcasts", "hook_ddp"),
    ("deepspeed.runtime.engine", "broadcasts", "hook_deepspeed"),
)


def _run_hook(module_name: str, function_name: str, library_module: Any) -> None:
    getattr(import_module(f"{__name__}.{module_name}"), function_name)(library_module)


def install() -> None:
    for library_module_name, module_name, function_name in _HOOKS:
        on_import(library_module_name, partial(_run_hook, module_name, function_name))
