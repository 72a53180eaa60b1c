"""Batches of cases in memory, whose axes the caller declares: (cases, channels, *spatial axes)."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.arrays import convert_to_array, make_array_volume
from fastseg.volumes.formats.grids import LPS, make_affine, make_xyz_grid
from fastseg.volumes.formats.image_objects import has_geometry, make_volume
from fastseg.volumes.formats.tensors import build_volume, open_tensor, read_array
from fastseg.volumes.limits import MAX_LAYERS, check_limit, check_shape
from fastseg.volumes.model import ArrayVolume, Grid, Volume


class Batch(NamedTuple):
    """Cases of one shape."""

    data: Any  # an array, or a result of `open_tensor`
    affines: np.ndarray | None  # one per case, from spatial indices to world coordinates
    is_lps: bool = False

    @property
    def case_count(self) -> int:
        return len(self.data)

    @property
    def case_voxels(self) -> int:
        return math.prod(self.data.shape[2:])

    def select_cases(self, start: int, stop: int) -> "Batch":
        affines = None if self.affines is None else self.affines[start:stop]
        return Batch(self.data[start:stop], affines, self.is_lps)

    def open_case(self, index: int, name: str) -> ArrayVolume:
        make = partial(make_array_volume, name=name, has_channel_axis=True)
        if self.affines is not None:
            matrix, signs = self.affines[index], LPS if self.is_lps else (1, 1, 1)
            affine = make_affine(matrix[:-1, :-1].T, matrix[:-1, -1].tolist(), signs)
            grid = make_xyz_grid(name, self.data.shape[2:], affine=affine)
            make = partial(make_volume, grid=grid, name=name)
        volume = build_volume(self.data[index], make)
        volume.has_declared_axes = True
        return volume

    def open_stack(self, case: Volume) -> ArrayVolume:
        """Return one volume whose plane n holds the voxels of case n, in the order of `case`."""
        data = self.data.swapaxes(0, 1)
        if isinstance(data, np.ndarray):
            data = data.transpose(0, 1, *np.argsort(case.grid.axes) + 2)
        grid = Grid((self.case_count, 1, self.case_voxels))
        data = data.reshape(case.channels, *grid.shape)
        return build_volume(data, partial(ArrayVolume, grid=grid, name=case.name))


def open_batches(source: Any, spatial_dims: int, name: str) -> list[Batch]:
    """Open an array or tensor as one batch, or a list as one batch per case."""
    if isinstance(source, list | tuple):
        return [_open_batch(case, spatial_dims, name, has_batch_axis=False) for case in source]
    return [_open_batch(source, spatial_dims, name, has_batch_axis=True)]


def _open_batch(source: Any, spatial_dims: int, name: str, has_batch_axis: bool) -> Batch:
    data = _read_values(source, name)
    shape, extra_axes = tuple(data.shape), data.ndim - spatial_dims - has_batch_axis
    if extra_axes not in (0, 1):
        spatial_axes = ", ".join(("depth", "height", "width")[-spatial_dims:])
        subject, prefix = ("its shape", "batch, ") if has_batch_axis else ("its case's shape", "")
        raise InputError(
            name,
            f"{subject} {shape} does not fit spatial_dims={spatial_dims}",
            f"Pass ({prefix}{spatial_axes}) or ({prefix}channels, {spatial_axes})",
        )
    data = data if has_batch_axis else data[None]
    data = data if extra_axes else data[:, None]
    check_shape(data.shape[1:], name)
    check_limit(data.shape[1], MAX_LAYERS, "channels", name)
    if not has_geometry(source):
        return Batch(data, None)
    affines = read_array(source.affine).astype(float)
    if affines.shape[-2:] not in ((3, 3), (4, 4)) or affines.shape[:-2] not in ((), (len(data),)):
        cause = f"its affine has the shape {affines.shape}, for {len(data)} cases"
        raise InputError(name, cause, "Give it one 4 x 4 affine, or one for each case")
    metadata = getattr(source, "meta", None) or {}
    is_lps = "LPS" in (space if isinstance(space := metadata.get("space"), list) else [space])
    return Batch(data, np.broadcast_to(affines, (len(data), *affines.shape[-2:])), is_lps)


def _read_values(source: Any, name: str) -> Any:
    if hasattr(source, "detach"):
        return open_tensor(source, name)
    # Other objects, such as paths and DataArrays, have geometry that `np.asarray` would drop.
    if not isinstance(source, np.ndarray | list | tuple) and (
        isinstance(source, Mapping) or hasattr(source, "coords") or not hasattr(source, "__array__")
    ):
        raise InputError(
            name,
            f"the type {type(source).__name__} is not a batch",
            "Pass a NumPy array, a tensor, or a list of those; score_cohort takes other inputs",
        )
    return convert_to_array(source, name)
