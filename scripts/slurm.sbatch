#!/usr/bin/env bash
# From the repository's root, with heldout's environment active:
#
#   sbatch scripts/slurm.sbatch RECIPE [key=value ...]
#
# Five minutes before the time limit the run saves and stops. Submit it again to go on.
#SBATCH --job-name=heldout
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*} NNODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" scripts/launch.sh "$@"
