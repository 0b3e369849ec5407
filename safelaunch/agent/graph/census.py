"""The census of a hand-written loop."""

import types
from collections.abc import Collection
from typing import Any

import numpy
import torch
from torch.nn import Module

from safelaunch.agent.data import passes
from safelaunch.agent.graph import iterators
from safelaunch.agent.graph.entries import wraps_own_methods
from safelaunch.agent.state import kinds, slots
from safelaunch.agent.state.census import Census, Node, Scope
from safelaunch.agent.state.kinds import Kind, is_a, kind_of

_ENGINES_MARKS = (".ds_", ".applied_pre_backward_ref_cnt")  # on a module, from each step


class GraphCensus(Census):
    """It also looks inside iterators. `held` are the ids of the weights that an engine saves."""

    def __init__(
        self, scope: Scope, earlier: Census | None = None, held: Collection[int] = ()
    ) -> None:
        self.held = held
        self.slots: dict[int, dict[str, Any]] = {}  # an iterator's are new objects each time
        super().__init__(scope, earlier)

    def let_go(self) -> Census:
        self.slots = {}
        return super().let_go()

    def view(self, value: Any, with_items: bool = True) -> dict[str, Any]:
        kind = type(value)
        if id(value) in self.held or kinds.is_quiet(value):
            return {}
        if (found := iterators.slots_of(value)) is not None:
            return found
        found = super().slots_of(value, with_items)
        if issubclass(kind, Module):
            found = {key: x for key, x in found.items() if not key.startswith(_ENGINES_MARKS)}
        if wraps_own_methods(kind):
            found = {
                key: x
                for key, x in found.items()
                if not (type(x) is types.FunctionType and hasattr(kind, key[1:]))
                and key != "._update_signature"
            }
        return found

    def slots_of(self, value: Any, with_items: bool = True) -> dict[str, Any]:
        found = self.view(value, with_items).items()
        self.slots[id(value)] = {key: passes.without_skipping(x) for key, x in found}
        return self.slots[id(value)]

    def _content_mark(self, value: Any, fan_out: int) -> Any:
        return "held" if id(value) in self.held else super()._content_mark(value, fan_out)

    def _summarise(self, node: Node, value: Any) -> None:
        if not (iterators.is_iterator(value) and kind_of(node.kind) is Kind.OPAQUE):
            super()._summarise(node, value)

    def lengths(self) -> dict[tuple[str, ...], int]:
        """Of what may grow, by path."""
        found = {}
        for identity, node in self.nodes.items():
            value = self.objects[identity]
            if kind_of(node.kind) is Kind.CONTAINER:
                found[tuple(node.path)] = slots.base_of(node.kind).__len__(value)
            elif node.kind in (torch.Tensor, numpy.ndarray, bytearray) and node.content != "held":
                found[tuple(node.path)] = (
                    value.numel()
                    if is_a(value, torch.Tensor)
                    else len(value.flat if is_a(value, numpy.ndarray) else value)
                )
        return found
