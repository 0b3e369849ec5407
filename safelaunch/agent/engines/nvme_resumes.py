"""What DeepSpeed leaves out when it resumes an optimizer that is on NVMe.

It copies the swap files back, but never reads the rank's optimizer shard. So Adam starts anew and
writes over its saved moments, the loss scale and the learning rate are those of the first step,
and each sub-group that is too small to be swapped returns to its initial weights.
"""

from collections.abc import Callable
from typing import Any

from safelaunch.agent.hooks import wrap
from safelaunch.agent.link import link

_LEFT_OUT = "the optimizer's state and the weights of small parameter groups"


def _restore_small_masters(zero: Any, saved: dict[str, Any]) -> None:
    pairs = zip(zero.fp32_partitioned_groups_flat, saved["fp32_flat_groups"], strict=True)
    for number, (master, saved_master) in enumerate(pairs):
        if not zero._swappable_optimizer_subgroup(number):
            master.data.copy_(saved_master.data)


def _restore_optimizer(zero: Any, saved: dict[str, Any]) -> None:
    import torch

    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(zero, name, saved[name])
    zero._set_fp32_optimizer_param_groups()
    zero.optimizer.load_state_dict(saved["optimizer_state_dict"])
    zero._clear_fp32_optimizer_param_groups()
    if hasattr(zero, "_move_state_to_backup_optimizer"):  # with an offload ratio below 1
        zero._move_state_to_backup_optimizer()
    for master in zero.fp32_partitioned_groups_flat:
        swapped = zero.optimizer_swapper.swap_params_info.get(master.ds_id)
        # A tensor that is on NVMe was saved empty. The swapper fills those that it knows of.
        state = zero.optimizer.state.get(master, {}).items()
        moments = {name: each for name, each in state if torch.is_tensor(each) and not each.numel()}
        if swapped and moments:
            for name, moment in moments.items():
                moment.ds_id = f"{name}-{master.ds_id}"
            del swapped.tensors[1:]
            swapped.add_state_tensors(list(moments.values()))


def _load_model_states(
    original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """DeepSpeed goes on to copy the swap files, and to derive all weights from their masters."""
    path, client_state = original(engine, *args, **kwargs)
    if path is None or not engine.zero_nvme_offload_optimizer():
        return path, client_state
    if kwargs.get("load_module_only") or engine.load_universal_checkpoint():
        return path, client_state
    # This cannot step aside, since the resume would be wrong. An error here fails the load.
    shard_path = engine._get_zero_ckpt_name(*args[:2])  # the folder and the tag
    saved = engine.checkpoint_engine.load(shard_path, map_location="cpu")["optimizer_state_dict"]
    _restore_small_masters(engine.optimizer, saved)
    if kwargs.get("load_optimizer_states", True):
        _restore_optimizer(engine.optimizer, saved)
    link.notice(f"restored {_LEFT_OUT}, which DeepSpeed's own resume from NVMe leaves out")
    return path, client_state


def hook_engine(engine_module: Any) -> None:
    if hasattr(engine_module.DeepSpeedEngine, "zero_nvme_offload_optimizer"):
        wrap(engine_module.DeepSpeedEngine, "_load_checkpoint", _load_model_states)
