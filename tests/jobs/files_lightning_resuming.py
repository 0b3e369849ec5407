"""The Lightning script, with the one line that lets it resume."""

import os

import files_lightning

files_lightning.train(ckpt_path=os.environ.get("SAFELAUNCH_CHECKPOINT"))
