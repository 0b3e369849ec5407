"""What a live launch tells other terminals: how far it is, and its answers to their requests."""

from collections import deque
from enum import Enum
from statistics import median
from typing import NamedTuple

from msgspec import Struct

STATUS_FORMAT = 1
_WINDOW_S = 600
_SAMPLE_EVERY_S = 2
_LEAST_FOR_A_TREND_S = 10


class Wish(str, Enum):
    SAVE = "save"
    STOP = "stop"


class Reply(str, Enum):
    WAITING = "waiting"
    SAVED = "saved"
    REFUSED = "refused"


class Answer(Struct, frozen=True, omit_defaults=True):
    reply: Reply
    text: str = ""  # what it waits for, why it cannot, or the checkpoint's path
    step: int | None = None


class Figures(Struct, frozen=True, omit_defaults=True):
    """Of one node, in its latest attempt."""

    attempt: int = 0
    phase: str | None = None
    step: int | None = None
    total_steps: int | None = None
    step_s: float | None = None  # with the saves and evaluations between the steps
    resume_step: int | None = None  # that a retry would go on from
    used_bytes: int | None = None
    limit_bytes: int | None = None
    limit_source: str | None = None
    growth_bytes_per_hour: int | None = None


class Status(Struct, frozen=True):
    """Fields with defaults may be added. Any other change needs a new format."""

    format: int
    address: str  # of this launch alone, for requests
    figures: Figures = Figures()
    is_stopping: bool = False
    answers: dict[str, Answer] = {}  # by the request's name


class _Sample(NamedTuple):
    time_s: float
    step: int
    used_bytes: int


class Trend:
    """The pace and the growth of memory, over the last minutes of training."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()  # each is the first look at its step

    def observe(self, time_s: float, step: int, used_bytes: int) -> None:
        samples = self._samples
        if samples and step < samples[-1].step:  # another training has begun
            samples.clear()
        if not samples or (
            step > samples[-1].step and time_s >= samples[-1].time_s + _SAMPLE_EVERY_S
        ):
            samples.append(_Sample(time_s, step, used_bytes))
        while len(samples) > 3 and samples[1].time_s < time_s - _WINDOW_S:
            samples.popleft()

    @property
    def step_s(self) -> float | None:
        if len(self._samples) < 2:
            return None
        first, last = self._samples[0], self._samples[-1]
        return (last.time_s - first.time_s) / (last.step - first.step)

    @property
    def growth_bytes_per_hour(self) -> int | None:
        """Between the medians of two halves, so that one spike is no trend."""
        samples = list(self._samples)[1:]  # the first step makes the optimizer's state
        if not samples or samples[-1].time_s - samples[0].time_s < _LEAST_FOR_A_TREND_S:
            return None
        early, late = samples[: len(samples) // 2], samples[len(samples) // 2 :]
        grown_bytes = median(x.used_bytes for x in late) - median(x.used_bytes for x in early)
        passed_s = median(x.time_s for x in late) - median(x.time_s for x in early)
        return round(3600 * grown_bytes / passed_s)
