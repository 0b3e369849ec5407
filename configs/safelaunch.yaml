# safelaunch reads ./safelaunch.yaml, or the file named by --settings. Every line is optional.
# A flag beats a SAFELAUNCH_* variable, which beats this file. docs/settings.md lists them all.

launcher: accelerate # or torchrun, deepspeed, none
memory_limit: 90% # of what the machine allows; or a size such as 64G
share_weights: auto # one copy of the weights per node when several would not fit; or on, off
state_dir: .safelaunch

# Setting this also allows a restart from step 0 of a job that cannot be resumed.
# retries: 5

# grace_period: 300 # seconds to reach a save after SIGTERM
# retry_on: any # also retry the script's own errors
# checkpoint_every: 30m # safety checkpoints: auto, off or a time
# stall_timeout: 1800 # restart a job that hangs for so many seconds
# on_event: cat >> events.jsonl # gets each restart and ending as JSON

# docs/recovery.md lists the remedies.
# allow_remedies: [micro_batch]
# disable_remedies: [loader_workers]
# own_remedies:
#   - name: checkpointing
#     causes: [gpu_out_of_memory]
#     args: [--gradient_checkpointing, "true"]

# For a hand-written loop whose resume flag we do not find, or that saves without save_state:
# resume_flag: --continue-from
# checkpoint_dir: out/checkpoints
