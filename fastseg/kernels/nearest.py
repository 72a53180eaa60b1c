"""The exact Euclidean distance transform, evaluated only at the listed points.

It is the separable transform, evaluated lazily. The volume is split into strips of `LANE_COUNT`
voxels, one SIMD lane per voxel. Within a strip, a row's distances along x are computed when first
needed. A plane's search at the current y widens by a few rows at a time, and is shared by every
point with that y. A point searches planes outwards until none can hold a nearer point.

Every candidate is (x² + y²) + z² in float64, so no order of search changes a single bit.
"""

from typing import Any

import numpy as np

from fastseg.kernels.columns import (
    EXTENT_X_START,
    EXTENT_X_STOP,
    EXTENT_Y_START,
    EXTENT_Y_STOP,
    POINT_BITS,
    POINT_COLUMNS,
    POINT_OFFSET,
    POINT_WORD,
    POINT_Y,
    POINT_Z,
)
from fastseg.kernels.compiler import inline_helper, kernel_helper, wrapper_helper
from fastseg.kernels.grouping import allocate_aligned, sort_by_counting
from fastseg.kernels.intrinsics import (
    LANE_COUNT,
    borrow_arrays,
    broadcast_lanes,
    compare_greater,
    count_bits,
    count_leading_zeros,
    find_lowest_bit,
    load_lanes,
    select_minimum,
    select_smaller,
    store_lanes,
    to_index,
)
from fastseg.kernels.neighborhood import search_neighborhoods
from fastseg.kernels.surfaces import PackedMask

_ROW_STEP = 4  # rows each way by which a plane's search widens
_NO_POINT = 1 << 60
_PENDING = POINT_COLUMNS  # an added column, with the points that are yet to be searched

_PLANE = np.dtype(
    [
        ("line", np.int64),  # the strip and y for which `radius` and `lower_bound` hold
        ("radius", np.int64),  # rows nearer than this to y have been searched
        ("lower_bound", np.float64),  # of the squared distances in the other rows
        ("first", np.int64),  # the half-open range of rows with points
        ("last", np.int64),
        ("left", np.int64),  # the half-open range of x
        ("right", np.int64),
        ("offset", np.int64),  # where row 0 would be in `along_x`
        ("strip", np.int64),  # for which `along_x` holds the rows from `low` to `high`
        ("low", np.int64),
        ("high", np.int64),
    ]
)
_LANE = np.arange(LANE_COUNT, dtype=np.float64)
# From each lane to the nearest set bit of each byte.
_WITHIN_BYTE = np.where(
    np.arange(256)[:, None, None] >> np.arange(LANE_COUNT) & 1,
    np.abs(_LANE[:, None] - _LANE),
    np.inf,
).min(axis=2)
_INFINITY_WHERE_SET = np.where(_WITHIN_BYTE == 0, np.inf, 0)


@inline_helper
def _compute_row_distances(words: np.ndarray, slot: int, x: int, spacing: float) -> Any:
    """Return squared distances from the strip at `x` to the nearest point of a non-empty row."""
    width = words.shape[1]
    word, shift = x >> 6, x & 63
    strip_word = words[slot, word] if 0 <= word < width else 0

    word_index, bits = min(word, width), strip_word & ~(-1 << shift)
    while not bits and word_index > 0:
        word_index -= 1
        bits = words[slot, word_index]
    left_distance = x - 64 * word_index - 63 + count_leading_zeros(bits) if bits else _NO_POINT

    word_index, bits = max(word, -1), strip_word & (-1 << shift)
    bits &= ~(255 << shift)
    while not bits and word_index < width - 1:
        word_index += 1
        bits = words[slot, word_index]
    right_distance = 64 * word_index + find_lowest_bit(bits) - x if bits else _NO_POINT

    lane = load_lanes(_LANE, 0)
    steps = select_minimum(
        broadcast_lanes(left_distance) + lane, broadcast_lanes(right_distance) - lane
    )
    mm = select_minimum(
        steps, load_lanes(_WITHIN_BYTE, LANE_COUNT * (strip_word >> shift & 255))
    ) * broadcast_lanes(spacing)
    return mm * mm


@kernel_helper
def _compute_squared_offsets(first: int, last: int, spacing: float) -> np.ndarray:
    squares = np.empty(last - first, np.float64)
    for i in range(len(squares)):
        squares[i] = ((first + i) * spacing) * ((first + i) * spacing)
    return squares


@kernel_helper
def _create_plane_states(extents: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each plane's state, and the row count of `along_x` including padding rows."""
    planes = np.zeros(len(extents), _PLANE)
    rows = 0
    for z in range(len(planes)):
        plane = planes[z]
        plane.first, plane.last, plane.strip = (
            extents[z, EXTENT_Y_START],
            extents[z, EXTENT_Y_STOP],
            -_NO_POINT,
        )
        plane.left, plane.right = extents[z, EXTENT_X_START], extents[z, EXTENT_X_STOP]
        plane.offset = rows + _ROW_STEP - plane.first
        rows += plane.last - plane.first + 2 * _ROW_STEP
    return planes, rows


@kernel_helper
def _bound_points(target: PackedMask) -> tuple[int, int, int, int]:
    """Return the least and the greatest y of all points, then those of x."""
    top, bottom, left, right = _NO_POINT, -_NO_POINT, _NO_POINT, -_NO_POINT
    for extent in target.extents:
        if extent[EXTENT_Y_STOP]:
            top, bottom = min(top, extent[EXTENT_Y_START]), max(bottom, extent[EXTENT_Y_STOP] - 1)
    for word in range(target.words.shape[1]):
        bits = 0
        for slot in range(len(target.words)):
            bits |= target.words[slot, word]
        if bits:
            left = min(left, 64 * word + find_lowest_bit(bits))
            right = 64 * word + 63 - count_leading_zeros(bits)
    return top, bottom, left, right


@inline_helper
def _cache_row_distances(
    along_x: np.ndarray,
    plane: Any,
    target: PackedMask,
    z: int,
    x: int,
    low: int,
    high: int,
    step: float,
) -> None:
    """Compute a plane's rows of `along_x` from `low` to at least `high`."""
    if plane.strip != x or low > plane.high or high < plane.low:
        plane.strip, plane.low, plane.high = x, low, low
    high = min(high + _ROW_STEP, plane.last + _ROW_STEP) if high > plane.high else high
    for start, stop in ((low, plane.low), (plane.high, high)):
        for row in range(start, stop):
            slot = target.slots[z, row] if plane.first <= row < plane.last else 0
            distances = (
                _compute_row_distances(target.words, slot, x, step)
                if slot
                else broadcast_lanes(np.inf)
            )
            store_lanes(along_x, (plane.offset + row) * LANE_COUNT, distances)
    plane.low, plane.high = min(low, plane.low), max(high, plane.high)


@inline_helper
def _search_plane(search: Any, z: int, z_cost: Any, query: Any, best: Any) -> Any:
    """Lower `best` to the squared distances to the points of plane `z`."""
    target, planes, along_x, in_plane, y_costs, x_step = search
    line, y, x, min_radius = query
    plane = planes[to_index(z)]
    if plane.line == line:
        plane_minima = load_lanes(in_plane, z * LANE_COUNT)
        best = select_minimum(best, plane_minima + z_cost)
        if not compare_greater(best, broadcast_lanes(plane.lower_bound) + z_cost):
            return best
        radius = plane.radius
    elif plane.last:
        plane_minima, radius = broadcast_lanes(np.inf), max(plane.first - y, y - plane.last + 1, 0)
    else:
        return best
    end = max(plane.last - y, y - plane.first + 1)
    gap = max(plane.left - x - LANE_COUNT + 1, x - plane.right + 1, 0) * x_step
    while True:
        cost = to_index(radius - min_radius)
        lower_bound = gap * gap + y_costs[cost] if radius < end else np.inf
        if not compare_greater(best, broadcast_lanes(lower_bound) + z_cost):
            break
        # Rows outside the plane's extent are clamped to its empty padding rows.
        up = min(max(y - radius - _ROW_STEP + 1, plane.first - _ROW_STEP), plane.last)
        down = min(max(y + radius, plane.first - _ROW_STEP), plane.last)
        if plane.strip != x or up < plane.low or down + _ROW_STEP > plane.high:
            _cache_row_distances(along_x, plane, target, z, x, up, down + _ROW_STEP, x_step)
        up, down = (
            (plane.offset + up + _ROW_STEP - 1) * LANE_COUNT,
            (plane.offset + down) * LANE_COUNT,
        )
        for row in range(_ROW_STEP):
            row_minima = select_minimum(
                load_lanes(along_x, up - row * LANE_COUNT),
                load_lanes(along_x, down + row * LANE_COUNT),
            )
            plane_minima = select_minimum(
                plane_minima, row_minima + broadcast_lanes(y_costs[cost + to_index(row)])
            )
        best = select_minimum(best, plane_minima + z_cost)
        radius += _ROW_STEP
    store_lanes(in_plane, z * LANE_COUNT, plane_minima)
    plane.line, plane.radius, plane.lower_bound = line, radius, lower_bound
    return best


@inline_helper
def _search_planes(search: Any, z: int, z_step: float, query: Any, best: Any, floor: Any) -> Any:
    """Search planes outwards from `z`. Lanes without a point start at 0 and extend no search.

    `floor` is a lower bound of the squared distances within any plane.
    """
    count = len(search[1])
    for plane_distance in range(max(-z, z - count + 1, 0), max(count - z, z + 1)):
        z_cost = broadcast_lanes((plane_distance * z_step) * (plane_distance * z_step))
        if not compare_greater(best, floor + z_cost):
            break
        if z + plane_distance < count:
            best = _search_plane(search, z + plane_distance, z_cost, query, best)
        if 0 < plane_distance <= z:
            best = _search_plane(search, z - plane_distance, z_cost, query, best)
    return best


@kernel_helper
def _sort_by_column(listed: np.ndarray, pending: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Sort the words with `pending` points by word and then by y; also return their range of y."""
    rows, count = np.empty(len(listed) + 1, np.uint64), 0
    for i in range(len(listed)):
        rows[count] = i
        count += pending[i] != 0
    rows = rows[:count]
    ordered = np.empty((count, POINT_COLUMNS + 1), np.int64)
    if not count:
        return ordered, 0, 0
    y0 = y1 = listed[rows[0], POINT_Y]
    w0 = w1 = listed[rows[0], POINT_WORD]
    for row in rows:
        y0, y1 = min(y0, listed[row, POINT_Y]), max(y1, listed[row, POINT_Y])
        w0, w1 = min(w0, listed[row, POINT_WORD]), max(w1, listed[row, POINT_WORD])
    keys = np.empty(count, np.int64)
    for i, row in enumerate(rows):
        keys[i] = (listed[row, POINT_WORD] - w0) * (y1 + 1 - y0) + listed[row, POINT_Y] - y0
    sort_by_counting(keys, (w1 + 1 - w0) * (y1 + 1 - y0))
    for i, row in enumerate(rows):
        for column in range(POINT_COLUMNS):
            ordered[keys[i], column] = listed[row, column]
        ordered[keys[i], _PENDING] = pending[row]
    return ordered, y0, y1 + 1


@inline_helper
def _search_column(
    search: Any, words: np.ndarray, first: int, parameters: Any, scratch: Any, squared: np.ndarray
) -> int:
    """Search for the column of words that starts at `first`, and return its end index."""
    search, words, scratch, squared = borrow_arrays((search, words, scratch, squared))
    target = search[0]
    spacing, limit, min_radius, (top, bottom, left, right) = parameters
    selected_rows, lanes = scratch
    last = first
    column_bits = 0
    while last < len(words) and words[last, POINT_WORD] == words[first, POINT_WORD]:
        column_bits |= words[last, _PENDING]
        last += 1
    for shift in range(0, 64, LANE_COUNT):
        if not column_bits >> shift & 255:
            continue
        x = 64 * (words[first, POINT_WORD] - target.w0) + shift
        xs = broadcast_lanes(x) + load_lanes(_LANE, 0)
        x_gaps = select_minimum(xs - broadcast_lanes(left), broadcast_lanes(right) - xs)
        x_gaps = select_minimum(x_gaps, broadcast_lanes(0.0)) * broadcast_lanes(spacing[2])
        count = to_index(0)
        for i in range(to_index(first), to_index(last)):
            selected_rows[count] = i
            count += to_index(words[i, _PENDING] >> shift & 255 != 0)
        for k in range(count):
            i = selected_rows[k]
            z, y, bits = (
                words[i, POINT_Z] - target.z0,
                words[i, POINT_Y] - target.y0,
                words[i, POINT_BITS],
            )
            line = (8 * first + shift // LANE_COUNT + 1) << 32 | y & 0xFFFFFFFF
            pending_lanes = words[i, _PENDING] >> shift & 255
            best = select_minimum(
                broadcast_lanes(limit), load_lanes(_INFINITY_WHERE_SET, pending_lanes * LANE_COUNT)
            )
            y_gap = max(top - y, y - bottom, 0) * spacing[1]
            floor, query = (
                x_gaps * x_gaps + broadcast_lanes(y_gap * y_gap),
                (line, y, x, min_radius),
            )
            store_lanes(lanes, 0, _search_planes(search, z, spacing[0], query, best, floor))
            while pending_lanes:
                lane = find_lowest_bit(pending_lanes)
                point = to_index(words[i, POINT_OFFSET] + count_bits(bits & ~(-1 << shift + lane)))
                squared[point] = select_smaller(squared[point], lanes[to_index(lane)])
                pending_lanes &= pending_lanes - 1
    return last


@wrapper_helper
def find_nearest(
    listed: np.ndarray, target: PackedMask, spacing: Any, limit: float, squared: np.ndarray
) -> None:
    """Lower each listed point's entry of `squared` to its squared distance from the target.

    The search stops at the squared distance `limit`, which is the result for farther points.
    """
    pending = search_neighborhoods(listed, target, spacing, limit, squared)
    words, y0, y1 = _sort_by_column(listed, pending)
    if not len(words):
        return
    y0, y1, height = y0 - target.y0, y1 - target.y0, target.slots.shape[1]
    min_radius = max(y0 - height, -y1, 0)
    y_costs = _compute_squared_offsets(min_radius, max(y1, height - y0) + 2 * _ROW_STEP, spacing[1])
    planes, rows = _create_plane_states(target.extents)
    along_x, in_plane = (
        allocate_aligned(rows * LANE_COUNT),
        allocate_aligned(len(planes) * LANE_COUNT),
    )
    search = target, planes, along_x, in_plane, y_costs, spacing[2]
    scratch = np.empty(len(words) + 1, np.uint64), np.empty(LANE_COUNT, np.float64)
    parameters, first = (spacing, limit, min_radius, _bound_points(target)), np.int64(0)
    while first < len(words):
        first = _search_column(search, words, first, parameters, scratch, squared)
