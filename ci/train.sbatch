#!/usr/bin/env bash
# Trains on two machines with eight GPUs each. Arguments go to `lockstep train`:
#   sbatch ci/train.sbatch --model MODEL --config CONFIG --data TOKENS --seq-len 1024 --steps 1000 --out RUN --resume
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
set -euo pipefail

# Each rank must see all of its machine's GPUs: it picks its own, and NCCL reaches the others directly.
srun --mpi=pmix --gpu-bind=none --kill-on-bad-exit=1 build/lockstep train --backend cuda "$@"
