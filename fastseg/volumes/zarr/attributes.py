"""Axis metadata of an array without OME metadata: names, coordinates, offset, resolution."""

from typing import Any

from fastseg.errors import InputError
from fastseg.volumes.axis_matching import CHANNEL_NAMES, TIME_NAMES
from fastseg.volumes.zarr.array import ZarrArray, ZarrVolume
from fastseg.volumes.zarr.axes import infer_axes
from fastseg.volumes.zarr.files import StoreFiles
from fastseg.volumes.zarr.geometry import Axis, Coordinates, apply_coordinates
from fastseg.volumes.zarr.layout import Node, is_numeric, read_node
from fastseg.volumes.zarr.record import read_fastseg_record


def open_bare_array(
    array: ZarrArray, node: Node, parent: tuple[StoreFiles, str] | None
) -> ZarrVolume:
    """`parent` is the group that holds the array, where xarray stores its coordinates."""
    shape, attributes = array.layout.shape, node.attributes
    # `convert` must name every axis, so it invents names for a source that has none.
    names = [] if read_fastseg_record(attributes, array.name) else get_dimension_names(node)
    names = names if len(names) == len(shape) else [None] * len(shape)
    space, channel_axis = _split_axes(shape, names, array.name)
    volume = ZarrVolume(array, space, channel_axis)

    def select_spatial(key: str) -> list[Any]:
        values = attributes.get(key)
        if not isinstance(values, list):
            return [values if key == "units" else None] * len(space)
        if len(values) not in (len(space), len(shape)):
            raise ValueError(f"the attribute {key} has {len(values)} values for the shape {shape}")
        return values if len(values) == len(space) else [values[axis] for axis in space]

    scale_key = "resolution" if "resolution" in attributes else "voxel_size"
    columns = map(select_spatial, ("units", scale_key, "offset"))
    axes = [
        Axis(names[axis], str(unit or ""), scale, offset)
        for axis, unit, scale, offset in zip(space, *columns, strict=True)
    ]
    axis_coordinates = [
        parent and _read_coordinates(*parent, names[i], shape[i], array.name) for i in space
    ]
    volume.grid = apply_coordinates(volume.grid, axes, axis_coordinates)
    return volume


def get_dimension_names(node: Node) -> list[Any]:
    """Return the dimension names of Zarr 3, of xarray in Zarr 2, or of funlib."""
    names = (node.array or {}).get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
    return list(names or node.attributes.get("axis_names") or ())


def _split_axes(
    shape: tuple[int, ...], names: list[Any], name: str
) -> tuple[list[int], int | None]:
    lowercase_names = [str(item).lower() for item in names]
    channels = [axis for axis, item in enumerate(lowercase_names) if item in CHANNEL_NAMES]
    times = [axis for axis, item in enumerate(lowercase_names) if item in TIME_NAMES]
    space = [axis for axis in range(len(shape)) if axis not in channels + times]
    if len(shape) > 3 and any(shape[axis] > 1 for axis in times):
        cause = f"its axis {names[times[0]]} holds {shape[times[0]]} time points"
        raise InputError(name, cause, "Save each time point as its own store")
    is_single_time = all(shape[axis] == 1 for axis in times)
    if (channels or times) and len(channels) < 2 and len(space) in (2, 3) and is_single_time:
        return space, channels[0] if channels else None
    return infer_axes(shape, name)


def _read_coordinates(
    files: StoreFiles, prefix: str, dimension: str | None, length: int, name: str
) -> Coordinates | None:
    if not dimension or "/" in dimension or dimension == "..":
        return None
    node = read_node(files, f"{prefix}{dimension}/")
    if not node or not node.array or node.array["shape"] != [length] or not is_numeric(node.array):
        return None
    values = ZarrArray(files, f"{prefix}{dimension}/", node, name).read_vector().astype(float)
    return Coordinates(values, str(node.attributes.get("units", "")))
