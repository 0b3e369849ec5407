"""torch's DataLoader: report its workers and prefetch, and apply the remedies that lower them."""

import inspect
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.protocol.debug import log_swallowed
from safelaunch.protocol.training import LoaderStarts

_TORCH_DEFAULT_PREFETCH = 2


def _is_iterable(arguments: dict[str, Any]) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(arguments["dataset"], IterableDataset)


def _fewest_workers(arguments: dict[str, Any]) -> int:
    if _is_iterable(arguments):  # each worker reads its own shards
        return int(arguments["num_workers"])
    initializer = arguments.get("worker_init_fn")
    initializer_module = getattr(getattr(initializer, "func", initializer), "__module__", "")
    needs_a_worker = (
        arguments.get("persistent_workers")
        or arguments.get("timeout")
        or (initializer and not initializer_module.startswith("transformers."))
    )
    return 1 if needs_a_worker else 0


def _adjust(arguments: dict[str, Any]) -> None:
    if "loader_pinning" in link.adjustments:
        arguments["pin_memory"] = False
    workers = arguments.get("num_workers") or 0
    if workers <= 0:
        return
    if "loader_persistence" in link.adjustments and not _is_iterable(arguments):
        arguments["persistent_workers"] = False
    if _is_iterable(arguments):
        workers = min(workers, link.adjustments.get("stream_workers", workers))
        arguments["num_workers"] = workers
    fewest = _fewest_workers(arguments)
    workers = max(fewest, min(workers, link.adjustments.get("loader_workers", workers)))
    prefetch = arguments.get("prefetch_factor") or _TORCH_DEFAULT_PREFETCH
    prefetch = min(prefetch, link.adjustments.get("prefetch", prefetch))
    if workers:
        arguments.update(num_workers=workers, prefetch_factor=prefetch)
    else:
        arguments.update(num_workers=0, prefetch_factor=None, multiprocessing_context=None)


def make_loader(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with best_effort(Feature.LOADER_REMEDIES):
        try:
            bound = inspect.signature(original).bind(*args, **kwargs)
        except TypeError:
            log_swallowed()  # torch reports it
        else:
            _adjust(bound.arguments)
            args, kwargs = bound.args, bound.kwargs
    original(*args, **kwargs)


def start_loader(original: Callable[..., Any], loader: Any) -> Any:
    with best_effort(Feature.LOADER_REMEDIES):
        import torch

        pins = loader.pin_memory and torch.cuda.is_initialized()
        if loader.num_workers or pins:
            report = LoaderStarts(
                workers=loader.num_workers,
                prefetch=loader.prefetch_factor or 0,
                fewest_workers=_fewest_workers(vars(loader)),
                is_iterable=_is_iterable(vars(loader)),
                is_persistent=loader.persistent_workers,
                pins=pins,
            )
            link.tell(report)
    return original(loader)


def make_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    collate = loader.collate_fn
    with best_effort(Feature.FINGERPRINTS):
        from safelaunch.agent.data import samples  # its imports would slow every process's start

        loader.collate_fn = samples.collator_for_a_pass(loader)
    try:
        return original(loader)
    finally:
        loader.collate_fn = collate
