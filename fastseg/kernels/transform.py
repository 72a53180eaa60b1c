"""The exact Euclidean distance transform, an axis at a time.

The first pass measures along the contiguous rows, from packed bits. Each later pass replaces a
column's squared distances f by min over j of f[j] + (i - j)². The best j never falls as i rises,
so bisection finds it at every eighth i, and only the few j between two such answers are tried for
the rest. After the first pass, neighboring columns have nearly the same best j. Eight of them
therefore share one search, in the lanes of a vector, with no branch that depends on one voxel.
"""

import math
from typing import Any

import numpy as np
from numba import boolean, float64, int64, types, uint8

from fastseg.kernels.compiler import (
    inline_helper,
    kernel,
    kernel_helper,
    make_readonly_type,
    make_writable_type,
)
from fastseg.kernels.grouping import allocate_aligned
from fastseg.kernels.intrinsics import (
    LANE_COUNT,
    borrow_arrays,
    broadcast_lanes,
    compare_greater,
    load_lanes,
    select_minimum,
    store_lanes,
)

_BLOCK_ROWS = 8  # rows that share a range of candidates
_PANEL_SIZE = 1 << 15  # values copied out at once; a panel and its result stay in cache
_PRUNING_THRESHOLD = 32  # candidates that are faster to evaluate than to prune

# For each byte of a packed row: its voxels' distances to the nearest background bit in it.
_LANE_INDICES = np.arange(LANE_COUNT, dtype=float)
_ZEROS = np.where(np.arange(256)[:, None] >> np.arange(LANE_COUNT) & 1, np.inf, _LANE_INDICES)
_WITHIN_BYTE = np.abs(_ZEROS[:, None, :] - _LANE_INDICES[:, None]).min(axis=2)
_FIRST = _WITHIN_BYTE[:, 0].copy()
_LAST = _WITHIN_BYTE[:, -1].copy()

_LOWEST, _HIGHEST = range(2)  # the columns of `bounds`
_BOX = types.UniTuple(int64, 6)  # first and end plane, row and byte


@kernel(make_readonly_type(uint8, 3))
def find_box(bits: np.ndarray) -> tuple[int, ...]:
    """Return the box around the foreground and one layer of background."""
    planes, rows, width = bits.shape
    z0, z1, y0, y1 = planes, -1, rows, -1
    columns = np.zeros(width, np.uint8)
    for z in range(planes):
        if _reduce_bitwise_or(bits[z].reshape(-1)):
            z0, z1 = min(z0, z), z
            for y in range(rows):
                combined_bits = 0
                for x in range(width):
                    combined_bits |= bits[z, y, x]
                    columns[x] |= bits[z, y, x]
                if combined_bits:
                    y0, y1 = min(y0, y), max(y1, y)
    if z1 < 0:
        return 0, 0, 0, 0, 0, 0
    occupied_columns = np.flatnonzero(columns)
    x0, x1 = (
        occupied_columns[0] - (columns[occupied_columns[0]] & 1),
        occupied_columns[-1] + (columns[occupied_columns[-1]] >> 7),
    )
    return (
        max(z0 - 1, 0),
        min(z1 + 2, planes),
        max(y0 - 1, 0),
        min(y1 + 2, rows),
        max(x0, 0),
        min(x1 + 1, width),
    )


@inline_helper
def _reduce_bitwise_or(values: np.ndarray) -> np.uint8:
    combined_bits = np.uint8(0)
    for i in range(len(values)):
        combined_bits = np.uint8(combined_bits | values[i])
    return combined_bits


@inline_helper
def _transform_row(
    bits: Any, width: int, spacing: float, right_gaps: Any, out: Any, offset: int
) -> bool:
    """Write a row's squared distances from `out[offset]`; False if it has no background."""
    last = len(bits) - 1
    padding = np.uint8(0xFF << (width - last * LANE_COUNT))
    gap = math.inf
    for group in range(last, -1, -1):
        byte = np.uint8(bits[np.uint64(group)] | (padding if group == last else 0))
        right_gaps[np.uint64(group)] = gap
        gap = min(_FIRST[byte], gap + LANE_COUNT)
    if gap == math.inf:
        return False
    left_gap, scale = math.inf, broadcast_lanes(spacing)
    rising, falling = (
        load_lanes(_LANE_INDICES, 0) + broadcast_lanes(1.0),
        broadcast_lanes(LANE_COUNT) - load_lanes(_LANE_INDICES, 0),
    )
    for group in range(len(bits)):
        byte = np.uint8(bits[group] | (padding if group == last else 0))
        outside = select_minimum(
            broadcast_lanes(left_gap) + rising, broadcast_lanes(right_gaps[group]) + falling
        )
        distance = select_minimum(load_lanes(_WITHIN_BYTE, byte * LANE_COUNT), outside) * scale
        left_gap = min(_LAST[byte], left_gap + LANE_COUNT)
        if (group + 1) * LANE_COUNT <= width:
            store_lanes(out, offset + group * LANE_COUNT, distance * distance)
        else:
            store_lanes(right_gaps, 0, distance * distance)
            for lane in range(width - group * LANE_COUNT):
                out[offset + group * LANE_COUNT + lane] = right_gaps[lane]
    return True


@inline_helper
def _compute_panel_width(rows: int, width: int) -> int:
    return max(min(_PANEL_SIZE // rows, width + LANE_COUNT - 1) // LANE_COUNT, 1) * LANE_COUNT


@kernel_helper
def _allocate_workspace(rows: int, width: int, spacing: float) -> tuple[np.ndarray, ...]:
    size = _compute_panel_width(rows, width) * (rows + 2 * _BLOCK_ROWS)
    # The squared distance from row j to row i is at index i - j + rows.
    squares = np.empty(2 * (rows + _BLOCK_ROWS))
    for i in range(len(squares)):
        squares[i] = ((i - rows) * spacing) ** 2
    candidate_rows, ranks = np.empty(rows, np.int64), np.empty(rows + _BLOCK_ROWS + 1, np.int64)
    bounds = np.empty((rows // _BLOCK_ROWS + 4, 2), np.int64)
    return allocate_aligned(size), allocate_aligned(size), squares, candidate_rows, ranks, bounds


@inline_helper
def _list_candidates(has_background: Any, candidate_rows: Any, ranks: Any) -> int:
    """List the rows with finite distances, and count those before each row."""
    count = 0
    for row in range(len(ranks)):
        ranks[row] = count
        if row < len(has_background) and has_background[row]:
            candidate_rows[count] = row
            count += 1
    return count


@inline_helper
def _evaluate_candidate(
    strip: Any, offset: int, candidate: int, squares: Any, candidate_rows: Any, row: int
) -> Any:
    square = squares[np.uint64(row - candidate_rows[np.uint64(candidate)])]
    return load_lanes(strip, offset + candidate * LANE_COUNT) + broadcast_lanes(square)


@inline_helper
def _bound_candidates(strip: Any, offset: int, count: int, spacing: float, workspace: Any) -> None:
    """Set `bounds[k]` to the range of best candidates for row `(k - 1) * _BLOCK_ROWS`."""
    _, _, squares, candidate_rows, ranks, bounds = workspace
    rows = len(candidate_rows)
    end = (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS + 2
    bounds[0, _LOWEST], bounds[end, _HIGHEST] = 0, count - 1
    jump = 1
    while 2 * jump < end:
        jump *= 2
    while jump:
        for node in range(jump, end, 2 * jump):
            row = (node - 1) * _BLOCK_ROWS
            low, high = bounds[node - jump, _LOWEST], bounds[min(node + jump, end), _HIGHEST]
            low, high = min(low, high), max(low, high)  # rounding can swap near ties
            if high - low > _PRUNING_THRESHOLD:
                near = min(max(ranks[row], low), high)
                max_distance = 0.0
                for lane in range(LANE_COUNT):
                    max_distance = max(
                        max_distance, strip[np.uint64(offset + near * LANE_COUNT + lane)]
                    )
                radius = int(
                    min(
                        math.sqrt(max_distance + squares[row + rows - candidate_rows[near]])
                        / spacing,
                        rows,
                    )
                )
                low = min(max(low, ranks[max(row - radius, 0)]), near)
                high = max(min(high, ranks[min(row + radius + 1, rows)] - 1), near)
            upward = downward = broadcast_lanes(math.inf)
            lowest, highest = low, high
            for up in range(low, high + 1):
                down = low + high - up
                distances = _evaluate_candidate(
                    strip, offset, up, squares, candidate_rows, row + rows
                )
                highest = up if compare_greater(upward, distances) else highest
                upward = select_minimum(upward, distances)
                distances = _evaluate_candidate(
                    strip, offset, down, squares, candidate_rows, row + rows
                )
                lowest = down if compare_greater(downward, distances) else lowest
                downward = select_minimum(downward, distances)
            bounds[node, _LOWEST], bounds[node, _HIGHEST] = lowest, highest
        jump //= 2


@inline_helper
def _minimize_candidates(offset: int, workspace: Any) -> None:
    strip, result, squares, candidate_rows, _, bounds = workspace
    rows = len(candidate_rows)
    for block in range((rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        low, high = bounds[block + 1, _LOWEST], bounds[block + 2, _HIGHEST]
        a = b = c = d = e = f = g = h = broadcast_lanes(math.inf)
        for candidate in range(min(low, high), max(low, high) + 1):
            base = load_lanes(strip, offset + candidate * LANE_COUNT)
            k = np.uint64(block * _BLOCK_ROWS + rows - candidate_rows[np.uint64(candidate)])
            a = select_minimum(a, base + broadcast_lanes(squares[k]))
            b = select_minimum(b, base + broadcast_lanes(squares[k + np.uint64(1)]))
            c = select_minimum(c, base + broadcast_lanes(squares[k + np.uint64(2)]))
            d = select_minimum(d, base + broadcast_lanes(squares[k + np.uint64(3)]))
            e = select_minimum(e, base + broadcast_lanes(squares[k + np.uint64(4)]))
            f = select_minimum(f, base + broadcast_lanes(squares[k + np.uint64(5)]))
            g = select_minimum(g, base + broadcast_lanes(squares[k + np.uint64(6)]))
            h = select_minimum(h, base + broadcast_lanes(squares[k + np.uint64(7)]))
        for row, best in enumerate((a, b, c, d, e, f, g, h)):
            store_lanes(result, offset + (block * _BLOCK_ROWS + row) * LANE_COUNT, best)


@inline_helper
def _take_square_roots(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = math.sqrt(values[i])


@kernel_helper
def _transform_columns(
    out: Any,
    first: int,
    stride: int,
    width: int,
    count: int,
    spacing: float,
    take_root: bool,
    workspace: Any,
) -> None:
    """Transform, in place, the `width` columns whose rows begin at `first + row * stride`."""
    out, workspace = borrow_arrays((out, workspace))
    strips, result, _, candidate_rows, _, _ = workspace
    rows = len(candidate_rows)
    # An odd number of vectors, so that strips share no cache set.
    pitch = ((rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS * _BLOCK_ROWS + 1) * LANE_COUNT
    panel = _compute_panel_width(rows, width)
    for left in range(0, width, panel):
        strip_count, remainder = divmod(min(panel, width - left), LANE_COUNT)
        for candidate in range(count):
            source = first + left + candidate_rows[candidate] * stride
            for strip in range(strip_count):
                store_lanes(
                    strips,
                    strip * pitch + candidate * LANE_COUNT,
                    load_lanes(out, source + strip * LANE_COUNT),
                )
            for lane in range(LANE_COUNT if remainder else 0):
                value = out[source + strip_count * LANE_COUNT + min(lane, remainder - 1)]
                strips[strip_count * pitch + candidate * LANE_COUNT + lane] = value
        for strip in range(strip_count + (remainder > 0)):
            _bound_candidates(strips, strip * pitch, count, spacing, workspace)
            _minimize_candidates(strip * pitch, workspace)
            if take_root:
                _take_square_roots(result[strip * pitch : strip * pitch + rows * LANE_COUNT])
        for row in range(rows):
            target = first + left + row * stride
            for strip in range(strip_count):
                store_lanes(
                    out,
                    target + strip * LANE_COUNT,
                    load_lanes(result, strip * pitch + row * LANE_COUNT),
                )
            for lane in range(remainder):
                out[target + strip_count * LANE_COUNT + lane] = result[
                    strip_count * pitch + row * LANE_COUNT + lane
                ]


@kernel(
    make_readonly_type(uint8, 3),
    _BOX,
    float64,
    float64,
    make_writable_type(boolean),
    make_writable_type(float64, 3),
)
def transform_within_planes(
    bits: Any, box: Any, row_spacing: float, spacing: float, has_background: Any, out: Any
) -> None:
    """Compute squared distances within each plane of `box`, and set `has_background`."""
    z0, z1, y0, y1, x0, x1 = box
    _, rows, columns = out.shape
    flat, width = out.reshape(-1), min(x1 * LANE_COUNT, columns) - x0 * LANE_COUNT
    workspace = _allocate_workspace(y1 - y0, width, row_spacing)
    right_gaps, row_has_background = np.empty(x1 - x0 + LANE_COUNT), np.empty(y1 - y0, np.bool_)
    for z in range(z0, z1):
        first = (z * rows + y0) * columns + x0 * LANE_COUNT
        for row in range(y1 - y0):
            packed = bits[z, y0 + row, x0:x1]
            row_has_background[row] = _transform_row(
                packed, width, spacing, right_gaps, flat, first + row * columns
            )
        count = _list_candidates(row_has_background, workspace[3], workspace[4])
        has_background[z] = count > 0
        if count and y1 - y0 > 1:
            _transform_columns(flat, first, columns, width, count, row_spacing, False, workspace)


@kernel(_BOX, float64, make_readonly_type(boolean), make_writable_type(float64, 3))
def transform_across_planes(box: Any, spacing: float, has_background: Any, out: Any) -> None:
    """Complete the distances in `box`, in which at least one plane has background."""
    z0, z1, y0, y1, x0, x1 = box
    _, rows, columns = out.shape
    flat, width = out.reshape(-1), min(x1 * LANE_COUNT, columns) - x0 * LANE_COUNT
    workspace = _allocate_workspace(z1 - z0, width, spacing)
    count = _list_candidates(has_background[z0:z1], workspace[3], workspace[4])
    for y in range(y0, y1):
        first = (z0 * rows + y) * columns + x0 * LANE_COUNT
        _transform_columns(flat, first, rows * columns, width, count, spacing, True, workspace)
