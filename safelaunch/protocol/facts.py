"""Messages about what the script really trains, for the plan that is made once it runs."""

from typing import Any

from safelaunch.protocol import Message


class AboutToTrain(Message):
    """Request, from each rank, before its engine is set up. Answer: LatePlan."""

    model_name: str
    tensors: list[list[Any]]  # a name, a shape, how many are like it, and all their parameters
    trainable_parameters: int
    settings: dict[str, Any]  # by the names of the Trainer's flags


class LatePlan(Message):
    adjustments: dict[str, int]
