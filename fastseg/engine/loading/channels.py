"""A layer's channels within a box, read once each on the volume's own grid."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import numpy as np

from fastseg import kernels
from fastseg.engine.loading.layers import AlignedLayer, list_chunks_in
from fastseg.engine.loading.scanning import get_chunk_box, scan_buffers
from fastseg.engine.loading.tensors import (
    compute_device_argmax,
    compute_device_evidence,
    iterate_tensor_buffers,
)
from fastseg.measurements.probability_sums import to_floats, to_kernel_input
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.runs import BYTES_PER_RUN, NO_RUNS, MemoryBudgetError, RunAccumulator
from fastseg.volumes.formats.tensors import TensorVolume
from fastseg.volumes.model import (
    ArrayVolume,
    ChunkedVolume,
    StreamVolume,
    Volume,
    iterate_flat_buffers,
)

TILE_VOXELS = 1 << 17  # converted at once; they stay in cache
_SLAB_VOXELS = 1 << 18  # of an array whose argmax is taken; the labels then stay in cache


class ChannelEvidence(NamedTuple):
    """What decides whether channels are a softmax, logits or neither."""

    flags: int = 0  # of `kernels.channels`
    sum_error: float = 0.0  # the largest difference between a voxel's sum and 1

    def merge_with(self, other: "ChannelEvidence") -> "ChannelEvidence":
        return ChannelEvidence(self.flags | other.flags, max(self.sum_error, other.sum_error))


class ChannelAccumulator:
    """Each voxel's sum over channels, and optionally its argmax. Ties go to the lowest channel."""

    def __init__(self, volume: Volume, box: Box, run_budget: float, with_argmax: bool) -> None:
        dtype = get_float_dtype(volume)
        if box.voxel_count * (dtype.itemsize + with_argmax * (dtype.itemsize + 2)) > (
            run_budget * BYTES_PER_RUN
        ):
            raise MemoryBudgetError
        self.argmax = np.empty(box.voxel_count * with_argmax, np.uint16)
        self._maxima = np.empty(len(self.argmax), dtype)
        self._totals = np.empty(box.voxel_count, dtype)
        self._flags = 0

    def add_tile(self, channel: int, offset: int, tile: np.ndarray) -> None:
        values, span = to_kernel_input(tile), slice(offset, offset + len(tile))
        accumulate = kernels.channels.get_accumulate_kernel(values.dtype, self._totals.dtype)
        self._flags |= accumulate(
            values, channel, self._totals[span], self._maxima[span], self.argmax[span]
        )

    def get_evidence(self) -> ChannelEvidence:
        error = max(self._totals.max(initial=1) - 1, 1 - self._totals.min(initial=1))
        return ChannelEvidence(self._flags, float(error))


def get_float_dtype(volume: Volume) -> np.dtype:
    is_narrow = volume.dtype.itemsize <= 4 and volume.scale == (1.0, 0.0)
    return np.dtype(np.float32 if is_narrow else np.float64)


def iterate_tiles(aligned: AlignedLayer, source: Box) -> Iterator[tuple[int, int, np.ndarray]]:
    """(channel, flat offset in `source`, float values), channel after channel."""
    volume = aligned.layer.volume
    channels = iterate_channels(volume, source)
    if spool := aligned.voxel_spool:
        channels = (spool.iterate_buffers(index, source) for index in range(volume.channels))
    for channel, buffers in enumerate(channels if source.voxel_count else ()):
        offset = 0
        for buffer in buffers:
            for start in range(0, len(buffer), TILE_VOXELS):
                tile = to_floats(buffer[start : start + TILE_VOXELS], volume.scale)
                if aligned.encoding.needs_sigmoid:
                    tile = 0.5 + 0.5 * np.tanh(tile.astype(get_float_dtype(volume)) / 2)
                yield channel, offset + start, tile
            offset += len(buffer)


def iterate_channels(volume: Volume, box: Box) -> Iterator[Iterator[np.ndarray]]:
    """Each channel's stored values within `box`, in C order, as consecutive 1D buffers."""
    if not box.voxel_count:
        return
    if isinstance(volume, TensorVolume):
        yield from (iterate_tensor_buffers(volume, box, index) for index in range(volume.channels))
    elif isinstance(volume, ArrayVolume):
        yield from (iterate_flat_buffers(channel[box.slices]) for channel in volume.array)
    elif isinstance(volume, ChunkedVolume):
        yield from (_read_chunk_layers(volume, box, channel) for channel in range(volume.channels))
    else:
        assert isinstance(volume, StreamVolume)
        for _, group in itertools.groupby(
            volume.iterate_channel_buffers(), key=lambda item: item[0]
        ):
            yield _crop_stream((buffer for *_, buffer in group), volume.grid.shape, box)


def read_dense(volume: Volume, box: Box) -> np.ndarray:
    """The stored values within `box`, with the channels first."""
    values = np.empty((volume.channels, box.voxel_count), volume.dtype)
    for channel, buffers in enumerate(iterate_channels(volume, box)):
        offset = 0
        for buffer in buffers:
            values[channel, offset : offset + len(buffer)] = buffer
            offset += len(buffer)
    return values.reshape(volume.channels, *box.shape)


def read_argmax(
    aligned: AlignedLayer, box: Box, run_budget: float, thread_count: int
) -> tuple[np.ndarray, ChannelEvidence]:
    """The runs of each voxel's largest channel, on the grid of `box`."""
    volume, source = aligned.layer.volume, aligned.get_source_box(box)
    if not source.voxel_count:
        return NO_RUNS, ChannelEvidence()
    depth = source.shape[0]  # a stream gives one whole channel after another
    if isinstance(volume, ArrayVolume) and not is_device_volume(volume):
        depth = math.ceil(_SLAB_VOXELS * source.shape[0] / source.voxel_count)
    slabs = [
        Box((z, *source.low[1:]), (min(z + depth, source.high[0]), *source.high[1:]))
        for z in range(source.low[0], source.high[0], depth)
    ]

    def reduce_slab(slab: Box) -> tuple[list[np.ndarray], ChannelEvidence]:
        if isinstance(volume, ArrayVolume) and volume.scale == (1.0, 0.0):
            if 4 * slab.voxel_count > run_budget * BYTES_PER_RUN:
                raise MemoryBudgetError
            labels, slab_evidence = compute_argmax(volume, slab)
            return list(scan_buffers([labels])), slab_evidence
        accumulator = ChannelAccumulator(volume, slab, run_budget, with_argmax=True)
        for tile in iterate_tiles(aligned, slab):
            accumulator.add_tile(*tile)
        return list(scan_buffers([accumulator.argmax])), accumulator.get_evidence()

    runs, evidence = RunAccumulator(source, run_budget), ChannelEvidence()
    for start in range(0, len(slabs), 64):
        group = slabs[start : start + 64]
        results = map_in_threads(reduce_slab, group, thread_count)
        for slab, (batches, slab_evidence) in zip(group, results, strict=True):
            evidence = evidence.merge_with(slab_evidence)
            for batch in batches:
                runs.add_runs(batch, slab)
    return aligned.transform_runs(
        aligned.apply_background(runs.collect_runs(), source), source, box, run_budget
    ), evidence


def is_device_volume(volume: Volume) -> TypeGuard[TensorVolume]:
    return isinstance(volume, TensorVolume) and volume.is_on_device and volume.scale == (1.0, 0.0)


def compute_argmax(volume: ArrayVolume, box: Box) -> tuple[np.ndarray, ChannelEvidence]:
    """Return the flat argmax over the channels within `box`, which are read once."""
    if is_device_volume(volume):
        evidence = ChannelEvidence(*compute_device_evidence(volume, box))
        return compute_device_argmax(volume, box), evidence
    index = (slice(None), *box.slices)
    if isinstance(volume, TensorVolume):  # bfloat16, as its bits
        values = volume.tensor.view(volume.tensor.new_empty(0).short().dtype).numpy()[index]
    elif volume.dtype in (np.bool_, np.float16):
        values = volume.array[index].view(f"u{volume.dtype.itemsize}")
    elif volume.dtype in (np.uint8, np.int64, np.float32, np.float64):
        values = volume.array[index]
    else:
        values = volume.array[index].astype(get_float_dtype(volume))
    values = values.reshape(*values.shape[:2], -1)
    if (
        min(values.strides) < 0
        or not values.flags.aligned
        or any(stride % values.itemsize for stride in values.strides)
    ):
        values = values.copy()
    strides = tuple(stride // values.itemsize for stride in values.strides)
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    data = np.lib.stride_tricks.as_strided(values, (span,), (values.itemsize,), writeable=False)
    labels = np.empty(box.voxel_count, np.uint16)
    reduce_channels = kernels.argmax.get_argmax_kernel(values.dtype)
    return labels, ChannelEvidence(*reduce_channels(data, values.shape, strides, labels))


def _read_chunk_layers(volume: ChunkedVolume, box: Box, channel: int) -> Iterator[np.ndarray]:
    stored, depth = list_chunks_in(volume, box, channel), volume.chunk_shape[0]
    for index in range(box.low[0] // depth, (box.high[0] - 1) // depth + 1):
        layer = Box((index * depth, *box.low[1:]), ((index + 1) * depth, *box.high[1:]))
        slab = layer.intersect(box)
        values = np.full(slab.shape, volume.fill, volume.dtype)
        for chunk_index, chunk in volume.read(stored[stored[:, 0] == index], channel):
            extent = get_chunk_box(volume, chunk_index)
            shared = extent.intersect(slab)
            values[shared.get_slices_in(slab)] = chunk[shared.get_slices_in(extent)]
        yield values.reshape(-1)


def _crop_stream(
    buffers: Iterator[np.ndarray], shape: tuple[int, int, int], box: Box
) -> Iterator[np.ndarray]:
    """Read to the end even past `box`, so that the checksum is verified."""
    if box.shape == shape:
        yield from buffers
        return
    area, z = shape[1] * shape[2], 0
    pending: list[np.ndarray] = []
    for buffer in buffers:
        pending.append(buffer.copy())
        if plane_count := sum(map(len, pending)) // area:
            planes, *pending = np.split(np.concatenate(pending), [plane_count * area])
            slab = Box((z, 0, 0), (z + plane_count, *shape[1:]))
            yield planes.reshape(slab.shape)[box.intersect(slab).get_slices_in(slab)].ravel()
            z += plane_count
