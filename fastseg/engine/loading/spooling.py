"""Keeps a sequential file's content in a temporary file, so that all blocks share one pass."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastseg.engine.loading.scanning import scan_buffers
from fastseg.kernels.columns import LABEL, START, STOP
from fastseg.rle.box import Box
from fastseg.rle.runs import RunAccumulator
from fastseg.spools import SpoolFile
from fastseg.volumes.model import StreamVolume, Triple

# A batch holds its runs' starts relative to the first, then their lengths, then their labels, each
# in the narrowest integer type. The index has these columns for each batch, then the 3 item sizes.
_FIRST_VOXEL, _LAST_VOXEL, _RUN_COUNT, _OFFSET, _ITEM_SIZES = range(5)
_READ_VOXELS = 1 << 18


@dataclass(frozen=True)
class VoxelSpool:
    """One volume's stored values. They are too many to send, so it unpickles as None."""

    spool_file: SpoolFile
    volume: StreamVolume
    offset: int

    @classmethod
    def from_volume(cls, volume: StreamVolume, spool_file: SpoolFile) -> "VoxelSpool":
        size = volume.channels * volume.grid.voxels * volume.dtype.itemsize
        start = offset = spool_file.reserve_bytes(size)
        for buffer in volume.iterate_buffers():
            spool_file.write_bytes(offset, buffer.astype(volume.dtype, copy=False).tobytes())
            offset += len(buffer) * volume.dtype.itemsize
        return cls(spool_file, volume, start)

    def iterate_buffers(self, channel: int, box: Box) -> Iterator[np.ndarray]:
        """Yield one channel's values within `box`, in C order."""
        (depth, height, width), dtype = self.volume.grid.shape, self.volume.dtype
        row_step, row_bytes = max(_READ_VOXELS // width, 1), width * dtype.itemsize
        for z in range(box.low[0], box.high[0]):
            for y in range(box.low[1], box.high[1], row_step):
                offset = self.offset + ((channel * depth + z) * height + y) * row_bytes
                size = min(row_step, box.high[1] - y) * row_bytes
                values = np.frombuffer(self.spool_file.read_bytes(offset, size), dtype)
                yield values.reshape(-1, width)[:, box.slices[2]].flatten()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(frozen=True)
class RunSpool:
    """One volume's runs. Its pickle contains the indexed batches, since the file is local."""

    spool_file: SpoolFile
    shape: Triple
    index: np.ndarray
    box: Box  # the part that may be read

    @classmethod
    def from_volume(cls, volume: StreamVolume, spool_file: SpoolFile) -> "RunSpool":
        index = []
        for runs in filter(len, scan_buffers(volume.iterate_buffers(), volume)):
            starts, stops, labels = runs.T
            columns = [_narrow_integers(x) for x in (starts - starts[0], stops - starts, labels)]
            data = b"".join(column.tobytes() for column in columns)
            spool_file.write_bytes(offset := spool_file.reserve_bytes(len(data)), data)
            index.append([starts[0], stops[-1] - 1, len(runs), offset])
            index[-1] += [column.itemsize for column in columns]
        shape = volume.grid.shape
        return cls(
            spool_file, shape, np.array(index, np.int64).reshape(-1, 7), Box.from_shape(shape)
        )

    def restrict_to(self, box: Box) -> "RunSpool":
        """The index stays a view, since a copy for each task would grow quadratically."""
        area = self.shape[1] * self.shape[2]
        start = self.index[:, _LAST_VOXEL].searchsorted(box.low[0] * area)
        stop = self.index[:, _FIRST_VOXEL].searchsorted(box.high[0] * area)
        return replace(self, index=self.index[start:stop], box=box)

    def read_runs(self, box: Box, run_budget: float) -> np.ndarray:
        """Return the runs within `box`, on its own grid."""
        accumulator, volume_box = RunAccumulator(box, run_budget), Box.from_shape(self.shape)
        for row in self.restrict_to(box)._select_batches().tolist():
            data, count, sizes = self._read_batch(row), row[_RUN_COUNT], row[_ITEM_SIZES:]
            starts, lengths, labels = (
                np.frombuffer(data, f"i{size}", count, count * sum(sizes[:column]))
                for column, size in enumerate(sizes)
            )
            selected = self._select_runs(starts, row[_FIRST_VOXEL], row[_LAST_VOXEL], box)
            runs = np.empty((len(starts := starts[selected]), 3), np.int64)
            runs[:, START] = starts + np.int64(row[_FIRST_VOXEL])
            runs[:, STOP], runs[:, LABEL] = runs[:, START] + lengths[selected], labels[selected]
            accumulator.add_runs(runs, volume_box)
        return accumulator.collect_runs()

    def _select_runs(
        self, starts: np.ndarray, first_voxel: int, last_voxel: int, box: Box
    ) -> np.ndarray | slice:
        """Index at least a batch's runs in `box`, so that a small box of noise decodes few."""
        _, height, width = self.shape
        if 8 * (last_voxel - first_voxel) > len(starts) * width:
            return slice(None)  # searching for each image row would cost more
        z, y = np.divmod(np.arange(first_voxel // width, last_voxel // width + 1), height)
        is_inside = (z >= box.low[0]) & (z < box.high[0]) & (y >= box.low[1]) & (y < box.high[1])
        offsets = (z * height + y)[is_inside] * width - first_voxel
        ends = np.clip([offsets + box.low[2], offsets + box.high[2] - 1], 0, starts[-1])
        low, high = starts.searchsorted(ends.astype(starts.dtype), "right")
        # Each row begins with the last run that starts at or before it, unless that is selected.
        counts = high - np.maximum(low - 1, np.append(0, high)[:-1])
        return np.arange(counts.sum()) + np.repeat(high - np.cumsum(counts), counts)

    def _select_batches(self) -> np.ndarray:
        """Return the index of the batches with an image row in `box`."""
        (_, height, width), (low, high) = self.shape, self.box
        first_z, first_y = np.divmod(self.index[:, _FIRST_VOXEL] // width, height)
        last_z, last_y = np.divmod(self.index[:, _LAST_VOXEL] // width, height)
        first_z, last_z = first_z + (first_y >= high[1]), last_z - (last_y < low[1])
        return self.index[np.maximum(first_z, low[0]) <= np.minimum(last_z, high[0] - 1)]

    def _read_batch(self, row: list[int]) -> bytes:
        return self.spool_file.read_bytes(row[_OFFSET], row[_RUN_COUNT] * sum(row[_ITEM_SIZES:]))

    def __reduce__(self) -> tuple[Any, ...]:
        index = self._select_batches()
        batches = list(map(self._read_batch, index.tolist()))
        index[:, _OFFSET] = np.cumsum([0, *map(len, batches)])[:-1]
        return _restore_spool, (b"".join(batches), self.shape, index, self.box)


def _restore_spool(data: bytes, shape: Triple, index: np.ndarray, box: Box) -> RunSpool:
    return RunSpool(SpoolFile(io.BytesIO(data)), shape, index, box)


def _narrow_integers(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(min(int(values.min()), -1 - int(values.max()), -1)))
