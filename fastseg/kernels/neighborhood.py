"""The exact distances of the points that lie within a few voxels of the target, as most do.

Each round searches the rows at one offset (±dz, ±dy) from every remaining point, nearest offset
first, and without branches. `kernels.nearest` searches for the points that then remain.
"""

from typing import Any

import numpy as np

from fastseg.kernels.columns import (
    EXTENT_Y_START,
    EXTENT_Y_STOP,
    POINT_BITS,
    POINT_OFFSET,
    POINT_WORD,
    POINT_Y,
    POINT_Z,
)
from fastseg.kernels.compiler import inline_helper, kernel_helper
from fastseg.kernels.intrinsics import (
    WORD_COUNT,
    borrow_arrays,
    broadcast_words,
    count_bits,
    count_leading_zeros,
    find_lowest_bit,
    load_word,
    load_words,
    select_smaller,
    shift_right_logical,
    store_words,
    to_index,
    to_int64,
)
from fastseg.kernels.surfaces import PackedMask

_ROW_REACH = 11  # the search radius, in steps of the finer of z and y
_BIT_REACH = 28  # a word that is loaded at a byte offset holds this many bits on each side of x
_BATCH_SIZE = 1024  # points, whose state fits the fastest cache
# A point costs the general search about as much as this many rounds.
_ROUNDS_PER_POINT = 12
_FREE_ROUNDS = 3  # the rounds that may pass without finishing a point
_SKIPPED_BATCHES = 8  # after one whose points were far, as the next ones probably are


@inline_helper
def _square(value: float) -> float:
    return value * value


@kernel_helper
def _find_range(listed: np.ndarray, column: int, low: int, high: int) -> tuple[int, int]:
    """Return the half-open range of a column's values, limited to `low` and `high`."""
    start, stop = high, low
    for i in range(len(listed)):
        value = listed[i, to_index(column)]
        start, stop = min(start, value), max(stop, value + 1)
    return max(start, low), max(min(stop, high), start, low)


@kernel_helper
def _copy_rows(target: PackedMask, z0: int, z1: int, y0: int, y1: int) -> tuple[Any, Any]:
    """Copy the rows within a box, each after two empty words. Also return each row's offset."""
    slots, extents, source = borrow_arrays((target.slots, target.extents, target.words))
    width = source.shape[1]
    offsets = np.zeros((z1 - z0, y1 - y0), np.uint32)
    words = np.empty(min(len(source), offsets.size + 1) * (width + 2) + WORD_COUNT, np.int64)
    for word in range(width + 4):
        words[word] = 0
    offset = 0
    for plane in range(max(z0 - target.z0, 0), min(z1 - target.z0, len(slots))):
        first, last = extents[plane, EXTENT_Y_START], extents[plane, EXTENT_Y_STOP]
        for row in range(max(first, y0 - target.y0), min(last, y1 - target.y0)):
            slot = slots[to_index(plane), to_index(row)]
            if slot:
                offset += width + 2
                offsets[to_index(target.z0 + plane - z0), to_index(target.y0 + row - y0)] = offset
                word = 0
                while word < width:
                    store_words(words, offset + 2 + word, load_words(source, slot * width + word))
                    word += WORD_COUNT
                store_words(words, offset + 2 + width, broadcast_words(0))
    return offsets, words


@inline_helper
def _search_rows(search: Any, count: Any, steps: Any, costs: Any, bound: float) -> Any:
    """Search up to four rows for each pending point, and keep those farther than `bound`."""
    offsets, words, x_costs, lines, xs, best, pending = borrow_arrays(search)
    (z_step, y_step), (z_cost, y_cost) = steps, costs
    for k in range(count):
        point = pending[k]
        line, x = lines[point], xs[point] - _BIT_REACH
        window = load_word(words, offsets[to_index(line - z_step - y_step)], x >> 3)
        if z_step + y_step:  # the compiler moves both tests out of the loop
            window |= load_word(words, offsets[to_index(line + z_step + y_step)], x >> 3)
        if z_step * y_step:
            window |= load_word(words, offsets[to_index(line - z_step + y_step)], x >> 3)
            window |= load_word(words, offsets[to_index(line + z_step - y_step)], x >> 3)
        window = shift_right_logical(window, x & 7) | 1  # the point is at bit `_BIT_REACH`
        dx = min(
            find_lowest_bit(shift_right_logical(window, _BIT_REACH)),
            count_leading_zeros(window << (63 - _BIT_REACH)),
        )
        best[point] = select_smaller(best[point], x_costs[to_index(dx)] + y_cost + z_cost)
    kept_count = to_index(0)
    for k in range(count):
        point = pending[k]
        pending[kept_count] = point
        kept_count += to_index(best[point] > bound)
    return kept_count


@inline_helper
def _search_batch(search: Any, count: Any, geometry: Any, next_rows: np.ndarray) -> Any:
    """Run rounds while they pay, and return the count of the points that remain pending."""
    spacing, max_squared, height = geometry
    for dz in range(len(next_rows)):
        next_rows[dz] = 0
    dz, bound, credit = 0, 0.0, _FREE_ROUNDS * to_int64(count)
    while count and bound < max_squared and credit > 0:
        dy = next_rows[dz]
        steps, costs = (dz * height, dy), (_square(dz * spacing[0]), _square(dy * spacing[1]))
        next_rows[dz] += 1
        bound = max_squared
        for z in range(len(next_rows)):
            squared = _square(next_rows[z] * spacing[1]) + _square(z * spacing[0])
            if squared < bound:
                dz, bound = z, squared
        kept_count = _search_rows(search, count, steps, costs, bound)
        credit += _ROUNDS_PER_POINT * to_int64(count - kept_count) - to_int64(count)
        credit, count = min(credit, _FREE_ROUNDS * to_int64(kept_count)), kept_count
    return count


@kernel_helper
def search_neighborhoods(
    listed: np.ndarray, target: PackedMask, spacing: Any, limit: float, squared: np.ndarray
) -> np.ndarray:
    """Lower `squared` as `find_nearest` does. Return each word's points that are unfinished."""
    listed = borrow_arrays(listed)
    reach_mm = min(_ROW_REACH * min(spacing[0], spacing[1]), _BIT_REACH * spacing[2])
    z_reach, y_reach = int(reach_mm / spacing[0]), int(reach_mm / spacing[1])
    z_stop, y_stop = target.z0 + target.slots.shape[0], target.y0 + target.slots.shape[1]
    z0, z1 = _find_range(listed, to_int64(POINT_Z), target.z0 - z_reach, z_stop + z_reach)
    y0, y1 = _find_range(listed, to_int64(POINT_Y), target.y0 - y_reach, y_stop + y_reach)
    # A thin target needs few planes. Its first is always empty, and so is its last in 2D.
    last_plane = z_stop - 1 - (target.extents[-1, EXTENT_Y_STOP] == 0)
    z_reach = max(min(z_reach, max(z1 - 2 - target.z0, last_plane - z0)), 0)
    offsets, words = _copy_rows(target, z0 - z_reach, z1 + z_reach, y0 - y_reach, y1 + y_reach)
    x_costs = np.empty(_BIT_REACH + 1, np.float64)
    for dx in range(_BIT_REACH):
        x_costs[dx] = _square(dx * spacing[2])
    x_costs[_BIT_REACH] = np.inf
    capacity = min(_BATCH_SIZE + 64, len(squared) + 1)
    starts = np.zeros(capacity, np.int64)  # at the index of each word's first point, its bits
    # Each point's index in `offsets`, bit in its row, row of `listed` and index in `squared`.
    lines, xs = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    owners, indices = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    best, pending = np.empty(capacity, np.float64), np.empty(capacity, np.uint64)
    search = offsets.ravel(), words, x_costs, lines, xs, best, pending
    geometry = spacing, _square(reach_mm), offsets.shape[1]
    next_rows = np.empty(z_reach + 1, np.int64)  # for each dz, the first dy that is not searched
    remaining = np.empty(len(listed), np.int64)
    i, resume_index = to_index(0), 0
    while i < to_index(len(listed)):
        count, first_index = to_index(0), max(to_int64(i), resume_index)
        while i < to_index(len(listed)) and count < to_index(_BATCH_SIZE):
            entry = listed[i]
            z, y = entry[POINT_Z] - z0, entry[POINT_Y] - y0
            word = entry[POINT_WORD] - target.w0 + 1
            remaining[i] = entry[POINT_BITS]
            if (
                (to_int64(i) >= resume_index)
                & (to_index(z) < to_index(z1 - z0))
                & (to_index(y) < to_index(y1 - y0))
                & (to_index(word) < to_index(target.words.shape[1] + 2))
            ):
                starts[count], owners[count], remaining[i] = entry[POINT_BITS], i, 0
                lines[count] = (z + z_reach) * offsets.shape[1] + y + y_reach
                xs[count], indices[count] = 64 * (word + 1), entry[POINT_OFFSET]
                count += to_index(count_bits(entry[POINT_BITS]))
            i += to_index(1)
        bits, first = 0, to_index(0)
        for point in range(count):  # expands each word to its points, without a branch
            bits |= starts[point]
            first = point if starts[point] else first
            starts[point] = 0
            lines[point], owners[point] = lines[first], owners[first]
            indices[point] = indices[first] + to_int64(point - first)
            xs[point] = (xs[first] & -64) + find_lowest_bit(bits)
            bits &= bits - 1
            best[point] = select_smaller(squared[to_index(indices[point])], limit)
            pending[point] = point
        pending_count = _search_batch(search, count, geometry, next_rows)
        if 3 * to_int64(pending_count) > to_int64(count):
            resume_index = to_int64(i) + _SKIPPED_BATCHES * (to_int64(i) - first_index)
        for k in range(pending_count):
            point = pending[k]
            remaining[to_index(owners[point])] |= 1 << (xs[point] & 63)
        for point in range(count):
            squared[to_index(indices[point])] = best[point]
    return remaining
