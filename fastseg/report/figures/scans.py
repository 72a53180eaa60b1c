"""Sample a scan's intensities at reference voxels, without loading the whole scan."""

import numpy as np

from fastseg.settings.model import Settings
from fastseg.volumes.geometry import compute_grid_transform
from fastseg.volumes.model import ChunkedVolume, Grid, GridTransform, Layer, StreamVolume, Volume
from fastseg.volumes.scans import open_scan


def read_intensities(path: str, grid: Grid, voxels: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the intensities at the (3, n) indices `voxels` of `grid`; NaN outside the scan."""
    layer = Layer(open_scan(path, settings.level))
    volume, reference = layer.volume, Volume()
    reference.name, reference.grid = "the reference", grid
    # The scan is only displayed, so it is resampled from any grid.
    transform = compute_grid_transform(
        reference, layer, resample=True, ignore_geometry=settings.ignore_geometry
    )
    indices = _transform_indices(voxels, transform, volume.grid)
    inside = is_in_bounds(indices, volume.grid.shape)
    values = np.full(len(inside), np.nan)
    if isinstance(volume, ChunkedVolume):
        values[inside] = _sample_chunks(volume, indices[:, inside])
    else:
        assert isinstance(volume, StreamVolume)
        values[inside] = _sample_stream(volume, indices[:, inside])
    return values * volume.scale[0] + volume.scale[1]


def is_in_bounds(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the (3, ...) `indices` that lie inside an array of `shape`."""
    return np.all([(i >= 0) & (i < size) for i, size in zip(indices, shape, strict=True)], axis=0)


def _transform_indices(voxels: np.ndarray, transform: GridTransform, grid: Grid) -> np.ndarray:
    if (matrix := transform.resample) is not None:
        return np.rint(matrix[:3, :3] @ voxels + matrix[:3, 3:]).astype(np.int64)
    indices = np.empty_like(voxels)
    for axis, source_axis in enumerate(transform.order):
        axis_indices = voxels[axis] - transform.offset[axis]
        indices[source_axis] = (
            grid.shape[source_axis] - 1 - axis_indices if transform.flips[axis] else axis_indices
        )
    return indices


def _sample_stream(volume: StreamVolume, indices: np.ndarray) -> np.ndarray:
    positions = np.ravel_multi_index(tuple(indices), volume.grid.shape)
    order = np.argsort(positions)
    positions, values, start = positions[order], np.empty(len(order)), 0
    for buffer in volume.iterate_buffers():
        selection = slice(*np.searchsorted(positions, [start, start + len(buffer)]))
        values[order[selection]] = buffer[positions[selection] - start]
        start += len(buffer)
    return values


def _sample_chunks(volume: ChunkedVolume, indices: np.ndarray) -> np.ndarray:
    chunks, offsets = np.divmod(indices, np.array(volume.chunk_shape)[:, None])
    values = np.full(indices.shape[1], volume.fill, float)
    counts = np.array(volume.grid.shape) // volume.chunk_shape + 1
    keys = np.ravel_multi_index(tuple(chunks), tuple(counts))
    order = np.argsort(keys)
    keys = keys[order]
    stored_chunks = volume.list_stored_chunks()
    is_required = np.isin(np.ravel_multi_index(tuple(stored_chunks.T), tuple(counts)), keys)
    for index, chunk in volume.read(stored_chunks[is_required]):
        key = np.ravel_multi_index(index, tuple(counts))
        selection = order[slice(*np.searchsorted(keys, [key, key + 1]))]
        values[selection] = chunk[tuple(offsets[:, selection])]
    return values
