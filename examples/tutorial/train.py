"""Trains for the number of epochs given, or 20, and saves the model as it goes."""

import json
import sys
from pathlib import Path

from model import line

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 20
prepared = Path("points.json")
points = json.loads(prepared.read_text()) if prepared.exists() else line.sample(20_000)
slope, intercept = 0.0, 0.0
for epoch in range(1, epochs + 1):
    slope, intercept = line.improve(slope, intercept, points)
    # The rename makes sure that whoever copies the model meanwhile gets a whole one.
    Path("model.new").write_text(json.dumps({"slope": slope, "intercept": intercept}))
    Path("model.new").replace("model.json")
    if epoch % max(10, epochs // 100_000) == 0:
        print(f"epoch {epoch}: y = {slope:.2f}x + {intercept:.2f}")
