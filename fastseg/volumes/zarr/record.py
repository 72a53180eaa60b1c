"""The metadata that fastseg writes to its stores, under the attribute `fastseg`."""

import dataclasses
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.formats.grids import is_usable_affine
from fastseg.volumes.model import Grid
from fastseg.volumes.zarr.layout import Layout

FORMAT_VERSION = 2  # version 1 lacks some optional keys, and is read by the same code
MAX_RECORDED_CHUNKS = 1 << 25


def read_fastseg_record(attributes: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the record in a node's attributes; empty if fastseg did not write the node."""
    record = attributes.get("fastseg", {})
    if record and record["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            name,
            f"it is in version {record['format_version']} of fastseg's format, "
            f"and this release reads versions 1 to {FORMAT_VERSION}",
            "Upgrade fastseg",
        )
    return record


def format_record_attributes(**record: Any) -> dict[str, Any]:
    return {"fastseg": {"format_version": FORMAT_VERSION, **record}}


def format_grid(grid: Grid) -> dict[str, Any]:
    """Format the geometry that OME-Zarr 0.5 cannot express, such as rotation."""
    columns = _list_affine_columns(grid)
    coordinates = [grid.coordinates[axis] for axis in grid.axes] if grid.coordinates else []
    return {
        "affine": None if grid.affine is None else grid.affine[:, columns].tolist(),
        "alternate_affines": [affine[:, columns].tolist() for affine in grid.alternate_affines],
        "oriented": grid.oriented,
        "named_axes": grid.xyz is not None,
        "axis_names": grid.axis_names,
        "coordinates": [
            None if values is None else [values.dtype.kind, values.astype(str).tolist()]
            for values in coordinates
        ],
    }


def parse_grid(grid: Grid, record: dict[str, Any], transforms: list[list[float]]) -> Grid:
    """Add to `grid`, which OME's scale and translation `transforms` gave, what was recorded."""
    names = record.get("axis_names")
    xyz = grid.xyz if record["named_axes"] else None
    grid = dataclasses.replace(grid, xyz=xyz, axis_names=names and tuple(names))
    if transforms != record["transforms"]:
        return grid  # another program has changed the geometry, or added this level

    def parse_affine(rows: Any) -> np.ndarray:
        affine = np.empty((4, 4))
        affine[:, _list_affine_columns(grid)] = np.array(rows, float).reshape(4, 4)
        if not is_usable_affine(affine):
            raise ValueError("its affine is singular or not finite")
        return affine

    coordinates = {
        axis: np.array(entry[1], {"f": "f8", "M": "M8"}.get(entry[0], "U"))
        for axis, entry in zip(grid.axes, record.get("coordinates", ()), strict=False)
        if entry
    }
    return dataclasses.replace(
        grid,
        affine=None if record["affine"] is None else parse_affine(record["affine"]),
        alternate_affines=tuple(map(parse_affine, record.get("alternate_affines", ()))),
        oriented=record["affine"] is None or record["oriented"],
        coordinates=tuple(map(coordinates.get, range(3))) if coordinates else None,
    )


def _list_affine_columns(grid: Grid) -> list[int]:
    """A recorded affine's columns follow the array's axes; the first is a 2D image's normal."""
    return [*[0][: 3 - grid.ndim], *grid.axes, 3]


def format_chunk_attributes(
    written: list[int], shape: tuple[int, ...], chunk: tuple[int, ...]
) -> dict[str, Any]:
    """Records chunks, given by their flat indices, as the starts and lengths of runs."""
    flat = np.sort(np.array(written, np.int64))
    firsts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    runs = np.column_stack([flat[firsts], np.diff(firsts, append=len(flat))])
    # As text, because zarr would give each number of a list a line of its own.
    return format_record_attributes(
        shape=shape, chunk_shape=chunk, stored=" ".join(map(str, runs.ravel()))
    )


def parse_recorded_chunks(attributes: dict[str, Any], layout: Layout, name: str) -> np.ndarray:
    """Return the sorted flat indices of the chunks that were written."""
    record = read_fastseg_record(attributes, name)
    geometry = tuple(record.get("shape", ())), tuple(record.get("chunk_shape", ()))
    if geometry != (layout.shape, layout.codec.shape):  # tools that rechunk copy attributes
        return np.empty(0, np.int64)
    starts, lengths = np.array(record["stored"].split(), np.int64).reshape(-1, 2).T
    if lengths.sum(dtype=float) > MAX_RECORDED_CHUNKS:
        raise ValueError(f"it records over {MAX_RECORDED_CHUNKS:,} chunks")
    flat = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    np.unravel_index(flat, layout.chunks)  # refuses any outside the array
    return flat
