"""What kind of value something is, and whose code it comes from.

Only types are asked, never the values, since `isinstance` and `getattr` may run the script's code.
"""

import array
import collections
import enum
import functools
import os
import random
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import torch

Result = TypeVar("Result")


class Kind(enum.Enum):
    SCALAR = enum.auto()  # immutable, and compared by value
    QUIET = enum.auto()  # no part of the training: a logger, a progress bar, an engine's insides
    CONTENT = enum.auto()  # a tensor, an array, a buffer or a generator of random numbers
    CONTAINER = enum.auto()
    OBJECT = enum.auto()  # its attributes are all that there is to it
    OPAQUE = enum.auto()  # we may see that it has changed, and cannot rebuild it


class Variable:
    """A module's variable, which is a place of its own as a closure's cell is."""

    __slots__ = ("name", "namespace")

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name


PLAIN = frozenset((type(None), bool, int, float, str))
CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
TEXTUAL = ("pathlib", "decimal", "fractions")  # their values are rebuilt from `str`
_SCALARS = (*PLAIN, bytes, complex, range, enum.Enum, numpy.generic, torch.dtype, torch.device)
GENERATORS = (
    random.Random,
    numpy.random.RandomState,
    numpy.random.Generator,
    numpy.random.BitGenerator,
    torch.Generator,
)
_CONTENTS = (torch.Tensor, numpy.ndarray, bytearray, array.array, *GENERATORS)
CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
DESCRIPTORS = (staticmethod, classmethod, property)
# Each entry is the start of a class's full name.
_ENGINES = (
    "accelerate.accelerator.", "accelerate.hooks.", "accelerate.state.", "accelerate.utils.",
    "bitsandbytes.nn.", "deepspeed.", "torch._C._distributed", "torch._dynamo.",
    "torch.distributed.", "torch.nn.parallel.", "vllm.",
)  # fmt: skip
_LIGHTNINGS = ("callbacks.progress.", "loggers.", "profilers.", "trainer.connectors.signal_")
_QUIET = (
    "_contextvars.", "_csv.", "_io.", "_thread.", "accelerate.tracking.", "aim.", "asyncio.",
    "clearml.", "codecs.", "comet_ml.", "concurrent.", "csv.", "datasets.iterable_dataset.",
    "datetime.", "evaluate.", "httpx.", "huggingface_hub.hf_api.", "logging.", "loguru.",
    "matplotlib.", "mlflow.", "multiprocessing.connection.", "multiprocessing.heap.",
    "multiprocessing.pool.", "multiprocessing.process.", "multiprocessing.queues.",
    "multiprocessing.synchronize.", "neptune.", "os._Environ", "psutil.", "requests.", "rich.",
    "safelaunch.", "socket.", "sqlite3.", "subprocess.", "swanlab.", "tempfile.", "tensorboard",
    "threading.", "tokenizers.Encoding", "torch.cuda.streams.", "torch.profiler.",
    "torch.utils.tensorboard.", "tqdm.", "trackio.", "transformers.integrations.deepspeed.",
    "transformers.integrations.integration_utils.", "transformers.trainer_callback.Progress",
    "transformers.trainer_callback.TrainerControl", "transformers.utils.notebook.", "wandb.",
    "weakref.", "torch.utils.hooks.",
    *(f"{top}.{x}" for top in ("lightning.pytorch", "pytorch_lightning") for x in _LIGHTNINGS),
)  # fmt: skip
_OPAQUE = ("pandas.", "pyarrow.", "queue.", "numpy.memmap", "torch.utils.data.dataloader._")
# Never the script's own code, even where they are installed in place.
CORE_LIBRARIES = ("accelerate", "datasets", "deepspeed", "numpy", "peft", "torch", "transformers")


def per_type(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.cache(function)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_from(kind: type, prefixes: tuple[str, ...]) -> bool:
    """A script's own `evaluate.py` is not the library of that name."""
    return any(
        full_name(x).startswith(prefixes) and not is_users(x.__module__) for x in kind.__mro__
    )


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(folder + os.sep for folder in folders)


@functools.cache
def is_users(module_name: object) -> bool:
    """Whether the module is the script's, and no installed library's."""
    if not isinstance(module_name, str):
        return False
    top = module_name.partition(".")[0]
    is_core = top in CORE_LIBRARIES and hasattr(sys.modules.get(top), "__version__")
    if is_core or top == "safelaunch" or top in sys.stdlib_module_names:
        return False
    if (module := sys.modules.get(module_name)) is None:
        return top not in sys.modules  # run with `runpy` or `exec`
    path = vars(module).get("__file__") or ""
    is_installed = path.startswith(_library_folders()) or "-packages/" in path
    return module_name == "__main__" or (path.endswith(".py") and not is_installed)


@per_type
def is_an_engines(kind: type) -> bool:
    """Not FSDP2's subclass of the model's own class."""
    bases = [base for base in kind.__mro__ if base not in (object, torch.nn.Module)]
    is_module = issubclass(kind, torch.nn.Module)
    if is_module and not all(base.__module__.startswith(("torch.", *_ENGINES)) for base in bases):
        return False
    return full_name(kind).startswith(_ENGINES)


@per_type
def slot_names(kind: type) -> tuple[str, ...]:
    members: Iterable[tuple[str, Any]] = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


@per_type
def kind_of(kind: type) -> Kind:
    if kind in PLAIN or issubclass(kind, _SCALARS) or full_name(kind) == "datetime.datetime":
        return Kind.SCALAR
    if kind.__module__.partition(".")[0] in TEXTUAL and issubclass(kind, os.PathLike):
        return Kind.SCALAR
    if full_name(kind) in ("decimal.Decimal", "fractions.Fraction"):
        return Kind.SCALAR
    if issubclass(
        kind, (type, torch.nn.Module, types.CellType, Variable, *CALLABLES, *DESCRIPTORS)
    ):
        return Kind.OBJECT
    if is_from(kind, _OPAQUE) or issubclass(kind, (types.ModuleType, random.SystemRandom)):
        return Kind.OPAQUE
    if issubclass(kind, _CONTENTS) or is_from(kind, ("_ctypes.Array", "_ctypes._SimpleCData")):
        return Kind.CONTENT
    if is_from(kind, _QUIET) or is_an_engines(kind):
        return Kind.QUIET
    if issubclass(kind, CONTAINERS):
        return Kind.CONTAINER
    return Kind.OBJECT if kind.__dictoffset__ or slot_names(kind) else Kind.OPAQUE


def is_ours(value: Any) -> bool:
    """One of the agent's wrappers, which bear the name of what they wrap."""
    is_function = type(value) is types.FunctionType
    return is_function and str(value.__globals__.get("__name__")).startswith("safelaunch.")


def is_quiet(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return kind_of(type(value)) is Kind.QUIET
    # transformers adds these hooks when it first needs them, and they change no result.
    is_librarys_own = value.__name__ in ("output_capturing_hook", "make_inputs_require_grads")
    return is_librarys_own or is_ours(value)
