"""Each mask's components, tunnels and cavities, counted on runs.

A large pair is counted in slabs that share one plane. The Euler characteristic adds over slabs, and
the components and cavities that reach a shared plane are joined. The tunnels follow from the three.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastseg.kernels.columns import LABEL, START, STOP
from fastseg.measurements.box_reading import iterate_parts
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.components import StackedGrid
from fastseg.measurements.contract import (
    BlockData,
    MaskReader,
    MeasuredBlock,
    Measurement,
    list_labels,
)
from fastseg.measurements.memory_limit import (
    BYTES_PER_MATCHED_RUN,
    get_case_limit,
    make_limit_error,
    map_within_limit,
)
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, MaskTable
from fastseg.rle.runs import MemoryBudgetError, subtract_runs, to_runs, unite_intervals

_MAX_PLANE_VOXELS = 1 << 18  # two such planes of noise fit in the least memory limit


class Regions(NamedTuple):
    """A slab's components or cavities. Those that reach a shared plane are nodes of a graph."""

    closed_counts: np.ndarray  # by row, of the other regions
    node_rows: np.ndarray  # the node 0 is the outer background, which is no cavity
    first_nodes: np.ndarray  # of each run in the first plane, if that is shared
    last_nodes: np.ndarray


class Topology(NamedTuple):
    """One side's masks within a slab."""

    euler_characteristics: np.ndarray
    components: Regions
    cavities: Regions


@dataclass(frozen=True)
class BettiNumbers(Measurement[np.ndarray, np.ndarray]):
    """An array (row, side, 3), for a 26-connected foreground and a 6-connected background."""

    def measure_block(self, block: BlockData) -> np.ndarray:
        core = block.core
        if core != block.context.volume_box:
            return BoundingBoxes().measure_block(block)
        if sum(len(x.intervals) for x in block.masks) * BYTES_PER_MATCHED_RUN > block.memory_bytes:
            raise MemoryBudgetError
        describe_side = partial(_describe_slab, slab=core, extent=core)
        sides = [[masks] for masks in block.masks]
        return _to_betti_numbers(map_in_threads(describe_side, sides, block.thread_count))

    def refine_partials(
        self, blocks: list[MeasuredBlock], reader: MaskReader, resources: Resources
    ) -> list[MeasuredBlock]:
        if blocks[0].core == reader.context.volume_box:
            return blocks
        boxes = np.concatenate([block.partial.reshape(-1, 6) for block in blocks])
        boxes = boxes[boxes.any(axis=1)]
        labels, extent = (
            list_labels(blocks),
            Box.enclose_boxes(boxes if len(boxes) else blocks[0].core),
        )
        slabs = _split_slab(extent, extent, 2 * resources.workers)
        tasks = [(reader.restrict_to(slab), slab) for slab in slabs]
        keys = [("betti", slab) for slab in slabs]
        limit_bytes = get_case_limit(resources)
        measure_slab = partial(_measure_slab, labels, extent, resources.memory)
        results = map_within_limit(measure_slab, tasks, keys, reader.context, resources)
        # A task that exceeded one worker's memory runs alone, with that of all workers.
        for index in [index for index, result in enumerate(results) if not result]:
            measure_slab = partial(_measure_slab, labels, extent, limit_bytes)
            (results[index],) = resources.map_resumably(
                measure_slab, [tasks[index]], [(limit_bytes, keys[index])]
            )
            if not results[index]:
                subject = "the Betti numbers of two planes"
                raise make_limit_error(subject, reader.context, limit_bytes)
        numbers = _to_betti_numbers(reduce(_join_slabs, results))
        return [blocks[0]._replace(row_indices=np.arange(len(labels)), partial=numbers)]


def _choose_slab_axis(extent: Box) -> int:
    """Planes are fastest to read, but a large one may not fit. Runs lie along the last axis."""
    depth, height, width = extent.shape
    return int(height > depth and height * width > _MAX_PLANE_VOXELS)


def _split_slab(slab: Box, extent: Box, count: int) -> list[Box]:
    """Return up to `count` slabs, each of which ends with the first plane of the next."""
    axis = _choose_slab_axis(extent)
    planes = np.linspace(slab.low[axis], slab.high[axis] - 1, count + 1).astype(int)
    return [
        slab.split_at(axis, first)[1].split_at(axis, last + 1)[0]
        for first, last in pairwise(np.unique(planes).tolist())
    ] or [slab]


def _measure_slab(
    labels: list[LabelKey], extent: Box, memory_bytes: int, task: tuple[MaskReader, Box]
) -> list[Topology] | None:
    """Return None if even two planes exceed `memory_bytes`."""
    reader, slab = task
    if sides := _read_slab(reader, slab, labels, memory_bytes):
        return [_describe_slab(tables, slab, extent) for tables in sides]
    if len(halves := _split_slab(slab, extent, 2)) == 1:
        return None
    parts = []
    for half in halves:
        part = _measure_slab(labels, extent, memory_bytes, (reader.restrict_to(half), half))
        if not part:
            return None
        parts.append(part)
    return _join_slabs(*parts)


def _read_slab(
    reader: MaskReader, slab: Box, labels: list[LabelKey], memory_bytes: int
) -> list[list[MaskTable]] | None:
    """Return each side's masks in parts, or None if they are too large to describe."""
    sides: list[list[MaskTable]] = [[], []]
    for box, masks_by_side in iterate_parts(reader, slab, memory_bytes / 2):
        for tables, masks in zip(sides, masks_by_side, strict=True):
            tables.append(masks.select_rows(labels).move_masks(box, slab))
            if (
                sum(x.count_intervals().sum() for x in tables) * BYTES_PER_MATCHED_RUN
                > memory_bytes
            ):
                return None
    return sides


def _describe_slab(tables: Sequence[MaskTable], slab: Box, extent: Box) -> Topology:
    """The masks are the unions of `tables`, on the grid of `slab`. All lie within `extent`."""
    rows = np.flatnonzero(sum(table.count_intervals() for table in tables))
    stack, row_count = StackedGrid(slab.shape, len(rows)), len(tables[0].spans)
    stacked = (stack.stack_runs(list(map(table.get_mask, rows.tolist()))) for table in tables)
    runs, axis = to_runs(unite_intervals(list(stacked))), _choose_slab_axis(extent)
    width, plane_count = stack.shape[2], slab.shape[axis] + 2 * stack.border
    plane_step, line_step = (stack.shape[1] * width, width)[:: -1 if axis else 1]
    # The shared planes' indices within a row's bordered volume, or else indices outside of it.
    first_plane = 1 if slab.low[axis] > extent.low[axis] else -1
    last_plane = slab.shape[axis] if slab.high[axis] < extent.high[axis] else plane_count

    def get_planes(positions: np.ndarray) -> np.ndarray:
        return positions // plane_step % plane_count

    def count_unions(*steps: int) -> np.ndarray:
        """Count each row's intervals in the union of the runs shifted by each of `steps`."""
        starts, stops = (np.add.outer(steps, runs[:, x]).ravel() for x in (START, STOP))
        starts.sort(kind="stable")
        stops.sort(kind="stable")
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > stops[:-1]
        planes = get_planes(starts := starts[is_first])
        starts = starts[(planes > first_plane) & (planes <= last_plane)]
        return np.bincount(rows[starts // stack.row_size], minlength=row_count)

    def describe_regions(labeled: np.ndarray, is_region: np.ndarray) -> Regions:
        nodes = (np.cumsum(is_region) * is_region)[labeled[:, LABEL]]
        node_rows, planes = np.zeros(1 + is_region.sum(), np.int64), get_planes(labeled[:, START])
        node_rows[nodes] = rows[labeled[:, START] // stack.row_size]
        first, last = nodes[planes == first_plane], nodes[planes == last_plane]
        return _close_regions(Regions(np.zeros(row_count, np.int64), node_rows, first, last))

    # Along x a closed run is contractible, so the Euler characteristic counts the unions of runs
    # over the 1, 2 and 4 lines that share a pixel, an edge and a vertex of the y-z plane.
    euler = count_unions(0) - count_unions(0, line_step) - count_unions(0, plane_step)
    euler += count_unions(0, line_step, plane_step, line_step + plane_step)
    # A cavity consists of gaps between runs, none of which touches other background.
    is_gap = runs[:-1, START] // width == runs[1:, START] // width
    gaps = to_runs(np.stack([runs[:-1, STOP], runs[1:, START]], axis=1)[is_gap])
    filled = unite_intervals([runs, gaps])
    is_enclosed = np.ones(stack.number_components(gaps, 6), bool)
    for step, shared_plane in (
        (line_step, -1),
        (-line_step, -1),
        (plane_step, first_plane),
        (-plane_step, last_plane),
    ):
        exposed = subtract_runs(gaps, to_runs(filled + step))
        is_enclosed[exposed[get_planes(exposed[:, START]) != shared_plane, LABEL]] = False
    components = describe_regions(runs, np.ones(stack.number_components(runs, 26), bool))
    return Topology(euler, components, describe_regions(gaps, is_enclosed))


def _close_regions(regions: Regions) -> Regions:
    """Count and remove the nodes that reach no shared plane."""
    counts, node_rows, first, last = regions
    is_kept = np.zeros(len(node_rows), bool)
    is_kept[0] = is_kept[first] = is_kept[last] = True
    counts = counts + np.bincount(node_rows[~is_kept], minlength=len(counts))
    nodes = np.cumsum(is_kept, dtype=np.int32) - 1
    return Regions(counts, node_rows[is_kept], nodes[first], nodes[last])


def _join_regions(lower: Regions, upper: Regions) -> Regions:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset, rows = len(lower.node_rows), np.concatenate([lower.node_rows, upper.node_rows])
    edges = np.append(lower.last_nodes, 0), np.append(upper.first_nodes, 0) + offset
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(rows), len(rows)))
    count, nodes = connected_components(graph, directed=False)
    nodes = (nodes - nodes[0]) % count
    node_rows = np.zeros(count, np.int64)
    node_rows[nodes] = rows
    first, last = nodes[lower.first_nodes], nodes[upper.last_nodes + offset]
    counts = lower.closed_counts + upper.closed_counts
    return _close_regions(Regions(counts, node_rows, first, last))


def _join_slabs(lower: list[Topology], upper: list[Topology]) -> list[Topology]:
    return [
        Topology(a[0] + b[0], *map(_join_regions, a[1:], b[1:]))
        for a, b in zip(lower, upper, strict=True)
    ]


def _to_betti_numbers(sides: list[Topology]) -> np.ndarray:
    numbers = []
    for euler, (components, *_), (cavities, *_) in sides:
        numbers.append(np.stack([components, components + cavities - euler, cavities], axis=1))
    return np.stack(numbers, axis=1)
