"""The distances between each row's two surfaces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import CORNERS
from fastseg.measurements.contract import (
    BlockData,
    CaseContext,
    MaskReader,
    MeasuredBlock,
    Measurement,
    Rows,
    add_by_row,
)
from fastseg.measurements.distance_bins import (
    Binning,
    DistancePartial,
    EntryAccumulator,
    concatenate_tables,
)
from fastseg.measurements.distance_histograms import DistanceHistograms, compute_histogram_entries
from fastseg.measurements.distance_refinement import get_max_squared, list_targets, refine_distances
from fastseg.measurements.surface_grid import check_surface_memory
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.masks import REFERENCE
from fastseg.rle.runs import NO_RUNS

_MARGIN_VOXELS = 24  # distances within this range of a block are exact after the first pass


@dataclass(frozen=True)
class SurfaceDistances(Measurement[DistancePartial, DistanceHistograms]):
    # The search stops here, and any longer distance is recorded as at least this value.
    limit_mm: float = field(default=math.inf, compare=False)
    # The percentiles that a metric reads, besides the sums and the weights within `tolerances_mm`
    # or a label's own tolerance. With None it may read anything, so every distance is kept.
    percentiles: tuple[float, ...] | None = field(default=None, compare=False)
    tolerances_mm: tuple[float, ...] = field(default=(), compare=False)
    # If any, the percentiles are those of these rows together, as in a micro average.
    pooled_rows: tuple[int, ...] = field(default=(), compare=False)
    requires_surface_grid = True
    depends_on_convention = True

    def combine_with(self, other: "SurfaceDistances") -> "SurfaceDistances":
        percentiles = None
        if self.percentiles is not None and other.percentiles is not None:
            percentiles = tuple(sorted({*self.percentiles, *other.percentiles}))
        tolerances_mm = tuple(sorted({*self.tolerances_mm, *other.tolerances_mm}))
        limit_mm, pooled_rows = (
            max(self.limit_mm, other.limit_mm),
            self.pooled_rows or other.pooled_rows,
        )
        return SurfaceDistances(limit_mm, percentiles, tolerances_mm, pooled_rows)

    def _get_binning(self, context: CaseContext, memory_bytes: float) -> Binning:
        if self.percentiles is None:
            return Binning(None, math.inf)
        tolerances_mm = (*self.tolerances_mm, *context.tolerances_mm)
        return Binning.from_budget(context, tolerances_mm, memory_bytes)

    def get_margin_mm(self, core: Box, context: CaseContext) -> float:
        grid = context.surface_grid
        assert grid is not None
        finest_step = min(grid.spacing[3 - grid.ndim :])
        return min(min(_MARGIN_VOXELS, max(core.shape) // 8) * finest_step, self.limit_mm * 1.001)

    def measure_block(self, block: BlockData) -> DistancePartial:
        context, box, masks = block.context, block.padded_box, block.padded_masks
        grid, thread_count = context.surface_grid, block.thread_count
        assert grid is not None
        check_surface_memory(box, masks, block.memory_bytes / thread_count)
        budget = block.memory_bytes
        entries = compute_histogram_entries(
            grid, box, block.core, masks, block.padded_ignored, thread_count, self.limit_mm, budget
        )
        sizes = np.zeros((len(block.rows.labels), 3), np.int64)
        sizes[:, 0] = masks[REFERENCE].count_intervals()
        if context.has_ignore_label and len(sizes):
            weigh = partial(_weigh_interior_surface, block)
            sizes[:, 1:] = map_in_threads(weigh, masks[REFERENCE].list_masks(), thread_count)
        if block.core == context.volume_box:
            return DistancePartial(entries, sizes)
        accumulator = EntryAccumulator(
            self._get_binning(context, block.memory_bytes), block.core, 2 * len(sizes)
        )
        accumulator.add_entries(entries)
        entries, bins = accumulator.collect_tables()
        return DistancePartial(entries, sizes, list_targets(block), bins)

    def is_final(self, block: MeasuredBlock) -> bool:
        is_near = get_max_squared(block).max(initial=0) <= block.margin_mm**2
        return is_near and not len(block.partial.bins)

    def refine_partials(
        self, blocks: list[MeasuredBlock], reader: MaskReader, resources: Resources
    ) -> list[MeasuredBlock]:
        binning = self._get_binning(reader.context, resources.memory)
        return refine_distances(
            blocks, reader, resources, binning, self.percentiles or (), self.pooled_rows
        )

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> DistancePartial:
        entries, targets, bins = (
            concatenate_tables(blocks, name) for name in ("entries", "targets", "bins")
        )
        entries = kernels.histograms.merge_entries(entries, 2 * row_count)[0]
        sizes = [(block.row_indices, block.partial.reference_sizes) for block in blocks]
        return DistancePartial(entries, add_by_row(sizes, row_count), targets, bins)

    def finalize_result(
        self, merged: DistancePartial, rows: Rows, context: CaseContext, resources: Resources
    ) -> DistanceHistograms:
        interval_counts, interior_weights, kept_weights = merged.reference_sizes.T
        histograms = DistanceHistograms.from_entries(
            merged.entries, interval_counts > 0, merged.bins
        )
        if not context.has_ignore_label:
            return histograms
        # Where only the grid's own faces remain, they would flatter any prediction.
        has_only_faces = (interior_weights > 0) & (kept_weights == 0)
        return histograms._replace(is_undefined=histograms.is_undefined | has_only_faces)


def _weigh_interior_surface(block: BlockData, mask: np.ndarray) -> list[int]:
    """Weigh a mask's points off the grid's faces: all, then those not next to ignored voxels."""
    grid = block.context.surface_grid
    assert grid is not None
    inset = np.array([grid.ndim - 2, 1, 1])
    high = np.add(grid.shape, 1 - inset if grid.point_kind == CORNERS else -inset)
    bounds = grid.get_point_bounds(block.core)
    interior = to_int_triple(np.maximum(bounds[:3], inset)) + to_int_triple(
        np.minimum(bounds[3:], high)
    )
    return [
        sum(
            kernels.distances.list_surface(
                mask,
                mask,
                *grid.describe_block(block.padded_box, ignored),
                interior,
                grid.pattern_weights,
            )[-1]
        )
        for ignored in (NO_RUNS, block.padded_ignored)
    ]
