#!/bin/bash
# Pretrains until the run is done, through preemptions, time limits and crashes. docs/slurm.md has the details.
#
#   sbatch --nodes=4-8 --gpus-per-node=8 slurm/pretrain.sbatch [CONFIG] [key=value ...]
#
# One rank starts for each GPU. Options on the command line beat those below.
#SBATCH --job-name=pretrain
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#
# Warn this script five minutes before the limit, which must be enough for a step and a save.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Keep the job when a node fails. To go on without that node, export UNBROKEN_MIN_NODES or UNBROKEN_SPARES.
#SBATCH --no-kill

# Load modules or activate an environment here, unless the shell that submits has done so.
# For ranks in a container, export UNBROKEN_SRUN_OPTIONS="--container-image=IMAGE --container-mounts=DIR:DIR" here.

config=configs/pretrain.yaml
if [[ $# -gt 0 && ($1 != *=* || -f $1) ]]; then
  config=$1
  shift
fi

# With exec, Slurm's signals reach the command that acts on them.
exec unbroken slurm-job -- "$config" "$@"
