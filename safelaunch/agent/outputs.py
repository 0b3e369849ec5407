"""Where the script puts its results."""

import os
from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import on_import, wrap
from safelaunch.agent.link import link
from safelaunch.protocol import Phase, Proceed
from safelaunch.protocol.training import ModelSaved, OutputFolder

# Where the output is a mount of its own, or the working directory, these lie inside it.
_OUR_FOLDERS = ("*.set-aside/*", "*.safelaunch/*", "*runs/*-*/kept/*", "*runs/*-*/set-aside/*")


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(path))


def report_output_folder(path: object) -> None:
    if isinstance(path, str | os.PathLike):
        link.ask(OutputFolder(absolute(path)), Proceed)


def _arguments_made(original: Callable[..., None], arguments: Any) -> None:
    report_output_folder(arguments.output_dir)
    original(arguments)


def _save_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    folder = args[1] if len(args) > 1 else kwargs.get("save_directory")
    if link.phase != Phase.SAVE and isinstance(folder, str | os.PathLike):
        link.tell(ModelSaved(absolute(folder)))
    return result


def _keep_ours_off_the_hub(paths_module: Any) -> None:
    # The second name is that of huggingface_hub before 0.22. Its modules share the one list.
    for name in ("DEFAULT_IGNORE_PATTERNS", "IGNORE_GIT_FOLDER_PATTERNS"):
        getattr(paths_module, name, []).extend(_OUR_FOLDERS)


def install() -> None:
    on_import("huggingface_hub.utils._paths", _keep_ours_off_the_hub)
    on_import(
        "transformers.training_args",
        lambda module: wrap(module.TrainingArguments, "__post_init__", _arguments_made),
    )
    on_import(
        "transformers.modeling_utils",
        lambda module: wrap(module.PreTrainedModel, "save_pretrained", _save_pretrained),
    )
    on_import(
        "peft.peft_model",
        lambda module: wrap(module.PeftModel, "save_pretrained", _save_pretrained),
    )
