"""Operations on runs: rows of (start, stop, label) in flat indices, sorted and disjoint.

Intervals are runs without the label column.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import LABEL, START, STOP
from fastseg.rle.box import Box, to_int_triple
from fastseg.volumes.model import Triple

NO_RUNS = np.empty((0, 3), np.int64)
NO_INTERVALS = np.empty((0, 2), np.int64)
BYTES_PER_RUN = 100  # at the peak, while runs are collected and grouped
# In runs, 0 is the background. Where the stored id 0 is a label, this id represents it.
STORED_ZERO = -(1 << 62)
_SECOND_LABEL = LABEL + 1  # the column of `overlay_runs` for its second argument


class MemoryBudgetError(Exception):
    """A block exceeds its memory budget, and must be split."""


class RunAccumulator:
    """Collects runs from several boxes on the grid of one."""

    def __init__(self, box: Box, run_budget: float) -> None:
        self._box, self._run_budget = box, run_budget
        self._batches: list[np.ndarray] = []
        self._layer: list[tuple[Box, np.ndarray]] = []  # from boxes that cover the same planes
        self._is_moved = False  # moving splits runs at the ends of rows

    def add_runs(self, runs: np.ndarray, source: Box) -> None:
        box = self._box
        if self._layer and (source == box or source.low[0] != self._layer[0][0].low[0]):
            self._join_layer()
        self._is_moved |= source != box
        if source != box and source.shape[1:] == box.shape[1:] and source.intersect(box) == source:
            offset = (source.low[0] - box.low[0]) * math.prod(box.shape[1:])
            runs = runs.copy()
            runs[:, START] += offset
            runs[:, STOP] += offset
        elif source != box:
            # A kernel's result is a view of a longer array, which would stay allocated.
            runs = move_runs(runs, source, box).copy()
        self._run_budget -= len(runs)
        if self._run_budget < 0:
            raise MemoryBudgetError
        self._layer.append((source, runs))

    def _join_layer(self) -> None:
        """Interleave the rows of adjacent chunks, which costs less than sorting all runs."""
        layer, self._layer = self._layer, []
        _, height, width = self._box.shape
        first_plane = max(layer[0][0].low[0] - self._box.low[0], 0)
        row_count = height * max(source.shape[0] for source, _ in layer)
        run_count = sum(len(runs) for _, runs in layer)
        if layer[0][0] == layer[-1][0] or run_count < row_count:
            self._batches += [runs for _, runs in layer]
            return
        layer.sort(key=lambda item: item[0].low[2])
        runs = np.concatenate([runs for _, runs in layer])
        layer.clear()
        runs = kernels.tiles.sort_by_row(runs, width, first_plane * height, row_count).copy()
        self._run_budget += run_count - len(runs)
        self._batches.append(runs)

    def collect_runs(self) -> np.ndarray:
        """Return sorted runs, of which no two adjacent ones have the same label."""
        if self._layer:
            self._join_layer()
        if len(self._batches) == 1 and not self._is_moved:
            return self._batches[0]
        self._batches.sort(key=lambda runs: runs[0, START] if len(runs) else 0)
        runs = self._batches[0] if len(self._batches) == 1 else np.vstack([NO_RUNS, *self._batches])
        self._batches.clear()
        if not len(runs):
            return runs
        return runs if kernels.runs.are_in_order(runs) else sort_runs(runs)


def to_runs(intervals: np.ndarray, labels: np.ndarray | int = 1) -> np.ndarray:
    runs = np.empty((len(intervals), 3), np.int64)
    # Column by column, since NumPy's inner loop would otherwise be two items long.
    runs[:, START], runs[:, STOP], runs[:, LABEL] = intervals[:, START], intervals[:, STOP], labels
    return runs


def count_voxels(runs: np.ndarray) -> int:
    return int((runs[:, STOP] - runs[:, START]).sum()) if len(runs) else 0


def sort_runs(runs: np.ndarray) -> np.ndarray:
    """Sort disjoint runs, and join adjacent ones of equal label."""
    return kernels.runs.join_runs(runs, runs[:, START].argsort(kind="stable"))


def move_runs(runs: np.ndarray, source: Box, target: Box) -> np.ndarray:
    """Convert runs from the grid of `source` to that of `target`, clipping them to it."""
    if source == target or not len(runs):
        return runs
    return translate_runs(runs, source.shape, source.get_offset_in(target), target.shape)


def translate_runs(
    runs: np.ndarray, shape: Triple, offset: Triple, new_shape: Triple
) -> np.ndarray:
    """Shift runs by `offset` onto a grid of `new_shape`. Intervals become runs of the label 1."""
    spans = np.array([[0, len(runs)]])
    return translate_spans(runs, spans, shape, offset, new_shape, 3)[0]


def translate_spans(
    runs: np.ndarray,
    spans: np.ndarray,
    shape: Triple,
    offset: Triple,
    new_shape: Triple,
    column_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """As `translate_runs`, for each span of `runs`. Also return the new spans."""
    # NumPy's large arrays use huge pages, which are far cheaper to fault in than a kernel's.
    capacity = kernels.tiles.bound_segment_count(runs, spans, shape[2])
    moved = np.empty((capacity, column_count), np.int64)
    count, new_spans = kernels.tiles.move_spans(runs, spans, shape, offset, new_shape, moved)
    return moved[:count], new_spans


def subtract_runs(runs: np.ndarray, removed: np.ndarray) -> np.ndarray:
    if not len(removed):
        return runs
    overlay = kernels.runs.overlay_runs(runs, removed)
    return np.ascontiguousarray(overlay[overlay[:, _SECOND_LABEL] == 0, :_SECOND_LABEL])


def fill_box(box: Box, target: Box) -> np.ndarray:
    """Return the voxels of `box` as runs of the label 1 on the grid of `target`."""
    box = box.intersect(target)
    return (
        move_runs(np.array([[0, box.voxel_count, 1]]), box, target) if box.voxel_count else NO_RUNS
    )


def invert_runs(runs: np.ndarray, box: Box) -> np.ndarray:
    """Return the voxels of `box` that are in no run, with the label 1."""
    return subtract_runs(fill_box(box, box), runs)


def unite_intervals(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the union of the masks' intervals. Starts and stops can be sorted independently."""
    intervals = np.concatenate(masks)
    kind: Literal["stable"] | None = "stable" if len(masks) > 1 else None  # merges sorted parts
    starts, stops = (np.sort(intervals[:, column], kind=kind) for column in (START, STOP))
    is_gap = np.ones(len(starts) + 1, bool)
    np.greater(starts[1:], stops[:-1], out=is_gap[1:-1])
    return np.stack([starts[is_gap[:-1]], stops[is_gap[1:]]], axis=1)


def decode_runs(runs: np.ndarray, shape: Triple, dtype: type = np.int64) -> np.ndarray:
    edges = np.concatenate([[0], runs[:, :LABEL].ravel(), [math.prod(shape)]])
    values: np.ndarray = np.zeros(len(edges) - 1, dtype)
    values[1::2] = runs[:, LABEL]
    return np.repeat(values, np.diff(edges)).reshape(shape)


def flip_runs(runs: np.ndarray, shape: Triple, flips: Sequence[bool]) -> np.ndarray:
    """Reverse the axes for which `flips` is set."""
    # Reversing the whole grid, each plane or each row flips that axis and all later ones.
    is_reversed = False
    for axis, is_flipped in enumerate(flips):
        if is_flipped != is_reversed and len(runs):
            runs = kernels.flips.reverse_groups(runs, math.prod(shape[axis:]))
        is_reversed = is_flipped
    return runs


def reorient_runs(
    runs: np.ndarray, shape: Triple, order: Triple, flips: tuple[bool, ...], run_budget: float
) -> np.ndarray:
    """Convert runs to a grid whose axis `a` is the old axis `order[a]`, reversed if `flips[a]`.

    The new runs start and stop where a voxel differs from its predecessor along the new last axis.
    Overlaying the runs with a copy shifted by one voxel finds exactly those positions.
    """
    long_axes = [(old, flip) for old, flip in zip(order, flips, strict=True) if shape[old] > 1]
    if not len(runs) or long_axes == [(axis, False) for axis in range(3) if shape[axis] > 1]:
        return runs  # only axes of length 1 move, which changes no flat index
    if tuple(order) == (0, 1, 2):
        return flip_runs(runs, shape, flips)
    shift = to_int_triple(axis == order[2] for axis in range(3))
    padded_shape = to_int_triple(np.add(shape, shift))
    edges = kernels.runs.overlay_runs(
        translate_runs(runs, shape, shift, padded_shape),
        translate_runs(runs, shape, (0, 0, 0), padded_shape),
    )
    edges = edges[edges[:, LABEL] != edges[:, _SECOND_LABEL]]
    lengths = edges[:, STOP] - edges[:, START]
    if (edge_count := int(lengths.sum())) > 2 * run_budget:
        raise MemoryBudgetError
    strides, offset, stride = [0, 0, 0], int(flips[2]), 1
    for axis in (2, 1, 0):
        old = order[axis]
        strides[old] = -stride if flips[axis] else stride
        offset += flips[axis] * stride * (shape[old] - 1)
        stride *= shape[old]
    indices = kernels.regrid.index_voxels(
        edges, padded_shape, to_int_triple(strides), offset, edge_count
    )
    ending, starting = (np.repeat(edges[:, column], lengths) for column in (LABEL, _SECOND_LABEL))
    if flips[2]:
        ending, starting = starting, ending
    starts, labels = indices[starting != 0], starting[starting != 0]
    by_start = starts.argsort()
    return np.stack([starts[by_start], np.sort(indices[ending != 0]), labels[by_start]], axis=1)
