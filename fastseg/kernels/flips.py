"""Mirrors runs without sorting them."""

import numpy as np
from numba import int64

from fastseg.kernels.columns import LABEL, RUN_COLUMNS, START, STOP
from fastseg.kernels.compiler import kernel, make_readonly_type


@kernel(make_readonly_type(int64, 2), int64)
def reverse_groups(runs: np.ndarray, group_size: int) -> np.ndarray:
    """Reverse the voxels within each consecutive group of `group_size`, such as a row."""
    # A run is cut into at most a head, its whole groups and a tail.
    result = np.empty((3 * len(runs), RUN_COLUMNS), np.int64)
    count = first = high = 0
    while first < len(runs):
        low = max(high, runs[first, START] // group_size * group_size)
        high = low + group_size
        if runs[first, START] <= low and runs[first, STOP] >= high:
            high = runs[first, STOP] // group_size * group_size  # uniform groups do not change
        end = first + 1
        while end < len(runs) and runs[end, START] < high:
            end += 1
        for i in range(end - 1, first - 1, -1):
            start, label = low + high - min(runs[i, STOP], high), runs[i, LABEL]
            if not (
                count and result[count - 1, STOP] == start and result[count - 1, LABEL] == label
            ):
                result[count, START], result[count, LABEL] = start, label
                count += 1
            result[count - 1, STOP] = low + high - max(runs[i, START], low)
        first = end - 1 if runs[end - 1, STOP] > high else end
    return result[:count]
