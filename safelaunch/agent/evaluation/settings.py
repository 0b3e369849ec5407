"""What a Trainer's settings say of its evaluations: when they come, and what drives their need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from safelaunch.protocol.debug import suppress

_FLOAT32_BYTES = 4
_COPIES_OF_A_LAYERS_OUTPUT = 3  # as of the logits: they, their softmax, and the last batch's
_COPIES_OF_A_CACHE = 4  # keys and values, which beam search copies as it reorders them
_WORTH_NAMING_BYTES = 16 << 20
_EPOCH_ROUNDING = 1e-9


@dataclass(frozen=True)
class _Setting:
    name: str  # as the script gave it
    value: int


def tokens_in_a_row(*arguments: Any) -> int:
    """Of the batch among a step's arguments. 0 if it has no tokens."""
    values = (x for each in arguments if isinstance(each, Mapping) for x in each.values())
    tensors = (x for x in values if torch.is_tensor(x) and not (x.is_nested or x.ndim != 2))
    return max((x.shape[1] for x in tensors if not x.is_floating_point()), default=0)


def generates(trainer: Any, wants_only_loss: bool | None) -> bool:
    arguments = trainer.args
    only_loss = arguments.prediction_loss_only if wants_only_loss is None else wants_only_loss
    return bool(getattr(arguments, "predict_with_generate", False)) and not only_loss


def _generation_setting(trainer: Any, *names: str) -> _Setting | None:
    """In Seq2SeqTrainer's order: the call's, the training arguments', the model's."""
    given = getattr(trainer, "_gen_kwargs", {})
    config = getattr(trainer.model, "generation_config", None)
    for name in names:
        of_arguments = getattr(trainer.args, f"generation_{name}", None)
        if value := given.get(name) or of_arguments:
            return _Setting(f"generation_{name}" if value == of_arguments else name, value)
    found = (_Setting(name, getattr(config, name, None) or 0) for name in names)
    return next((each for each in found if each.value), None)


def _beams_and_length(trainer: Any) -> tuple[_Setting | None, _Setting | None]:
    beams = _generation_setting(trainer, "num_beams")
    return beams, _generation_setting(trainer, "max_new_tokens", "max_length")


def advice_on_a_batch(trainer: Any, tokens: int, is_generating: bool) -> list[str]:
    """On an accelerator, a batch takes next to no host RAM."""
    if trainer.args.device.type != "cpu":
        return []
    batch = _Setting("per_device_eval_batch_size", trainer.args.per_device_eval_batch_size)
    beams, length = _beams_and_length(trainer) if is_generating else (None, None)
    lower = [x for x in (beams, batch, length) if x and x.value > 1]
    shorter = [f"shorten the evaluation's sequences from {tokens} tokens"] * (tokens > 1)
    return [f"lower {each.name} from {each.value}" for each in lower] + shorter


def advice_on_predictions(trainer: Any, size_bytes: int, is_generating: bool) -> list[str]:
    if size_bytes < _WORTH_NAMING_BYTES:
        return []
    has_logits = not (is_generating or trainer.preprocess_logits_for_metrics)
    reduce = ["reduce the logits in preprocess_logits_for_metrics"] * has_logits
    return [*reduce, "evaluate on fewer rows"]


def advice_on_metrics(trainer: Any, size_bytes: int, is_generating: bool) -> list[str]:
    given = f", which is given {size_bytes >> 20:,} MiB" * (size_bytes >= _WORTH_NAMING_BYTES)
    own = [f"use less memory in compute_metrics{given}"] * bool(trainer.compute_metrics)
    return own + advice_on_predictions(trainer, size_bytes, is_generating)


def evaluates_after_next_step(trainer: Any) -> bool:
    """As the default flow will have it. It is the same on every rank."""
    arguments, state = trainer.args, trainer.state
    strategy = getattr(arguments, "eval_strategy", None) or arguments.evaluation_strategy
    step, delay = state.global_step + 1, arguments.eval_delay or 0
    is_last = step == state.max_steps
    if strategy == "steps":
        return bool(step >= delay and (is_last or step % state.eval_steps == 0))
    if strategy != "epoch":
        return False
    with suppress(TypeError):  # a stream's end is not known ahead
        batches = len(trainer.callback_handler.train_dataloader)
        epoch_end = math.floor(state.epoch + _EPOCH_ROUNDING) + 1
        epoch = state.epoch + arguments.gradient_accumulation_steps / batches
        return bool(epoch_end >= delay and (is_last or epoch + _EPOCH_ROUNDING >= epoch_end))
    return bool(is_last)


def _most_rows(datasets: Any) -> int:
    with suppress(TypeError):
        return max(map(len, datasets.values() if isinstance(datasets, dict) else [datasets]))
    return 0


def guess_need_bytes(trainer: Any, tokens: int) -> int:
    """Of host RAM, on one rank, with rows as long as the training's. Nothing is run or fetched."""
    arguments, tokens = trainer.args, max(1, tokens)
    layers = (x for x in trainer.model.modules() if isinstance(x, torch.nn.Linear))
    widths = [layer.out_features for layer in layers] or [0]
    rows = arguments.eval_batch_size
    batch_values = rows * tokens * max(widths) * _COPIES_OF_A_LAYERS_OUTPUT
    gathered_values = 0
    if trainer.compute_metrics and generates(trainer, None):
        beams, length = (each.value if each else 1 for each in _beams_and_length(trainer))
        config = trainer.model.config
        cached = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        per_beam = (tokens + length) * cached * _COPIES_OF_A_CACHE
        batch_values += rows * beams * (per_beam + max(widths) * _COPIES_OF_A_LAYERS_OUTPUT)
    elif trainer.compute_metrics and not getattr(arguments, "batch_eval_metrics", False):
        per_token = 1 if trainer.preprocess_logits_for_metrics else widths[-1]
        gathered_values = 2 * _most_rows(trainer.eval_dataset) * tokens * per_token
    return int(batch_values * (arguments.device.type == "cpu") + gathered_values) * _FLOAT32_BYTES
