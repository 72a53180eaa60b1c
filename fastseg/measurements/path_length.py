"""Added path length: the reference's axial contours that have no predicted contour nearby."""

import math
from dataclasses import dataclass

import numpy as np

from fastseg.kernels.columns import LABEL
from fastseg.measurements.contract import BlockData, CaseContext, Measurement, Rows
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.runs import (
    count_voxels,
    move_runs,
    reorient_runs,
    subtract_runs,
    to_runs,
    translate_runs,
    unite_intervals,
)
from fastseg.volumes.model import Triple

_NO_FLIPS = (False, False, False)


@dataclass(frozen=True)
class AddedPathLength(Measurement[np.ndarray, np.ndarray]):
    """For each row, the length in mm."""

    tolerance_mm: float
    requires_surface_grid = True

    def get_margin_mm(self, core: Box, context: CaseContext) -> float:
        return self._get_radius(context) * max(_get_pixel_spacing(context))

    def measure_block(self, block: BlockData) -> np.ndarray:
        order, radius = _order_axes(block.context), self._get_radius(block.context)
        box, core = (
            Box(*(to_int_triple(corner[axis] for axis in order) for corner in each))
            for each in (block.padded_box, block.core)
        )

        def reorient_mask(mask: np.ndarray) -> np.ndarray:
            return reorient_runs(to_runs(mask), block.padded_box.shape, order, _NO_FLIPS, math.inf)

        ignored = reorient_mask(block.padded_ignored)

        def count_added_pixels(masks: tuple[np.ndarray, ...]) -> int:
            reference, prediction = (
                _find_contours(reorient_mask(x), ignored, box.shape) for x in masks
            )
            added = subtract_runs(reference, _dilate_in_plane(prediction, box.shape, radius))
            return count_voxels(move_runs(added, box, core))

        mask_pairs = list(zip(*(table.list_masks() for table in block.padded_masks), strict=True))
        return np.array(
            map_in_threads(count_added_pixels, mask_pairs, block.thread_count), np.int64
        )

    def finalize_result(
        self, merged: np.ndarray, rows: Rows, context: CaseContext, resources: Resources
    ) -> np.ndarray:
        return merged * np.mean(_get_pixel_spacing(context))

    def _get_radius(self, context: CaseContext) -> int:
        pixels = self.tolerance_mm / np.mean(_get_pixel_spacing(context)) / TOLERANCE_FACTOR
        return math.ceil(min(pixels, 2 * max(context.grid.shape)))


def _order_axes(context: CaseContext) -> Triple:
    """Return the storage axes, the one across axial slices first."""
    grid = context.grid
    assert grid.spacing is not None and context.surface_grid is not None
    if context.surface_grid.ndim == 2:
        axial = 0
    elif grid.affine is not None and grid.oriented:
        axial = int(
            np.argmax(np.abs(grid.affine[2, :3]) / np.linalg.norm(grid.affine[:3, :3], axis=0))
        )
    elif grid.xyz:
        axial = grid.xyz[2]
    else:
        axial = max(reversed(grid.axes), key=grid.spacing.__getitem__)
    return to_int_triple([axial, *(axis for axis in range(3) if axis != axial)])


def _get_pixel_spacing(context: CaseContext) -> list[float]:
    assert context.grid.spacing is not None
    return [context.grid.spacing[axis] for axis in _order_axes(context)[1:]]


def _find_contours(mask: np.ndarray, ignored: np.ndarray, shape: Triple) -> np.ndarray:
    """Return the pixels with a background 4-neighbor. Ignored pixels and the edge are not that."""
    solid, contours = to_runs(unite_intervals([mask, ignored])), []
    for offset in (0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0):
        exposed = subtract_runs(translate_runs(mask, shape, offset, shape), solid)
        contours.append(translate_runs(exposed, shape, to_int_triple(np.negative(offset)), shape))
    return to_runs(unite_intervals(contours))


def _dilate_in_plane(runs: np.ndarray, shape: Triple, radius: int) -> np.ndarray:
    """Dilate by the pixels within `radius` + 0.5."""
    padded_shape = shape[0], shape[1] + 2 * radius, shape[2] + 2 * radius
    padded = translate_runs(runs, shape, (0, radius, radius), padded_shape)[:, :LABEL]
    dilated = padded
    for dy in range(min(radius, shape[1]) + 1):
        dx, step = math.isqrt(radius * radius + radius - dy * dy), dy * padded_shape[2]
        widened = padded + np.array([-dx, dx])
        dilated = unite_intervals([dilated, widened - step, widened + step])
    return translate_runs(dilated, padded_shape, (0, -radius, -radius), shape)
