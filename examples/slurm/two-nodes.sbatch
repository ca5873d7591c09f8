#!/bin/bash
# Data-parallel training with two tasks on each of two nodes, on agents whose python3 has PyTorch.
#SBATCH --job-name=two-nodes
#SBATCH --nodes=2 --ntasks-per-node=2
#SBATCH --cpus-per-task=1 --mem=4G
#SBATCH --time=00:20:00
set -euo pipefail

cat >train.py <<'PYTHON'
import os
import torch
import torch.distributed as dist

dist.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=int(os.environ["SLURM_NTASKS"]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# Alone, each rank would learn twice its own number.
x, y = torch.ones(1, 1), torch.full((1, 1), 2.0 * dist.get_rank())
for _ in range(100):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
print(f"rank {dist.get_rank()} on node {os.environ['SLURM_NODEID']} learned {model.module.weight.item():.3f}\n", end="")
dist.barrier()
dist.destroy_process_group()
PYTHON

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --kill-on-bad-exit python3 train.py
