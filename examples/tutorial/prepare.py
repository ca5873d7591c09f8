"""Writes the points to train on."""

import json
from pathlib import Path

from model import line

points = line.sample(20_000)
Path("points.json").write_text(json.dumps(points))
print(f"wrote {len(points)} points")
