"""Under DeepSpeed (`deepspeed-2`, `deepspeed-3`) or FSDP2 (`fsdp`)."""

import sys
from pathlib import Path

import parts
import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

sys.path.append(str(Path(__file__).parents[1]))
import engine_stand_ins

engine = sys.argv[1]
engine_stand_ins.start_on_cpu(engine)
if engine == "fsdp":
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
else:
    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": parts.BATCH}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
torch.manual_seed(0)
model = parts.Net()
parts.seed()
groups = [{"params": list(layer.parameters())} for layer in model.layers if [*layer.parameters()]]
optimizer = torch.optim.AdamW(groups, lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
model, optimizer, scheduler, loader = accelerator.prepare(
    model, optimizer, scheduler, parts.loader()
)
if engine == "fsdp":
    assert isinstance(model, torch.distributed.fsdp.FSDPModule)
else:
    assert model.zero_optimization_stage() == int(engine[-1])
step = 0
for epoch in range(parts.EPOCHS):
    total = 0.0
    for batch in loader:
        parts.begins(step := step + 1)
        loss = parts.loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total += loss.item()
    with torch.no_grad():
        parts.log(f"{epoch} {total} {parts.loss_of(model, batch).item()}")
weights = accelerator.get_state_dict(model) or {}
parts.finish(weights.values())
