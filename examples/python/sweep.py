"""Tries three learning rates on the cluster. Run `python sweep.py` where the wheel and NumPy are installed."""

import gpujob
from model.fit import train

with gpujob.Executor(gpu=1, memory="1Gi", timeout="10m") as pool:
    weights = list(pool.map(train, [0.001, 0.01, 0.1]))
print(*(row.round(1) for row in weights), sep="\n")
