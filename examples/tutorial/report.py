"""Writes what the model has learnt into the folder results."""

import json
from pathlib import Path

model = json.loads(Path("model.json").read_text())
slope, intercept = model["slope"], model["intersept"]
Path("results/tables").mkdir(parents=True, exist_ok=True)
Path("results/summary.txt").write_text(f"y = {slope:.1f}x + {intercept:.1f}\n")
Path("results/tables/line.csv").write_text("".join(f"{x},{slope * x + intercept:.2f}\n" for x in range(5)))
print("wrote results/")
