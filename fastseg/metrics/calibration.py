"""Calibration errors of one label against the rest, for one case or pooled over many."""

import numpy as np

from fastseg.measurements.calibration import BIN_COUNT, BIN_STATISTICS, SQUARED_ERROR
from fastseg.measurements.statistics import PooledSums
from fastseg.metrics.overlap import divide_or_default


def get_bin_sums(sums: PooledSums) -> np.ndarray:
    """Return (`BIN_STATISTICS`, bins, samples). Voxels without a row have p = t = 0."""
    bins = np.zeros((len(BIN_STATISTICS), BIN_COUNT, len(sums.case_counts)))
    is_bin = np.isin(sums.keys, range(BIN_COUNT))
    for index, name in enumerate(BIN_STATISTICS):
        bins[index, sums.keys[is_bin].astype(int)] = sums.get_histogram(name)[is_bin]
    bins[0, 0] += np.maximum(sums.voxel_counts - bins[0].sum(axis=0), 0)
    return bins


def compute_ece(sums: PooledSums) -> np.ndarray:
    counts, probabilities, targets = get_bin_sums(sums)
    gaps = np.abs(probabilities - targets)
    return divide_or_default(gaps.sum(axis=0), counts.sum(axis=0), np.nan)


def compute_ace(sums: PooledSums) -> np.ndarray:
    counts, probabilities, targets = get_bin_sums(sums)
    gaps = divide_or_default(np.abs(probabilities - targets), counts)
    return divide_or_default(gaps.sum(axis=0), np.count_nonzero(counts, axis=0), np.nan)


def compute_brier(sums: PooledSums) -> np.ndarray:
    squared_errors = sums.get_histogram(SQUARED_ERROR).sum(axis=0)
    return divide_or_default(squared_errors, get_bin_sums(sums)[0].sum(axis=0), np.nan)
