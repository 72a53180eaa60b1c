"""Metrics of probabilities, as functions of sums. Each label is scored against all the rest."""

from typing import NamedTuple

import numpy as np

from fastseg.kernels.sums import (
    FOCAL_OFF,
    FOCAL_ON,
    LARGEST_LOSS,
    LOG_OFF,
    LOG_ON,
    PP,
    SUMS,
    TP,
    TT,
    P,
    T,
)
from fastseg.measurements.probability_sums import ProbabilitySums
from fastseg.metrics.tallies import Tally

EPSILON = 1e-6
GAMMA = 2.0
WORST_LOSS = LARGEST_LOSS
WORST_COMBINED_LOSS = (LARGEST_LOSS + 1) / 2


class Ratio(NamedTuple):
    """An overlap score, `factor * Σtp / (weights · sums + EPSILON)`; 1 if both sides are empty."""

    factor: float
    weights: np.ndarray

    def __call__(self, sums: np.ndarray) -> np.ndarray:
        values = self.factor * sums[:, TP] / (sums @ self.weights + EPSILON)
        return np.where(is_absent(sums), 1.0, values)

    def compute_derivatives(self, sums: np.ndarray) -> np.ndarray:
        """Return the derivative with respect to each sum."""
        derivatives = -np.outer(self(sums), self.weights)
        derivatives[:, TP] += self.factor
        derivatives[is_absent(sums)] = 0
        return derivatives / (sums @ self.weights + EPSILON)[:, None]


def is_absent(sums: np.ndarray) -> np.ndarray:
    return sums[:, T] + sums[:, P] == 0


def make_dice_ratio(squared: bool = True) -> Ratio:
    return Ratio(2, _make_weights({TT: 1, PP: 1} if squared else {T: 1, P: 1}))


def make_iou_ratio(squared: bool = True) -> Ratio:
    return Ratio(1, make_dice_ratio(squared).weights - _make_weights({TP: 1}))


def make_fbeta_ratio(beta: float) -> Ratio:
    return Ratio(1 + beta**2, _make_weights({T: beta**2, P: 1}))


def compute_soft_dice(tally: Tally) -> np.ndarray:
    return make_dice_ratio()(tally[ProbabilitySums()])


def compute_soft_fbeta(tally: Tally, beta: float) -> np.ndarray:
    return make_fbeta_ratio(beta)(tally[ProbabilitySums()])


def compute_cross_entropy(tally: Tally) -> np.ndarray:
    return tally[ProbabilitySums()][:, [LOG_ON, LOG_OFF]].sum(axis=1) / np.maximum(tally.total, 1)


def compute_focal_loss(tally: Tally) -> np.ndarray:
    sums = tally[ProbabilitySums()][:, [FOCAL_ON, FOCAL_OFF]]
    return sums.sum(axis=1) / np.maximum(tally.total, 1)


def compute_combined_loss(tally: Tally) -> np.ndarray:
    return (compute_cross_entropy(tally) + 1 - compute_soft_dice(tally)) / 2


def _make_weights(weight_by_column: dict[int, float]) -> np.ndarray:
    weights = np.zeros(SUMS)
    weights[list(weight_by_column)] = list(weight_by_column.values())
    return weights
