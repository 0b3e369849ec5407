"""loop.py FILE: a hand-written loop with no checkpoint code. It writes its weights at the end."""

import sys
import time

import torch
from safetensors.torch import save_model

torch.manual_seed(0)
samples = torch.utils.data.TensorDataset(torch.randn(160, 16), torch.randn(160, 1))
loader = torch.utils.data.DataLoader(samples, batch_size=8, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())

step = 0
for _ in range(4):
    for inputs, targets in loader:
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        print(f"step {step}", flush=True)
        time.sleep(0.05)  # a real model's step takes longer

save_model(model, sys.argv[1])
