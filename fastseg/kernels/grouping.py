"""Kernel helpers that group equal keys of any magnitude, and that allocate arrays."""

import numpy as np

from fastseg.kernels.compiler import kernel_helper
from fastseg.kernels.intrinsics import LANE_COUNT, shift_right_logical, to_index

_HASH_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio, which spreads keys evenly


@kernel_helper
def factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in order of appearance, and each key's index among them."""
    distinct = np.empty(len(keys), np.int64)
    indices = np.empty(len(keys), np.int64)
    count = position = 0
    bits = 5
    while position < len(keys):
        bits += 3
        table = np.zeros(1 << bits, np.int32)  # 1-based indices into `distinct`
        slot_mask = len(table) - 1
        for key_index in range(count):
            slot = shift_right_logical(distinct[key_index] * _HASH_MULTIPLIER, 64 - bits)
            while table[slot]:
                slot = (slot + 1) & slot_mask
            table[slot] = key_index + 1
        while position < len(keys) and 8 * count < len(table):
            key = keys[to_index(position)]
            slot = shift_right_logical(key * _HASH_MULTIPLIER, 64 - bits)
            entry = table[to_index(slot)]
            while entry and distinct[to_index(entry - 1)] != key:
                slot = (slot + 1) & slot_mask
                entry = table[slot]
            if not entry:
                distinct[count] = key
                count += 1
                table[slot] = entry = count
            indices[to_index(position)] = entry - 1
            position += 1
    return distinct[:count], indices


@kernel_helper
def sort_by_counting(keys: np.ndarray, key_count: int) -> np.ndarray:
    """Replace `keys`, all below `key_count`, by their indices in a stable sort.

    Returns the start offset of each key, followed by the total count.
    """
    offsets = np.zeros(key_count + 2, np.int64)
    for key in keys:
        offsets[to_index(key + 2)] += 1
    for key in range(key_count):
        offsets[key + 2] += offsets[key + 1]
    for i in range(len(keys)):
        next_key = to_index(keys[i] + 1)
        keys[i] = offsets[next_key]
        offsets[next_key] += 1
    return offsets[: key_count + 1]


@kernel_helper
def ensure_capacity(table: np.ndarray, row_count: int, extra_row_count: int) -> np.ndarray:
    """Return `table`, or a larger copy if it cannot hold `extra_row_count` more rows."""
    if row_count + extra_row_count <= len(table):
        return table
    enlarged = np.empty((2 * row_count + extra_row_count, table.shape[1]), np.int64)
    for row in range(row_count):
        for column in range(table.shape[1]):
            enlarged[row, column] = table[row, column]
    return enlarged


@kernel_helper
def allocate_aligned(size: int) -> np.ndarray:
    """Allocate floats at the start of a cache line, so that no vector spans two lines."""
    floats = np.empty(size + LANE_COUNT, np.float64)
    return floats[(-np.int64(floats.ctypes.data) & 63) >> 3 :]
