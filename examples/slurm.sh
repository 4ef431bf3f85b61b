#!/bin/bash
# Four nodes of eight GPUs: shard within each node, and replicate across them.
# From the top of the repository: sbatch examples/slurm.sh
#SBATCH --job-name=mixedprec
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the limit the ranks finish their step or validation, save, and requeue the job, which then resumes.
#SBATCH --signal=SIGUSR1@120
#SBATCH --requeue

set -euo pipefail

# One task for each GPU. The run's folder must be on storage that all nodes share.
srun --kill-on-bad-exit=1 python -m examples.train fit \
    --config examples/recipes/pattern_b.yaml \
    --trainer.num_nodes="$SLURM_NNODES" \
    --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.strategy.init_args.replicate_size="$SLURM_NNODES" \
    --trainer.default_root_dir="runs/slurm_$SLURM_JOB_ID" \
    "$@"
