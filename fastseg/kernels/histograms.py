"""Sparse histograms of surface weight by squared distance, and their statistics.

Histogram `2 * row` is from the reference to the prediction, and the next one is the reverse.
Weights are two-part integers, so entries add up exactly. No result depends on the order of the
entries, so neither blocks nor threads can change a score.
"""

from typing import Any

import numpy as np
from numba import float64, int64

from fastseg.kernels.columns import (
    AREA_HIGH,
    AREA_LOW,
    ENTRY_COLUMNS,
    HISTOGRAM,
    SQUARED_DISTANCE,
    WEIGHT_HIGH,
    WEIGHT_LOW,
)
from fastseg.kernels.compiler import kernel, kernel_helper, make_readonly_type, make_writable_type
from fastseg.kernels.grouping import ensure_capacity, factorize_keys, sort_by_counting
from fastseg.kernels.intrinsics import to_index

_VECTOR = make_readonly_type(float64)
_BUCKET_COUNT = 64
_BUCKET_WEIGHT, _BUCKET_MIN, _BUCKET_MAX = range(3)


@kernel_helper
def add_entries(
    entries: np.ndarray,
    entry_count: int,
    histogram: int,
    squared: np.ndarray,
    patterns: np.ndarray,
    areas: np.ndarray,
    shared_weight: Any,
) -> tuple[np.ndarray, int]:
    """Append an entry for each distinct distance, and one for `shared_weight` at distance 0."""
    distinct, key_indices = factorize_keys(squared.view(np.int64))
    entries = ensure_capacity(entries, entry_count, len(distinct) + 1)
    entries[entry_count, HISTOGRAM], entries[entry_count, SQUARED_DISTANCE] = histogram, 0
    entries[entry_count, WEIGHT_HIGH], entries[entry_count, WEIGHT_LOW] = shared_weight
    entry_count += shared_weight[AREA_HIGH] + shared_weight[AREA_LOW] > 0
    for i in range(len(distinct)):
        entries[entry_count + i, HISTOGRAM], entries[entry_count + i, SQUARED_DISTANCE] = (
            histogram,
            distinct[i],
        )
        entries[entry_count + i, WEIGHT_HIGH] = entries[entry_count + i, WEIGHT_LOW] = 0
    for point in range(len(key_indices)):
        entry, pattern = to_index(entry_count + key_indices[point]), patterns[point]
        entries[entry, WEIGHT_HIGH] += areas[pattern, AREA_HIGH]
        entries[entry, WEIGHT_LOW] += areas[pattern, AREA_LOW]
    return entries, entry_count + len(distinct)


@kernel_helper
def merge_histogram_entries(
    entries: np.ndarray, histogram_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Group entries by histogram and add equal distances; also return each histogram's offset."""
    sorted_indices, keys = np.empty(len(entries), np.int64), np.empty(len(entries), np.int64)
    for i in range(len(entries)):
        sorted_indices[i] = entries[i, HISTOGRAM]
    starts = sort_by_counting(sorted_indices, histogram_count)
    for i in range(len(entries)):
        keys[sorted_indices[i]] = entries[i, SQUARED_DISTANCE]
    offsets = np.zeros(histogram_count + 1, np.int64)
    for histogram in range(histogram_count):
        distinct, key_indices = factorize_keys(keys[starts[histogram] : starts[histogram + 1]])
        for i in range(len(key_indices)):
            keys[starts[histogram] + i] = offsets[histogram] + key_indices[i]
        offsets[histogram + 1] = offsets[histogram] + len(distinct)
    merged = np.zeros((offsets[histogram_count], ENTRY_COLUMNS), np.int64)
    for i in range(len(entries)):
        merged_index = keys[sorted_indices[i]]
        merged[merged_index, HISTOGRAM], merged[merged_index, SQUARED_DISTANCE] = (
            entries[i, HISTOGRAM],
            entries[i, SQUARED_DISTANCE],
        )
        merged[merged_index, WEIGHT_HIGH] += entries[i, WEIGHT_HIGH]
        merged[merged_index, WEIGHT_LOW] += entries[i, WEIGHT_LOW]
    return merged, offsets


@kernel(make_writable_type(int64, 2), int64)  # as in `measure_distances`, so it compiles once
def merge_entries(entries: np.ndarray, histogram_count: int) -> tuple[np.ndarray, np.ndarray]:
    return merge_histogram_entries(entries, histogram_count)


@kernel_helper
def _find_weighted_quantile(
    distances: np.ndarray, weights: np.ndarray, target_weight: float
) -> float:
    """Return the first distance whose cumulative weight reaches `target_weight`, or the largest.

    It narrows a range by histograms, which costs less than sorting.
    """
    low, high, finite_weight, has_infinity = np.inf, -1.0, 0.0, False
    for i in range(len(distances)):
        if distances[i] < np.inf:
            low, high, finite_weight = (
                min(low, distances[i]),
                max(high, distances[i]),
                finite_weight + weights[i],
            )
        else:
            has_infinity = True
    if has_infinity and finite_weight < target_weight:
        return np.inf
    cumulative_weight = 0.0
    buckets = np.empty((_BUCKET_COUNT, 3), np.float64)
    while low < high:
        for bucket in range(_BUCKET_COUNT):
            (
                buckets[bucket, _BUCKET_WEIGHT],
                buckets[bucket, _BUCKET_MIN],
                buckets[bucket, _BUCKET_MAX],
            ) = 0.0, np.inf, -1.0
        scale = (_BUCKET_COUNT - 0.5) / (high - low)
        for i in range(len(distances)):
            if low <= distances[i] <= high:
                bucket = int((distances[i] - low) * scale)
                buckets[bucket, _BUCKET_WEIGHT] += weights[i]
                buckets[bucket, _BUCKET_MIN] = min(buckets[bucket, _BUCKET_MIN], distances[i])
                buckets[bucket, _BUCKET_MAX] = max(buckets[bucket, _BUCKET_MAX], distances[i])
        bucket = 0
        while bucket < _BUCKET_COUNT - 1 and (
            buckets[bucket, _BUCKET_MAX] < 0
            or cumulative_weight + buckets[bucket, _BUCKET_WEIGHT] < target_weight
        ):
            cumulative_weight += buckets[bucket, _BUCKET_WEIGHT]
            bucket += 1
        low, high = buckets[bucket, _BUCKET_MIN], buckets[bucket, _BUCKET_MAX]
    return low


@kernel(make_readonly_type(int64), _VECTOR, _VECTOR, _VECTOR)
def find_weighted_quantiles(
    offsets: np.ndarray, distances: np.ndarray, weights: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return each histogram's first distance whose cumulative weight reaches its target."""
    quantiles = np.empty(len(targets), np.float64)
    for histogram in range(len(targets)):
        start, stop = offsets[histogram], offsets[histogram + 1]
        quantiles[histogram] = _find_weighted_quantile(
            distances[start:stop], weights[start:stop], targets[histogram]
        )
    return quantiles
