"""The second pass, for distances beyond a block's margin, whose target may lie in any block.

The block is read again, and its points visit the blocks that hold the other mask, nearest first.
A visit reads only the part that could be nearer than a point's current distance. Further passes
repeat the searches whose bins hold a percentile, with finer bins.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels import columns
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.contract import BlockData, MaskReader, MeasuredBlock
from fastseg.measurements.distance_bins import (
    Binning,
    EntryAccumulator,
    concatenate_tables,
    plan_finer_bins,
)
from fastseg.measurements.distance_histograms import MAX_SQUARED_DISTANCE
from fastseg.measurements.memory_limit import map_within_limit
from fastseg.measurements.restriction import restrict_to_each
from fastseg.measurements.surface_grid import SurfaceGrid
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import REFERENCE, LabelKey
from fastseg.rle.runs import BYTES_PER_RUN

_SURFACE_MARGIN = (2, 2, 2)  # voxels that make the surface of a box's own voxels exact
_READ_MARGIN = (32, 32, 32)  # voxels around a box that whole chunks typically add to a read
_LOWER_BOUND_FACTOR = 1 - 1e-9  # allows for rounding
_ENTRY_BATCH_SIZE = 1 << 17
_VOXELS_PER_POINT = 8  # that can be read in the time of one point's search


class _Search(NamedTuple):
    """One direction of one label, in one block."""

    histogram_index: int
    key: LabelKey
    source_box: Box  # the part of the block that holds the source points
    block_numbers: np.ndarray  # of the blocks that may hold the nearest points
    target_boxes: np.ndarray  # (blocks, 6): the other mask's bounding box in each
    edges: np.ndarray | None = None  # of the bins that it must return

    @property
    def source_side(self) -> int:
        return self.histogram_index & 1

    def get_checkpoint_key(self) -> tuple[object, ...]:
        digest = None if self.edges is None else hashlib.sha256(self.edges.tobytes()).digest()
        return self.histogram_index, self.key, digest


def list_targets(block: BlockData) -> np.ndarray:
    """Return the block's `DistancePartial.targets`."""
    boxes = BoundingBoxes().measure_block(block)
    sides, rows = np.nonzero(boxes.any(axis=2))
    number = np.ravel_multi_index(block.core.low, block.context.grid.shape)
    # The histogram that leads to a mask starts from the other side.
    return np.column_stack([2 * rows + 1 - sides, np.full(len(rows), number), boxes[sides, rows]])


class _TargetIndex:
    """The blocks that hold each mask, and the mask's bounding box in each."""

    def __init__(self, grid: SurfaceGrid, blocks: list[MeasuredBlock]) -> None:
        self._grid, self._blocks = grid, blocks

    @cached_property
    def _table(self) -> np.ndarray:
        """The sorted targets, column by column in memory. Most pairs never need them."""
        table = concatenate_tables(self._blocks, "targets")
        return np.asfortranarray(table[np.lexsort((table[:, 2], table[:, 0]))])

    @cached_property
    def _max_depth(self) -> int:
        return int((self._table[:, 5] - self._table[:, 2]).max(initial=0))

    def plan_search(self, block: MeasuredBlock, index: int, max_squared: float) -> _Search:
        """List the targets within `max_squared` of `block`, for its histogram `index`."""
        merged_index = 2 * block.row_indices[index >> 1] + (index & 1)
        # The opposite histogram leads to this one's source mask.
        sources = self._select_rows(merged_index ^ 1, block.core, 0)
        targets = self._select_rows(merged_index, block.core, math.sqrt(max_squared))
        bounds = _bound_distances(self._grid, np.ravel(block.core), targets[:, 2:])
        targets = targets[bounds <= max_squared]
        source_box = Box.enclose_boxes(sources[:, 2:]).add_margin((1, 1, 1)).intersect(block.core)
        key = block.rows.labels[index >> 1]
        return _Search(index, key, source_box, targets[:, 1], targets[:, 2:])

    def _select_rows(self, merged_index: int, core: Box, distance_mm: float) -> np.ndarray:
        """Return a mask's rows, except those whose planes are too far from those of `core`."""
        rows = self._table[slice(*self._table[:, 0].searchsorted([merged_index, merged_index + 1]))]
        margin = int(min(distance_mm / self._grid.spacing[0], self._grid.shape[0])) + 3
        limits = [core.low[0] - margin - self._max_depth, core.high[0] + margin]
        return rows[slice(*rows[:, 2].searchsorted(limits))]


def refine_distances(
    blocks: list[MeasuredBlock],
    reader: MaskReader,
    resources: Resources,
    binning: Binning,
    percentiles: tuple[float, ...],
    pooled_rows: tuple[int, ...],
) -> list[MeasuredBlock]:
    """Correct the distances beyond each block's margin, then narrow the percentiles' bins."""
    grid, binning = _get_grid(reader), binning.for_far_searches()
    targets = _TargetIndex(grid, blocks)
    searches = [list(_plan_far_searches(block, targets)) for block in blocks]
    blocks = _replace_histograms(blocks, searches, reader, resources, binning)
    while any(
        edges := plan_finer_bins(
            blocks, percentiles, pooled_rows, grid.convention, resources.memory
        )
    ):
        searches = []
        for block, edges_by_histogram in zip(blocks, edges, strict=True):
            max_squared = get_max_squared(block)
            searches.append(
                [
                    targets.plan_search(block, index, max_squared[index])._replace(edges=values)
                    for index, values in edges_by_histogram.items()
                ]
            )
        blocks = _replace_histograms(blocks, searches, reader, resources, binning)
    return blocks


def _replace_histograms(
    blocks: list[MeasuredBlock],
    searches_by_block: list[list[_Search]],
    reader: MaskReader,
    resources: Resources,
    binning: Binning,
) -> list[MeasuredBlock]:
    """Run each block's searches as one task, and replace their histograms by the results."""
    block_indices = [index for index, searches in enumerate(searches_by_block) if searches]
    jobs, extents, keys = [], [], []
    for index in block_indices:
        core, searches = blocks[index].core, searches_by_block[index]
        boxes = np.vstack([np.ravel(core), *(search.target_boxes for search in searches)])
        extents.append(Box.enclose_boxes(boxes).add_margin(_SURFACE_MARGIN))
        jobs.append((core, searches))
        keys.append((core, [search.get_checkpoint_key() for search in searches]))
    readers = restrict_to_each(reader, extents)
    tasks = [(restricted, *job) for restricted, job in zip(readers, jobs, strict=True)]
    run_searches = partial(_run_searches, resources.memory, binning)
    results = (
        map_within_limit(run_searches, tasks, keys, reader.context, resources) if tasks else []
    )
    refined = list(blocks)
    for index, new_tables in zip(block_indices, results, strict=True):
        old = blocks[index].partial
        replaced = [search.histogram_index for search in searches_by_block[index]]
        entries, bins = (
            np.concatenate([table[~np.isin(table[:, columns.HISTOGRAM], replaced)], new_table])
            for table, new_table in zip((old.entries, old.bins), new_tables, strict=True)
        )
        refined[index] = blocks[index]._replace(partial=old._replace(entries=entries, bins=bins))
    return refined


def _get_grid(reader: MaskReader) -> SurfaceGrid:
    assert reader.context.surface_grid is not None
    return reader.context.surface_grid


def get_max_squared(block: MeasuredBlock) -> np.ndarray:
    """Return the greatest squared distance of each of the block's histograms."""
    entries, bins = block.partial.entries, block.partial.bins
    max_bits = np.zeros(2 * len(block.rows.labels), np.int64)
    np.maximum.at(max_bits, entries[:, columns.HISTOGRAM], entries[:, columns.SQUARED_DISTANCE])
    np.maximum.at(max_bits, bins[:, columns.HISTOGRAM], bins[:, MAX_SQUARED_DISTANCE])
    return max_bits.view(np.float64)


def _plan_far_searches(block: MeasuredBlock, targets: _TargetIndex) -> Iterator[_Search]:
    if block.margin_mm == math.inf:  # the whole volume, or merged blocks that were final
        return
    max_squared, core = get_max_squared(block), block.core
    for index in np.flatnonzero(max_squared > block.margin_mm**2).tolist():
        search = targets.plan_search(block, index, max_squared[index])
        # Without any target outside the block, the first pass was correct.
        boxes = search.target_boxes
        if not ((boxes[:, :3] >= core.low) & (boxes[:, 3:] <= core.high)).all():
            yield search


def _bound_distances(grid: SurfaceGrid, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the least squared distance between points of two boxes, their high faces included."""
    gaps = np.maximum(np.maximum(a[..., :3] - b[..., 3:], b[..., :3] - a[..., 3:]), 0)
    return np.square(gaps * grid.spacing).sum(axis=-1) * _LOWER_BOUND_FACTOR


@dataclass(frozen=True)
class _SearchState:
    """The source points of a search, and the least squared distance of each so far."""

    search: _Search
    point_words: np.ndarray
    patterns: np.ndarray
    shared_weight: tuple[int, int]
    squared: np.ndarray

    @cached_property
    def word_boxes(self) -> np.ndarray:
        z, y, word, bits = self.point_words[:, : columns.POINT_OFFSET].T
        first, last = (np.frexp(b.view(np.uint64))[1] - 1 for b in (bits & -bits, bits.copy()))
        return np.stack([z, y, 64 * word + first, z, y, 64 * word + last], axis=1)

    def plan_visit(
        self, grid: SurfaceGrid, target_box: np.ndarray
    ) -> tuple[np.ndarray, float, Box] | None:
        """Return the words that `target_box` could improve, their search limit and their range."""
        if not len(self.point_words):
            return None
        max_squared = np.maximum.reduceat(self.squared, self.point_words[:, columns.POINT_OFFSET])
        may_improve = _bound_distances(grid, self.word_boxes, target_box) < max_squared
        if not may_improve.any():
            return None
        limit = float(max_squared[may_improve].max())
        source_box = Box.enclose_boxes(self.word_boxes[may_improve])
        search_box = source_box.add_margin(grid.get_margin(math.sqrt(limit)))
        return may_improve, limit, search_box.intersect(Box.enclose_boxes(target_box))

    def iterate_entries(self, pattern_weights: np.ndarray) -> Iterator[np.ndarray]:
        index = self.search.histogram_index
        if any(self.shared_weight):
            yield np.array([[index, 0, *self.shared_weight]])
        for start in range(0, len(self.squared), _ENTRY_BATCH_SIZE):
            batch = slice(start, start + _ENTRY_BATCH_SIZE)
            bits = self.squared[batch].view(np.int64)
            weights = pattern_weights.take(self.patterns[batch], axis=0)
            yield np.column_stack([np.full_like(bits, index), bits, weights])


def _run_searches(
    memory_bytes: int, binning: Binning, task: tuple[MaskReader, Box, list[_Search]]
) -> tuple[np.ndarray, np.ndarray]:
    reader, _, searches = task
    grid = _get_grid(reader)
    accumulator = EntryAccumulator(binning, task[1], searches[-1].histogram_index + 1)
    for search in searches:
        if search.edges is not None:
            accumulator.start_binning(search.histogram_index, search.edges)
    pending = _group_searches(searches)
    while pending:
        core, searches = pending.pop()
        budget = memory_bytes if core.voxel_count > 512 else math.inf
        if (states := _list_source_points(reader, core, searches, budget)) is None:
            pending += [(half, searches) for half in core.bisect_longest_axis()]
            continue
        for visit in _order_visits(grid, core, states, memory_bytes):
            _visit_block(reader, visit)
        while states:
            state = states.pop()
            for entries in state.iterate_entries(grid.pattern_weights):
                accumulator.add_entries(entries, state.search.histogram_index)
    return accumulator.collect_tables()


def _group_searches(searches: list[_Search]) -> list[tuple[Box, list[_Search]]]:
    """Return the boxes to read: one for each search if they are few and small, or else one."""
    extent = Box.enclose_boxes([search.source_box for search in searches])
    separate_count = sum(x.source_box.add_margin(_READ_MARGIN).voxel_count for x in searches)
    if separate_count < extent.voxel_count:
        return [(search.source_box, [search]) for search in searches]
    return [(extent, searches)]


def _list_source_points(
    reader: MaskReader, core: Box, searches: list[_Search], memory_bytes: float
) -> list[_SearchState] | None:
    """Return None if the points would exceed `memory_bytes`."""
    grid = _get_grid(reader)
    box = core.add_margin(_SURFACE_MARGIN).intersect(reader.context.volume_box)
    masks, ignored = reader.read_masks(box)
    states = []
    for search in searches:
        point_words, patterns, shared_weight = kernels.distances.list_surface(
            masks[search.source_side].get_mask(search.key),
            masks[1 - search.source_side].get_mask(search.key),
            *grid.describe_block(box, ignored),
            grid.get_point_bounds(core),
            grid.pattern_weights,
        )
        memory_bytes -= 8 * point_words.nbytes + 32 * len(patterns)
        if memory_bytes < 0:
            return None
        squared = np.full(len(patterns), np.inf)
        states.append(
            _SearchState(search, point_words.copy(), patterns.copy(), shared_weight, squared)
        )
    return states


def _order_visits(
    grid: SurfaceGrid, core: Box, states: list[_SearchState], memory_bytes: int
) -> Iterator[list[tuple[_SearchState, np.ndarray]]]:
    """Yield for each block, nearest first, the searches that it may improve with their targets."""
    visits = defaultdict(list)
    for state in states:
        block_numbers, boxes = state.search.block_numbers, state.search.target_boxes
        # Each visit searches for most points again, which may cost more than a separate read.
        max_voxels = min(_VOXELS_PER_POINT * len(state.squared), memory_bytes / BYTES_PER_RUN / 2)
        if len(boxes) > 1 and (extent := Box.enclose_boxes(boxes)).voxel_count <= max_voxels:
            block_numbers, boxes = (
                np.array([~state.search.histogram_index]),
                np.reshape(extent, (1, 6)),
            )
        bounds = _bound_distances(grid, np.ravel(core), boxes)
        for block_number, box, bound in zip(block_numbers, boxes, bounds, strict=True):
            center_distance = np.square((box - np.ravel(core)).reshape(2, 3).sum(axis=0)).sum()
            visits[block_number].append((bound, center_distance, state, box))
    for visit in sorted(visits.values(), key=lambda visit: min(entry[:2] for entry in visit)):
        yield [
            (state, box) for bound, _, state, box in visit if bound < state.squared.max(initial=0)
        ]


def _visit_block(reader: MaskReader, visit: list[tuple[_SearchState, np.ndarray]]) -> None:
    grid = _get_grid(reader)
    plans = [(state, plan) for state, box in visit if (plan := state.plan_visit(grid, box))]
    if not plans:
        return
    box = Box.enclose_boxes([search_box for _, (_, _, search_box) in plans])
    box = box.add_margin(_SURFACE_MARGIN).intersect(reader.context.volume_box)
    with_prediction = any(state.search.source_side == REFERENCE for state, _ in plans)
    masks, ignored = reader.read_masks(box, with_prediction)
    for state, (may_improve, limit, _) in plans:
        kernels.distances.approach_surface(
            masks[1 - state.search.source_side].get_mask(state.search.key),
            *grid.describe_block(box, ignored),
            *(state.point_words[may_improve], grid.spacing, limit, state.squared),
        )
