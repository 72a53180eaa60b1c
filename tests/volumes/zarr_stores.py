"""Writes Zarr stores with zarr itself, and reads volumes back whole."""

import numpy as np
import zarr

from fastseg.volumes.zarr.store import open_zarr


def make_blobs(shape=(11, 14, 19), dtype="uint8", seed=0, fill=0):
    """Noise in two boxes, so that some chunks are stored and others are not."""
    generator = np.random.default_rng(seed)
    array = np.full(shape, fill, dtype)
    for box in (
        tuple(slice(0, size // 3 + 1) for size in shape),
        tuple(slice(size - size // 3 - 1, size) for size in shape),
    ):
        array[box] = generator.integers(0, 4, array[box].shape)
    return array


def save_array(store, array, chunks=(4, 5, 6), **options):
    options.setdefault("fill_value", 0)
    stored = zarr.create_array(
        store, shape=array.shape, dtype=array.dtype, chunks=chunks, **options
    )
    stored[...] = array
    return stored


def save_ome(path, levels, axes, transforms, *, version="0.5", outer=None, extra=None):
    """`axes` holds (name, type, unit); `transforms` holds a list for each level."""
    multiscale = {
        "axes": [
            {key: value for key, value in zip(("name", "type", "unit"), axis, strict=True) if value}
            for axis in axes
        ],
        "datasets": [
            {"path": f"s{number}", "coordinateTransformations": level_transforms}
            for number, level_transforms in enumerate(transforms)
        ],
    }
    if outer:
        multiscale["coordinateTransformations"] = outer
    group = create_ome_group(path, {"multiscales": [multiscale], **(extra or {})}, version)
    for number, array in enumerate(levels):
        chunks = (4,) * array.ndim
        group.create_array(f"s{number}", data=array, chunks=chunks, fill_value=0)
    return group


def create_ome_group(path, metadata, version):
    attributes = {"ome": {"version": version, **metadata}} if version == "0.5" else metadata
    return zarr.create_group(path, zarr_format=3 if version == "0.5" else 2, attributes=attributes)


def open_volume(source, level=0):
    return open_zarr(source, level=level).layers[0].volume


def read_whole_array(volume, channel=0):
    """A chunked volume's voxels, with their axes as users see them."""
    array = np.full(volume.grid.shape, volume.fill, volume.dtype)
    for index, chunk in volume.read(volume.list_stored_chunks(channel), channel):
        assert chunk.flags.c_contiguous and chunk.ndim == 3 and chunk.dtype == volume.dtype
        steps = zip(index, volume.chunk_shape, strict=True)
        region = array[
            tuple(slice(position * size, (position + 1) * size) for position, size in steps)
        ]
        region[...] = chunk[: region.shape[0], : region.shape[1], : region.shape[2]]
    axes = volume.grid.axes
    return array.transpose(axes) if len(axes) == 3 else array.transpose(0, *axes)[0]


def list_chunk_files(path):
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and file.name != "zarr.json" and not file.name.startswith(".")
    )
