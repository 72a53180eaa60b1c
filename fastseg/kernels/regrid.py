"""Transform runs to a grid with other axes, without decoding them to voxels."""

import math
from typing import Any

import numpy as np
from numba import float64, int64

from fastseg.kernels.columns import (
    LABEL,
    RUN_COLUMNS,
    SEGMENT_X_START,
    SEGMENT_X_STOP,
    SEGMENT_Y,
    SEGMENT_Z,
    START,
    STOP,
)
from fastseg.kernels.compiler import kernel, make_readonly_type
from fastseg.kernels.grouping import ensure_capacity
from fastseg.kernels.runs import END, INT64_MATRIX, TRIPLE, split_rows

HALF = 0.5 + 1e-6  # a point midway between two voxels rounds up, despite floating-point error


@kernel(INT64_MATRIX, TRIPLE, TRIPLE, int64, int64)
def index_voxels(
    runs: np.ndarray, shape: Any, strides: Any, first: int, voxel_count: int
) -> np.ndarray:
    """Return `first + strides · (z, y, x)` for each voxel of `runs`, in order."""
    segments = split_rows(runs, 0, len(runs), shape, (0, 0, 0))
    indices = np.empty(voxel_count, np.int64)
    count = 0
    for i in range(len(segments)):
        row = first + segments[i, SEGMENT_Z] * strides[0] + segments[i, SEGMENT_Y] * strides[1]
        for x in range(segments[i, SEGMENT_X_START], segments[i, SEGMENT_X_STOP]):
            indices[count] = row + x * strides[2]
            count += 1
    return indices


@kernel(INT64_MATRIX, TRIPLE, TRIPLE, make_readonly_type(float64, 2), TRIPLE, TRIPLE)
def resample_runs(
    runs: np.ndarray, shape: Any, origin: Any, matrix: np.ndarray, new_shape: Any, new_origin: Any
) -> np.ndarray:
    """Resample runs by nearest neighbor. `matrix` maps a new index to an old one."""
    resampled = np.empty((1024, RUN_COLUMNS), np.int64)
    count = position = low = high = label = 0  # the old grid holds `label` from `low` to `high`
    for z in range(new_origin[0], new_origin[0] + new_shape[0]):
        for y in range(new_origin[1], new_origin[1] + new_shape[1]):
            resampled = ensure_capacity(resampled, count, new_shape[2])
            z_row = matrix[0, 0] * z + matrix[0, 1] * y + matrix[0, 3] + HALF
            y_row = matrix[1, 0] * z + matrix[1, 1] * y + matrix[1, 3] + HALF
            x_row = matrix[2, 0] * z + matrix[2, 1] * y + matrix[2, 3] + HALF
            for x in range(new_origin[2], new_origin[2] + new_shape[2]):
                position += 1
                old_z = math.floor(z_row + matrix[0, 2] * x) - origin[0]
                old_y = math.floor(y_row + matrix[1, 2] * x) - origin[1]
                old_x = math.floor(x_row + matrix[2, 2] * x) - origin[2]
                if not (0 <= old_z < shape[0] and 0 <= old_y < shape[1] and 0 <= old_x < shape[2]):
                    continue
                old_index = (old_z * shape[1] + old_y) * shape[2] + old_x
                if not low <= old_index < high:
                    i, last = 0, len(runs)
                    while i < last:
                        middle = (i + last) >> 1
                        i, last = (
                            (middle + 1, last) if runs[middle, STOP] <= old_index else (i, middle)
                        )
                    low, high, label = runs[i - 1, STOP] if i else 0, END, 0
                    if i < len(runs):
                        high = runs[i, START]
                        if high <= old_index:
                            low, high, label = runs[i, START], runs[i, STOP], runs[i, LABEL]
                if not label:
                    continue
                if not (
                    count
                    and resampled[count - 1, STOP] == position - 1
                    and resampled[count - 1, LABEL] == label
                ):
                    resampled[count, START], resampled[count, LABEL] = position - 1, label
                    count += 1
                resampled[count - 1, STOP] = position
    return resampled[:count]
