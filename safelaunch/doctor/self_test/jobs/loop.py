"""A hand-written loop with dropout and shuffling, which has no checkpoint code."""

import torch

from safelaunch.doctor.self_test.jobs import shared
from safelaunch.doctor.self_test.policy import STEPS

with shared.quick_imports():
    from accelerate import Accelerator

shared.make_repeatable()
accelerator = Accelerator(cpu=shared.IS_ON_CPU)
model = torch.nn.Sequential(
    torch.nn.Embedding(shared.VOCABULARY, 128),
    torch.nn.Linear(128, 512),
    torch.nn.GELU(),
    torch.nn.Dropout(0.1),
    torch.nn.Linear(512, shared.VOCABULARY),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loader = torch.utils.data.DataLoader(shared.tokens(), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

held: list[bytes] = []
step = 0
while step < STEPS:
    for batch in loader:
        logits = model(batch[:, :-1]).flatten(0, 1)
        accelerator.backward(torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten()))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        step += 1
        held.extend(shared.leaked())
        shared.end_step(step)
        if step == STEPS:
            break
shared.finish(model)
