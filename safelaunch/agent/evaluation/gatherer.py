"""Stands in for transformers' `EvalLoopContainer`, which has its way for as long as there is room.

That container joins each batch to all before it, and so holds everything twice.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safelaunch.agent import heap
from safelaunch.agent.evaluation import nested
from safelaunch.agent.evaluation.rows import PIECE_BYTES, Rows
from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.link import link
from safelaunch.agent.sharding.spill import Spill
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.memory import GatherInFile

_LEAST_BYTES_WORTH_A_FILE = 4 << 20


@functools.cache
def _array_type(dtype: Any) -> Any:
    """None if numpy has none."""
    with suppress(TypeError):
        return _array_of(torch.empty(0, dtype=dtype, device="cpu")).dtype
    return None


def _array_of(tensor: Any) -> Any:
    on_host = tensor.cpu()
    return (on_host.float() if on_host.dtype == torch.bfloat16 else on_host).numpy()


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or leaf.layout != torch.strided:
        return False
    is_special = leaf.requires_grad or leaf.is_nested or leaf.is_conj() or leaf.is_neg()
    return not (is_special or leaf.is_meta) and _array_type(leaf.dtype) is not None


class Gatherer:
    def __init__(
        self,
        container: Any,
        find_file: Callable[[], GatherInFile | None],
        on_joined: Callable[[], None],
    ) -> None:
        """`find_file` is called at each batch, and answers once RAM is too short."""
        self.batches = self.last_batch_bytes = 0
        self.size_bytes = 0  # of the arrays, if the evaluation ended here
        self._container, self._find_file, self._on_joined = container, find_file, on_joined
        self._is_followed = True  # every batch so far has been of a kind that we can join
        self._outline: Any = None
        self._types: list[tuple[Any, Any]] = []  # each leaf's dtype and device
        self._extents: list[tuple[int, int]] = []  # each leaf's rows, and its widest row's bytes
        self._rows_as_arrays: list[int] = []  # of each leaf; the container has the rest as tensors
        self._frame: Any = None  # a batch with no tensors in it
        self._rows: list[Rows] | None = None
        self._spill: Spill | None = None
        self._batches_spilled = 0
        self._being_written: tuple[int, Any] | None = None  # a batch's index, and its tensors

    @property
    def is_in_file(self) -> bool:
        if self._spill:
            return self._spill.can_write
        return self._rows is not None and all(each.is_in_file for each in self._rows)

    def add(self, tensors: Any) -> None:
        was_followed, self._is_followed = self._is_followed, False
        with best_effort(Feature.EVALUATION_FILES):
            self._is_followed = was_followed and self._follow(tensors)
        if self._rows is not None and self._is_followed:
            self._append(self._rows, tensors)
            return
        self._hand_back()
        self._container.add(tensors)
        if self._spill:
            self._spill_batches(self._spill)

    def to_cpu_and_numpy(self) -> None:
        self._rows_as_arrays = [rows for rows, _ in self._extents]
        self._container.to_cpu_and_numpy()

    def get_arrays(self) -> Any:
        self.to_cpu_and_numpy()
        self._hand_back()
        if spill := self._spill:
            self._spill = None
            spill.close()
            self._replace_written_batch()
        arrays = self._container.get_arrays()
        self._on_joined()
        return arrays

    def __getattr__(self, name: str) -> Any:
        """Whatever else a later version uses must find all that was added."""
        self._is_followed = False
        self._hand_back()
        return getattr(self._container, name)

    def _follow(self, tensors: Any) -> bool:
        leaves = list(nested.leaves(tensors))
        if not (leaves and all(map(_is_plain, leaves))):
            return False
        sizes_bytes = [x.numel() * _array_type(x.dtype).itemsize for x in leaves]
        self.batches, self.last_batch_bytes = self.batches + 1, sum(sizes_bytes)
        if not self._container.do_nested_concat:
            self.size_bytes += self.last_batch_bytes
        elif not self._count_rows(tensors, leaves, sizes_bytes):
            return False
        # The container keeps a lone batch as it is: with no copy, and a scalar as a scalar.
        is_worth_it = self.batches > 1 and self.size_bytes >= _LEAST_BYTES_WORTH_A_FILE
        if is_worth_it and self._rows is None and not self._spill and (file := self._find_file()):
            self._take_over(file.folder, tensors)
        return True

    def _count_rows(self, tensors: Any, leaves: list[Any], sizes_bytes: list[int]) -> bool:
        if self._outline is None:
            self._outline, self._extents = nested.outline(tensors), [(0, 0)] * len(leaves)
            self._types = [(leaf.dtype, leaf.device) for leaf in leaves]
        counts = [math.prod(leaf.shape[:1]) for leaf in leaves]
        if nested.outline(tensors) != self._outline or not all(counts):
            return False
        self._extents = [
            (rows + count, max(row_bytes, size_bytes // count))
            for (rows, row_bytes), count, size_bytes in zip(
                self._extents, counts, sizes_bytes, strict=True
            )
        ]
        self.size_bytes = sum(map(math.prod, self._extents))
        return True

    def _take_over(self, folder: str | None, like: Any) -> None:
        container = self._container
        if not container.do_nested_concat:
            self._spill = Spill(folder, "the predictions", is_synced=True) if folder else None
            return
        rows = [Rows(folder, _array_type(x), container.padding_index) for x, _ in self._types]
        if container.arrays is not None:
            self._append(rows, nested.mapped(torch.from_numpy, container.arrays))
        if container.tensors is not None:
            self._append(rows, container.tensors)
        self._frame = nested.mapped(lambda _: 0, like)
        self._rows, container.arrays, container.tensors = rows, None, None
        heap.trim()

    def _append(self, all_rows: list[Rows], tensors: Any) -> None:
        for rows, leaf in zip(all_rows, nested.leaves(tensors), strict=True):
            tensor = torch.atleast_1d(leaf)
            row_bytes = tensor[0].numel() * _array_type(tensor.dtype).itemsize
            for piece in tensor.split(max(1, PIECE_BYTES // max(1, row_bytes))):
                rows.append(_array_of(piece))
                link.beat()

    def _hand_back(self) -> None:
        """Leave the container as if it had been given each batch."""
        if (all_rows := self._rows) is None:
            return
        self._rows, container = None, self._container
        joined = [rows.joined() for rows in all_rows]
        counts = self._rows_as_arrays or [0] * len(joined)
        if counts[0]:
            container.arrays = self._nested(x[:y] for x, y in zip(joined, counts, strict=True))
        if counts[0] < len(joined[0]):  # torch and numpy promote mixed types differently
            container.tensors = self._nested(
                torch.from_numpy(array[count:]).to(dtype=dtype, device=device)
                for array, count, (dtype, device) in zip(joined, counts, self._types, strict=True)
            )

    def _nested(self, leaves: Iterator[Any]) -> Any:
        return nested.mapped(lambda _: next(leaves), self._frame)

    def _spill_batches(self, spill: Spill) -> None:
        """With `eval_do_concat_batches=False`, the result is the list of the batches.

        One is written while the model works on the next.
        """
        self._container.to_cpu_and_numpy()
        batches = self._container.arrays
        for index in range(self._batches_spilled, len(batches)):
            moving = nested.mapped(
                lambda array: spill.moving(torch.from_numpy(array).contiguous()), batches[index]
            )
            self._replace_written_batch()
            self._being_written = index, moving
        self._batches_spilled = len(batches)

    def _replace_written_batch(self) -> None:
        if self._being_written:
            (index, tensors), self._being_written = self._being_written, None
            self._container.arrays[index] = nested.mapped(torch.Tensor.numpy, tensors)
