"""Lesions that cross blocks: each block describes its fragments, and the client joins them.

Only the runs near a block's faces leave it. A position is a flat index into one row's part of a
`StackedGrid` of the whole volume, so it means the same in every block.
"""

from typing import Any, NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import (
    LABEL,
    OVERLAY_FIRST_LABEL,
    OVERLAY_SECOND_LABEL,
    START,
    STOP,
)
from fastseg.measurements.components import StackedGrid
from fastseg.measurements.joined_masks import JoinedMasks
from fastseg.measurements.lesion_matching import find_lesions
from fastseg.rle.box import Box
from fastseg.rle.masks import REFERENCE
from fastseg.rle.runs import NO_RUNS, to_runs


class Fragments(NamedTuple):
    """One side's components within a block."""

    rows: np.ndarray
    instance_ids: np.ndarray | None  # where they, and not contact, identify a lesion
    first_positions: np.ndarray  # of the claims, which order the lesions
    seed_positions: np.ndarray  # of one voxel of each
    voxel_counts: np.ndarray
    position_sums: np.ndarray
    boxes: np.ndarray  # (n, 6), on the volume's grid
    border_claims: np.ndarray  # runs of positions near the block's faces, labeled by fragment


def find_fragments(
    masks: JoinedMasks, stack: StackedGrid, rules: Any, side: int, core: Box
) -> tuple[Fragments, np.ndarray, np.ndarray]:
    """Also return the labeled runs and claims, on the stacked grid."""
    components, claims = find_lesions(masks, stack, rules, side)
    runs, rows, count = components.runs, components.rows, len(components.ids)
    has_ids = rules.instances and not (side == REFERENCE and rules.matching == "dilation")
    indices = np.arange(count)
    table = components.gather_masks(np.stack([indices, indices], axis=1), indices)
    boxes = kernels.runs.compute_bounding_boxes(*table, stack.shape, (0, 0, 0))
    boxes -= stack.border
    boxes[:, ::3] -= rows[:, None] * stack.depth
    first_positions = np.full(count, stack.row_size)
    np.minimum.at(first_positions, claims[:, LABEL], claims[:, START] % stack.row_size)
    border_claims = NO_RUNS
    # Under dilation, the reference's claims meet predicted instances in other blocks.
    if not has_ids or rules.matching == "dilation":
        border_claims = claims[_is_near_faces(claims, stack, core)]
        border_claims[:, :LABEL] %= stack.row_size
    fragments = Fragments(
        rows,
        components.ids if has_ids else None,
        first_positions,
        table.intervals[table.spans[:, 0], START] % stack.row_size,
        components.voxel_counts,
        stack.sum_positions(runs, count)[-1],
        boxes,
        border_claims,
    )
    return fragments, runs, claims


def _is_near_faces(runs: np.ndarray, stack: StackedGrid, core: Box) -> np.ndarray:
    """Whether each run is within the border's width of a face that lies inside the volume."""
    lines, x = np.divmod(runs[:, START] % stack.row_size, stack.shape[2])
    z, y = np.divmod(lines, stack.shape[1])
    is_near = np.zeros(len(runs), bool)
    lasts = z, y, x + runs[:, STOP] - runs[:, START] - 1
    for axis, (first, last) in enumerate(zip((z, y, x), lasts, strict=True)):
        if core.low[axis] > 0:
            is_near |= first < core.low[axis] + 2 * stack.border
        if core.high[axis] < stack.volume_shape[axis]:
            is_near |= last >= core.high[axis]
    return is_near


def list_intersections(first: np.ndarray, second: np.ndarray, row_size: int) -> np.ndarray:
    """Return rows of (first label, second label, shared voxels, first shared position)."""
    overlay = kernels.runs.overlay_runs(*(to_runs(x, x[:, LABEL] + 1) for x in (first, second)))
    overlay = overlay[
        (overlay[:, OVERLAY_FIRST_LABEL] > 0) & (overlay[:, OVERLAY_SECOND_LABEL] > 0)
    ]
    lengths, positions = overlay[:, STOP] - overlay[:, START], overlay[:, START] % row_size
    return merge_intersections(np.column_stack([overlay[:, LABEL:] - 1, lengths, positions]))


def merge_intersections(table: np.ndarray) -> np.ndarray:
    """Combine the rows of `list_intersections` that have equal labels."""
    keys, indices = np.unique(table[:, 0] << 31 | table[:, 1], return_inverse=True)
    counts, positions = np.zeros(len(keys), np.int64), np.full(len(keys), np.iinfo(np.int64).max)
    np.add.at(counts, indices, table[:, 2])
    np.minimum.at(positions, indices, table[:, 3])
    return np.column_stack([keys >> 31, keys & (1 << 31) - 1, counts, positions])
