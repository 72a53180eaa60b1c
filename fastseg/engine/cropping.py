"""Restricts both masks of a label to the slices that its reference occupies."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, LabelMasks, MaskTable
from fastseg.rle.runs import move_runs
from fastseg.settings.model import Settings
from fastseg.volumes.model import Grid


def find_crop_boxes(
    settings: Settings, grid: Grid, keys: Sequence[LabelKey], bounds: np.ndarray
) -> dict[LabelKey, Box]:
    """Return the slab of each label with `crop_to_reference`, given the reference's boxes."""
    boxes: dict[LabelKey, Box] = {}
    if grid.ndim < 3:
        return boxes
    axis = (grid.xyz if grid.xyz and len(grid.xyz) == 3 else grid.axes)[2]
    bounds_by_key = dict(zip(keys, bounds.reshape(-1, 2, 3)[:, :, axis].tolist(), strict=True))
    for label in settings.labels or ():
        start, stop = bounds_by_key[label.key]
        if label.crop_to_reference and stop > start:
            # A reference of one slice keeps it; otherwise a miss would be correctly empty.
            if label.crop_to_reference == "without-last-slice" and stop - start > 1:
                stop -= 1
            from_start = Box.from_shape(grid.shape).split_at(axis, start)[1]
            boxes[label.key] = from_start.split_at(axis, stop)[0]
    return boxes


def crop_masks(masks: LabelMasks, box: Box, crop_boxes: Mapping[LabelKey, Box]) -> LabelMasks:
    """Return `masks`, which are on the grid of `box`, without the voxels outside `crop_boxes`."""
    cropped = {}
    for key in masks.span_by_key:
        mask = masks.get_mask(key)
        if key in crop_boxes:
            kept = crop_boxes[key].intersect(box)
            mask = (
                move_runs(move_runs(mask, box, kept), kept, box) if kept.voxel_count else mask[:0]
            )
        if len(mask):
            cropped[key] = mask
    table = MaskTable.from_masks(list(cropped.values()))
    spans = {
        key: (start, stop) for key, (start, stop) in zip(cropped, table.spans.tolist(), strict=True)
    }
    return masks._replace(intervals=table.intervals, span_by_key=spans)
