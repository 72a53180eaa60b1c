"""Lesions as numbered runs, on a grid padded so that no neighbor wraps to another row."""

from typing import Any

import numpy as np
from numba import int64

from fastseg.kernels.columns import (
    LABEL,
    MOMENT_COLUMNS,
    MOMENT_VOXEL_COUNT,
    MOMENT_X,
    MOMENT_Y,
    MOMENT_Z,
    NEIGHBOR_OFFSET,
    NEIGHBOR_REACH,
    PAIR_COLUMNS,
    PAIR_FIRST,
    PAIR_SECOND,
    PAIR_VOXEL_COUNT,
    START,
    STOP,
)
from fastseg.kernels.compiler import inline_helper, kernel, make_readonly_type, make_writable_type
from fastseg.kernels.grouping import factorize_keys
from fastseg.kernels.runs import INT64_MATRIX, TRIPLE


@inline_helper
def _find_root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel(make_writable_type(int64, 2), INT64_MATRIX)
def number_components(runs: np.ndarray, neighbors: np.ndarray) -> int:
    """Label each run with its component, numbered from 0 in order of first voxel; count them.

    `neighbors` has the flat offset back to each adjacent earlier row, and its reach along x.
    """
    parents = np.arange(len(runs))
    cursors = np.zeros(len(neighbors), np.int64)
    for i in range(len(runs)):
        root = i
        for k in range(len(neighbors)):
            offset, reach = neighbors[k, NEIGHBOR_OFFSET], neighbors[k, NEIGHBOR_REACH]
            start, stop = runs[i, START] - offset - reach, runs[i, STOP] - offset + reach
            j = cursors[k]
            while runs[j, STOP] <= start:
                j += 1
            cursors[k] = j
            while runs[j, START] < stop:
                if parents[j] != root:
                    other_root = _find_root(parents, j)
                    parents[max(root, other_root)] = min(root, other_root)
                    root = min(root, other_root)
                j += 1
    count = 0
    for i in range(len(runs)):
        runs[i, LABEL] = count if parents[i] == i else runs[parents[i], LABEL]
        count += parents[i] == i
    return count


@kernel(INT64_MATRIX, int64, TRIPLE)
def sum_positions(runs: np.ndarray, count: int, shape: Any) -> np.ndarray:
    """Return the voxel count and coordinate sums of each of `count` components."""
    sums = np.zeros((count, MOMENT_COLUMNS), np.float64)
    z = 0
    for i in range(len(runs)):
        row, x = divmod(np.uint64(runs[i, START]), np.uint64(shape[2]))
        if row >= (z + 1) * shape[1]:
            z = int(row // np.uint64(shape[1]))
        component, length = runs[i, LABEL], np.float64(runs[i, STOP] - runs[i, START])
        sums[component, MOMENT_VOXEL_COUNT] += length
        sums[component, MOMENT_Z] += length * z
        sums[component, MOMENT_Y] += length * (row - z * shape[1])
        sums[component, MOMENT_X] += length * (x + (length - 1) / 2)
    return sums


@kernel(INT64_MATRIX, INT64_MATRIX)
def count_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the shared voxel count of each overlapping pair of components."""
    keys = np.empty(len(first) + len(second), np.int64)
    lengths = np.empty(len(keys), np.int64)
    count = i = j = 0
    while i < len(first) and j < len(second):
        stop_i, stop_j = first[i, STOP], second[j, STOP]
        keys[count] = first[i, LABEL] << 31 | second[j, LABEL]
        lengths[count] = min(stop_i, stop_j) - max(first[i, START], second[j, START])
        count += lengths[count] > 0
        i += stop_i <= stop_j
        j += stop_j <= stop_i
    distinct, key_indices = factorize_keys(keys[:count])
    intersections = np.zeros((len(distinct), PAIR_COLUMNS), np.int64)
    for k in range(len(distinct)):
        intersections[k, PAIR_FIRST], intersections[k, PAIR_SECOND] = (
            distinct[k] >> 31,
            distinct[k] & 0x7FFFFFFF,
        )
    for k in range(count):
        intersections[key_indices[k], PAIR_VOXEL_COUNT] += lengths[k]
    return intersections


@kernel(INT64_MATRIX, make_readonly_type(int64), int64)
def match_greedily(pairs: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Select `pairs` in `order`, using each of the `count` components at most once per side."""
    is_matched = np.zeros((count, 2), np.bool_)
    is_selected = np.zeros(len(pairs), np.bool_)
    for k in order:
        first, second = pairs[k, PAIR_FIRST], pairs[k, PAIR_SECOND]
        if not (is_matched[first, PAIR_FIRST] or is_matched[second, PAIR_SECOND]):
            is_matched[first, PAIR_FIRST] = is_matched[second, PAIR_SECOND] = is_selected[k] = True
    return is_selected
