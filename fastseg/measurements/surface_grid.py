"""The lattice of points between which surface distances are measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastseg.kernels.columns import BOUNDARY, CORNERS, VOXELS
from fastseg.measurements.areas import UNIT_WEIGHTS, compute_area_weights
from fastseg.measurements.conventions import Convention
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.masks import MaskTable
from fastseg.rle.runs import MemoryBudgetError
from fastseg.volumes.model import Triple

# A distance within this factor of a tolerance is within it: float32 headers must not decide scores.
TOLERANCE_FACTOR = 1 + 1e-6
_POINT_KINDS = {"corners": CORNERS, "boundary": BOUNDARY, "voxels": VOXELS}


@dataclass(frozen=True)
class SurfaceGrid:
    shape: Triple
    spacing: tuple[float, float, float]
    ndim: int
    convention: Convention

    @property
    def point_kind(self) -> int:
        return _POINT_KINDS[self.convention.points]

    @property
    def pattern_weights(self) -> np.ndarray:
        is_weighted = self.point_kind == CORNERS
        return compute_area_weights(self.spacing, self.ndim) if is_weighted else UNIT_WEIGHTS

    def get_point_bounds(self, box: Box, inset: int = 0) -> tuple[int, ...]:
        """Return the points of `box`, less `inset` at cut faces and with all beyond the grid."""
        low = [index + inset if index > 0 else -2 for index in box.low]
        ends = zip(box.high, self.shape, strict=True)
        return (*low, *(index - inset if index < size else size + 2 for index, size in ends))

    def describe_block(
        self, box: Box, ignored: np.ndarray, point_kind: int | None = None
    ) -> tuple[Any, ...]:
        """Return the arguments that tell a kernel on which box its runs lie."""
        kind = self.point_kind if point_kind is None else point_kind
        return box.shape, box.low, self.get_point_bounds(box, 1), kind, self.ndim - 2, ignored

    def get_margin(self, margin_mm: float) -> Triple:
        """Return the voxels to read around a box for all points within `margin_mm` to be exact."""
        axes = zip(self.spacing, self.shape, strict=True)
        return to_int_triple(min(margin_mm / step, size) + 3 for step, size in axes)


def check_surface_memory(box: Box, masks: tuple[MaskTable, MaskTable], memory_bytes: float) -> None:
    """Raise MemoryBudgetError if one row's packed masks and search tables might not fit."""
    planes, height, width = box.shape
    line_count, line_bytes = (planes + 2) * (height + 2), 40 * (width // 64 + 3) + 128
    memory_bytes -= 20 * line_count + 256 * planes
    if line_count * line_bytes <= memory_bytes:
        return
    for intervals, spans in masks:
        voxel_counts = np.append(0, np.cumsum(np.diff(intervals)))[spans]
        # An isolated line of voxels has four lines of corners.
        used_count = (4 * np.diff(spans) + 2 * np.diff(voxel_counts) // width).max(initial=0)
        if used_count and min(line_count, used_count) * line_bytes > memory_bytes:
            raise MemoryBudgetError
