"""A hand-written loop whose model no reading of the script can size."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(3)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.backward(model(torch.ones(1000)).sum())
optimizer.step()
print("trained")
