"""The one pass over the voxels. It compares bytes, so one kernel serves every dtype."""

import numpy as np
from numba import int64, uint8

from fastseg.kernels.columns import CHANGE_VALUE, CHANGE_VOXEL, LABEL, RUN_COLUMNS, START, STOP
from fastseg.kernels.compiler import inline_helper, kernel, make_readonly_type, make_writable_type
from fastseg.kernels.intrinsics import (
    find_differing_bytes,
    find_lowest_bit,
    is_repeated_word,
    to_int64,
)

STRIDE = 256  # bytes that are tested at once


@inline_helper
def _read_voxel(data: np.ndarray, offset: int, itemsize: int) -> int:
    if itemsize == 1:
        return to_int64(data[offset])
    value = 0
    for byte in range(itemsize):
        value |= to_int64(data[offset + byte]) << (8 * byte)
    return value


@kernel(make_readonly_type(uint8), int64, int64, int64, make_writable_type(int64, 2), int64)
def find_changes(
    data: np.ndarray, itemsize: int, offset: int, first_voxel: int, changes: np.ndarray, count: int
) -> tuple[int, int]:
    """Append (index, value) to `changes` for each voxel that differs from the previous one.

    Starts at byte `offset`, and stops when `changes` is nearly full. Returns the new `offset` and
    `count`.
    """
    shift = find_lowest_bit(itemsize)
    voxel_bits = (1 << itemsize) - 1
    word_multiplier = 0  # a voxel's bytes times this fill a word
    for byte in range(0, 8, itemsize):
        word_multiplier |= 1 << 8 * byte
    while offset < len(data) and count + STRIDE <= len(changes):
        if count == 0 or offset < 64 or offset + STRIDE > len(data):
            # One at a time, up to the start of a cache line.
            stop = min(offset + 128 - (to_int64(data.ctypes.data) + offset) % 64, len(data))
            while offset < stop:
                value = _read_voxel(data, offset, itemsize)
                if count == 0 or value != changes[count - 1, CHANGE_VALUE]:
                    changes[count, CHANGE_VOXEL] = first_voxel + (offset >> shift)
                    changes[count, CHANGE_VALUE] = value
                    count += 1
                offset += itemsize
            continue
        word = changes[count - 1, CHANGE_VALUE] * word_multiplier
        while offset + 2 * STRIDE <= len(data) and is_repeated_word(data, offset, word):
            offset += STRIDE
        for block in range(offset, offset + STRIDE, 64):
            differing = find_differing_bytes(data, block, block - itemsize)
            while differing:
                byte = find_lowest_bit(differing) & -itemsize
                differing &= ~(voxel_bits << byte)
                changes[count, CHANGE_VOXEL] = first_voxel + ((block + byte) >> shift)
                changes[count, CHANGE_VALUE] = _read_voxel(data, block + byte, itemsize)
                count += 1
        offset += STRIDE
    return offset, count


@kernel(make_readonly_type(int64, 2), make_readonly_type(int64), int64)
def convert_changes_to_runs(changes: np.ndarray, labels: np.ndarray, end: int) -> np.ndarray:
    """Return the runs between consecutive `changes` whose label is not background."""
    runs = np.empty((len(labels) + 1, RUN_COLUMNS), np.int64)
    count = 0
    for i in range(len(labels)):
        runs[count, START] = changes[i, CHANGE_VOXEL]
        runs[count, STOP] = changes[i + 1, CHANGE_VOXEL] if i + 1 < len(labels) else end
        runs[count, LABEL] = labels[i]
        count += labels[i] != 0
    return runs[:count]
