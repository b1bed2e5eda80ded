#!/bin/bash
# Prepares a config's data on several nodes, which must share data.cache. Submit it again to finish after any failure.
#
#   sbatch --array=0-31 slurm/prepare.sbatch CONFIG [key=value ...]
#SBATCH --job-name=prepare
#SBATCH --array=0-7
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec unbroken prepare -- "$@"
