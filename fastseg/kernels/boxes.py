"""Overlap of 3D boxes. A box is its low and high corner."""

from typing import Any

import numpy as np
from numba import boolean, float64

from fastseg.kernels.compiler import inline_helper, kernel, make_readonly_type, make_writable_type


@inline_helper
def _compute_overlap(a: Any, i: int, b: Any, j: int, generalized: bool) -> float:
    volume_a = volume_b = intersection = hull = 1.0
    for axis in range(3):
        low, high = (a[axis, i], b[axis, j]), (a[axis + 3, i], b[axis + 3, j])
        volume_a *= high[0] - low[0]
        volume_b *= high[1] - low[1]
        intersection *= max(min(high) - max(low), 0.0)
        hull *= max(high) - min(low)
    union = volume_a + volume_b - intersection
    iou = intersection / union if union > 0 else 0.0
    return iou - (hull - union) / hull if generalized and hull > 0 else iou


@kernel(
    make_readonly_type(float64, 2),
    make_readonly_type(float64, 2),
    boolean,
    make_writable_type(float64, 2),
)
def compute_all_overlaps(a: np.ndarray, b: np.ndarray, generalized: bool, out: np.ndarray) -> None:
    """Compute the IoU or GIoU of every column of `a` with every column of `b`."""
    for i in range(a.shape[1]):
        for j in range(b.shape[1]):
            out[i, j] = _compute_overlap(a, i, b, j, generalized)


@kernel(
    make_readonly_type(float64, 2),
    make_readonly_type(float64, 2),
    boolean,
    make_writable_type(float64),
)
def compute_paired_overlaps(
    a: np.ndarray, b: np.ndarray, generalized: bool, out: np.ndarray
) -> None:
    """Compute the IoU or GIoU of each column of `a` with the same column of `b`."""
    for i in range(a.shape[1]):
        out[i] = _compute_overlap(a, i, b, i, generalized)
