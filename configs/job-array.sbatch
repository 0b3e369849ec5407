#!/bin/bash
#SBATCH --array=0-2
#SBATCH --gpus-per-node=1
#SBATCH --mem-per-gpu=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Each task is a run of its own, and is requeued alone. Give each its own output folder.
rates=(1e-5 3e-5 1e-4)
exec safelaunch --num_processes 1 train.py --output_dir "out-$SLURM_ARRAY_TASK_ID" \
    --learning_rate "${rates[$SLURM_ARRAY_TASK_ID]}" "$@"
