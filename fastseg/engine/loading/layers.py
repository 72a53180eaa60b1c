"""A layer with its transform to the reference's grid, read one box at a time."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.engine.loading.scanning import read_stored_runs
from fastseg.engine.loading.spooling import RunSpool, VoxelSpool
from fastseg.kernels.columns import LABEL
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.runs import NO_RUNS, STORED_ZERO, invert_runs, move_runs, reorient_runs, sort_runs
from fastseg.spools import SpoolFile
from fastseg.volumes.model import ArrayVolume, ChunkedVolume, GridTransform, Layer, StreamVolume
from fastseg.volumes.run_volume import RunVolume


class Encoding(NamedTuple):
    """How a layer's values become labels."""

    kind: Literal["ids", "probability", "exclusive", "independent"] = "ids"
    background: int | None = 0  # the id, or the exclusive channel, that is no label
    is_inferred: bool = False  # the values must confirm `kind`
    takes_argmax: bool = False  # otherwise each channel is compared with a threshold
    needs_sigmoid: bool = False


PLAIN_IDS = Encoding()


@dataclass(frozen=True)
class AlignedLayer:
    layer: Layer
    transform: GridTransform
    encoding: Encoding
    stored_chunks: np.ndarray | None = None  # of a chunked volume that is not huge and dense
    # A sequential file that is read in blocks has one of these.
    run_spool: RunSpool | None = None
    voxel_spool: VoxelSpool | None = None

    @classmethod
    def from_layer(
        cls, layer: Layer, transform: GridTransform, encoding: Encoding = PLAIN_IDS
    ) -> "AlignedLayer":
        volume = layer.volume
        if not isinstance(volume, ChunkedVolume) or volume.is_huge_and_dense:
            return cls(layer, transform, encoding)
        stored = [volume.list_stored_chunks(channel) for channel in range(volume.channels)]
        chunks = np.unique(np.vstack(stored), axis=0) if stored[1:] else stored[0]
        return cls(layer, transform, encoding, chunks)

    @property
    def has_unstored_foreground(self) -> bool:
        """Whether a chunk that is not stored may be more than background."""
        volume = self.layer.volume
        is_filled = isinstance(volume, ChunkedVolume) and bool(volume.fill or volume.scale[1])
        return is_filled or self.encoding != PLAIN_IDS

    @property
    def is_sequential(self) -> bool:
        """Whether it can only be read from the start of a file."""
        volume = self.layer.volume
        return isinstance(volume, StreamVolume) and not isinstance(volume, ArrayVolume | RunVolume)

    def write_spool(self, spool_file: SpoolFile) -> "AlignedLayer":
        """Return a copy that can read any box without reading the whole file again."""
        if not self.is_sequential:
            return self
        volume = self.layer.volume
        assert isinstance(volume, StreamVolume)
        if volume.channels == 1 and self.encoding.kind == "ids":
            return replace(self, run_spool=RunSpool.from_volume(volume, spool_file))
        return replace(self, voxel_spool=VoxelSpool.from_volume(volume, spool_file))

    def read_runs(
        self, box: Box, run_budget: float = math.inf, thread_count: int = 1
    ) -> np.ndarray:
        """Return the runs within a box of the reference's grid, on the box's own grid."""
        volume = self.layer.volume
        if (
            self.transform.as_stored
            and box == Box.from_shape(volume.grid.shape)
            and not self.run_spool
        ):
            runs = read_stored_runs(volume, box, self._find_chunks(box), run_budget, thread_count)
            return self.apply_background(runs, box)
        source = self.get_source_box(box)
        if not source.voxel_count:
            return NO_RUNS
        if self.run_spool:
            runs = self.run_spool.read_runs(source, run_budget)
        else:
            chunks = self.restrict_to(box)._find_chunks(source)
            runs = read_stored_runs(volume, source, chunks, run_budget, thread_count)
        return self.transform_runs(self.apply_background(runs, source), source, box, run_budget)

    def _find_chunks(self, source: Box) -> np.ndarray | None:
        volume = self.layer.volume
        if self.stored_chunks is None and isinstance(volume, ChunkedVolume):
            return list_chunks_in(volume, source)
        return self.stored_chunks

    def apply_background(self, runs: np.ndarray, source: Box) -> np.ndarray:
        """Convert runs of the non-zero ids to runs of all ids but `encoding.background`."""
        if self.encoding.background == 0:
            return runs
        zeros = invert_runs(runs, source)
        zeros[:, LABEL] = STORED_ZERO
        return sort_runs(np.concatenate([runs[runs[:, LABEL] != self.encoding.background], zeros]))

    def transform_runs(
        self, runs: np.ndarray, source: Box, box: Box, run_budget: float
    ) -> np.ndarray:
        """Convert runs from the grid of `source`, the result of `get_source_box`, to `box`."""
        transform = self.transform
        if transform.resample is None:
            runs = reorient_runs(runs, source.shape, transform.order, transform.flips, run_budget)
            return move_runs(runs, self._get_extent().intersect(box), box)
        covered = Box.enclose_boxes(self._transform_boxes(np.array([source]))).intersect(box)
        if not (len(runs) and covered.voxel_count):
            return NO_RUNS
        matrix = np.ascontiguousarray(transform.resample, np.float64)
        runs = kernels.regrid.resample_runs(
            runs, source.shape, source.low, matrix, covered.shape, covered.low
        )
        return move_runs(runs, covered, box)

    def transform_runs_back(self, runs: np.ndarray, box: Box, run_budget: float) -> np.ndarray:
        """The inverse of `transform_runs`, for a layer that is not resampled."""
        extent, order = (
            self._get_extent().intersect(box),
            to_int_triple(np.argsort(self.transform.order)),
        )
        runs = move_runs(runs, box, extent) if extent.voxel_count else NO_RUNS
        flips = tuple(self.transform.flips[axis] for axis in order)
        return reorient_runs(runs, extent.shape, order, flips, run_budget)

    def transform_array(self, values: np.ndarray, box: Box) -> np.ndarray:
        """As `transform_runs`, for an array. Voxels that the layer does not cover are 0."""
        transform = self.transform
        if transform.resample is not None:
            from scipy.ndimage import affine_transform

            matrix, shift = transform.resample[:3, :3], transform.resample[:3, 3]
            offset = matrix @ box.low + shift - self.get_source_box(box).low
            offset += kernels.regrid.HALF - 0.5
            return affine_transform(
                values, matrix, offset, box.shape, order=0, mode="grid-constant"
            )
        values = np.flip(values.transpose(transform.order), tuple(np.flatnonzero(transform.flips)))
        if values.shape == box.shape:
            return values
        padded = np.zeros(box.shape, values.dtype)
        padded[self._get_extent().intersect(box).get_slices_in(box)] = values
        return padded

    def get_source_box(self, box: Box) -> Box:
        """Return the box of the volume's own grid that a box of the reference's grid needs."""
        transform, shape = self.transform, self.layer.volume.grid.shape
        if transform.resample is not None:
            bounds = _map_boxes(transform.resample, np.array([box]))
            return Box.enclose_boxes(bounds).intersect(Box.from_shape(shape))
        covered = box.intersect(self._get_extent())
        low, high = [0, 0, 0], [0, 0, 0]
        for axis, source_axis in enumerate(transform.order):
            start, stop = (corner[axis] - transform.offset[axis] for corner in covered)
            if transform.flips[axis]:
                start, stop = shape[source_axis] - stop, shape[source_axis] - start
            low[source_axis], high[source_axis] = start, stop
        return Box(to_int_triple(low), to_int_triple(high))

    def restrict_to(self, box: Box) -> "AlignedLayer":
        """Return a copy that lists only the stored chunks needed for `box`."""
        volume, chunks = self.layer.volume, self.stored_chunks
        if self.run_spool:
            return replace(self, run_spool=self.run_spool.restrict_to(self.get_source_box(box)))
        if chunks is None or not isinstance(volume, ChunkedVolume):
            return self
        return replace(self, stored_chunks=select_chunks(volume, chunks, self.get_source_box(box)))

    def list_stored_boxes(self) -> np.ndarray:
        """Return (n, [low, high], 3) boxes of the reference's grid that cover all stored voxels."""
        volume = self.layer.volume
        if self.stored_chunks is None or not isinstance(volume, ChunkedVolume):
            return self._transform_boxes(np.array([Box.from_shape(volume.grid.shape)]))
        starts = self.stored_chunks * volume.chunk_shape
        stops = np.minimum(starts + volume.chunk_shape, volume.grid.shape)
        return self._transform_boxes(np.stack([starts, stops], axis=1))

    def _get_extent(self) -> Box:
        offset, order, shape = (
            self.transform.offset,
            self.transform.order,
            self.layer.volume.grid.shape,
        )
        return Box(offset, to_int_triple(offset[axis] + shape[order[axis]] for axis in range(3)))

    def _transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        transform = self.transform
        if transform.resample is not None:
            return _map_boxes(np.linalg.inv(transform.resample), boxes)
        permuted = boxes[:, :, list(transform.order)]
        flipped = self._get_extent().shape - permuted[:, ::-1]
        return np.where(transform.flips, flipped, permuted) + transform.offset


def list_chunks_in(volume: ChunkedVolume, box: Box, channel: int = 0) -> np.ndarray:
    """Return the stored chunks that intersect `box`, which is not empty."""
    if not volume.is_huge_and_dense:
        return select_chunks(volume, volume.list_stored_chunks(channel), box)
    first, last = np.array([box.low, np.subtract(box.high, 1)]) // volume.chunk_shape
    return volume.select_stored_chunks(np.argwhere(np.ones(last + 1 - first)) + first, channel)


def select_chunks(volume: ChunkedVolume, chunk_indices: np.ndarray, box: Box) -> np.ndarray:
    """Return the chunks that intersect `box`."""
    starts = chunk_indices * volume.chunk_shape
    return chunk_indices[
        ((starts < box.high) & (starts + volume.chunk_shape > box.low)).all(axis=1)
    ]


def _map_boxes(matrix: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return boxes that contain every voxel to which `matrix` may map a part of `boxes`."""
    corner_indices = np.array(list(itertools.product((0, 1), repeat=3)))
    points = (boxes[:, corner_indices, range(3)] - 0.5) @ matrix[:3, :3].T + matrix[:3, 3]
    bounds = np.stack([np.floor(points.min(axis=1)), np.ceil(points.max(axis=1)) + 1], axis=1)
    return bounds.clip(-(2**40), 2**40).astype(np.int64)
