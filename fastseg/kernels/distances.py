"""Surface distances for many pairs of masks in one call, and the same steps as separate kernels.

Coordinates are the whole volume's: a block's grid has a `shape` and starts at `origin`. Its
surfaces are true only within the box `valid`, away from where the block was cut out, and the
points that it measures are those within `core`. Points next to the `ignored` runs are in no
surface.
"""

from typing import Any

import numpy as np
from numba import float64, int64, types

from fastseg.kernels.columns import (
    ENTRY_COLUMNS,
    JOB_PART,
    JOB_PART_COUNT,
    JOB_PREDICTION_START,
    JOB_PREDICTION_STOP,
    JOB_REFERENCE_START,
    JOB_REFERENCE_STOP,
    JOB_ROW,
    X_START,
    X_STOP,
    Y_START,
    Y_STOP,
    Z_START,
    Z_STOP,
)
from fastseg.kernels.compiler import kernel, make_writable_type
from fastseg.kernels.histograms import add_entries, merge_histogram_entries
from fastseg.kernels.intrinsics import claim_index, to_int64
from fastseg.kernels.nearest import find_nearest
from fastseg.kernels.points import list_points
from fastseg.kernels.runs import INT64_MATRIX, TRIPLE
from fastseg.kernels.surfaces import (
    count_points,
    extract_surface,
    find_ignored_points,
    pack_mask,
    remove_points,
)

BOX = types.UniTuple(int64, 6)
SPACING = types.UniTuple(float64, 3)
# shape, origin, valid, kind, depth, ignored
_BLOCK = TRIPLE, TRIPLE, BOX, int64, int64, INT64_MATRIX

SLAB_POINTS = 1 << 18  # points searched at once, which bounds the memory that they take
ABORTED = 1 << 60  # past every job


@kernel(
    INT64_MATRIX,
    INT64_MATRIX,
    *_BLOCK,
    BOX,
    SPACING,
    float64,
    INT64_MATRIX,
    INT64_MATRIX,
    float64,
    make_writable_type(int64),
)
def measure_distances(
    reference: np.ndarray,
    prediction: np.ndarray,
    shape: Any,
    origin: Any,
    valid: Any,
    kind: int,
    depth: int,
    ignored: np.ndarray,
    core: Any,
    spacing: Any,
    limit: float,
    areas: np.ndarray,
    jobs: np.ndarray,
    max_entries: float,
    counter: np.ndarray,
) -> np.ndarray:
    """Return the histogram entries of the jobs that this thread claims from `counter`.

    The parts of a job divide its image rows. `limit` is as in `find_nearest`. Past `max_entries`
    distinct entries, it sets `counter` to `ABORTED`, which also stops the other threads.
    """
    entries = np.empty((1024, ENTRY_COLUMNS), np.int64)
    entry_count = merged_count = histogram_count = to_int64(0)
    removed = find_ignored_points(ignored, shape, origin, kind, depth, valid)
    while True:
        job = claim_index(counter)
        if job >= len(jobs):
            return entries[:entry_count]
        part, part_count = jobs[job, JOB_PART], jobs[job, JOB_PART_COUNT]
        mask = pack_mask(
            reference, jobs[job, JOB_REFERENCE_START], jobs[job, JOB_REFERENCE_STOP], shape, origin
        )
        other_mask = pack_mask(
            prediction,
            jobs[job, JOB_PREDICTION_START],
            jobs[job, JOB_PREDICTION_STOP],
            shape,
            origin,
        )
        points = remove_points(extract_surface(mask, kind, depth, valid), removed)
        other_points = remove_points(extract_surface(other_mask, kind, depth, valid), removed)
        for histogram in range(2 * jobs[job, JOB_ROW], 2 * jobs[job, JOB_ROW] + 2):
            first_row = max(core[Y_START], mask.y0)
            row_count = max(min(core[Y_STOP], mask.y0 + mask.slots.shape[1]) - first_row, 0)
            slab_count = part_count * (1 + count_points(points) // (part_count * SLAB_POINTS))
            # A part takes other rows in each direction, which evens out the parts' work.
            for slab in range((part + histogram) % part_count, slab_count, part_count):
                low, high = (
                    first_row + row_count * slab // slab_count,
                    first_row + row_count * (slab + 1) // slab_count,
                )
                box = (core[Z_START], low, core[X_START], core[Z_STOP], high, core[X_STOP])
                listed, patterns, shared_weight = list_points(
                    mask, points, other_points, kind, depth, box, areas
                )
                squared = np.full(len(patterns), np.inf)
                find_nearest(listed, other_points, spacing, limit, squared)
                entries, entry_count = add_entries(
                    entries, entry_count, histogram, squared, patterns, areas, shared_weight
                )
                histogram_count = max(histogram_count, histogram + 1)
                if (
                    entry_count > 2 * merged_count + 4 * SLAB_POINTS
                ):  # slabs repeat each other's distances
                    entries = merge_histogram_entries(entries[:entry_count], histogram_count)[0]
                    entry_count = merged_count = len(entries)
                    if merged_count > max_entries:
                        counter[0] = ABORTED
                        return entries[:0]
            mask, other_mask, points, other_points = other_mask, mask, other_points, points


@kernel(INT64_MATRIX, INT64_MATRIX, *_BLOCK, BOX, INT64_MATRIX)
def list_surface(
    intervals: np.ndarray,
    other_intervals: np.ndarray,
    shape: Any,
    origin: Any,
    valid: Any,
    kind: int,
    depth: int,
    ignored: np.ndarray,
    core: Any,
    areas: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Call `list_points` for one pair of masks."""
    mask = pack_mask(intervals, to_int64(0), len(intervals), shape, origin)
    other_mask = pack_mask(other_intervals, to_int64(0), len(other_intervals), shape, origin)
    points, other_points = (
        extract_surface(mask, kind, depth, core),
        extract_surface(other_mask, kind, depth, valid),
    )
    remove_points(points, find_ignored_points(ignored, shape, origin, kind, depth, valid))
    return list_points(mask, points, other_points, kind, depth, core, areas)


@kernel(INT64_MATRIX, *_BLOCK, INT64_MATRIX, SPACING, float64, make_writable_type(float64))
def approach_surface(
    intervals: np.ndarray,
    shape: Any,
    origin: Any,
    valid: Any,
    kind: int,
    depth: int,
    ignored: np.ndarray,
    listed: np.ndarray,
    spacing: Any,
    limit: float,
    squared: np.ndarray,
) -> None:
    """Call `find_nearest` with one mask's surface as the target."""
    mask = pack_mask(intervals, to_int64(0), len(intervals), shape, origin)
    removed = find_ignored_points(ignored, shape, origin, kind, depth, valid)
    target = remove_points(extract_surface(mask, kind, depth, valid), removed)
    find_nearest(listed, target, spacing, limit, squared)
