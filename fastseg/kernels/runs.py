"""Operations on runs: rows of (start, stop, label) in flat voxel indices, sorted and disjoint.

Intervals are runs without the label. A mask is a span, `intervals[first:last]`.
"""

from typing import Any

import numpy as np
from numba import int64, types

from fastseg.kernels.columns import (
    BOX_COLUMNS,
    CONFUSION_COLUMNS,
    FALSE_NEGATIVES,
    FALSE_POSITIVES,
    LABEL,
    OVERLAY_COLUMNS,
    OVERLAY_FIRST_LABEL,
    OVERLAY_SECOND_LABEL,
    PAIR_COLUMNS,
    PAIR_FIRST,
    PAIR_SECOND,
    PAIR_VOXEL_COUNT,
    RUN_COLUMNS,
    SEGMENT_COLUMNS,
    SEGMENT_RUN,
    SEGMENT_X_START,
    SEGMENT_X_STOP,
    SEGMENT_Y,
    SEGMENT_Z,
    START,
    STOP,
    TRUE_POSITIVES,
)
from fastseg.kernels.compiler import kernel, kernel_helper, make_readonly_type, make_writable_type
from fastseg.kernels.grouping import factorize_keys, sort_by_counting
from fastseg.kernels.intrinsics import to_index, to_int64

INT64_MATRIX = make_readonly_type(int64, 2)
TRIPLE = types.UniTuple(int64, 3)
END = 1 << 62  # past every voxel


@kernel(INT64_MATRIX, make_writable_type(int64, 2))
def group_by_label(runs: np.ndarray, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill `intervals` label by label. Returns the labels, and the offset of each and the end."""
    keys = intervals.reshape(-1)[: len(runs)]  # scratch space until the keys are factorized
    for i in range(len(runs)):
        keys[i] = runs[i, LABEL]
    labels, sorted_indices = factorize_keys(keys)
    offsets = sort_by_counting(sorted_indices, len(labels))
    for i in range(len(runs)):
        index = to_index(sorted_indices[i])
        intervals[index, START], intervals[index, STOP] = runs[i, START], runs[i, STOP]
    return labels, offsets


@kernel(INT64_MATRIX, INT64_MATRIX, INT64_MATRIX, INT64_MATRIX)
def count_overlap(
    reference: np.ndarray,
    reference_spans: np.ndarray,
    prediction: np.ndarray,
    prediction_spans: np.ndarray,
) -> np.ndarray:
    """Return the (tp, fp, fn) of each pair of masks."""
    counts = np.empty((len(reference_spans), CONFUSION_COLUMNS), np.int64)
    for mask in range(len(counts)):
        i, last_i = to_index(reference_spans[mask, START]), to_index(reference_spans[mask, STOP])
        j, last_j = to_index(prediction_spans[mask, START]), to_index(prediction_spans[mask, STOP])
        in_reference = in_prediction = in_both = 0
        for k in range(i, last_i):
            in_reference += reference[k, STOP] - reference[k, START]
        for k in range(j, last_j):
            in_prediction += prediction[k, STOP] - prediction[k, START]
        while i < last_i and j < last_j:
            stop_i, stop_j = reference[i, STOP], prediction[j, STOP]
            in_both += max(0, min(stop_i, stop_j) - max(reference[i, START], prediction[j, START]))
            i += to_index(stop_i <= stop_j)
            j += to_index(stop_j <= stop_i)
        counts[mask, TRUE_POSITIVES] = in_both
        counts[mask, FALSE_POSITIVES] = in_prediction - in_both
        counts[mask, FALSE_NEGATIVES] = in_reference - in_both
    return counts


@kernel(INT64_MATRIX, INT64_MATRIX)
def overlay_runs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (start, stop, first label, second label) wherever either table has a run."""
    overlay = np.empty((2 * (len(first) + len(second)), OVERLAY_COLUMNS), np.int64)
    count = i = j = position = 0
    while i < len(first) or j < len(second):
        start_i = first[i, START] if i < len(first) else END
        start_j = second[j, START] if j < len(second) else END
        position = max(position, min(start_i, start_j))
        in_first, in_second = start_i <= position, start_j <= position
        stop_i = first[i, STOP] if in_first else start_i
        stop_j = second[j, STOP] if in_second else start_j
        overlay[count, START] = position
        overlay[count, STOP] = position = min(stop_i, stop_j)
        overlay[count, OVERLAY_FIRST_LABEL] = first[i, LABEL] if in_first else 0
        overlay[count, OVERLAY_SECOND_LABEL] = second[j, LABEL] if in_second else 0
        count += 1
        i += in_first and stop_i == position
        j += in_second and stop_j == position
    return overlay[:count]


@kernel(INT64_MATRIX)
def count_id_pairs(overlay: np.ndarray) -> np.ndarray:
    """Return the voxel count of each pair of labels in `overlay`."""
    keys = np.empty((2, len(overlay)), np.int64)
    for i in range(len(overlay)):
        keys[0, i], keys[1, i] = overlay[i, OVERLAY_FIRST_LABEL], overlay[i, OVERLAY_SECOND_LABEL]
    pairs, second = factorize_keys(keys[0])[1], factorize_keys(keys[1])[1]
    for i in range(len(overlay)):
        pairs[i] = pairs[i] << 31 | second[i]
    distinct, pair_indices = factorize_keys(pairs)
    pair_counts = np.zeros((len(distinct), PAIR_COLUMNS), np.int64)
    for i in range(len(overlay)):
        pair_counts[pair_indices[i], PAIR_FIRST], pair_counts[pair_indices[i], PAIR_SECOND] = (
            overlay[i, OVERLAY_FIRST_LABEL],
            overlay[i, OVERLAY_SECOND_LABEL],
        )
        pair_counts[pair_indices[i], PAIR_VOXEL_COUNT] += overlay[i, STOP] - overlay[i, START]
    return pair_counts


@kernel_helper
def split_rows(runs: np.ndarray, first: int, last: int, shape: Any, origin: Any) -> np.ndarray:
    """Split `runs[first:last]` into segments at the ends of image rows, offset by `origin`."""
    width = shape[2]
    area = shape[1] * width
    voxel_count = 0
    for i in range(to_index(first), to_index(last)):
        voxel_count += runs[i, STOP] - runs[i, START]
    segments = np.empty((2 * (last - first) + voxel_count // width, SEGMENT_COLUMNS), np.int32)
    count, z, plane_start = to_index(0), 0, 0
    for i in range(to_index(first), to_index(last)):
        position, stop = runs[i, START], runs[i, STOP]
        while position < stop:
            if position - plane_start >= area:
                z = position // area
                plane_start = z * area
            y = to_int64(to_index(position - plane_start) // to_index(width))
            x = position - plane_start - y * width
            length = min(stop - position, width - x)
            segments[count, SEGMENT_Z] = origin[0] + z
            segments[count, SEGMENT_Y] = origin[1] + y
            segments[count, SEGMENT_X_START] = origin[2] + x
            segments[count, SEGMENT_X_STOP] = origin[2] + x + length
            segments[count, SEGMENT_RUN] = i
            count += to_index(1)
            position += length
    return segments[: to_int64(count)]


@kernel_helper
def get_row_bounds(segments: np.ndarray) -> tuple[int, int, int, int, int, int]:
    """Return the half-open bounding box of `segments`, or zeros if there are none."""
    if not len(segments):
        return 0, 0, 0, 0, 0, 0
    y0, x0, y1, x1 = (
        segments[0, SEGMENT_Y],
        segments[0, SEGMENT_X_START],
        segments[0, SEGMENT_Y],
        segments[0, SEGMENT_X_STOP],
    )
    for i in range(len(segments)):
        y0, y1 = min(y0, segments[i, SEGMENT_Y]), max(y1, segments[i, SEGMENT_Y])
        x0, x1 = min(x0, segments[i, SEGMENT_X_START]), max(x1, segments[i, SEGMENT_X_STOP])
    return segments[0, SEGMENT_Z] + 0, y0 + 0, x0 + 0, segments[-1, SEGMENT_Z] + 1, y1 + 1, x1 + 0


@kernel(INT64_MATRIX, INT64_MATRIX, TRIPLE, TRIPLE)
def compute_bounding_boxes(
    intervals: np.ndarray, spans: np.ndarray, shape: Any, origin: Any
) -> np.ndarray:
    """Return each mask's low corner, then its high one; zeros for an empty mask."""
    boxes = np.empty((len(spans), BOX_COLUMNS), np.int64)
    for mask in range(len(spans)):
        box = get_row_bounds(
            split_rows(intervals, spans[mask, START], spans[mask, STOP], shape, origin)
        )
        for i in range(BOX_COLUMNS):
            boxes[mask, i] = box[i]
    return boxes


@kernel(INT64_MATRIX)
def are_in_order(runs: np.ndarray) -> bool:
    """Return whether `runs` are sorted and no two adjacent runs can be merged."""
    violation_count = 0
    for i in range(1, len(runs)):
        violation_count += runs[i, START] < runs[i - 1, STOP] + (
            runs[i, LABEL] == runs[i - 1, LABEL]
        )
    return not violation_count


@kernel(INT64_MATRIX, make_readonly_type(int64))
def join_runs(runs: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the runs in `order`, with adjacent runs of one label merged."""
    joined = np.empty((len(order), RUN_COLUMNS), np.int64)
    count = 0
    for i in order:
        if not (
            count
            and joined[count - 1, STOP] == runs[i, START]
            and joined[count - 1, LABEL] == runs[i, LABEL]
        ):
            joined[count, START] = runs[i, START]
            joined[count, LABEL] = runs[i, LABEL]
            count += 1
        joined[count - 1, STOP] = runs[i, STOP]
    return joined[:count]
