"""The dense distance transform: its input, its layout in memory and its threads."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastseg.errors import FastsegError, InputError
from fastseg.kernels.transform import find_box, transform_across_planes, transform_within_planes
from fastseg.parallel.resources import count_usable_cores
from fastseg.parallel.threads import map_in_threads
from fastseg.settings.boundary import public_function
from fastseg.volumes.model import GridTransform, Source

_VOXELS_PER_THREAD = 1 << 16
_PARTS_PER_THREAD = 4
_MIN_ROW_LENGTH = 24  # shorter rows leave vector lanes idle
_MAX_ASPECT_RATIO = 256  # columns this many times as long as the rows outgrow the cache
# Columns that are farther apart than this multiple of the finest spacing share little search.
_MAX_SPACING_RATIO = 32


@public_function
def distance_transform(mask: Any, spacing: float | Sequence[float] | None = None) -> np.ndarray:
    """Compute each non-zero voxel's exact Euclidean distance to the nearest zero voxel.

    This equals ``scipy.ndimage.distance_transform_edt(mask, sampling=spacing)``: distances are
    between voxel centers, and the array's edge is not background. Without any zero voxel, every
    distance is infinite.

    Parameters
    ----------
    mask
        An array of one to three axes, a nibabel image or a path.
    spacing
        The voxel size, as one number or one for each axis. By default it is that of the file or
        image, and 1 for an array.

    Returns
    -------
    numpy.ndarray
        The float64 distances, in the shape of `mask`.

    Examples
    --------
    >>> import fastseg
    >>> fastseg.distance_transform([[0, 1, 1]], spacing=0.5)
    array([[0. , 0.5, 1. ]])
    """
    if isinstance(mask, str | os.PathLike) or hasattr(mask, "dataobj"):
        mask, file_spacing = _read_mask(mask)
        spacing = file_spacing if spacing is None else spacing
    array = np.asarray(mask)
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 3:
        raise FastsegError(
            f"mask must be numeric with 1 to 3 axes, not {array.dtype} of shape {array.shape}."
        )
    mm = _parse_spacing(spacing, array.ndim)
    if array.size == 0:
        return np.empty(array.shape)
    axes = _choose_axis_order(array, mm)
    ordered = array.transpose(axes)
    lengths, steps = list(ordered.shape), [mm[axis] for axis in axes]
    # The rows of an image count as planes, since the pass across planes is the last.
    while len(lengths) < 3:
        lengths.insert(-1, 1)
        steps.insert(-1, 1.0)
    distances = _transform_mask(ordered.reshape(lengths), steps).reshape(ordered.shape)
    return distances.transpose([axes.index(axis) for axis in range(array.ndim)])


def _read_mask(source: Source) -> tuple[np.ndarray, list[float] | None]:
    """A file's foreground and spacing, with the axes as users see them."""
    from fastseg.engine.loading.layers import AlignedLayer
    from fastseg.rle.box import Box
    from fastseg.rle.runs import decode_runs
    from fastseg.volumes.opening import open_input

    opened = open_input(source, name="mask")
    if len(opened.layers) > 1:
        raise InputError(opened.name, "it has several layers", "Pass one mask")
    grid = opened.grid
    runs = AlignedLayer.from_layer(opened.layers[0], GridTransform()).read_runs(
        Box.from_shape(grid.shape)
    )
    voxels = np.moveaxis(decode_runs(runs, grid.shape, bool), grid.axes, range(grid.ndim))
    spacing = [grid.spacing[axis] for axis in grid.axes] if grid.spacing else None
    return voxels.reshape(voxels.shape[: grid.ndim]), spacing


def _parse_spacing(spacing: Any, ndim: int) -> list[float]:
    try:
        mm = np.ravel(np.asarray(1.0 if spacing is None else spacing, float)).tolist()
    except (TypeError, ValueError):
        mm = []
    # Squares of distances must neither overflow nor vanish.
    if len(mm) not in (1, ndim) or not all(1e-100 < value < 1e100 for value in mm):
        raise FastsegError(f"The spacing must be one positive number or {ndim}, not {spacing!r}.")
    return mm * (ndim // len(mm))


def _choose_axis_order(array: np.ndarray, mm: list[float]) -> list[int]:
    """The axes in the order of memory, unless that would end in a short or very coarse one."""
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    if array.shape[axes[-1]] < max(_MIN_ROW_LENGTH, max(array.shape) // _MAX_ASPECT_RATIO):
        axes.sort(key=lambda axis: array.shape[axis])
    if mm[axes[-1]] > _MAX_SPACING_RATIO * min(mm):
        axes.sort(key=lambda axis: -mm[axis])
    if array.ndim == 3 and array.shape[axes[0]] == 1:
        axes[:2] = axes[1], axes[0]
    return axes


def _transform_mask(mask: np.ndarray, mm: list[float]) -> np.ndarray:
    bits = _pack_bits(mask)
    box = z0, z1, y0, y1, x0, x1 = find_box(bits)
    # Outside the box the zeros are never touched, so the system need not supply their pages.
    covers_volume = (z1 - z0, y1 - y0, x1 - x0) == bits.shape
    out = np.empty(mask.shape) if covers_volume else np.zeros(mask.shape)
    voxels = (z1 - z0) * (y1 - y0) * (x1 - x0) * 8
    if not voxels:
        return out
    threads = _choose_thread_count(voxels)
    has_background = np.zeros(len(mask), bool)
    planes = _split_box(box, 0, threads)
    map_in_threads(
        lambda part: transform_within_planes(bits, part, mm[1], mm[2], has_background, out),
        planes,
        threads,
    )
    if not has_background.any():
        out.fill(math.inf)
        return out
    columns = _split_box(box, 1 if y1 - y0 >= _PARTS_PER_THREAD * threads else 2, threads)
    map_in_threads(
        lambda part: transform_across_planes(part, mm[0], has_background, out), columns, threads
    )
    return out


def _pack_bits(mask: np.ndarray) -> np.ndarray:
    flags = mask.view(np.uint8) if mask.itemsize == 1 else mask != 0
    return np.ascontiguousarray(np.packbits(flags, axis=2, bitorder="little"))


def _choose_thread_count(voxels: int) -> int:
    count = voxels // _VOXELS_PER_THREAD
    return min(count, count_usable_cores()) if count > 1 else 1


def _split_box(box: tuple[int, ...], axis: int, threads: int) -> list[tuple[int, ...]]:
    first, end = box[2 * axis : 2 * axis + 2]
    size = -((first - end) // (threads * _PARTS_PER_THREAD if threads > 1 else 1))
    return [
        (*box[: 2 * axis], low, min(low + size, end), *box[2 * axis + 2 :])
        for low in range(first, end, size)
    ]
