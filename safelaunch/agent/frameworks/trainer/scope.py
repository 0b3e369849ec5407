"""Where a Trainer's census begins, and what of that its checkpoint holds already."""

import collections
import dataclasses
import functools
import inspect
import re
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers

from safelaunch.agent.state import contents, kinds, slots
from safelaunch.agent.state.census import Scope
from safelaunch.agent.state.frames import locals_of
from safelaunch.agent.state.process import global_generators
from safelaunch.agent.state.summaries import Summariser

_WEIGHT_SAMPLE_BYTES = 2048
# We set these for a while ourselves.
_ARGUMENTS = (
    ".output_dir", ".save_total_limit", ".save_only_model", ".push_to_hub", ".save_strategy",
    ".eval_on_start", ".ignore_data_skip",
)  # fmt: skip
_TRAINERS_PUBLIC = (
    ".control", ".current_flos", ".current_gradient_accumulation_steps", ".gather_function",
    ".hub_model_id", ".is_in_train", ".jit_compilation_time", ".model_preparation_time",
    ".push_in_progress",
)  # fmt: skip
_SET_BY_EACH_SAVE = (".architectures", ".dtype", ".torch_dtype")  # in a model's config
_SET_BY_EACH_STEP = (".training", ".ds_grads_remaining", ".applied_pre_backward_ref_cnt")


@functools.cache
def _trainers_own() -> tuple[str, ...]:
    """The base class's bookkeeping, which its own resume sets up anew."""
    with open(inspect.getfile(transformers.Trainer), encoding="utf-8") as file:
        private = re.findall(r"self(\._\w+)(?::[^=\n]+)? [-+]?= ", file.read())
    return *set(private), *_TRAINERS_PUBLIC


def scripts_frames() -> list[types.FrameType]:
    """The script's own calls that are under way, outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame:
        if kinds.is_users(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _variables(frames: list[types.FrameType]) -> dict[str, Any]:
    found: dict[str, Any] = dict(slots.variables(vars(sys.modules["__main__"])))
    for frame in frames:
        code = frame.f_code
        is_a_function = code.co_flags & inspect.CO_OPTIMIZED
        named = locals_of(frame) if is_a_function else slots.variables(frame.f_globals)
        for name, value in named.items():
            found.setdefault(f" {code.co_name}:{name.strip()}", value)
    return found


def _is_fsdp1(trainer: Any) -> bool:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    return bool(trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1)


def _held_weights(trainer: Any, weights: dict[str, Any]) -> set[str]:
    """As we expect. `weight_checksums` shows after the load whether they were."""
    adapters = set(getattr(trainer.model, "peft_config", None) or ())
    if not adapters:
        return set(weights)
    if trainer.is_deepspeed_enabled:  # its optimizer has a master copy
        return {name for name, weight in weights.items() if weight.requires_grad}
    is_saved = lambda name: adapters & set(name.split(".")) and "prompt_encoder" not in name  # noqa: E731
    return set(filter(is_saved, weights))


def _optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _modules_in(model: Any) -> list[tuple[str, Any]]:
    """With the prefixes of their weights' names. `named_modules` takes ten times as long."""
    found, seen = [("", model)], {model}
    for prefix, module in found:
        for name, child in module._modules.items():
            if child is not None and child not in seen:
                seen.add(child)
                found.append((f"{prefix}{name}.", child))
    return found


def _hidden(trainer: Any, modules: Iterable[Any]) -> dict[int, Collection[str]]:
    hidden: dict[int, Collection[str]] = {}
    has_views = _is_fsdp1(trainer)  # it hangs new ones on each module at each step
    for module in modules:
        attributes = vars(module)
        views = (f".{name}" for name, each in attributes.items() if torch.is_tensor(each))
        hidden[id(module)] = (*_SET_BY_EACH_STEP, *views) if has_views else _SET_BY_EACH_STEP
        if "config" in attributes:
            hidden[id(attributes["config"])] = _SET_BY_EACH_SAVE
    return hidden | {
        id(trainer): _trainers_own(),
        id(trainer.callback_handler): (".eval_dataloader",),
        id(trainer.args): _ARGUMENTS,
        id(trainer.state): [f".{each.name}" for each in dataclasses.fields(trainer.state)],
        id(_optimizer_of(trainer)): (".state",),
    }


def _callbacks(trainer: Any) -> dict[str, Any]:
    """By class, so that a tracker which is switched on or off moves none of the others."""
    seen: collections.Counter[str] = collections.Counter()
    found = {}
    for callback in trainer.callback_handler.callbacks:
        seen[name := type(callback).__name__] += 1
        found[f" callback {seen[name]}:{name}"] = callback
    return found


class Scopes:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._frames = scripts_frames()

    def _scope(self, roots: list[dict[str, Any]], **options: Any) -> Scope:
        trainer, generators = self._trainer, global_generators()
        modules = _modules_in(trainer.model)
        named = ((x + name, y) for x, each in modules for name, y in each._parameters.items())
        first_names = {weight: name for name, weight in reversed([*named]) if weight is not None}
        weights = {sys.intern(name): weight for weight, name in reversed(first_names.items())}
        held = _held_weights(trainer, weights)
        always = list(generators.values())
        return Scope(
            [generators, *roots],
            weights,
            held,
            _hidden(trainer, (x for _, x in modules)),
            always,
            **options,
        )

    def of_training(self) -> Scope:
        trainer = self._trainer
        own = {
            " trainer:trainer": trainer,
            " trainer:model": trainer.model,
            " trainer:scaler": getattr(trainer.accelerator, "scaler", None),
            **_callbacks(trainer),
        }
        scope = self._scope([own, _variables(self._frames)])
        scope.roots.insert(0, {f" weight:model.{name}": x for name, x in scope.weights.items()})
        return scope

    def of_data(self) -> Scope:
        loader = self._trainer.callback_handler.train_dataloader
        others = (transformers.Trainer, transformers.TrainerState, torch.optim.Optimizer)
        return self._scope([{" train_dataloader": loader}], stops_at=(torch.nn.Module, *others))

    def optimizer_checksum(self) -> int:
        state: Any = getattr(_optimizer_of(self._trainer), "__dict__", {}).get("state")
        return Summariser().of([*state.values()] if kinds.is_a(state, dict) else None, 1024)

    def weight_checksums(self, scope: Scope) -> dict[str, int]:
        """DeepSpeed's and FSDP1's shards have padding, which differs between processes."""
        if self._trainer.is_deepspeed_enabled or _is_fsdp1(self._trainer):
            return {}
        return {
            name: contents.checksum(weight, _WEIGHT_SAMPLE_BYTES)
            for name, weight in scope.weights.items()
            if name in scope.held and contents.has_bytes(weight)
        }
