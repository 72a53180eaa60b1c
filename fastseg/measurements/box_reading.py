"""Reads a box of any size in parts that fit in memory."""

import math
from collections.abc import Iterator

from fastseg.measurements.contract import MaskReader
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelMasks
from fastseg.rle.runs import BYTES_PER_RUN, MemoryBudgetError

_MIN_SPLIT_VOXELS = 4096  # a smaller box is read whatever the budget


def iterate_parts(
    reader: MaskReader, box: Box, memory_bytes: float
) -> Iterator[tuple[Box, tuple[LabelMasks, LabelMasks]]]:
    """Yield boxes that cover `box` and fit in `memory_bytes`, with both sides' masks."""
    pending, max_voxels = [(reader, box)], math.inf
    while pending:
        reader, box = pending.pop()
        masks, is_small = None, box.voxel_count <= _MIN_SPLIT_VOXELS
        if is_small or box.voxel_count <= max_voxels:
            try:
                masks = reader.read_box(box, None, math.inf if is_small else memory_bytes).masks
            except MemoryBudgetError:  # the next parts are probably as dense
                max_voxels = 0.75 * box.voxel_count
        if masks is None:
            pending += [(reader.restrict_to(half), half) for half in reader.bisect_box(box)[::-1]]
            continue
        if 8 * BYTES_PER_RUN * max(len(side.intervals) for side in masks) < memory_bytes:
            max_voxels = max(max_voxels, 2.5 * box.voxel_count)
        yield box, masks
