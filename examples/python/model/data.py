import numpy as np


def noisy_line(count=200):
    """Points near y = 3x + 1."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, count)
    return x, 3 * x + 1 + random.normal(0, 0.1, count)
