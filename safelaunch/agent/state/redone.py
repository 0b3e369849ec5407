"""Fingerprints of a rank's recent steps, with which a retry compares the steps that it does again.

The file has a heading and then a ring of entries: the step, a checksum of its batches, its loss.
"""

import collections
import mmap
import os
import struct
from typing import Any

import torch

from safelaunch.agent.features import Feature, best_effort
from safelaunch.agent.link import link
from safelaunch.protocol.training import StepsRedone, TrainPlan

_HEADING = b"safelaunch steps 1\n"
_ENTRY = struct.Struct("<qqd")
_ENTRIES = 1024
_SIZE_BYTES = len(_HEADING) + _ENTRIES * _ENTRY.size
_UNSEEN = -1


def is_deterministic(device: Any) -> bool:
    return bool(device.type == "cpu" or torch.are_deterministic_algorithms_enabled())


def _entries_in(data: bytes) -> dict[int, tuple[int, float]]:
    if not data.startswith(_HEADING):
        return {}
    entries = _ENTRY.iter_unpack(data[len(_HEADING) :])
    return {step: (checksum, loss) for step, checksum, loss in entries}


class StepLog:
    def __init__(self, plan: TrainPlan, first_step: int, device: Any) -> None:
        with open(os.open(str(plan.steps_file), os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _SIZE_BYTES)  # or a full disk would be a SIGBUS
            self._ring = mmap.mmap(file.fileno(), _SIZE_BYTES)
        is_comparable = plan.is_retry and not plan.settings_changed
        earlier = _entries_in(self._ring[:]) if is_comparable else {}
        self._earlier = {step: entry for step, entry in earlier.items() if step > first_step}
        self._is_on_gpu = device.type == "cuda"
        self._found: dict[str, Any] = {"is_deterministic": is_deterministic(device)}
        self._checksum, self._losses = _UNSEEN, list[Any]()
        # A GPU's losses are copied in the background, and read once they have arrived.
        self._arriving: collections.deque[tuple[Any, int, int, list[Any]]] = collections.deque()
        if not self._earlier:
            self._clear()
            if plan.is_retry:
                link.tell(StepsRedone())

    def _clear(self) -> None:
        self._ring[:] = _HEADING.ljust(_SIZE_BYTES, b"\0")

    def add(self, checksum: int | None, loss: Any) -> None:
        """For each batch of a step."""
        if checksum is not None:
            self._checksum = (31 * max(self._checksum, 0) + checksum) & 0xFFFFFFFF
        if type(loss) is torch.Tensor and loss.numel() == 1:
            if loss.is_cpu:
                self._losses.append(loss.item())
            elif self._is_on_gpu:
                self._losses.append(loss.detach().to("cpu", non_blocking=True))

    def step_ended(self, step: int) -> None:
        checksum, losses, self._checksum, self._losses = self._checksum, self._losses, _UNSEEN, []
        if not self._is_on_gpu:
            self._record(step, checksum, losses)
            return
        with best_effort(Feature.REDONE_STEPS):
            (arrival := torch.cuda.Event()).record()
            self._arriving.append((arrival, step, checksum, losses))
            while self._arriving and self._arriving[0][0].query():
                self._record(*self._arriving.popleft()[1:])

    def _record(self, step: int, checksum: int, losses: list[Any]) -> None:
        loss = sum(map(float, losses), 0.0)
        if self._earlier and self._differs(step, checksum, loss if losses else None):
            self._clear()  # the later ones are of another training
        offset = len(_HEADING) + step % _ENTRIES * _ENTRY.size
        _ENTRY.pack_into(self._ring, offset, step, checksum, loss)

    def _differs(self, step: int, checksum: int, loss: float | None) -> bool:
        if step not in self._earlier:
            return False
        found, (earlier_checksum, earlier_loss) = self._found, self._earlier.pop(step)
        found["steps"] = [found.get("steps", [step])[0], step]
        found["saw_data"] = _UNSEEN not in (checksum, earlier_checksum)
        found["saw_loss"] = loss is not None
        if found["saw_data"] and checksum != earlier_checksum:
            found["other_data_at"] = step
        if loss is not None and loss.hex() != earlier_loss.hex() and "losses" not in found:
            found |= {"other_loss_at": step, "losses": [f"{x:.9g}" for x in (earlier_loss, loss)]}
        differs = "other_data_at" in found or ("losses" in found and found["is_deterministic"])
        if differs or not self._earlier:
            self._report()
        return bool(differs)

    def _report(self) -> None:
        self._earlier = {}
        link.tell(StepsRedone(**self._found))

    def close(self) -> None:
        if self._earlier:
            self._report()
        self._ring.close()
