"""A volume that exists only as runs, such as a rasterized contour."""

from collections.abc import Iterator

import numpy as np

from fastseg.volumes.model import Grid, StreamVolume


class RunVolume(StreamVolume):
    """Scoring reads `runs` directly. Only conversion decodes them, one plane at a time."""

    def __init__(self, runs: np.ndarray, grid: Grid, name: str) -> None:
        self.runs = runs  # sorted, disjoint int64 rows of (start, stop, id), in flat indices
        self.grid, self.name = grid, name
        id_range = int(runs[:, 2].min(initial=0)), int(runs[:, 2].max(initial=0))
        self.dtype = np.result_type(*map(np.min_scalar_type, id_range))

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        plane_size = self.grid.voxels // self.grid.shape[0]
        starts, stops, _ = self.runs.T.copy()
        for low in range(0, self.grid.voxels, plane_size):
            high = low + plane_size
            runs = self.runs[stops.searchsorted(low, "right") : starts.searchsorted(high)]
            edges = np.concatenate([[low], runs[:, :2].ravel().clip(low, high), [high]])
            values = np.zeros(len(edges) - 1, self.dtype)
            values[1::2] = runs[:, 2]
            yield np.repeat(values, np.diff(edges))
