"""Trains a UNet with an EMA, and saves, rotates and resumes the way diffusers' examples do."""

import argparse
import os
import shutil
from pathlib import Path

import common
import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path)
parser.add_argument("--checkpoints_total_limit", type=int)
parser.add_argument("--resume_from_checkpoint", type=str)
options = parser.parse_args()
output = options.output_dir


def save_models(models, weights, folder):
    ema.save_pretrained(os.path.join(folder, "unet_ema"))
    models[0].save_pretrained(os.path.join(folder, "unet"))
    weights.clear()


def load_models(models, folder):
    saved_ema = EMAModel.from_pretrained(os.path.join(folder, "unet_ema"), UNet2DModel)
    ema.load_state_dict(saved_ema.state_dict())
    models.pop().load_state_dict(UNet2DModel.from_pretrained(folder, subfolder="unet").state_dict())


def step_of(name):
    return int(name.split("-")[1])


def checkpoints():
    return sorted(
        (each for each in os.listdir(output) if each.startswith("checkpoint")), key=step_of
    )


def outgrow_the_limit_once():
    spike_bytes = int(os.environ.get("SPIKE_BYTES", 0))
    if spike_bytes and accelerator.is_last_process and not Path("spiked").exists():
        Path("spiked").touch()
        bytes([1]) * spike_bytes


accelerator = Accelerator(cpu=True, project_dir=output)
accelerator.register_save_state_pre_hook(save_models)
accelerator.register_load_state_pre_hook(load_models)
(output / "samples").mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
noise_scheduler = DDPMScheduler(num_train_timesteps=100)
loader = torch.utils.data.DataLoader(torch.rand(24 * accelerator.num_processes, 3, 8, 8), 2)
model, optimizer, loader = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()), loader)

step = 0
if wanted := options.resume_from_checkpoint:
    # Only the name counts: a checkpoint outside the output folder is of no use to these scripts.
    names = checkpoints() if wanted == "latest" else [os.path.basename(wanted)]
    if names:
        accelerator.load_state(output / names[-1])
        step = step_of(names[-1])

for images in accelerator.skip_first_batches(loader, step):
    accelerator.wait_for_everyone()  # the last step's files are written when the spike comes
    step += 1
    if step == 11:
        outgrow_the_limit_once()
    # The other ranks' random state is not saved, so a resume is exact only with draws like these.
    draws = torch.Generator().manual_seed(100 * step + common.RANK)
    noise = torch.randn(images.shape, generator=draws)
    times = torch.randint(100, (len(images),), generator=draws)
    predicted = model(noise_scheduler.add_noise(images, noise, times), times).sample
    accelerator.backward(torch.nn.functional.mse_loss(predicted, noise))
    optimizer.step()
    optimizer.zero_grad()
    ema.step(model.parameters())
    common.note_step(step)
    if accelerator.is_main_process and step % 3 == 0:
        (output / f"samples/{step:04d}.raw").write_bytes(predicted.detach().numpy().tobytes())
    if accelerator.is_main_process and step % 4 == 0:
        while len(checkpoints()) >= options.checkpoints_total_limit:
            shutil.rmtree(output / checkpoints()[0])
        accelerator.save_state(output / f"checkpoint-{step}")

if accelerator.is_main_process:
    ema.copy_to(unet.parameters())
    DDPMPipeline(unet=unet, scheduler=noise_scheduler).save_pretrained(output)
accelerator.wait_for_everyone()
accelerator.end_training()
