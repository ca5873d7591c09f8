#!/bin/bash
# Trains in slices. When it is warned of its time limit, it saves a checkpoint and puts itself back in the queue.
#SBATCH --job-name=slices
#SBATCH --gpus=1 --mem=1G
#SBATCH --time=1 --signal=B:USR1@48
#SBATCH --requeue --open-mode=append

checkpoint_and_requeue() {
  kill -USR1 "$training"
  wait "$training"
  scontrol requeue "$SLURM_JOB_ID"
  exit 0
}
trap checkpoint_and_requeue USR1

cat >train.py <<'PYTHON'
import json, os, signal, sys, time

warnings = []
signal.signal(signal.SIGUSR1, lambda *_: warnings.append(True))
state = json.load(open("checkpoint.json")) if os.path.exists("checkpoint.json") else {"epoch": 0, "weight": 0.0}
while state["epoch"] < 16 and not warnings:
    state = {"epoch": state["epoch"] + 1, "weight": state["weight"] + 0.5 * (3 - state["weight"])}
    time.sleep(1)
    print("epoch", state["epoch"], "weight", round(state["weight"], 2))
with open("checkpoint.new", "w") as file:
    json.dump(state, file)
os.replace("checkpoint.new", "checkpoint.json")
PYTHON

echo "restart ${SLURM_RESTART_COUNT:-0}"
srun python3 train.py &
training=$!
wait "$training"
