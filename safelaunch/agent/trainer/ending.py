"""A `train()` call's end state: recording it, and giving it back on a retry."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from safelaunch.agent.hooks import wrapped_for_now
from safelaunch.agent.trainer.internals import call_by_name, set_for_now
from safelaunch.protocol.training import TrainPlan

_STATE_FILE = "trainer_state.json"
_ADAM_BYTES_PER_WEIGHT = 8


def state_bytes(model: Any, optimizer_bytes_per_weight: int = _ADAM_BYTES_PER_WEIGHT) -> int:
    """About what a checkpoint takes on disk."""
    return (
        sum(
            getattr(weight, "ds_numel", weight.numel())
            * (weight.element_size() + optimizer_bytes_per_weight)
            for weight in model.parameters()
            if weight.requires_grad or not hasattr(model, "peft_config")
        )
        or 1
    )


def save_private_checkpoint(trainer: Any, folder: str) -> None:
    """A full checkpoint of our own, which rotates nothing and goes to no hub."""
    with (
        set_for_now(trainer.args, output_dir=folder, save_total_limit=None),
        set_for_now(trainer.args, save_only_model=False, push_to_hub=False),
        # With any other, the Trainer may take this folder for the best checkpoint.
        set_for_now(trainer.args, save_strategy=type(trainer.args.save_strategy)("no")),
    ):
        call_by_name(trainer, "_save_checkpoint", model=trainer.model_wrapped, trial=None)


def record(trainer: Any, output: Any, end_folder: str) -> dict[str, Any]:
    """Write what a checkpoint lacks of the moment when `train()` returns."""
    os.makedirs(end_folder, exist_ok=True)
    trainer._save_rng_state(end_folder)
    if trainer.args.local_process_index == 0:
        trainer.state.save_to_json(os.path.join(end_folder, _STATE_FILE))
    # As text, since a loss may be NaN, which the journal's JSON has no word for.
    return {"output": json.dumps(list(output)), "training_mode": trainer.model.training}


def prepare_to_restore(trainer: Any, plan: TrainPlan, stack: ExitStack) -> None:
    """Keep the Trainer's own ending from logging again, or deleting a later call's saves."""

    def load_best(original: Callable[[], None]) -> None:
        if plan.best_checkpoint:  # otherwise the checkpoint holds the best weights already
            with set_for_now(trainer.state, best_model_checkpoint=plan.best_checkpoint):
                original()

    stack.enter_context(wrapped_for_now(trainer, "_load_best_model", load_best))
    stack.enter_context(wrapped_for_now(trainer, "log", lambda *_, **__: None))
    stack.enter_context(set_for_now(trainer.args, save_total_limit=None))


def restore_state(trainer: Any, end_folder: str) -> None:
    with open(os.path.join(end_folder, _STATE_FILE), encoding="utf-8") as file:
        for name, value in json.load(file).items():
            if not name.endswith("_process_zero"):
                setattr(trainer.state, name, value)


def restore_result(trainer: Any, plan: TrainPlan, end_folder: str, output: Any) -> Any:
    restore_state(trainer, end_folder)
    trainer._load_rng_state(end_folder)
    if trainer.model.training != plan.result["training_mode"]:
        trainer.model.train(plan.result["training_mode"])
    return type(output)(*json.loads(plan.result["output"]))
