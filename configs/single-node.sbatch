#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --mem=128G
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The allocation is the budget. Before the time limit the job saves, requeues itself and continues,
# with no --signal line. With exec, a signal for the batch script reaches safelaunch.
# Add `--requeue-memory 256G` to let it come back with more memory, if nothing else helps.
exec safelaunch --multi_gpu --num_processes "$SLURM_GPUS_ON_NODE" train.py --output_dir out "$@"
