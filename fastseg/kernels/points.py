"""Lists the points of a surface that the other surface lacks, and weighs those that both have."""

from typing import Any

import numpy as np

from fastseg.kernels.columns import (
    AREA_HIGH,
    AREA_LOW,
    CORNERS,
    EXTENT_Y_START,
    EXTENT_Y_STOP,
    POINT_BITS,
    POINT_COLUMNS,
    POINT_OFFSET,
    POINT_WORD,
    POINT_Y,
    POINT_Z,
    Y_START,
    Y_STOP,
    Z_START,
    Z_STOP,
)
from fastseg.kernels.compiler import inline_helper, kernel_helper
from fastseg.kernels.intrinsics import (
    borrow_arrays,
    count_bits,
    match_eight_words,
    shift_right_logical,
    to_index,
    to_int64,
)
from fastseg.kernels.surfaces import PackedMask, count_points, get_slot, make_box_masks

_Z_FACE = 0x0F  # the pattern of a face that is perpendicular to z; 0xF0 has the same area


@inline_helper
def _get_corner_voxels(words: np.ndarray, slot: int, word: int) -> tuple[int, int]:
    """Return the voxel before and the voxel after each corner of a word."""
    after = words[to_index(slot), to_index(word)]
    carry = shift_right_logical(words[to_index(slot), to_index(word - 1)], 63) if word else 0
    return after << 1 | carry, after


@kernel_helper
def list_points(
    mask: PackedMask,
    points: PackedMask,
    other: PackedMask,
    kind: int,
    depth: int,
    box: Any,
    areas: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """List the `points` in `box` that are not in `other`, and sum the weights of those that are.

    Returns the table of listed points, each point's pattern, and the two parts of the shared
    weight. `areas` holds the weight of each pattern, in which voxel (z, y, x) is bit 4z + 2y + x.
    """
    mask, points, other = borrow_arrays((mask, points, other))
    slots, words, voxels = mask.slots, points.words, mask.words
    listed = np.empty((words.size, POINT_COLUMNS), np.int64)  # untouched pages stay unmapped
    patterns = np.empty(count_points(points) + 1, np.uint8)
    shared_patterns = np.empty(len(patterns), np.uint8)
    box_masks = make_box_masks(mask, box)
    count, point_count, shared_count, bulk_count = to_index(0), 0, 0, 0
    for plane in range(max(box[Z_START] - mask.z0, 0), min(box[Z_STOP] - mask.z0, len(slots))):
        first, last = points.extents[plane, EXTENT_Y_START], points.extents[plane, EXTENT_Y_STOP]
        for row in range(max(first, box[Y_START] - mask.y0), min(last, box[Y_STOP] - mask.y0)):
            slot = points.slots[to_index(plane), to_index(row)]
            if not slot:
                continue
            z, y = mask.z0 + plane, mask.y0 + row
            other_slot = get_slot(other.slots, z - other.z0, y - other.y0)
            for word in range(words.shape[1]):
                bits = words[to_index(slot), to_index(word)] & box_masks[to_index(word)]
                if not bits:
                    continue
                other_word, shared = to_index(mask.w0 + word - other.w0), 0
                if other_word < to_index(other.words.shape[1]):
                    shared = bits & other.words[other_slot, other_word]
                listed[count, POINT_Z], listed[count, POINT_Y] = z, y
                listed[count, POINT_WORD], listed[count, POINT_BITS] = mask.w0 + word, bits ^ shared
                listed[count, POINT_OFFSET] = point_count
                count += to_index(bits != shared)
                if kind != CORNERS:
                    bulk_count += count_bits(shared)
                    point_count += count_bits(bits ^ shared)
                    continue
                front, back = to_index(plane - depth), to_index(plane)
                a, b = _get_corner_voxels(voxels, slots[front, to_index(row - 1)], word)
                c, d = _get_corner_voxels(voxels, slots[front, to_index(row)], word)
                e, f = _get_corner_voxels(voxels, slots[back, to_index(row - 1)], word)
                g, h = _get_corner_voxels(voxels, slots[back, to_index(row)], word)
                # Thick slices have large flat faces, which are counted 64 corners at a time.
                flat = shared & ~(a ^ b | a ^ c | a ^ d | e ^ f | e ^ g | e ^ h)
                bulk_count += count_bits(flat)
                bits ^= flat
                while bits:  # one loop for both kinds: its end is hard to predict
                    bit = bits & -bits
                    pattern = to_index(match_eight_words((a, b, c, d, e, f, g, h), bit))
                    is_shared = count_bits(shared & bit)
                    patterns[to_index(point_count)] = pattern
                    shared_patterns[to_index(shared_count)] = pattern
                    shared_count += is_shared
                    point_count += 1 - is_shared
                    bits ^= bit
    for point in range(point_count if kind != CORNERS else 0):
        patterns[point] = 0
    shared_high = areas[_Z_FACE, AREA_HIGH] * bulk_count  # other kinds weigh all points equally
    shared_low = areas[_Z_FACE, AREA_LOW] * bulk_count
    for pattern in shared_patterns[:shared_count]:
        shared_high += areas[pattern, AREA_HIGH]
        shared_low += areas[pattern, AREA_LOW]
    return listed[: to_int64(count)], patterns[:point_count], (shared_high, shared_low)
