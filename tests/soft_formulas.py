"""The soft metrics in plain NumPy, for tests and benchmarks. `t` and `p` have one shape."""

import numpy as np


def dice(t, p, squared=True):
    denominator = (t * t).sum() + (p * p).sum() if squared else t.sum() + p.sum()
    return 2 * (t * p).sum() / (denominator + 1e-6)


def iou(t, p, squared=True):
    denominator = (t * t).sum() + (p * p).sum() if squared else t.sum() + p.sum()
    intersection = (t * p).sum()
    return intersection / (denominator - intersection + 1e-6)


def fbeta(t, p, beta):
    return (1 + beta**2) * (t * p).sum() / (beta**2 * t.sum() + p.sum() + 1e-6)


def losses(probabilities, gamma=0):
    logs = -np.log(np.maximum(probabilities, np.exp(-100.0).item()))
    return logs * (1 - probabilities) ** gamma if gamma else logs


def cross_entropy(t, p):
    return (t * losses(p) + (1 - t) * losses(1 - p)).mean()


def focal_loss(t, p, gamma=2):
    return (t * losses(p, gamma) + (1 - t) * losses(1 - p, gamma)).mean()


def combined_loss(t, p):
    return 0.5 * cross_entropy(t, p) + 0.5 * (1 - dice(t, p))
