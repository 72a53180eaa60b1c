"""Splits the runs of stacked cases at the boundaries between the cases."""

import numpy as np
from numba import int64

from fastseg.kernels.columns import LABEL, START, STOP
from fastseg.kernels.compiler import inline_helper, kernel
from fastseg.kernels.grouping import ensure_capacity
from fastseg.kernels.intrinsics import to_int64
from fastseg.kernels.runs import END, INT64_MATRIX

_INITIAL_SLOTS = 256
_CASE, _FIRST_LABEL, _SECOND_LABEL, _VOXEL_COUNT, _CELL_COLUMNS = range(5)
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with well-mixed bits


@kernel(INT64_MATRIX, INT64_MATRIX, int64)
def split_masks(
    intervals: np.ndarray, spans: np.ndarray, case_voxels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each mask of `spans` into one non-empty mask per case, on that case's own grid.

    Returns their intervals, their codes `case * len(spans) + mask`, and their spans.
    """
    interval_count = group_count = 0
    for mask in range(len(spans)):
        if spans[mask, STOP] > spans[mask, START]:
            first, last = spans[mask, START], spans[mask, STOP] - 1
            crossed = intervals[last, STOP] // case_voxels - intervals[first, START] // case_voxels
            interval_count += last - first + 1 + crossed
            group_count += 1 + crossed
    result = np.empty((interval_count, 2), np.int64)
    codes, new_spans = np.empty(group_count, np.int64), np.empty((group_count, 2), np.int64)
    count = group = 0
    for mask in range(len(spans)):
        case_start = -case_voxels
        for i in range(spans[mask, START], spans[mask, STOP]):
            start, stop = intervals[i, START], intervals[i, STOP]
            while start < stop:
                if start >= case_start + case_voxels:
                    case = start // case_voxels
                    case_start = case * case_voxels
                    codes[group], new_spans[group, START] = case * len(spans) + mask, count
                    group += 1
                end = min(stop, case_start + case_voxels)
                result[count, START], result[count, STOP] = start - case_start, end - case_start
                count += 1
                new_spans[group - 1, STOP], start = count, end
    return result[:count], codes[:group], new_spans[:group]


@kernel(INT64_MATRIX, INT64_MATRIX, int64)
def count_id_pairs_by_case(first: np.ndarray, second: np.ndarray, case_voxels: int) -> np.ndarray:
    """Return rows of (case, label in `first`, label in `second`, voxel count), sorted by case.

    Voxels that are in no run of either table are not counted.
    """
    cells = np.empty((_INITIAL_SLOTS, _CELL_COLUMNS), np.int64)
    table = np.full(_INITIAL_SLOTS, -1, np.int64)  # rows of `cells`; earlier cases' slots are free
    state = (to_int64(0), to_int64(0), to_int64(0), to_int64(0), to_int64(0))
    while True:
        state = _add_id_pairs(first, second, case_voxels, cells, table, state)
        i, j, _, count, first_cell = state
        if i == len(first) and j == len(second):
            return cells[:count].copy()
        cells = ensure_capacity(cells, count, 1)
        if 4 * (count - first_cell) >= len(table):
            table = np.full(4 * len(table), -1, np.int64)
            for row in range(first_cell, count):
                labels = cells[row, _FIRST_LABEL], cells[row, _SECOND_LABEL]
                table[_find_slot(table, cells, first_cell, labels[0], labels[1])] = row


@inline_helper
def _add_id_pairs(
    first: np.ndarray,
    second: np.ndarray,
    case_voxels: int,
    cells: np.ndarray,
    table: np.ndarray,
    state: tuple[int, ...],
) -> tuple[int, ...]:
    """Continue from `state` until the runs end, or `cells` or `table` must grow."""
    i, j, position, count, first_cell = state
    case = cells[count - 1, _CASE] if count else -1
    while i < len(first) or j < len(second):
        if count == len(cells) or 4 * (count - first_cell) >= len(table):
            break
        start_i = first[i, START] if i < len(first) else END
        start_j = second[j, START] if j < len(second) else END
        position = max(position, min(start_i, start_j))
        if position >= (case + 1) * case_voxels:
            case, first_cell = position // case_voxels, count
        in_first, in_second = start_i <= position, start_j <= position
        stop_i = first[i, STOP] if in_first else start_i
        stop_j = second[j, STOP] if in_second else start_j
        label_i = first[i, LABEL] if in_first else 0
        label_j = second[j, LABEL] if in_second else 0
        slot = _find_slot(table, cells, first_cell, label_i, label_j)
        if table[slot] < first_cell:
            table[slot] = count
            cells[count, _CASE], cells[count, _VOXEL_COUNT] = case, 0
            cells[count, _FIRST_LABEL], cells[count, _SECOND_LABEL] = label_i, label_j
            count += 1
        stop = min(stop_i, stop_j, (case + 1) * case_voxels)
        cells[table[slot], _VOXEL_COUNT] += stop - position
        position = stop
        i += in_first and stop_i == stop
        j += in_second and stop_j == stop
    return i, j, position, count, first_cell


@inline_helper
def _find_slot(
    table: np.ndarray, cells: np.ndarray, first_cell: int, first: int, second: int
) -> int:
    """Return the slot of a pair of labels in the hash `table`, or the free slot for it."""
    slot_mask = len(table) - 1
    slot = ((first * _HASH_MULTIPLIER + second) * _HASH_MULTIPLIER >> 32) & slot_mask
    while table[slot] >= first_cell and (
        cells[table[slot], _FIRST_LABEL] != first or cells[table[slot], _SECOND_LABEL] != second
    ):
        slot = (slot + 1) & slot_mask
    return slot
