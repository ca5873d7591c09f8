import numpy as np

from model.data import noisy_line


def train(rate, steps=200):
    """Fits a line by gradient descent, and returns its slope and its intercept."""
    x, y = noisy_line()
    features = np.stack([x, np.ones_like(x)], axis=1)
    weights = np.zeros(2)
    for _ in range(steps):
        weights -= rate * 2 * features.T @ (features @ weights - y) / len(x)
    return weights
