"""One run in the tracker: a retry's nth W&B, MLflow or TensorBoard run continues the first's."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from safelaunch.agent.features import (
    Feature,
    best_effort,
)
from safelaunch.agent.link import link
from safelaunch.protocol.training import TrackerOpened, TrackerOpens, TrackerPlan

continued: set[str] = set()  # of the trackers that would show a step twice, by accelerate's names
_continued_mlflow_runs: dict[str, Any] = {}


def wandb_init(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plan = link.ask(TrackerOpens("wandb"), TrackerPlan)
    # A sweep's agent and a script with its own `resume` choose the run themselves.
    chooses_itself = any(kwargs.get(name) for name in ("resume_from", "fork_from"))
    if plan and plan.run and not chooses_itself and "WANDB_SWEEP_ID" not in os.environ:
        kwargs |= {"id": plan.run, "resume": "allow"}
    run = original(*args, **kwargs)
    if plan and isinstance(getattr(run, "id", None), str):
        link.tell(TrackerOpened(plan.key, run.id))
    return run


def mlflow_start_run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plan = link.ask(TrackerOpens("mlflow"), TrackerPlan)
    if plan and plan.run and not args and not kwargs.get("run_id"):
        with best_effort(Feature.MLFLOW):
            run = original(**kwargs | {"run_id": plan.run})
            _continued_mlflow_runs[plan.run] = run.data.params
            continued.add("mlflow")
            return run
    run = original(*args, **kwargs)
    if plan:
        link.tell(TrackerOpened(plan.key, run.info.run_id))
    return run


def mlflow_log_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """MLflow refuses a new value for a parameter, and a folder's name may have changed."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    if logged := _continued_mlflow_runs.get(bound.arguments["run_id"]):
        params = bound.arguments.get("params", ())
        bound.arguments["params"] = [param for param in params if param.key not in logged]
    return original(*bound.args, **bound.kwargs)


def mlflow_log_param(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if arguments["key"] in _continued_mlflow_runs.get(arguments["run_id"], ()):
        return arguments["value"]
    return original(*args, **kwargs)


def summary_writer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    plan = link.ask(TrackerOpens("tensorboard"), TrackerPlan)
    bound = inspect.signature(original).bind(*args, **kwargs)
    if plan and plan.run:
        bound.arguments["log_dir"] = plan.run
        continued.add("tensorboard")
        if bound.arguments.get("purge_step") is None:  # hides the steps that are done again
            bound.arguments["purge_step"] = plan.first_step
    original(*bound.args, **bound.kwargs)
    if plan:
        folder = str(args[0].get_logdir())
        link.tell(TrackerOpened(plan.key, folder if "://" in folder else os.path.abspath(folder)))
