#!/bin/bash
# Submit it where Shoal's Python is active: sbatch examples/train.sbatch optimizer=sma
#SBATCH --job-name=shoal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=1:00:00
#SBATCH --requeue
# The job is told to stop, and so saves a checkpoint, two minutes before its time is up.
#SBATCH --signal=TERM@120

# A job that Slurm has requeued keeps its number, and continues its run.
folder=outputs/slurm-$SLURM_JOB_ID
if [[ -e $folder/run.json ]]; then
  set -- resume="$folder"
else
  set -- "$@" hydra.run.dir="$folder"
fi

# pmi2 is for MPICH, which shoal[mpi] installs. Open MPI takes pmix.
srun --mpi=pmi2 --kill-on-bad-exit shoal train "$@"
