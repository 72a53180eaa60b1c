"""The common grid of a pair, and how each layer lies on it."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastseg.errors import InputError
from fastseg.rle.box import Box, to_int_triple
from fastseg.settings.model import Settings
from fastseg.volumes.geometry import compute_grid_transform, find_common_grid
from fastseg.volumes.model import Grid, GridTransform, Segmentation, Volume, to_triple

_MAX_GROWTH = 512  # of a grid's voxel count, when it is widened for a resampled prediction


class Alignment(NamedTuple):
    grid_volume: Volume  # defines the common grid; it may have no voxels to read
    transforms: tuple[GridTransform, ...]  # of the reference's layers, then the prediction's
    reference_box: Box
    is_planar: bool  # the scan has one slice, along axis 0, so its surfaces are 2D


def align_layers(
    reference: Segmentation, prediction: Segmentation | None, settings: Settings
) -> Alignment:
    ignore_geometry = settings.ignore_geometry
    volume = find_common_grid(reference, prediction, ignore_geometry=ignore_geometry)
    transforms = tuple(
        compute_grid_transform(volume, layer, resample=resample, ignore_geometry=ignore_geometry)
        for side, resample in ((reference, False), (prediction, bool(settings.resample)))
        for layer in (side.layers if side else ())
    )
    alignment = Alignment(
        volume, transforms, Box.from_shape(volume.grid.shape), volume.grid.ndim == 2
    )
    if prediction and settings.resample:
        alignment = _include_resampled_layers(alignment, prediction)
    shape = alignment.grid_volume.grid.shape
    if 1 in shape and not alignment.is_planar and not is_cropped(reference):
        return _move_slice_axis_first(
            alignment, _choose_slice_axis(alignment, prediction, settings)
        )
    return alignment


def _choose_slice_axis(
    alignment: Alignment, prediction: Segmentation | None, settings: Settings
) -> int:
    """Return the storage axis of length 1 with the largest spacing, or the last such array axis."""
    grid = alignment.grid_volume.grid
    steps: dict[int, float] = {}
    if settings.spacing:
        steps = dict(zip(grid.axes, settings.spacing * 3, strict=False))
    elif grid.spacing:
        steps = dict(enumerate(grid.spacing))
    elif prediction and (borrowed := prediction.grid.spacing):
        order = alignment.transforms[-len(prediction.layers)].order
        steps = {axis: borrowed[other] for axis, other in enumerate(order)}
    candidates = [axis for axis in reversed(grid.axes) if grid.shape[axis] == 1]
    return max(candidates, key=lambda axis: steps.get(axis, 1))


def is_cropped(reference: Segmentation) -> bool:
    """Whether the scan's own grid is unknown."""
    return reference.scan is None and all(layer.cropped for layer in reference.layers)


def _include_resampled_layers(alignment: Alignment, prediction: Segmentation) -> Alignment:
    """Widen the grid, so that predicted voxels outside the reference's are false positives."""
    grid = alignment.grid_volume.grid
    low, high = np.zeros(3, int), np.array(grid.shape)
    transforms = alignment.transforms[-len(prediction.layers) :]
    for layer, transform in zip(prediction.layers, transforms, strict=True):
        if transform.resample is not None:
            edges = ((-0.5, size - 0.5) for size in layer.volume.grid.shape)
            corners = np.array(list(itertools.product(*edges, [1]))).T
            positions = np.linalg.solve(transform.resample, corners)[:3].round(4)
            low = np.minimum(low, np.ceil(positions.min(axis=1)).astype(int))
            high = np.maximum(high, np.ceil(positions.max(axis=1)).astype(int))
    if grid.ndim == 2:
        low[0], high[0] = 0, 1
    shape = to_int_triple(high - low)
    if shape == grid.shape:
        return alignment
    if math.prod(shape) > _MAX_GROWTH * max(grid.voxels, prediction.grid.voxels):
        cause = f"it spans {shape} voxels of the reference's grid, whose shape is {grid.shape}"
        raise InputError(prediction.name, cause, "Check the spacing and units in both headers")
    shift = np.eye(4)
    shift[:3, 3] = low
    assert grid.affine is not None
    shifted = tuple(
        replace(transform, offset=to_int_triple(transform.offset - low))
        if transform.resample is None
        else replace(transform, resample=transform.resample @ shift)
        for transform in alignment.transforms
    )
    volume = _with_grid(alignment, replace(grid, shape=shape, affine=grid.affine @ shift))
    return Alignment(
        volume, shifted, Box(to_int_triple(-low), to_int_triple(grid.shape - low)), grid.ndim == 2
    )


def _move_slice_axis_first(alignment: Alignment, slice_axis: int) -> Alignment:
    order = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]

    def permute(values: tuple) -> tuple:
        return to_triple(values[axis] for axis in order)

    grid, columns = alignment.grid_volume.grid, [*order, 3]
    grid = replace(
        grid,
        shape=permute(grid.shape),
        axes=tuple(map(order.index, grid.axes)),
        spacing=grid.spacing and permute(grid.spacing),
        affine=None if grid.affine is None else grid.affine[:, columns],
        xyz=grid.xyz and tuple(map(order.index, grid.xyz)),
    )
    transforms = tuple(
        replace(
            transform,
            order=permute(transform.order),
            flips=permute(transform.flips),
            offset=permute(transform.offset),
            resample=None if transform.resample is None else transform.resample[:, columns],
        )
        for transform in alignment.transforms
    )
    box = Box(*map(permute, alignment.reference_box))
    return Alignment(_with_grid(alignment, grid), transforms, box, is_planar=True)


def _with_grid(alignment: Alignment, grid: Grid) -> Volume:
    volume = Volume()
    volume.name, volume.dtype = alignment.grid_volume.name, alignment.grid_volume.dtype
    volume.grid = grid
    return volume
