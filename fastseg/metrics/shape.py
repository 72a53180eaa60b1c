"""Metrics of skeletons, topology and contours."""

import numpy as np

from fastseg.measurements.betti_numbers import BettiNumbers
from fastseg.measurements.centerlines import Centerlines
from fastseg.measurements.path_length import AddedPathLength
from fastseg.metrics.overlap import divide_or_default
from fastseg.metrics.tallies import Tally


def compute_cldice(tally: Tally) -> np.ndarray:
    fractions = tally[Centerlines()]
    return divide_or_default(2 * fractions.prod(axis=1), fractions.sum(axis=1))


def compute_betti_error(tally: Tally, dimension: float) -> np.ndarray:
    reference, prediction = tally[BettiNumbers()][:, :, int(dimension)].T
    return np.abs(reference - prediction)


def compute_added_path_length(tally: Tally, tolerance_mm: float) -> np.ndarray:
    return tally[AddedPathLength(tolerance_mm)]
