#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --mem=128G
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# One task a node: safelaunch starts a rank for each GPU, and takes the number of nodes, this
# node's rank, the address and the port from Slurm. The task needs all of its node's CPUs.
# Add no --signal=B:TERM line: srun would answer it by killing its tasks before they have saved.
exec srun --cpus-per-task="$SLURM_CPUS_ON_NODE" safelaunch --multi_gpu train.py --output_dir out "$@"
