"""A grid's geometry, from the name, unit, scale, offset and orientation of each spatial axis."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastseg.volumes.formats.grids import LPS, get_unit_length_mm
from fastseg.volumes.grid_matching import TOLERANCE
from fastseg.volumes.model import Grid

# OME-Zarr's RFC-4 values for the positive and the negative direction of each axis of RAS.
ORIENTATIONS = (
    ("left-to-right", "right-to-left"),
    ("posterior-to-anterior", "anterior-to-posterior"),
    ("inferior-to-superior", "superior-to-inferior"),
)
_WORLD_AXES = {value: world for world, pair in enumerate(ORIENTATIONS) for value in pair}


class Axis(NamedTuple):
    name: str | None = None
    unit: str = ""
    scale: float | None = None
    offset: float | None = None
    orientation: str = ""


class Coordinates(NamedTuple):
    """xarray's coordinates along one axis."""

    values: np.ndarray
    unit: str


def apply_axes(grid: Grid, axes: Sequence[Axis]) -> Grid:
    """Without a unit of length on every axis, the result may have an affine but no spacing."""
    names = tuple(axis.name for axis in axes if axis.name)
    lowercase_names = [name.lower() for name in names]
    is_xyz = sorted(lowercase_names) == list("xyz"[: len(axes)])
    # Other names are taken as z, y, x.
    rows = (
        ["xyz".index(name) for name in lowercase_names] if is_xyz else list(range(len(axes)))[::-1]
    )
    grid = dataclasses.replace(
        grid,
        xyz=tuple(grid.axes[index] for index in np.argsort(rows)) if is_xyz else None,
        axis_names=names if len(set(lowercase_names)) == len(axes) else None,
    )
    units = np.array([get_unit_length_mm(axis.unit) * (axis.scale is not None) for axis in axes])
    factors = units if units.all() else 1.0
    scale = np.array([1.0 if axis.scale is None else axis.scale for axis in axes]) * factors
    offset = np.array([axis.offset or 0.0 for axis in axes]) * factors
    if not all(1e-30 < abs(step) < 1e30 for step in scale) or not np.isfinite(offset).all():
        raise ValueError(f"the scale {scale} or the translation {offset} is out of range")
    anatomical = [_WORLD_AXES[axis.orientation] for axis in axes if axis.orientation in _WORLD_AXES]
    if len(set(anatomical)) < len(anatomical):
        raise ValueError("two of its axes have the same anatomical direction")
    oriented = len(anatomical) == len(axes)
    signs = np.array([_get_sign(axis.orientation) for axis in axes])
    has_scale = any(axis.scale is not None for axis in axes)
    if not (oriented or has_scale or offset.any() or (signs < 0).any()):
        return grid
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    world_rows = anatomical if oriented else rows
    affine[world_rows, grid.axes] = signs * scale
    affine[world_rows, 3] = signs * offset
    if len(axes) == 2:
        affine[3 - sum(world_rows), 0] = 1
    spacing = tuple(np.abs(affine[:3, :3]).sum(axis=0).tolist()) if units.all() else None
    grid = dataclasses.replace(grid, spacing=spacing, affine=affine, oriented=oriented)
    if not oriented:
        return grid
    # RFC-4 leaves the frame of the translation open: ngff-zarr writes the first voxel's position
    # in RAS or in LPS, whatever the directions. Without a translation, either corner may be 0.
    alternates = np.array([affine, affine])
    if all(axis.offset is None for axis in axes):
        alternates[:, :3, 3] = np.maximum(-affine[:3, :3], 0) @ (np.array(grid.shape) - 1)
    else:
        alternates[:, rows, 3] = offset
        alternates[1, :3, 3] *= LPS
    return dataclasses.replace(grid, alternate_affines=tuple(alternates))


def apply_coordinates(
    grid: Grid, axes: Sequence[Axis], coordinates: Sequence[Coordinates | None]
) -> Grid:
    """As `apply_axes`, where evenly spaced `coordinates` replace the scale and offset of `axes`."""
    has_units = all(item and get_unit_length_mm(item.unit) for item in coordinates)
    by_storage_axis: list[np.ndarray | None] = [None] * 3
    fitted = []
    for storage_axis, axis, item in zip(grid.axes, axes, coordinates, strict=True):
        if item is None:
            continue
        values = by_storage_axis[storage_axis] = item.values
        if values.dtype.kind not in "iuf":  # names or dates are only compared
            continue
        unit_mm = get_unit_length_mm(item.unit) if has_units else 1
        values = by_storage_axis[storage_axis] = values.astype(float) * unit_mm
        # One slice has a position but no thickness.
        step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else None
        error = np.abs(values - values[0] - (step or 0) * np.arange(len(values))).max()
        if error < TOLERANCE * abs(1 if step is None else step):
            fitted.append(Axis(axis.name, "mm" * has_units, step, values[0]))
    if any(coordinates):
        grid = dataclasses.replace(grid, coordinates=tuple(by_storage_axis))
    return apply_axes(grid, fitted if len(fitted) == len(axes) else axes)


def _get_sign(orientation: str) -> int:
    """For directions outside RAS, such as dorsal-to-ventral, opposites only need opposite signs."""
    if orientation in _WORLD_AXES:
        return 1 if orientation == ORIENTATIONS[_WORLD_AXES[orientation]][0] else -1
    start, _, end = orientation.partition("-to-")
    return -1 if end and start > end else 1


def describe_axes(grid: Grid) -> list[Axis]:
    """The inverse of `apply_axes`. An oblique axis gets the nearest anatomical direction."""
    names = grid.axis_names or tuple("zyx"[-grid.ndim :])
    if grid.xyz:
        names = tuple("xyz"[grid.xyz.index(axis)] for axis in grid.axes)
    unit = "" if grid.spacing is None else "millimeter"
    steps = grid.steps or (1.0, 1.0, 1.0)
    if grid.affine is None:
        return [
            Axis(name, unit, float(steps[axis]), 0.0)
            for name, axis in zip(names, grid.axes, strict=True)
        ]
    rows = np.abs(grid.affine[:3, grid.axes]).argmax(axis=0).tolist()
    axes = []
    for name, axis, row in zip(names, grid.axes, rows, strict=True):
        step, origin = float(steps[axis]), float(grid.affine[row, 3])
        sign = 1 if grid.affine[row, axis] > 0 else -1
        if not grid.oriented:
            axes.append(Axis(name, unit, sign * step, origin))
        else:
            orientation = ORIENTATIONS[row][sign < 0] if len(set(rows)) == len(rows) else ""
            axes.append(Axis(name, unit, step, sign * origin, orientation))
    return axes
