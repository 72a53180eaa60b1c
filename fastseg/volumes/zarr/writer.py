"""Writes a segmentation as OME-Zarr 0.5, with additional metadata under the key `fastseg`."""

import copy
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, TransposeCodec, ZstdCodec

from fastseg.errors import InputError
from fastseg.volumes.limits import check_limit
from fastseg.volumes.model import ChunkedVolume, Layer, Segmentation, Triple, Volume
from fastseg.volumes.zarr.blocks import choose_chunk_shape, iterate_nonempty_chunks
from fastseg.volumes.zarr.geometry import Axis, describe_axes
from fastseg.volumes.zarr.record import (
    MAX_RECORDED_CHUNKS,
    format_chunk_attributes,
    format_grid,
    format_record_attributes,
)
from fastseg.volumes.zarr.shards import ShardWriter, choose_shard_counts

ZSTD_LEVEL = 9  # its longer matches also decode faster than the default's
_NARROW_TYPES: list[np.dtype] = [np.dtype(name) for name in ("u1", "u2", "i2", "u4", "i4")]
_SCALE_ROUNDING = 1e-6  # NIfTI's slope is a float32, so a scaled label 1 may read 0.99999997


class _DtypeOverflowError(Exception):
    """Carries the values that the type cannot hold."""


def write_store(segmentation: Segmentation, directory: Path, **record: Any) -> None:
    """Fill an empty directory: an image for one layer, or a group of images for several."""
    layers = segmentation.layers
    flags = {"by_name": True} if segmentation.by_name else {}
    optional = {
        "ignore": segmentation.ignore,
        "regions": list(segmentation.regions.items()) or None,  # JSON objects have no order
        "region_channels": segmentation.has_region_channels or None,
        "notes": segmentation.notes or None,
        "slice_numbers": segmentation.slice_numbers or None,
    }
    record |= _drop_nulls(optional)
    if len(layers) == 1:
        _write_image(layers, directory, record | flags)
        return
    indices_by_key: dict[Any, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        indices_by_key[_get_stack_key(layer.volume) or index].append(index)
    paths = []
    for indices in indices_by_key.values():
        title = "layers" if len(indices) > 1 else layers[indices[0]].structure or "layer"
        # The number distinguishes names that a file system would not.
        paths.append(f"{indices[0]}_{re.sub(r'[^A-Za-z0-9-]+', '_', title)[:60]}")
        _write_image([layers[index] for index in indices], directory / paths[-1], flags)
    order = [index for indices in indices_by_key.values() for index in indices]
    record |= {"layer_order": order} if order != sorted(order) else {}
    _write_group(directory, {"labels": paths}, record | {"layers": len(layers)})


def _get_stack_key(volume: Volume) -> tuple[Any, ...] | None:
    """Volumes with equal keys become the channels of one sharded array, which saves inodes."""
    if volume.channels > 1:
        return None
    grid = volume.grid
    geometry = repr((grid.shape, grid.axes, describe_axes(grid), format_grid(grid)))
    palette = None if volume.palette is None else volume.palette.tobytes()
    values = volume.dtype, volume.scale, volume.picture, palette, _choose_fill_value(volume)
    return geometry, choose_chunk_shape(volume), values


def _format_layer(layer: Layer) -> dict[str, Any]:
    names = [
        {"label-value": int(value), "name": layer.names[value]} for value in sorted(layer.names)
    ]
    optional = {
        "structure": layer.structure,
        "number": layer.number,
        "cropped": layer.cropped or None,
        "unannotated": not layer.is_annotated or None,
        "rasterized": layer.is_rasterized or None,
        "image-label": {"properties": names} if names else None,
    }
    return _drop_nulls(optional)


def _write_image(layers: Sequence[Layer], directory: Path, record: dict[str, Any]) -> None:
    volumes = [layer.volume for layer in layers]
    volume, grid = volumes[0], volumes[0].grid
    if volume.channels > 1 and volume.scale != (1, 0):
        # The step of quantized probabilities decides how closely they must sum to 1.
        record = record | {"value_scale": list(map(float, volume.scale))}
        volumes = [copy.copy(volume)]
        volumes[0].scale = (1.0, 0.0)
    has_channels = volume.channels * len(layers) > 1
    axes = [Axis("c", scale=1.0, offset=0.0)] * has_channels + describe_axes(grid)
    dtype = _write_array(volumes, [str(axis.name) for axis in axes], directory / "0")
    scale, offset = [axis.scale for axis in axes], [axis.offset for axis in axes]
    transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": offset}]
    dataset = {"path": "0", "coordinateTransformations": transforms}
    types = ["channel", *["space"] * grid.ndim][-len(axes) :]
    multiscale = {"axes": list(map(_format_axis, axes, types)), "datasets": [dataset]}
    metadata: dict[str, Any] = {"multiscales": [multiscale]}
    entries = list(map(_format_layer, layers))
    record = record | ({"stack": entries} if len(layers) > 1 else entries[0])
    if dtype.kind != "f" and not has_channels:  # OME's label images hold only integers
        metadata["image-label"] = record.pop("image-label", {})
    optional = {
        "picture": volume.picture,
        "palette": None if volume.palette is None else volume.palette.ravel().tolist(),
    }
    record |= format_grid(grid) | _drop_nulls(optional) | {"transforms": [scale, offset]}
    _write_group(directory, metadata, record)


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _format_axis(axis: Axis, axis_type: str) -> dict[str, Any]:
    orientation = axis.orientation and {"type": "anatomical", "value": axis.orientation}
    fields = {"name": axis.name, "type": axis_type, "unit": axis.unit, "orientation": orientation}
    return {key: value for key, value in fields.items() if value}


def _write_group(directory: Path, ome: dict[str, Any], record: dict[str, Any]) -> None:
    attributes = {"ome": {"version": "0.5", **ome}, **format_record_attributes(**record)}
    zarr.create_group(directory, zarr_format=3, attributes=attributes)


def _write_array(volumes: list[Volume], names: list[str], directory: Path) -> np.dtype:
    """Write the voxels in the narrowest type that holds them, since that is the fastest to scan.

    A chunk that overflows the current type restarts the array with a wider one. A 2D image format
    keeps its type, since 8-bit values may be gray levels and wider ones are not.
    """
    volume = volumes[0]
    widest = volume.dtype.newbyteorder("=") if volume.scale == (1, 0) else np.dtype(float)
    types = [candidate for candidate in _NARROW_TYPES if candidate.itemsize < widest.itemsize]
    types = [*types, widest] if volume.channels == 1 and not volume.picture else [widest]
    types = [np.dtype("u1") if candidate.kind == "b" else candidate for candidate in types]
    while True:
        try:
            _write_chunks(volumes, names, directory, types[0])
            return types[0]
        except _DtypeOverflowError as overflow:
            shutil.rmtree(directory, ignore_errors=True)  # absent if the fill value overflowed
            types = [
                candidate
                for candidate in types
                if _convert_values(overflow.args[0], volume, candidate) is not None
            ]


def _convert_values(stored: np.ndarray, volume: Volume, dtype: np.dtype) -> np.ndarray | None:
    """Return the values as `dtype`, or None if it cannot represent them."""
    if stored.dtype.kind == "f" and not np.isfinite(stored).all():
        raise InputError(volume.name, "it holds NaN or infinity", "Replace them with 0")
    values = stored
    if volume.scale != (1, 0):
        values = stored.astype(float) * volume.scale[0] + volume.scale[1]
        integers = np.rint(values)
        # Only the stored value nearest to an integer represents that integer.
        tolerance = (
            min(abs(volume.scale[0]) / 2, volume.rounding) if stored.dtype.kind != "f" else 0
        )
        is_integral = np.allclose(values, integers, _SCALE_ROUNDING, tolerance + _SCALE_ROUNDING)
        if dtype.kind != "f" and is_integral:
            values = integers
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype, copy=False)
    is_new_byte = dtype == np.uint8 and (stored.dtype != np.uint8 or volume.scale != (1, 0))
    if is_new_byte and converted.max() > 127:
        return None  # as bytes, these ids could be mistaken for gray levels
    return converted if converted is values or np.array_equal(converted, values) else None


def _convert_or_raise(stored: np.ndarray, volume: Volume, dtype: np.dtype) -> np.ndarray:
    if (converted := _convert_values(stored, volume, dtype)) is None:
        raise _DtypeOverflowError(stored.copy())
    return converted


def _choose_fill_value(volume: Volume) -> float:
    """Return the source's fill value if any chunk is absent, else the stored background."""
    if isinstance(volume, ChunkedVolume):
        steps = zip(volume.grid.shape, volume.chunk_shape, strict=True)
        chunks = math.prod(-(-n // size) for n, size in steps)
        if any(
            len(volume.list_stored_chunks(channel)) < chunks for channel in range(volume.channels)
        ):
            return volume.fill
    slope, intercept = volume.scale
    if not intercept or volume.dtype.kind not in "iu":
        return 0
    limits = np.iinfo(volume.dtype)
    return min(max(round(-intercept / slope), limits.min), limits.max)


def _write_chunks(
    volumes: list[Volume], names: list[str], directory: Path, dtype: np.dtype
) -> None:
    volume, channel_count = volumes[0], volumes[0].channels * len(volumes)
    chunk = choose_chunk_shape(volume)
    stored_fill = _choose_fill_value(volume)
    fill = _convert_or_raise(np.array([stored_fill], volume.dtype), volume, dtype).item()

    def to_array_order(channel: int, values: Triple) -> tuple[int, ...]:
        return (channel,) * (channel_count > 1) + tuple(values[axis] for axis in volume.grid.axes)

    shape, chunk_shape = to_array_order(channel_count, volume.grid.shape), to_array_order(1, chunk)
    counts = [-(-n // size) for n, size in zip(shape, chunk_shape, strict=True)]
    # Voxels stay in their source's storage order, in which the two are scored fastest.
    order = np.argsort(to_array_order(-1, (0, 1, 2))).tolist()
    sharding: dict[str, Any] = {}
    shard_writer = None
    if len(volumes) > 1:
        shard_counts = choose_shard_counts(counts)
        shard_writer = ShardWriter(directory, shard_counts, ZSTD_LEVEL)
        sharding["shards"] = tuple(np.multiply(shard_counts, chunk_shape).tolist())
        sharding["chunk_key_encoding"] = {"name": "default", "separator": "."}
    array = zarr.create_array(
        directory,
        shape=shape,
        dtype=dtype,
        chunks=chunk_shape,
        fill_value=fill,
        filters=[TransposeCodec(order=order)] * (order != sorted(order)),
        compressors=[ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()],
        dimension_names=names,
        zarr_format=3,
        config={"write_empty_chunks": True},  # the record lists every chunk that is assigned
        **sharding,
    )
    written = []
    for layer_index, volume in enumerate(volumes):
        for channel, index, voxels in iterate_nonempty_chunks(volume, chunk, stored_fill):
            position = to_array_order(layer_index + channel, index)
            block = _convert_or_raise(voxels, volume, dtype)
            if shard_writer:
                padded = np.full(chunk, fill, dtype)
                padded[tuple(map(slice, block.shape))] = block
                shard_writer.write_chunk(position, padded)
            else:
                block = block.reshape(np.take(to_array_order(1, voxels.shape), order))
                array.set_block_selection(position, block.transpose(np.argsort(order)))
            written.append(int(np.ravel_multi_index(position, counts)))
            check_limit(len(written), MAX_RECORDED_CHUNKS, "chunks that are not empty", volume.name)
    if shard_writer:
        shard_writer.write_indices()
    array.update_attributes(format_chunk_attributes(written, shape, chunk_shape))
