"""Sufficient statistics: sparse histograms of each row that add over cases."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseg.rle.masks import LabelKey


class Histogram(NamedTuple):
    """Entry `i` adds `values[i]` to the bin `keys[i]` of the row `row_indices[i]`."""

    row_indices: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class PooledSums(NamedTuple):
    """One label's histograms, summed over each of several weighted samples of cases."""

    keys: np.ndarray  # ascending, and shared by all histograms
    histograms: Mapping[str, np.ndarray]  # each of shape (keys, samples)
    # Both totals include the cases and blocks that have no row, because the label is empty there.
    case_counts: np.ndarray
    voxel_counts: np.ndarray

    def get_histogram(self, name: str) -> np.ndarray:
        if name in self.histograms:
            return self.histograms[name]
        return np.zeros((len(self.keys), len(self.case_counts)))


def build_statistics_columns(
    histograms: Mapping[str, Histogram], labels: Sequence[LabelKey]
) -> dict[str, list[Any]]:
    """Return the columns of statistics.csv, without the entries whose value is 0."""
    columns: dict[str, list[Any]] = {}
    for name, histogram in histograms.items():
        row_indices, keys, values = (column[histogram.values != 0] for column in histogram)
        cells = {
            "label": [labels[row] for row in row_indices.tolist()],
            "statistic": [name] * len(keys),
            "key": keys.astype(float).tolist(),
            "value": values.astype(float).tolist(),
        }
        for column, added in cells.items():
            columns.setdefault(column, []).extend(added)
    return columns


def select_row_sums(
    histograms: Mapping[str, Histogram], row: int, voxel_count: float
) -> PooledSums:
    """Return the sums of a cohort whose only case is `row`."""
    entries = {
        name: (histogram.keys[is_selected], histogram.values[is_selected])
        for name, histogram in histograms.items()
        for is_selected in [histogram.row_indices == row]
    }
    keys = np.unique(np.concatenate([keys for keys, _ in entries.values()]))
    sums = {
        name: np.bincount(keys.searchsorted(entry_keys), values, len(keys))[:, None]
        for name, (entry_keys, values) in entries.items()
    }
    return PooledSums(keys, sums, np.ones(1), np.full(1, voxel_count))
