"""Two batches a step, an odd one at each epoch's end, and an average on rank 0 alone."""

import copy

import parts
import torch


def main():
    parts.seed()
    accelerator = parts.accelerator(gradient_accumulation_steps=2)
    model = parts.Net()
    average = copy.deepcopy(model) if accelerator.is_main_process else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = parts.loader(2 * parts.STEPS_PER_EPOCH - 1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = 0
    for _ in range(parts.EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    parts.begins(step := step + 1)
                _, loss = None, parts.loss_of(model, batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and average:
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.data.lerp_(weight.data, 0.1)
        parts.log(f"{step} {loss.item()} {average and parts.digest(average)}")
    parts.finish(model, average)


main()
