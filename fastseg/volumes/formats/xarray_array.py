"""xarray's DataArray: its dims name the axes, and its coordinates are its geometry."""

import re
from typing import Any

from fastseg.errors import InputError
from fastseg.volumes.arrays import make_array_volume
from fastseg.volumes.axis_matching import CHANNEL_NAMES, TIME_NAMES
from fastseg.volumes.formats.image_objects import make_volume
from fastseg.volumes.limits import check_shape
from fastseg.volumes.model import Grid, Layer, Segmentation, to_triple
from fastseg.volumes.zarr.geometry import Axis, Coordinates, apply_coordinates


def read_data_array(array: Any, name: str) -> Segmentation:
    if not array.coords and all(re.fullmatch(r"dim_\d+", str(dim)) for dim in array.dims):
        return Segmentation(name, (Layer(make_array_volume(array.to_numpy(), name)),))
    check_shape(array.shape or (1,), name)
    channel_dims, spatial_dims = _split_dims(array, name)
    array = array.squeeze([dim for dim in array.dims if dim not in (*channel_dims, *spatial_dims)])
    values = array.transpose(*channel_dims, *spatial_dims).to_numpy()
    axes = (0, 1, 2)[-len(spatial_dims) :]
    grid = apply_coordinates(
        Grid(to_triple((1, *values.shape[-len(axes) :])[-3:]), axes, coordinates=(None,) * 3),
        [Axis(str(dim)) for dim in spatial_dims],
        [_get_coordinates(array, dim) for dim in spatial_dims],
    )
    volume = make_volume(values if channel_dims else values[None], grid, name)
    return Segmentation(name, (Layer(volume),))


def _split_dims(array: Any, name: str) -> tuple[list[Any], list[Any]]:
    """Return the channel dim, if there is one, and the spatial dims."""
    normalized_names = {dim: str(dim).casefold() for dim in array.dims}
    dims = [
        dim for dim in array.dims if array.sizes[dim] > 1 or normalized_names[dim] not in TIME_NAMES
    ]
    channel_dims = [dim for dim in dims if normalized_names[dim] in CHANNEL_NAMES]
    spatial_dims = [dim for dim in dims if dim not in channel_dims]
    non_xyz_dims = [dim for dim in spatial_dims if normalized_names[dim] not in ("x", "y", "z")]
    for dim in non_xyz_dims:
        if len(spatial_dims) > 3 and array.sizes[dim] == 1:
            spatial_dims.remove(dim)
    if len(channel_dims) > 1 or len(spatial_dims) not in (2, 3):
        raise InputError(
            name,
            f"its dims are {array.dims}, but a volume has 2 or 3 spatial dims",
            "Select one volume with isel, or rename the dim of probabilities to 'channel'",
        )
    return channel_dims, spatial_dims


def _get_coordinates(array: Any, dim: Any) -> Coordinates | None:
    if dim not in array.coords:
        return None
    return Coordinates(array[dim].to_numpy(), str(array[dim].attrs.get("units", "")))
