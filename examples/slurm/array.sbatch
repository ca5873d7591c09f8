#!/bin/bash
# Fits a line with five seeds, two at a time, and keeps each result in a file of its own.
#SBATCH --job-name=seeds
#SBATCH --array=1-3,10,20%2
#SBATCH -c 2 --mem-per-cpu=512 --gres=gpu:1
#SBATCH -t 10
#SBATCH --output=logs/%x-%3a.out

cd "$SLURM_SUBMIT_DIR" || exit
mkdir -p results
srun python3 - "$SLURM_ARRAY_TASK_ID" <<'PYTHON'
import os, random, statistics, sys

seed = int(sys.argv[1])
random.seed(seed)
xs = [random.random() for _ in range(1000)]
slope = statistics.linear_regression(xs, [3 * x + random.gauss(0, 0.01) for x in xs]).slope
print(f"seed {seed} of {os.environ['SLURM_ARRAY_TASK_COUNT']} found {slope:.1f} on {os.environ['SLURM_CPUS_PER_TASK']} CPUs")
print(slope, file=open(f"results/{seed}.txt", "x"))
PYTHON
