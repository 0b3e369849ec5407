"""A generator and a critic, each with its optimizer, and two loaders side by side."""

import parts
import torch

parts.seed()
generator, critic = parts.ddp(parts.Net()), parts.ddp(parts.Net())
optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (critic, generator)]
batches = parts.STEPS_PER_EPOCH // parts.RANKS
real_loader, noise_loader = parts.loader(batches), parts.loader(batches + 1)
step, history = 0, {"critic": [], "generator": []}
for epoch in range(parts.EPOCHS):
    for (real, _), (noise, _) in zip(real_loader, noise_loader, strict=False):
        step += 1
        parts.begins(step)
        fake = generator(noise)
        scores = critic(torch.cat([real, fake.detach()]))
        critic_loss = scores[: len(real)].mean() - scores[len(real) :].mean()
        critic_loss.backward()  # onto what the generator's last step has left there
        optimizers[0].step()
        optimizers[0].zero_grad()
        generator_loss = critic(fake).square().mean()
        generator_loss.backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        history["critic"].append(critic_loss.item())
        history["generator"].append(generator_loss.item())
    parts.log(f"{epoch} {history}")
parts.finish(generator, critic)
