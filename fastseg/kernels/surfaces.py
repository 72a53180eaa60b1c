"""Masks and their surfaces as bit-packed rows, 64 voxels to a word. Empty rows take no words."""

from typing import Any, NamedTuple

import numpy as np

from fastseg.kernels.columns import (
    BOUNDARY,
    CORNERS,
    EXTENT_COLUMNS,
    EXTENT_X_START,
    EXTENT_X_STOP,
    EXTENT_Y_START,
    EXTENT_Y_STOP,
    SEGMENT_X_START,
    SEGMENT_X_STOP,
    SEGMENT_Y,
    SEGMENT_Z,
    SHELL,
    VOXELS,
    X_START,
    X_STOP,
    Y_START,
    Y_STOP,
    Z_START,
    Z_STOP,
)
from fastseg.kernels.compiler import inline_helper, kernel_helper, wrapper_helper
from fastseg.kernels.intrinsics import (
    WORD_COUNT,
    borrow_arrays,
    broadcast_words,
    compare_unequal,
    count_bits,
    load_words,
    shift_right_logical,
    store_words,
    to_index,
    to_int64,
)
from fastseg.kernels.runs import get_row_bounds, split_rows

# Splitting more intervals than this twice costs less than fresh memory for all their segments.
_BATCH_SIZE = 1 << 15


class PackedMask(NamedTuple):
    """A set of lattice points. Coordinates are the whole volume's, in every block."""

    z0: int  # the first plane, row and word that the arrays cover
    y0: int
    w0: int
    slots: np.ndarray  # (plane, row) to a row of `words`; row 0 is empty
    words: np.ndarray
    extents: np.ndarray  # for each plane: half-open ranges of the rows and bits that hold points


@inline_helper
def get_slot(slots: np.ndarray, plane: int, row: int) -> Any:
    """Return an unsigned row of `PackedMask.words`, which is 0 outside the mask."""
    if to_index(plane) < to_index(slots.shape[0]) and to_index(row) < to_index(slots.shape[1]):
        return to_index(slots[to_index(plane), to_index(row)])
    return to_index(0)


@inline_helper
def make_range_mask(word: int, start: int, stop: int) -> int:
    """Return the bits of word number `word` for which start <= x < stop."""
    start, stop = max(start - 64 * word, 0), min(stop - 64 * word, 64)
    return (-1 << start) & shift_right_logical(-1, 64 - stop) if start < stop else 0


@inline_helper
def _toggle_segment_ends(segments: np.ndarray, mask: PackedMask, slot_count: int) -> int:
    """Invert the bits from each end of `segments` to the end of its word; return `slot_count`."""
    segments, mask = borrow_arrays((segments, mask))
    i = 0
    while i < len(segments):
        z = segments[i, SEGMENT_Z]
        slots, extent = mask.slots[z - mask.z0], mask.extents[z - mask.z0]
        if not extent[EXTENT_Y_STOP]:
            extent[EXTENT_Y_START], extent[EXTENT_X_START] = (
                segments[i, SEGMENT_Y] - mask.y0,
                1 << 40,
            )
        row, left, right = extent[EXTENT_Y_STOP] - 1, extent[EXTENT_X_START], extent[EXTENT_X_STOP]
        while i < len(segments) and segments[to_index(i), SEGMENT_Z] == z:
            segment = segments[to_index(i)]
            slot_count += segment[SEGMENT_Y] - mask.y0 != row
            row = segment[SEGMENT_Y] - mask.y0
            slots[to_index(row)] = slot_count
            start, stop = (
                segment[SEGMENT_X_START] - 64 * mask.w0,
                segment[SEGMENT_X_STOP] - 64 * mask.w0,
            )
            left, right = min(left, start), max(right, stop)
            mask.words[to_index(slot_count), to_index(start >> 6)] ^= -1 << (start & 63)
            mask.words[to_index(slot_count), to_index(stop >> 6)] ^= -1 << (stop & 63)
            i += 1
        extent[EXTENT_Y_STOP], extent[EXTENT_X_START], extent[EXTENT_X_STOP] = row + 1, left, right
    return slot_count


@kernel_helper
def pack_mask(intervals: np.ndarray, first: int, last: int, shape: Any, origin: Any) -> PackedMask:
    """Pack the mask `intervals[first:last]`, padded by one voxel on every side."""
    segments = split_rows(intervals, first, min(first + _BATCH_SIZE, last), shape, origin)
    z0, y0, x0, z1, y1, x1 = get_row_bounds(segments)
    count = len(segments)
    for start in range(first + _BATCH_SIZE, last, _BATCH_SIZE):
        batch = split_rows(intervals, start, min(start + _BATCH_SIZE, last), shape, origin)
        box = get_row_bounds(batch)
        y0, x0, z1, y1, x1 = (
            min(y0, box[Y_START]),
            min(x0, box[X_START]),
            box[Z_STOP],
            max(y1, box[Y_STOP]),
            max(x1, box[X_STOP]),
        )
        count += len(batch)
    z0, y0, w0 = z0 - 1, y0 - 1, (x0 - 1) >> 6
    slots = np.zeros((z1 + 1 - z0, y1 + 1 - y0), np.int32)
    # Vector loads start up to one word before a row, and end up to `WORD_COUNT` words after it.
    shape_with_guards = min(count, slots.size) + 2 + WORD_COUNT, (x1 >> 6) + 1 - w0
    words = np.zeros(shape_with_guards, np.int64)[1:]
    mask = PackedMask(z0, y0, w0, slots, words, np.zeros((len(slots), EXTENT_COLUMNS), np.int64))
    slot_count = _toggle_segment_ends(segments, mask, to_int64(0))
    for start in range(first + _BATCH_SIZE, last, _BATCH_SIZE):
        batch = split_rows(intervals, start, min(start + _BATCH_SIZE, last), shape, origin)
        slot_count = _toggle_segment_ends(batch, mask, slot_count)
    words = words[: slot_count + 1]
    flat_words, carry = words.ravel(), 0
    for i in range(len(flat_words)):  # a word continues its predecessor's last bit
        flat_words[i] ^= carry
        carry = flat_words[i] >> 63
    return PackedMask(z0, y0, w0, slots, words, mask.extents)


@inline_helper
def _get_surface_extent(extents: np.ndarray, plane: int) -> tuple[int, int, int, int]:
    """Return the rows and bits of a plane in which a surface may lie."""
    first, last, left, right = 1 << 40, 0, 1 << 40, 0
    for neighbor in range(max(plane - 1, 0), min(plane + 2, len(extents))):
        if extents[neighbor, EXTENT_Y_STOP]:
            first, last = (
                min(first, extents[neighbor, EXTENT_Y_START] - 1),
                max(last, extents[neighbor, EXTENT_Y_STOP] + 1),
            )
            left, right = (
                min(left, extents[neighbor, EXTENT_X_START] - 1),
                max(right, extents[neighbor, EXTENT_X_STOP] + 1),
            )
    return first, last, left, right


@inline_helper
def _join_words(high: Any, low: Any, shift: int) -> Any:
    """Return `high` shifted left, with the top bits of `low` shifted in."""
    return high << broadcast_words(shift) | low >> broadcast_words(64 - shift)


@inline_helper
def _combine_rows(words: np.ndarray, starts: Any, word: int, flip: Any) -> tuple[Any, Any]:
    """Return the union and the intersection of four rows, which `flip` may invert."""
    a, b = load_words(words, starts[0] + word) ^ flip, load_words(words, starts[1] + word) ^ flip
    c, d = load_words(words, starts[2] + word) ^ flip, load_words(words, starts[3] + word) ^ flip
    return a | b | c | d, a & b & c & d


@inline_helper
def _find_corners(words: np.ndarray, starts: Any, word: int) -> Any:
    """Return the corners whose eight voxels differ. `starts` are the four rows around them."""
    any_set, all_set = _combine_rows(words, starts, word, broadcast_words(0))
    any_before, all_before = _combine_rows(words, starts, word - 1, broadcast_words(0))
    return (any_set | _join_words(any_set, any_before, 1)) ^ (
        all_set & _join_words(all_set, all_before, 1)
    )


@inline_helper
def _find_boundary(words: np.ndarray, start: int, neighbors: Any, word: int, kind: int) -> Any:
    """Return a row's voxels of this `kind`. `neighbors` are the starts of the adjacent rows."""
    flip = broadcast_words(-1 if kind == SHELL else 0)  # the shell is the boundary of the outside
    bits = load_words(words, start + word) ^ flip
    if kind == VOXELS:
        return bits
    inner = (
        _combine_rows(words, neighbors, word, flip)[1]
        & _join_words(bits, load_words(words, start + word - 1) ^ flip, 1)
        & _join_words(load_words(words, start + word + 1) ^ flip, bits, 63)
    )
    return bits ^ bits & inner


@kernel_helper
def make_box_masks(mask: PackedMask, box: Any) -> np.ndarray:
    """Return the bits of each word of a row that lie within `box`, followed by zeros."""
    box_masks = np.zeros(mask.words.shape[1] + WORD_COUNT, np.int64)
    for word in range(mask.words.shape[1]):
        box_masks[word] = make_range_mask(mask.w0 + word, box[X_START], box[X_STOP])
    return box_masks


@kernel_helper
def extract_surface(mask: PackedMask, kind: int, depth: int, box: Any) -> PackedMask:
    """Return the mask's points of this kind within a box. `depth` is 1, or 0 for a 2D image."""
    slots, words = borrow_arrays((mask.slots, mask.words))
    (plane_count, height), width = slots.shape, words.shape[1]
    new_slots = np.zeros(slots.shape, np.int32)
    extents = np.zeros((plane_count, EXTENT_COLUMNS), np.int64)
    # A vector store may overrun its row, into the next one that is yet to be written.
    surface_words = np.empty((min(5 * len(words), slots.size) + 2 + WORD_COUNT, width), np.int64)
    box_masks = make_box_masks(mask, box)
    zeros, slot_count, edge = broadcast_words(0), 1, 1 - depth
    for word in range(0, width, WORD_COUNT):
        store_words(surface_words, word, zeros)
    for plane in range(
        max(box[Z_START] - mask.z0, edge), min(box[Z_STOP] - mask.z0, plane_count - edge)
    ):
        first, last, extents[plane, EXTENT_X_START], extents[plane, EXTENT_X_STOP] = (
            _get_surface_extent(mask.extents, plane)
        )
        # The outermost planes and rows are empty, and so stand in for those beyond them.
        own, front = slots[plane], slots[max(plane - depth, 0)]
        back = slots[min(plane + depth, plane_count - 1)]
        first_filled, last_filled = height, -1
        for row in range(max(first, box[Y_START] - mask.y0), min(last, box[Y_STOP] - mask.y0)):
            here, above = to_index(row), to_index(max(row - 1, 0))
            start, up, ahead = own[here] * width, own[above] * width, front[here] * width
            if kind == CORNERS:
                starts = start, up, ahead, front[above] * width
            else:
                down = own[to_index(min(row + 1, height - 1))] * width
                starts = down, up, ahead, back[here] * width
            if not start | starts[0] | up | ahead | starts[3]:
                continue
            filled, word = zeros, 0
            while word < width:
                bits = load_words(box_masks, word) & (
                    _find_corners(words, starts, word)
                    if kind == CORNERS
                    else _find_boundary(words, start, starts, word, kind)
                )
                store_words(surface_words, slot_count * width + word, bits)
                filled, word = filled | bits, word + WORD_COUNT
            if compare_unequal(filled, zeros):
                new_slots[to_index(plane), here] = slot_count
                slot_count += 1
                first_filled, last_filled = min(first_filled, row), row
        if last_filled >= 0:
            extents[plane, EXTENT_Y_START] = first_filled
            extents[plane, EXTENT_Y_STOP] = last_filled + 1
    return PackedMask(mask.z0, mask.y0, mask.w0, new_slots, surface_words[:slot_count], extents)


@wrapper_helper
def find_ignored_points(
    ignored: np.ndarray, shape: Any, origin: Any, kind: int, depth: int, box: Any
) -> PackedMask:
    """Return every point of this `kind` whose neighborhood is partly ignored.

    Masks exclude the ignored voxels, so a boundary voxel can only be next to one.
    """
    mask = pack_mask(ignored, to_int64(0), len(ignored) if kind != VOXELS else 0, shape, origin)
    adjacent_kind = CORNERS if kind == CORNERS else SHELL if kind == BOUNDARY else VOXELS
    return extract_surface(mask, to_int64(adjacent_kind), depth, box)


@kernel_helper
def remove_points(points: PackedMask, removed: PackedMask) -> PackedMask:
    """Clear, in place, the points that are in `removed`."""
    for plane in range(len(points.slots) if len(removed.words) > 1 else 0):
        for row in range(
            points.extents[plane, EXTENT_Y_START], points.extents[plane, EXTENT_Y_STOP]
        ):
            slot = points.slots[plane, row]
            removed_slot = get_slot(
                removed.slots, points.z0 + plane - removed.z0, points.y0 + row - removed.y0
            )
            remaining = 0
            for word in range(points.words.shape[1]):
                removed_word = points.w0 + word - removed.w0
                if 0 <= removed_word < removed.words.shape[1]:
                    points.words[slot, word] &= ~removed.words[removed_slot, removed_word]
                remaining |= points.words[slot, word]
            if not remaining:
                points.slots[plane, row] = 0
    return points


@kernel_helper
def count_points(points: PackedMask) -> int:
    count = 0
    for word in points.words.ravel():
        count += count_bits(word)
    return count
