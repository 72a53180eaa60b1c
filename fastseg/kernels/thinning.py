"""Lee, Kashyap and Chu's 3D thinning, on a volume that is one flat string of bits.

The volume has a border of background, and at least one spare word after its last voxel. A
neighborhood is a 27-bit code whose bit `9i + 3j + k` is the voxel at offset (i - 1, j - 1, k - 1).
"""

import itertools
from typing import Any

import numpy as np
from numba import boolean, int64

from fastseg.kernels.columns import SEGMENT_X_START, SEGMENT_X_STOP, SEGMENT_Y, SEGMENT_Z
from fastseg.kernels.compiler import inline_helper, kernel, make_readonly_type, make_writable_type
from fastseg.kernels.intrinsics import count_bits, find_lowest_bit, shift_right_logical
from fastseg.kernels.runs import INT64_MATRIX, TRIPLE, split_rows


def _select_bits(condition: Any) -> int:
    offsets = itertools.product((-1, 0, 1), repeat=3)
    return sum(1 << bit for bit, offset in enumerate(offsets) if condition(offset))


_NEIGHBORS = _select_bits(any)
_FACES, _EDGES, _CORNERS = (_select_bits(lambda x, n=n: x.count(0) == n) for n in (2, 1, 0))
_MIDDLE_I, _MIDDLE_J, _MIDDLE_K = (_select_bits(lambda x, a=a: x[a] == 0) for a in range(3))
_HAS_NEXT_J, _HAS_NEXT_K = (_select_bits(lambda x, a=a: x[a] < 1) for a in (1, 2))
_WORDS, _READONLY_WORDS = make_writable_type(int64), make_readonly_type(int64)


@kernel(INT64_MATRIX, TRIPLE, TRIPLE, int64, _WORDS)
def set_bits(
    intervals: np.ndarray, shape: Any, strides: Any, offset: int, bits: np.ndarray
) -> None:
    """Set bit `offset + strides · (z, y, x)` for each voxel of `intervals`."""
    segments = split_rows(intervals, 0, len(intervals), shape, (0, 0, 0))
    for i in range(len(segments)):
        line = offset + segments[i, SEGMENT_Z] * strides[0] + segments[i, SEGMENT_Y] * strides[1]
        for x in range(segments[i, SEGMENT_X_START], segments[i, SEGMENT_X_STOP]):
            position = line + x * strides[2]
            bits[position >> 6] |= 1 << (position & 63)


@inline_helper
def _read_word(bits: np.ndarray, position: int) -> int:
    index, shift = np.uint64(position >> 6), position & 63
    return shift_right_logical(bits[index], shift) | bits[index + np.uint64(1)] << 1 << (63 - shift)


@inline_helper
def _read_neighborhood(bits: np.ndarray, position: int, plane_step: int, row_step: int) -> int:
    code = 0
    for i in range(3):
        for j in range(3):
            start = position + (i - 1) * plane_step + (j - 1) * row_step - 1
            code |= (_read_word(bits, start) & 7) << (9 * i + 3 * j)
    return code & _NEIGHBORS


@inline_helper
def _keeps_euler_characteristic(code: int) -> bool:
    """Whether the part of the voxel's cube that touches its neighbors has characteristic 1."""
    code |= (code & _MIDDLE_K) << 1 | (code & _MIDDLE_K) >> 1
    code |= (code & _MIDDLE_J) << 3 | (code & _MIDDLE_J) >> 3
    code |= (code & _MIDDLE_I) << 9 | (code & _MIDDLE_I) >> 9
    return count_bits(code & _CORNERS) - count_bits(code & _EDGES) + count_bits(code & _FACES) == 1


@inline_helper
def _is_connected(code: int) -> bool:
    reached, previous = code & -code, 0
    while reached != previous:
        previous = reached
        reached |= (reached & _HAS_NEXT_K) << 1 | (reached >> 1) & _HAS_NEXT_K
        reached |= (reached & _HAS_NEXT_J) << 3 | (reached >> 3) & _HAS_NEXT_J
        reached = (reached | reached << 9 | reached >> 9) & code
    return reached == code


@inline_helper
def _is_removable(code: int) -> bool:
    return count_bits(code) != 1 and _keeps_euler_characteristic(code) and _is_connected(code)


@kernel(_WORDS, _READONLY_WORDS, _READONLY_WORDS, _READONLY_WORDS, int64, int64, boolean)
def remove_borders(
    bits: np.ndarray,
    previous_bits: np.ndarray,
    word_indices: np.ndarray,
    side_steps: np.ndarray,
    plane_step: int,
    row_step: int,
    is_strict: bool,
) -> tuple[bool, bool]:
    """Thin the listed words in place. Return whether a voxel, and a whole component, was removed.

    For each of `side_steps`, find the removable voxels on that side in `previous_bits`, which may
    be `bits`. Then remove them in order, unless that would now disconnect their neighbors.
    `is_strict` repeats the whole test instead, which never erases a component.
    """
    candidates = np.empty(len(word_indices), np.int64)
    is_changed = is_erased = False
    for step in side_steps:
        for i, index in enumerate(word_indices):
            border, candidates[i] = previous_bits[index], 0
            if border:
                border &= ~_read_word(previous_bits, 64 * index + step)
            while border:
                position = 64 * index + find_lowest_bit(border)
                if _is_removable(_read_neighborhood(previous_bits, position, plane_step, row_step)):
                    candidates[i] |= border & -border
                border &= border - 1
        for i, index in enumerate(word_indices):
            pending = candidates[i]
            while pending:
                position = 64 * index + find_lowest_bit(pending)
                code = _read_neighborhood(bits, position, plane_step, row_step)
                if _is_removable(code) if is_strict else _is_connected(code):
                    bits[index] ^= pending & -pending
                    is_changed = True
                    is_erased |= code == 0
                pending &= pending - 1
    return is_changed, is_erased


@kernel(_WORDS, _READONLY_WORDS, _READONLY_WORDS, int64, int64)
def fill_components(
    seeds: np.ndarray, bits: np.ndarray, word_indices: np.ndarray, plane_step: int, row_step: int
) -> bool:
    """Grow `seeds` in place through the listed words of `bits`. Return whether any has grown.

    The sweeps alternate in direction. Thinning removes voxels next to those that it keeps, so from
    a skeleton they take no more steps than it did.
    """
    first, last, step = 0, len(word_indices) - 1, 1
    is_changed, has_grown = True, False
    while is_changed:
        is_changed = False
        for number in range(first, last + step, step):
            index = word_indices[number]
            while bits[index] & ~seeds[index]:
                near = 0
                for i in range(-1, 2):
                    for j in range(-1, 2):
                        for k in range(-1, 2):
                            offset = i * plane_step + j * row_step + k
                            near |= _read_word(seeds, 64 * index + offset)
                if not near & bits[index] & ~seeds[index]:
                    break
                seeds[index] |= near & bits[index]
                is_changed = has_grown = True
        first, last, step = last, first, -step
    return has_grown
