"""Fits a straight line to points, by gradient descent."""

import random

Points = list[tuple[float, float]]


def sample(count: int) -> Points:
    """Returns noisy points around y = 3x + 1, the same ones every time."""
    noise = random.Random(0)
    xs = [noise.uniform(-1, 1) for _ in range(count)]
    return [(x, 3 * x + 1 + noise.gauss(0, 0.1)) for x in xs]


def improve(slope: float, intercept: float, points: Points) -> tuple[float, float]:
    """Returns the line after one step down the gradient of its squared error."""
    errors = [(x, slope * x + intercept - y) for x, y in points]
    slope -= sum(x * error for x, error in errors) / len(points)
    intercept -= sum(error for _, error in errors) / len(points)
    return slope, intercept
