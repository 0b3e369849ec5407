"""DeepSpeed and FSDP: set-up, saves and resumes without their spikes in host RAM.

The light paths change where bytes wait, never a collective or a file's contents. So each is safe
on one rank alone, and can step aside midway.
"""

from functools import partial
from importlib import import_module
from typing import Any

from safelaunch.agent.hooks import on_import

# Library module, and our module and function that hook it. Ours are imported only when needed.
_HOOKS = (
    ("accelerate.accelerator", "costs", "hook_accelerator"),
    ("accelerate.accelerator", "resumes", "hook_accelerator"),
    ("accelerate.accelerator", "fsdp1_saves", "hook_accelerator"),
    ("accelerate.utils.fsdp_utils", "fsdp1_saves", "hook_fsdp"),
    ("accelerate.utils.fsdp_utils", "resumes", "hook_fsdp"),
    ("deepspeed.runtime.config", "zero_settings", "hook_config"),
    ("deepspeed.runtime.engine", "costs", "hook_deepspeed"),
    ("deepspeed.runtime.engine", "nvme_resumes", "hook_engine"),
    ("deepspeed.runtime.engine", "resumes", "hook_deepspeed"),
    ("deepspeed.runtime.engine", "zero_saves", "hook_engine"),
    ("deepspeed.runtime.engine", "zero_init", "hook_engine"),
    ("deepspeed.runtime.zero.stage_1_and_2", "flattening", "hook_optimizer"),
    ("torch.distributed.checkpoint.state_dict", "fsdp2_saves", "hook_state_dict"),
    ("torch.distributed.checkpoint.state_dict", "fsdp2_resumes", "hook_state_dict"),
    ("transformers.integrations.deepspeed", "resumes", "hook_transformers"),
    ("transformers.modeling_utils", "zero_init", "hook_transformers"),
)


def _run_hook(module_name: str, function_name: str, library_module: Any) -> None:
    getattr(import_module(f"{__name__}.{module_name}"), function_name)(library_module)


def install() -> None:
    for library_module_name, module_name, function_name in _HOOKS:
        on_import(library_module_name, partial(_run_hook, module_name, function_name))
