"""The attributes of a Trainer's callbacks that training has changed, saved and put back.

The callbacks stay the same objects, since the script may hold references to them.
"""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

_MOST_ATTRIBUTE_CHARACTERS = 64 * 1024
_MOST_ITEMS_SEARCHED = 32


def _as_json(value: Any) -> str | None:
    """None for a value that JSON would not give back as it is."""
    try:
        text = json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return None
    return text if len(text) <= _MOST_ATTRIBUTE_CHARACTERS and json.loads(text) == value else None


class CallbackStates:
    def __init__(self, trainer: Any) -> None:
        """Make this just after `on_train_begin`, which a retry runs again."""
        self._trainer = trainer
        self._trained_at_start = self._trained()
        self._at_start = {
            key: {name: self._mark(value) for name, value in vars(callback).items()}
            for key, callback in self._callbacks().items()
        }

    def _trained(self) -> list[bool]:
        return [weight.requires_grad for weight in self._trainer.model.parameters()]

    def model_has_changed(self) -> bool:
        return self._trained() != self._trained_at_start

    def _callbacks(self) -> dict[str, Any]:
        seen: Counter[str] = Counter()
        callbacks = {}
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            # The rest of transformers' own are progress bars and trackers.
            is_stock = type(callback).__module__.startswith("transformers.")
            if hasattr(callback, "__dict__") and (not is_stock or name == "EarlyStoppingCallback"):
                seen[name] += 1
                callbacks[f"{name}/{seen[name]}"] = callback
        return callbacks

    def _tensors_in(self, value: Any, depth: int = 3) -> Iterator[Any]:
        import torch

        trainer = self._trainer
        if torch.is_tensor(value):
            yield value
        elif depth and not any(
            value is each for each in (trainer, trainer.model, trainer.model_wrapped)
        ):
            if isinstance(value, torch.nn.Module):
                items = value.parameters()
            elif isinstance(value, list | tuple):
                items = value
            else:
                items = (
                    value if isinstance(value, dict) else getattr(value, "__dict__", {})
                ).values()
            for item in islice(items, _MOST_ITEMS_SEARCHED):
                yield from self._tensors_in(item, depth - 1)

    def _mark(self, value: Any) -> object:
        """Something that differs once the value has been replaced, grown or written to."""
        if (text := _as_json(value)) is not None:
            return text
        # Only plain tensors: reading a sharded one could start a collective.
        tensors = (
            each
            for each in self._tensors_in(value)
            if type(each).__name__ in ("Tensor", "Parameter")
        )
        samples = [
            repr(tensor.detach().reshape(-1)[-4:].tolist())
            for tensor in islice(tensors, _MOST_ITEMS_SEARCHED)
            if not (tensor.is_meta or tensor.is_sparse)
        ]
        return id(value), len(value) if isinstance(value, dict | list | set) else 0, samples

    def capture(self) -> tuple[dict[str, Any], bool]:
        """The changed attributes, and whether that is all of the state."""
        states, is_whole = {}, True
        for key, callback in self._callbacks().items():
            at_start = self._at_start.get(key, {})
            changed = {
                name: value
                for name, value in vars(callback).items()
                if self._mark(value) != at_start.get(name)
            }
            # Half of a state could crash the callback. And one that remembers having unfrozen
            # a layer would not do it again. Then take only what it exports itself.
            if changed and (_as_json(changed) is None or self.model_has_changed()):
                export = getattr(callback, "state", None)
                changed = export().get("attributes", {}) if callable(export) else {}
                if not changed or _as_json(changed) is None:
                    changed, is_whole = {}, False
            if changed:
                states[key] = changed
        return states, is_whole

    def restore(self, states: dict[str, Any]) -> None:
        for key, callback in self._callbacks().items():
            for name, value in json.loads(json.dumps(states.get(key, {}))).items():
                current = getattr(callback, name, None)
                if isinstance(current, list) and isinstance(value, list):
                    current[:] = value
                elif isinstance(current, dict) and isinstance(value, dict):
                    current.clear()
                    current.update(value)
                else:
                    setattr(callback, name, value)
