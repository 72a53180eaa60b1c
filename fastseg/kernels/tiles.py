"""Moves runs between the grids of chunks, blocks and their cores."""

from typing import Any

import numpy as np
from numba import int64

from fastseg.kernels.columns import LABEL, START, STOP
from fastseg.kernels.compiler import kernel, make_writable_type
from fastseg.kernels.runs import INT64_MATRIX, TRIPLE


@kernel(INT64_MATRIX, INT64_MATRIX, int64)
def bound_segment_count(runs: np.ndarray, spans: np.ndarray, width: int) -> int:
    """Return at least the number of runs that result from splitting them at the ends of rows."""
    count = 0
    for span in range(len(spans)):
        voxel_count = 0
        for i in range(spans[span, START], spans[span, STOP]):
            voxel_count += runs[i, STOP] - runs[i, START]
        count += 2 * (spans[span, STOP] - spans[span, START]) + voxel_count // width
    return count


@kernel(INT64_MATRIX, INT64_MATRIX, TRIPLE, TRIPLE, TRIPLE, make_writable_type(int64, 2))
def move_spans(
    runs: np.ndarray, spans: np.ndarray, shape: Any, origin: Any, new_shape: Any, moved: np.ndarray
) -> tuple[int, np.ndarray]:
    """Translate each span of runs by `origin` to a grid of `new_shape`, and clip it to that grid.

    Fills `moved`, and returns the count and spans of its runs. If only `moved` has labels, they
    are 1.
    """
    _, height, width = shape
    new_spans = np.empty(spans.shape, np.int64)
    left, right = max(-origin[2], 0), min(new_shape[2] - origin[2], width)
    count = 0
    for span in range(len(spans)):
        new_spans[span, START] = count
        z = y = row_start = 0
        for i in range(spans[span, START], spans[span, STOP]):
            position, stop = runs[i, START], runs[i, STOP]
            while position < stop:
                if position >= row_start + width:
                    y, row_start = y + 1, row_start + width
                    if y == height or position >= row_start + width:
                        row = position // width
                        z, y, row_start = row // height, row % height, row * width
                low, high = max(position - row_start, left), min(stop - row_start, right)
                new_z, new_y = z + origin[0], y + origin[1]
                if low < high and 0 <= new_z < new_shape[0] and 0 <= new_y < new_shape[1]:
                    offset = (new_z * new_shape[1] + new_y) * new_shape[2] + origin[2]
                    moved[count, START], moved[count, STOP] = offset + low, offset + high
                    if moved.shape[1] > LABEL:
                        moved[count, LABEL] = runs[i, LABEL] if runs.shape[1] > LABEL else 1
                    count += 1
                position = row_start + width
        new_spans[span, STOP] = count
    return count, new_spans


@kernel(make_writable_type(int64, 2), int64, int64, int64)
def sort_by_row(runs: np.ndarray, width: int, first_row: int, row_count: int) -> np.ndarray:
    """Sort runs by the image row in which they start, stably, and join adjacent equal labels."""
    rows = np.empty(len(runs), np.int64)
    offsets = np.zeros(row_count + 1, np.int64)
    row = 0
    for i in range(len(runs)):
        row += runs[i, START] >= (row + 1) * width
        if not row * width <= runs[i, START] < (row + 1) * width:
            row = runs[i, START] // width
        rows[i] = row - first_row
        offsets[rows[i] + 1] += 1
    for row in range(row_count):
        offsets[row + 1] += offsets[row]
    ordered = np.empty(runs.shape, np.int64)
    for i in range(len(runs)):
        index = offsets[rows[i]]
        offsets[rows[i]] += 1
        ordered[index, START], ordered[index, STOP] = runs[i, START], runs[i, STOP]
        ordered[index, LABEL] = runs[i, LABEL]
    count, start, stop, label = 0, 0, -1, 0
    for i in range(len(runs)):
        is_new = (ordered[i, START] != stop) | (ordered[i, LABEL] != label)
        start = ordered[i, START] if is_new else start
        count, stop, label = count + is_new, ordered[i, STOP], ordered[i, LABEL]
        runs[count - 1, START], runs[count - 1, STOP], runs[count - 1, LABEL] = start, stop, label
    return runs[:count]
