"""The places in which a value holds others, each under a key that reads as Python does.

    ".name"    an attribute          "[0]", "['name']"   an item
    " name"    a variable            ""                  a variable's value

A path is a list of such keys. It leads to the same place in another attempt's process.
"""

import collections
import dis
import functools
import re
import types
from collections.abc import Mapping
from typing import Any

import torch

from safelaunch.agent.state import kinds
from safelaunch.agent.state.kinds import Kind, Variable, is_a, is_users, kind_of
from safelaunch.protocol.debug import suppress

STATE_DICT = ".state_dict()"
ABSENT: Any = object()
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_METHOD_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
# What a library keeps for itself on the script's objects, and makes again when it needs it.
_LIBRARIES_OWN = frozenset(
    ("_abc_impl", "_compiled_call", "_fsdp_state", "_kernels_mode", "_load_state_dict_pre_hooks",
     "_opt_called", "_output_capturing_hooks_installed", "_require_grads_hook",
     "_require_grads_hooks", "_state_dict_pre_hooks")
)  # fmt: skip
_TENSORS_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_EMPTIABLE = (collections.OrderedDict, dict, set)
_MODULES_INSIDES = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


_variables: dict[tuple[int, str], Variable] = {}  # so that each keeps its identity


def variables(namespace: dict[str, Any], names: Any = None) -> dict[str, Variable]:
    found = {}
    for name in list(namespace) if names is None else names:
        if not name.startswith("__"):
            if (key := (id(namespace), name)) not in _variables:
                _variables[key] = Variable(namespace, name)
            found[f" {name}"] = _variables[key]
    return found


@functools.cache
def _globals_of(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that it may read, and those that it assigns."""
    read, assigned = set(code.co_names), set()
    if _STORE_GLOBAL in code.co_code[::2]:
        assigned = {x.argval for x in dis.get_instructions(code) if x.opcode == _STORE_GLOBAL}
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            read |= _globals_of(inner)[0]
            assigned |= _globals_of(inner)[1]
    return frozenset(read), frozenset(assigned)


def globals_read_by(code: types.CodeType, namespace: dict[str, Any]) -> dict[str, Variable]:
    read, assigned = _globals_of(code)
    return variables(namespace, sorted(assigned | (read & namespace.keys())))


def is_a_namespace(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name in kinds.slot_names(kind):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    if issubclass(kind, collections.defaultdict):
        found["default_factory"] = value.default_factory
    return found


@kinds.per_type
def base_of(kind: type) -> Any:
    """Its methods stand in for a subclass's, which may be the script's."""
    return next(base for base in kinds.CONTAINERS if issubclass(kind, base))


def item_keys(container: Any, names: Mapping[int, str]) -> list[str]:
    """`names` are those of the weights by their `id`, which scripts use as keys."""
    base = base_of(type(container))
    if not issubclass(base, dict):
        return [f"[{index}]" for index in range(base.__len__(container))]
    return [
        f"[id({names[key]})]"
        if type(key) is int and key in names
        else f"[{key!r}]"
        if type(key) in kinds.PLAIN
        else f"[#{index}]"
        for index, key in enumerate(list(base.keys(container)))
    ]


def items_of(container: Any, names: Mapping[int, str]) -> dict[str, Any]:
    base, keys = base_of(type(container)), item_keys(container, names)
    if not issubclass(base, dict):
        return dict(zip(keys, list(base.__iter__(container)), strict=False))
    found = {}
    for key, (real_key, item) in zip(keys, list(base.items(container)), strict=False):
        if type(item) in kinds.PLAIN or not kinds.is_quiet(item):
            found[key] = item
            if key[1] == "#":
                found[f"{key}.key"] = real_key
    return found


def _function_slots(function: types.FunctionType) -> dict[str, Any]:
    if not is_users(function.__globals__.get("__name__")):
        wrapped = vars(function).get("__wrapped__")
        return {} if wrapped is None else {".__wrapped__": wrapped}
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return {
        **{f".{name}": each for name, each in vars(function).items()},
        ".__defaults__": function.__defaults__,
        ".__kwdefaults__": function.__kwdefaults__,
        **globals_read_by(code, function.__globals__),
        **{f" {name}": cell for name, cell in cells},
    }


def _class_slots(kind: type) -> dict[str, Any]:
    if not is_users(kind.__module__):  # a script may replace a layer's code for all its instances
        return {".forward": vars(kind)["forward"]} if "forward" in vars(kind) else {}
    return {".__bases__": kind.__bases__} | {
        f".{name}": each
        for name, each in list(vars(kind).items())
        if name not in _LIBRARIES_OWN
        and (not name.startswith("__") or type(each) is types.FunctionType)
        and not kinds.is_ours(each)
    }


@kinds.per_type
def _exports_state(kind: type) -> bool:
    is_torchs = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not is_torchs


def uses_state_dict(value: Any) -> bool:
    """Its own methods are the script's code, so they run only where its attributes will not do."""
    if not _exports_state(type(value)):
        return False
    attributes = attributes_of(value).values()
    data = (each for each in attributes if not (callable(each) or is_a(each, types.ModuleType)))
    return not attributes or any(kind_of(type(each)) is Kind.OPAQUE for each in data)


@functools.lru_cache(maxsize=4096)
def _key_of(name: str) -> str:
    return f".{name}"


def _object_slots(value: Any) -> dict[str, Any]:
    kind, attributes = type(value), attributes_of(value)
    if kinds.is_an_engines(kind):
        return {"._modules": attributes["_modules"]}
    if uses_state_dict(value):
        return {STATE_DICT: kind.state_dict(value)}
    # Most of a module's attributes are dictionaries for hooks that it lacks.
    emptiable = _EMPTIABLE if issubclass(kind, torch.nn.Module) else ()
    found = {
        _key_of(name): each
        for name, each in attributes.items()
        if (type(each) not in emptiable or each or name[0] != "_")
        and name not in _LIBRARIES_OWN
        and not (type(each) is types.FunctionType and kinds.is_ours(each))
    }
    if issubclass(kind, torch.utils.data.DataLoader):
        found.pop("._iterator", None)
    if is_users(kind.__module__) or issubclass(kind, torch.nn.Module):
        found[".__class__"] = kind
    return found


def _tensor_slots(tensor: Any) -> dict[str, Any]:
    is_trained = tensor.is_leaf and tensor.requires_grad
    found = {".requires_grad": is_trained, ".grad": tensor.grad if is_trained else None}
    for name in _TENSORS_HOOKS if is_trained else ():
        if hooks := getattr(tensor, name, None):
            found[f".{name}"] = hooks
    for name, each in vars(tensor).items():  # the engines keep theirs there too
        if not name.startswith(("_", "ds_")) and kind_of(type(each)) in (Kind.SCALAR, Kind.CONTENT):
            found[f".{name}"] = each
    return found


def slots_of(value: Any) -> dict[str, Any]:
    """Apart from a container's items."""
    kind = type(value)
    if kind is Variable:
        held = value.namespace.get(value.name, ABSENT)
        return {} if held is ABSENT else {"": held}
    if kind is types.CellType:
        with suppress(ValueError):
            return {"": value.cell_contents}
        return {}
    if kind is types.FunctionType:
        return _function_slots(value)
    if parts := _METHOD_PARTS.get(kind):
        return {f".{name}": getattr(value, name) for name in parts}
    if issubclass(kind, type):
        return _class_slots(value)
    if issubclass(kind, types.ModuleType):
        return dict(variables(vars(value))) if is_users(vars(value).get("__name__")) else {}
    if issubclass(kind, torch.Tensor):
        return _tensor_slots(value)
    is_open = kind_of(kind) in (Kind.OBJECT, Kind.CONTAINER) or _exports_state(kind)
    return _object_slots(value) if is_open and kind_of(kind) is not Kind.QUIET else {}


def can_set(holder: Any, key: str) -> bool:
    is_fixed = type(holder) in _METHOD_PARTS or is_a(holder, (tuple, frozenset))
    is_fixed |= is_a(holder, torch.Tensor) and key[1:] in _TENSORS_HOOKS
    return not (is_fixed or key.startswith((" ", ".__class__", ".__bases__")) or "].key" in key)


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    """Past the holder's own `__setattr__` and properties."""
    kind = type(holder)
    is_native = type(getattr(kind, name, None)) in (
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
    )
    if issubclass(kind, type) or is_native:
        base: Any = type if issubclass(kind, type) else object
        if value is ABSENT:
            base.__delattr__(holder, name)
        else:
            base.__setattr__(holder, name, value)
    else:
        _set_entry(object.__getattribute__(holder, "__dict__"), name, value)


def _set_entry(entries: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        entries.pop(name, None)
    else:
        entries[name] = value


def set_slot(holder: Any, key: str, value: Any, names: Mapping[int, str]) -> None:
    """`ABSENT` deletes an attribute or a variable."""
    if type(holder) is Variable:
        _set_entry(holder.namespace, holder.name, value)
    elif key == STATE_DICT:
        holder.load_state_dict(value)
    elif not key.startswith("["):
        _set_attribute(holder, key[1:] or "cell_contents", value)
    else:
        base, index = base_of(type(holder)), item_keys(holder, names).index(key)
        place = list(base.keys(holder))[index] if issubclass(base, dict) else index
        base.__setitem__(holder, place, value)


def set_items(container: Any, items: list[Any]) -> None:
    """For a dictionary, `items` are pairs. Its quiet values stay."""
    base = base_of(type(container))
    if issubclass(base, dict):
        quiet = [pair for pair in base.items(container) if kinds.is_quiet(pair[1])]
        base.clear(container)
        for key, item in [*quiet, *items]:
            base.__setitem__(container, key, item)
    else:
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)


def shown(path: list[str]) -> str:
    """In the user's terms: from the last variable on."""
    start = max(index for index, key in enumerate(path) if key.startswith(" "))
    text = path[start].rpartition(":")[2].strip() + "".join(path[start + 1 :])
    return _MODULES_INSIDES.sub(r".\1", text).replace(".__class__.", ".")
