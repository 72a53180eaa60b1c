"""Histogram entries that are combined into bins, and the weighted sums of distances.

A bin is an entry at its least squared distance, followed by its greatest one and by the sum of
weight times distance. Sums have twice the precision of float64, so that their rounded value does
not depend on how the entries were grouped or ordered.
"""

import numpy as np
from numba import float64, int64

from fastseg.kernels.columns import HISTOGRAM, SQUARED_DISTANCE, WEIGHT_HIGH, WEIGHT_LOW
from fastseg.kernels.compiler import inline_helper, kernel, make_readonly_type

MAX_SQUARED_DISTANCE, _SUM, _SUM_ERROR, BIN_COLUMNS = range(4, 8)
_TABLE = make_readonly_type(int64, 2)


@inline_helper
def _add_exactly(a: float, b: float) -> tuple[float, float]:
    """Return the rounded sum and its rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@inline_helper
def _split_float(value: float) -> tuple[float, float]:
    """Return two halves of 26 bits, whose products are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


@inline_helper
def _weigh_distance(table: np.ndarray, row: int, low_bits: int) -> tuple[float, float]:
    """Return the sum of an entry or a bin, and its rounding error."""
    if table.shape[1] == BIN_COLUMNS:
        return (
            np.int64(table[row, _SUM]).view(np.float64),
            np.int64(table[row, _SUM_ERROR]).view(np.float64),
        )
    distance = np.sqrt(np.int64(table[row, SQUARED_DISTANCE]).view(np.float64))
    high = table[row, WEIGHT_HIGH] + (table[row, WEIGHT_LOW] >> low_bits)
    low = table[row, WEIGHT_LOW] & ((1 << low_bits) - 1)
    low += (high - np.int64(np.float64(high))) << low_bits
    weight, weight_error = _add_exactly(np.float64(high) * (1 << low_bits), np.float64(low))
    (a, b), (c, d), product = _split_float(weight), _split_float(distance), weight * distance
    return product, a * c - product + a * d + b * c + b * d + weight_error * distance


@inline_helper
def _add_sums(total: float, error: float, term: tuple[float, float]) -> tuple[float, float]:
    if not total + term[0] < np.inf:
        return np.inf, 0.0
    total, new_error = _add_exactly(total, term[0])
    return _add_exactly(total, new_error + error + term[1])


@kernel(_TABLE, _TABLE, int64, int64)
def sum_distances(
    entries: np.ndarray, bins: np.ndarray, row_count: int, low_bits: int
) -> np.ndarray:
    """Return the sum of weight times distance for each of a row's two histograms."""
    sums, errors = np.zeros((row_count, 2), np.float64), np.zeros((row_count, 2), np.float64)
    for table in (entries, bins):
        for i in range(len(table)):
            index = table[i, HISTOGRAM] >> 1, table[i, HISTOGRAM] & 1
            sums[index], errors[index] = _add_sums(
                sums[index], errors[index], _weigh_distance(table, i, low_bits)
            )
    return sums


@kernel(_TABLE, _TABLE, make_readonly_type(int64), int64)
def bin_entries(
    entries: np.ndarray, bins: np.ndarray, edges: np.ndarray, low_bits: int
) -> np.ndarray:
    """Add one histogram's entries to its `bins`. Each edge is the first value of a bin.

    `edges` are the sorted bits of squared distances, and start with 0.
    """
    merged = np.zeros((len(edges), BIN_COLUMNS), np.int64)
    sums, errors = np.zeros(len(edges)), np.zeros(len(edges))
    is_used = np.zeros(len(edges), np.int64)
    index = 0
    for table in (entries, bins):
        max_column = MAX_SQUARED_DISTANCE if table.shape[1] == BIN_COLUMNS else SQUARED_DISTANCE
        for i in range(len(table)):
            bits = table[i, SQUARED_DISTANCE]
            # Adjacent points mostly share a bin.
            if bits < edges[index] or (index + 1 < len(edges) and bits >= edges[index + 1]):
                index, stop = 0, len(edges)
                while stop - index > 1:
                    middle = (index + stop) >> 1
                    index, stop = (middle, stop) if edges[middle] <= bits else (index, middle)
            if not is_used[index] or bits < merged[index, SQUARED_DISTANCE]:
                merged[index, SQUARED_DISTANCE] = bits
            is_used[index], merged[index, HISTOGRAM] = 1, table[i, HISTOGRAM]
            merged[index, MAX_SQUARED_DISTANCE] = max(
                merged[index, MAX_SQUARED_DISTANCE], table[i, max_column]
            )
            merged[index, WEIGHT_HIGH] += table[i, WEIGHT_HIGH]
            merged[index, WEIGHT_LOW] += table[i, WEIGHT_LOW]
            sums[index], errors[index] = _add_sums(
                sums[index], errors[index], _weigh_distance(table, i, low_bits)
            )
    count = 0
    for index in range(len(edges)):
        for column in range(_SUM):
            merged[count, column] = merged[index, column]
        merged[count, _SUM] = np.float64(sums[index]).view(np.int64)
        merged[count, _SUM_ERROR] = np.float64(errors[index]).view(np.int64)
        count += is_used[index]
    return merged[:count]


@kernel(_TABLE, make_readonly_type(int64), make_readonly_type(float64), int64)
def sum_weights(
    entries: np.ndarray, offsets: np.ndarray, limits_mm: np.ndarray, low_bits: int
) -> np.ndarray:
    """Return the weight within each row's limit, for each of its two histograms."""
    sums = np.empty((len(limits_mm), 2), np.float64)
    for histogram in range(len(offsets) - 1):
        high = low = 0
        for i in range(offsets[histogram], offsets[histogram + 1]):
            distance = np.sqrt(np.int64(entries[i, SQUARED_DISTANCE]).view(np.float64))
            is_within = distance <= limits_mm[histogram >> 1]
            high += entries[i, WEIGHT_HIGH] * is_within
            low += entries[i, WEIGHT_LOW] * is_within
        sums[histogram >> 1, histogram & 1] = np.float64(high) * (1 << low_bits) + low
    return sums
