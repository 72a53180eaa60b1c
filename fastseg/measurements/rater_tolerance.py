"""The distance by which two raters disagree, from which KiTS derives its NSD tolerances."""

import numpy as np

from fastseg.measurements.areas import UNIT_WEIGHTS
from fastseg.measurements.conventions import Convention
from fastseg.measurements.distance_histograms import DistanceHistograms, compute_histogram_entries
from fastseg.measurements.surface_grid import SurfaceGrid
from fastseg.rle.box import Box
from fastseg.rle.masks import MaskTable

_CONVENTION = Convention("corners", "linear", False, "between voxel corners, unweighted")


class _UnweightedGrid(SurfaceGrid):
    @property
    def pattern_weights(self) -> np.ndarray:
        return UNIT_WEIGHTS


def measure_disagreement(
    grid: SurfaceGrid, first: np.ndarray, second: np.ndarray, ignored: np.ndarray
) -> float:
    """Return the mean of the two directed 95th percentiles in mm; NaN if a surface is empty."""
    if not (len(first) and len(second)):
        return np.nan
    box = Box.from_shape(grid.shape)
    entries = compute_histogram_entries(
        _UnweightedGrid(grid.shape, grid.spacing, grid.ndim, _CONVENTION),
        *(box, box, (MaskTable.from_masks([first]), MaskTable.from_masks([second])), ignored, 1),
    )
    histograms = DistanceHistograms.from_entries(entries, np.ones(1, bool))
    if not histograms.total_weights.all():
        return np.nan
    lower, upper, fractions = histograms.find_order_statistics(95, _CONVENTION)
    return float((lower + (upper - lower) * fractions).mean())
