"""Surface weight by distance, for each row and direction.

Histogram `2 * row` leads from the reference to the prediction, and the next one leads back.
"""

from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels import columns
from fastseg.measurements.areas import LOW_WEIGHT_BITS
from fastseg.measurements.conventions import Convention
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR, SurfaceGrid
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.masks import MaskTable
from fastseg.rle.runs import MemoryBudgetError

_MIN_INTERVALS_PER_THREAD = 600  # below this, dispatch costs more than it saves
_BYTES_PER_ENTRY = 256  # at the peak, with the unmerged entries and the hash table
_PERCENTILE_FACTOR = 1 - 1e-13  # a share that equals a percentile but for rounding reaches it
NO_BINS = np.empty((0, 7), np.int64)  # see `kernels.distance_bins`
MAX_SQUARED_DISTANCE = columns.ENTRY_COLUMNS  # the column of a bin that follows an entry's


class DistanceHistograms(NamedTuple):
    """Histogram `i` is `offsets[i]:offsets[i + 1]`, unsorted. An empty mask is infinitely far."""

    offsets: np.ndarray
    entries: np.ndarray
    distances_mm: np.ndarray
    weights: np.ndarray
    total_weights: np.ndarray  # (rows, 2), like the next
    distance_sums: np.ndarray  # of weight times distance
    is_undefined: np.ndarray  # rows whose reference surface was removed by ignored voxels
    # The entries and the bins, if there are bins. Only what `SurfaceDistances` requested is exact.
    binned_tables: tuple[np.ndarray, np.ndarray] | None

    @classmethod
    def from_entries(
        cls, entries: np.ndarray, in_reference: np.ndarray, bins: np.ndarray = NO_BINS
    ) -> "DistanceHistograms":
        """`in_reference` says of each row whether the reference has any voxel of it.

        Each of the `bins` becomes one entry, at its greatest distance.
        """
        row_count = len(in_reference)
        sums = kernels.distance_bins.sum_distances(entries, bins, row_count, LOW_WEIGHT_BITS)
        binned_tables = (entries, bins) if len(bins) else None
        if len(bins):
            entries = np.concatenate([entries, bins[:, : columns.ENTRY_COLUMNS]])
            entries[-len(bins) :, columns.SQUARED_DISTANCE] = bins[:, MAX_SQUARED_DISTANCE]
        entries, offsets = kernels.histograms.merge_entries(entries, 2 * row_count)
        weights = entries[:, columns.WEIGHT_HIGH] * float(1 << LOW_WEIGHT_BITS)
        weights += entries[:, columns.WEIGHT_LOW]
        distances_mm = to_distances(entries[:, columns.SQUARED_DISTANCE])
        totals = kernels.distance_bins.sum_weights(
            entries, offsets, np.full(row_count, np.inf), LOW_WEIGHT_BITS
        )
        is_undefined = in_reference & (totals[:, 0] == 0)
        return cls(
            offsets, entries, distances_mm, weights, totals, sums, is_undefined, binned_tables
        )

    def pool_rows(
        self, is_selected: np.ndarray, previous: "DistanceHistograms | None" = None
    ) -> "DistanceHistograms":
        """Return one row with the surfaces of all selected rows, and of an earlier such result."""
        is_selected = is_selected & ~self.is_undefined
        entries, bins = (x[is_selected[x[:, columns.HISTOGRAM] >> 1]] for x in self._get_tables())
        entries[:, columns.HISTOGRAM] &= 1
        bins[:, columns.HISTOGRAM] &= 1
        is_undefined = ~is_selected.any(keepdims=True)
        if previous:
            entries, bins = map(
                np.vstack, zip((entries, bins), previous._get_tables(), strict=True)
            )
            entries = kernels.histograms.merge_entries(entries, 2)[0]
            is_undefined &= previous.is_undefined
        pooled = self.from_entries(entries, np.zeros(1, bool), bins)
        return pooled._replace(is_undefined=is_undefined)

    def _get_tables(self) -> tuple[np.ndarray, np.ndarray]:
        return self.binned_tables or (self.entries, NO_BINS)

    def sum_weights_within(self, limits_mm: float | np.ndarray) -> np.ndarray:
        """Return the (rows, 2) weights up to one limit, or up to one limit per row."""
        limits_mm = np.full(len(self.is_undefined), limits_mm, np.float64)
        return kernels.distance_bins.sum_weights(
            self.entries, self.offsets, limits_mm, LOW_WEIGHT_BITS
        )

    def compute_surface_dice(self, tolerance_mm: float | np.ndarray) -> np.ndarray:
        sums = self.sum_weights_within(tolerance_mm * TOLERANCE_FACTOR).sum(axis=1)
        totals = self.total_weights.sum(axis=1)
        return self.mask_undefined(sums / np.where(totals > 0, totals, 1))

    def find_order_statistics(
        self, percent: float, convention: Convention
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """Return the two distances around a percentile, and its position from 0 to 1 between them.

        Each has one value per histogram, or per row if the convention pools both directions.
        """
        offsets, totals = self.offsets, self.total_weights.ravel()
        if convention.pooled:
            offsets, totals = offsets[::2].copy(), self.total_weights.sum(axis=1)

        def find_quantiles(weights: np.ndarray) -> np.ndarray:
            return kernels.histograms.find_weighted_quantiles(
                offsets, self.distances_mm, self.weights, weights
            )

        if convention.percentile == "area":
            values = find_quantiles(totals * (percent / 100 * _PERCENTILE_FACTOR))
            return values, values, 0.0
        position = (totals - 1) * (percent / 100)
        lower, upper = np.floor(position) + 1, np.ceil(position) + 1
        return find_quantiles(lower), find_quantiles(upper), position % 1

    def compute_percentile(self, percent: float, convention: Convention) -> np.ndarray:
        values, upper, fractions = self.find_order_statistics(percent, convention)
        if isinstance(fractions, np.ndarray):
            differs = upper > values
            values[differs] += (upper[differs] - values[differs]) * fractions[differs]
        return self.mask_undefined(values if convention.pooled else values.reshape(-1, 2).max(1))

    def mask_undefined(self, values: np.ndarray) -> np.ndarray:
        values[self.is_undefined] = np.nan
        return values


def to_distances(squared_bits: np.ndarray) -> np.ndarray:
    return np.sqrt(squared_bits.view(np.float64))


def compute_histogram_entries(
    grid: SurfaceGrid,
    box: Box,
    core: Box,
    masks: tuple[MaskTable, MaskTable],
    ignored: np.ndarray,
    thread_count: int,
    limit_mm: float = np.inf,
    memory_bytes: float = np.inf,
) -> np.ndarray:
    """Measure from each row's points in `core` to the nearest within `box`, up to `limit_mm`.

    Raises MemoryBudgetError if the distinct distances exceed `memory_bytes`.
    """
    reference, prediction = masks
    jobs = np.empty((len(reference.spans), columns.JOB_PART_COUNT + 1), np.int64)
    jobs[:, columns.JOB_ROW] = np.arange(len(jobs))
    jobs[:, columns.JOB_REFERENCE_START : columns.JOB_REFERENCE_STOP + 1] = reference.spans
    jobs[:, columns.JOB_PREDICTION_START : columns.JOB_PREDICTION_STOP + 1] = prediction.spans
    jobs[:, columns.JOB_PART], jobs[:, columns.JOB_PART_COUNT] = 0, 1
    sizes = reference.count_intervals() + prediction.count_intervals()
    if thread_count > 1:
        thread_count = min(thread_count, 1 + int(sizes.sum()) // _MIN_INTERVALS_PER_THREAD)
        jobs = _balance_jobs(jobs, sizes, thread_count) if thread_count > 1 else jobs
    counter = np.zeros(1, np.int64)
    arguments = (
        *(reference.intervals, prediction.intervals, *grid.describe_block(box, ignored)),
        *(grid.get_point_bounds(core), grid.spacing, limit_mm * limit_mm, grid.pattern_weights),
        *(jobs, memory_bytes / thread_count / _BYTES_PER_ENTRY, counter),
    )
    entries = map_in_threads(
        lambda _: kernels.distances.measure_distances(*arguments), range(thread_count), thread_count
    )
    if counter[0] >= kernels.distances.ABORTED:
        raise MemoryBudgetError
    return np.concatenate(entries) if thread_count > 1 else entries[0]


def _balance_jobs(jobs: np.ndarray, sizes: np.ndarray, thread_count: int) -> np.ndarray:
    """Sort the jobs by decreasing size, and split those that would occupy one thread too long.

    Every part builds both surfaces again, so a job is split as little as possible.
    """
    order = (-sizes).argsort()
    jobs, shares = jobs[order], sizes[order] * (1.6 * thread_count / sizes.sum())
    part_counts = np.minimum(shares, thread_count - 1).astype(int) + 1
    if part_counts[0] > 1:
        jobs[:, columns.JOB_PART_COUNT] = part_counts
        jobs = np.repeat(jobs, part_counts, axis=0)
        jobs[:, columns.JOB_PART] = np.arange(len(jobs)) % jobs[:, columns.JOB_PART_COUNT]
    return jobs
