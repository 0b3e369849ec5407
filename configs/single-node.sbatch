#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --mem=128G
#SBATCH --time=48:00:00
#SBATCH --requeue

# The allocation is the budget. A requeued job, or this script submitted again, continues the run.
# With exec, a signal for the batch script reaches safelaunch.
exec safelaunch --multi_gpu --num_processes 4 train.py --output_dir out "$@"
