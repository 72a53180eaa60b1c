"""Metrics of the distances between two surfaces."""

import numpy as np

from fastseg.measurements.boundary_bands import BoundaryBands
from fastseg.measurements.distances import SurfaceDistances
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR
from fastseg.metrics.overlap import divide_or_default
from fastseg.metrics.tallies import Tally
from fastseg.rle.masks import PREDICTION

DISTANCES = SurfaceDistances(percentiles=())


def compute_hd(tally: Tally, percent: float = 100) -> np.ndarray:
    return tally[DISTANCES].compute_percentile(percent, tally.convention)


def compute_assd(tally: Tally) -> np.ndarray:
    histograms = tally[DISTANCES]
    sums = histograms.distance_sums.sum(axis=1)
    means = divide_or_default(sums, histograms.total_weights.sum(axis=1), np.inf)
    return histograms.mask_undefined(means)


def compute_asd(tally: Tally) -> np.ndarray:
    histograms = tally[DISTANCES]
    means = divide_or_default(histograms.distance_sums, histograms.total_weights, np.inf)
    return histograms.mask_undefined(means[:, PREDICTION])


def compute_masd(tally: Tally) -> np.ndarray:
    histograms = tally[DISTANCES]
    means = divide_or_default(histograms.distance_sums, histograms.total_weights, np.inf)
    return histograms.mask_undefined(means.mean(axis=1))


def compute_nsd(tally: Tally, tolerance_mm: float | np.ndarray) -> np.ndarray:
    return tally[DISTANCES].compute_surface_dice(tolerance_mm)


def compute_nsd_by_label(tally: Tally) -> np.ndarray:
    assert tally.tolerances is not None
    # A missed or spurious label scores 0 at any tolerance, even an unknown one.
    is_unknown = np.isnan(tally.tolerances) & tally[DISTANCES].total_weights.all(axis=1)
    return np.where(is_unknown, np.nan, compute_nsd(tally, tally.tolerances))


def limit_search(tolerance_mm: float) -> SurfaceDistances:
    """NSD does not depend on how far beyond the tolerance a distance lies."""
    return SurfaceDistances(tolerance_mm * TOLERANCE_FACTOR**2 + 1e-20, (), (tolerance_mm,))


def request_percentile(percent: float) -> SurfaceDistances:
    return SurfaceDistances(percentiles=(percent,))


def compute_boundary_iou(tally: Tally, width_mm: float) -> np.ndarray:
    both_counts, either_counts = tally[BoundaryBands(width_mm)].T
    # A width below the voxel size leaves no band to compare.
    without_band = np.where((tally.tp + tally.fn > 0) & (tally.tp + tally.fp > 0), np.nan, 0)
    return np.where(either_counts > 0, divide_or_default(both_counts, either_counts), without_band)
