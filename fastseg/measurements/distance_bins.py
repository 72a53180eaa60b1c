"""Bounds the memory of distance histograms, which noise gives millions of distinct distances.

A block combines a long histogram into bins. A bin keeps its exact weight, range and sum of
distances, and no bin spans a tolerance. Only a percentile can then be uncertain, so the bins that
may hold one are measured again with finer edges until it is exact.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import ENTRY_COLUMNS, HISTOGRAM, SQUARED_DISTANCE
from fastseg.measurements.areas import LOW_WEIGHT_BITS
from fastseg.measurements.contract import CaseContext, MeasuredBlock
from fastseg.measurements.conventions import Convention
from fastseg.measurements.distance_histograms import (
    MAX_SQUARED_DISTANCE,
    NO_BINS,
    DistanceHistograms,
    to_distances,
)
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR
from fastseg.rle.box import Box

_NO_ENTRIES = np.empty((0, ENTRY_COLUMNS), np.int64)
# Each row has the histogram that leads to a mask, a block's number, and the mask's box in it.
NO_TARGETS = np.empty((0, 8), np.int64)
_MIN_BINNED_ENTRIES = 2048  # a shorter histogram is not worth another pass
_BIN_WIDTH = 1 << 48  # in the bits of a float64: 16 bins for each doubling of a squared distance
_BYTES_PER_ENTRY = 256  # of the memory budget, which also holds the copies made while merging
_BYTES_PER_BIN = 2048
_MIN_BLOCK_SHARE = 1 / 64  # of the budget, since a sparse volume's blocks cover little of it
_MIN_MERGED_ENTRIES = 1 << 17
_MIN_SUBDIVISIONS, _MAX_SUBDIVISIONS = 16, 1 << 16


class DistancePartial(NamedTuple):
    entries: np.ndarray  # of the histograms
    # For each row of the reference: its intervals, its interior surface, and what remains of that.
    reference_sizes: np.ndarray
    targets: np.ndarray = NO_TARGETS  # the masks' bounding boxes, for the second pass
    bins: np.ndarray = NO_BINS  # of the histograms that are not in `entries`


class Binning(NamedTuple):
    """When and how the blocks of one pair combine entries."""

    edges: np.ndarray | None  # as the bits of squared distances
    max_entries: float  # of all blocks together
    voxel_count: int = 1
    min_length: int = 0  # of a histogram that is binned

    @classmethod
    def from_budget(
        cls, context: CaseContext, tolerances_mm: Sequence[float], memory_bytes: float
    ) -> "Binning":
        grid = context.surface_grid
        assert grid is not None
        diagonal_mm = math.hypot(*np.multiply(grid.shape, grid.spacing))
        first, last, infinity = np.square([min(grid.spacing), diagonal_mm, np.inf]).view(np.int64)
        limits_mm = np.minimum(tolerances_mm, 1e100) * TOLERANCE_FACTOR
        # The first value beyond a limit is within a few units in the last place of its square.
        near_limits = np.square(limits_mm).view(np.int64)[:, None] + np.arange(-4, 5)
        regular = np.arange(first, last, _BIN_WIDTH)
        edges = np.unique(np.hstack([0, regular, near_limits.ravel().clip(0), infinity]))
        max_entries = memory_bytes / _BYTES_PER_ENTRY if memory_bytes < math.inf else 0
        return cls(edges, max_entries, context.volume_box.voxel_count, _MIN_BINNED_ENTRIES)

    def for_far_searches(self) -> "Binning":
        """Noise needs these for all histograms of all blocks, so shorter ones are binned too."""
        return self._replace(min_length=self.min_length // 16)


class EntryAccumulator:
    """Collects one block's entries, and bins its long histograms once they exceed its share."""

    def __init__(self, binning: Binning, core: Box, histogram_count: int) -> None:
        share = max(core.voxel_count / binning.voxel_count, _MIN_BLOCK_SHARE)
        self._max_entries, self._default_edges = binning.max_entries * share, binning.edges
        self._histogram_count, self._min_length = histogram_count, binning.min_length
        self._batches, self._unmerged_count = [_NO_ENTRIES], 0
        self._edges: dict[int, np.ndarray] = {}
        self._bins: dict[int, np.ndarray] = {}

    def start_binning(self, histogram_index: int, edges: np.ndarray) -> None:
        self._edges[histogram_index], self._bins[histogram_index] = edges, NO_BINS

    def add_entries(self, entries: np.ndarray, histogram_index: int = -1) -> None:
        """Give `histogram_index` if all entries have it. It is required once binning started."""
        if histogram_index in self._bins:
            self._bins[histogram_index] = kernels.distance_bins.bin_entries(
                entries, self._bins[histogram_index], self._edges[histogram_index], LOW_WEIGHT_BITS
            ).copy()
            return
        self._batches.append(entries)
        self._unmerged_count += len(entries)
        if self._unmerged_count >= max(_MIN_MERGED_ENTRIES, len(self._batches[0])):
            self._merge_batches()

    def collect_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries and the bins."""
        if self._unmerged_count:
            self._merge_batches()
        return self._batches[0], np.concatenate([NO_BINS, *self._bins.values()])

    def _merge_batches(self) -> None:
        batches = [batch for batch in self._batches if len(batch)]
        entries = batches[0] if len(batches) == 1 else np.concatenate(batches)
        entries, offsets = kernels.histograms.merge_entries(entries, self._histogram_count)
        if self._default_edges is not None and len(entries) > self._max_entries:
            is_long = np.diff(offsets) >= max(self._min_length, 1)
            for index in np.flatnonzero(is_long).tolist():
                self.start_binning(index, self._default_edges)
                self.add_entries(entries[offsets[index] : offsets[index + 1]], index)
            entries = entries[~is_long[entries[:, HISTOGRAM]]]
        self._batches, self._unmerged_count = [entries], 0


def concatenate_tables(blocks: Sequence[MeasuredBlock], name: str) -> np.ndarray:
    """Return one table of all blocks' `DistancePartial`, with the histogram indices of the pair."""
    tables = [getattr(block.partial, name) for block in blocks]
    row_indices = [block.row_indices for block in blocks]
    table, first_rows = np.concatenate(tables), np.cumsum([0, *map(len, row_indices[:-1])])
    indices = table[:, HISTOGRAM]
    rows = np.repeat(first_rows, list(map(len, tables))) + (indices >> 1)
    table[:, HISTOGRAM] = 2 * np.concatenate(row_indices)[rows] + (indices & 1)
    return table


def plan_finer_bins(
    blocks: Sequence[MeasuredBlock],
    percentiles: Sequence[float],
    pooled_rows: Sequence[int],
    convention: Convention,
    memory_bytes: int,
) -> list[dict[int, np.ndarray]]:
    """Return for each block the new edges of each histogram that leaves a percentile uncertain."""
    bin_counts = [len(block.partial.bins) for block in blocks]
    if not (percentiles and any(bin_counts)):
        return []
    row_count = 1 + max(block.row_indices.max(initial=0) for block in blocks)
    tables = concatenate_tables(blocks, "entries"), concatenate_tables(blocks, "bins")
    for table in tables if pooled_rows else ():
        indices = table[:, HISTOGRAM]
        table[:, HISTOGRAM] = 2 * np.isin(indices >> 1, pooled_rows, invert=True) + (indices & 1)
    is_uncertain = _find_uncertain_bins(*tables, row_count, percentiles, convention)
    share = memory_bytes // _BYTES_PER_BIN // max(int(is_uncertain.sum()), 1)
    subdivision_count = min(max(share, _MIN_SUBDIVISIONS), _MAX_SUBDIVISIONS)
    plans: list[dict[int, np.ndarray]] = []
    for block, flags in zip(blocks, np.split(is_uncertain, np.cumsum(bin_counts)), strict=False):
        bins = block.partial.bins
        plans.append({})
        for index in np.unique(bins[flags, HISTOGRAM]).tolist():
            is_member = bins[:, HISTOGRAM] == index
            edges = [np.zeros(1, np.int64), bins[is_member, SQUARED_DISTANCE]]
            for low, high in bins[is_member & flags][:, [SQUARED_DISTANCE, MAX_SQUARED_DISTANCE]]:
                edges.append(np.arange(low, high + 1, (high - low) // subdivision_count + 1))
            plans[-1][index] = np.unique(np.concatenate(edges))
    return plans


def _find_uncertain_bins(
    entries: np.ndarray,
    bins: np.ndarray,
    row_count: int,
    percentiles: Sequence[float],
    convention: Convention,
) -> np.ndarray:
    """A percentile lies between those of all bins' least distances and of their greatest."""
    # The maximum is the greatest distance of the last bin, which is exact.
    percents = sorted(set(percentiles) - {100})

    def find_bounds(column: int) -> list[np.ndarray]:
        table = np.concatenate([entries, bins[:, :ENTRY_COLUMNS]])
        table[len(entries) :, SQUARED_DISTANCE] = bins[:, column]
        histograms = DistanceHistograms.from_entries(table, np.zeros(row_count, bool))
        statistics = (histograms.find_order_statistics(x, convention) for x in percents)
        return [bound for lower, upper, _ in statistics for bound in (lower, upper)]

    bounds = zip(find_bounds(SQUARED_DISTANCE), find_bounds(MAX_SQUARED_DISTANCE), strict=True)
    low, high = (to_distances(bins[:, x]) for x in (SQUARED_DISTANCE, MAX_SQUARED_DISTANCE))
    groups, is_uncertain = bins[:, HISTOGRAM] >> convention.pooled, np.zeros(len(bins), bool)
    for lower, upper in bounds:
        is_uncertain |= (lower < upper)[groups] & (low <= upper[groups]) & (high >= lower[groups])
    return is_uncertain & (low < high)
