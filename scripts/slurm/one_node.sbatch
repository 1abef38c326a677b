#!/usr/bin/env bash
# Submit from the checkout's root. Options before the script go to SLURM, and settings after it to train.py:
#
#   sbatch --gpus-per-node=8 scripts/slurm/one_node.sbatch loss=kto model=llama7b 'datasets=[hh]'
#
#SBATCH --job-name=halotune
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
exec scripts/slurm/run.sh "$@"
