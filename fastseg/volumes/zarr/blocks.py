"""Split a volume into the chunks of a new store, with one block in memory at a time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastseg.volumes.model import ChunkedVolume, StreamVolume, Triple, Volume, to_triple

BLOCK_BYTES = 1 << 27
# Smaller chunks cost more in files than they save in voxels; larger ones leave the cache.
_CHUNK_SHAPES = [
    *((64, 64, 64), (32, 64, 128), (16, 128, 128), (4, 256, 256)),
    *((1, 512, 512), (1, 64, 4096), (1, 1, 1 << 18)),
]

# A channel, the position of the block's first voxel, and its voxels.
Block = tuple[int, Triple, np.ndarray]


def choose_chunk_shape(volume: Volume) -> Triple:
    """Return a cube, or a flatter shape if the volume is thin or a block would be too large."""
    shape = volume.grid.shape
    source_chunk = math.prod(volume.chunk_shape) if isinstance(volume, ChunkedVolume) else 0
    max_voxel_count = max(BLOCK_BYTES // volume.dtype.itemsize, 2 * source_chunk)
    for candidate in _CHUNK_SHAPES:
        chunk = to_triple(map(min, candidate, shape))
        if (
            candidate[0] < 2 * shape[0]
            and math.prod(_compute_block_shape(volume, chunk)) <= max_voxel_count
        ):
            break
    return chunk


def _compute_block_shape(volume: Volume, chunk: Triple) -> Triple:
    """Return the smallest multiple of `chunk` that covers one read of the source."""
    shape = volume.grid.shape
    if isinstance(volume, ChunkedVolume):
        read_shape = volume.chunk_shape
    else:
        read_shape = 1, shape[1] if chunk[0] > 1 else 1, shape[2] if chunk[:2] != (1, 1) else 1
    return to_triple(np.minimum(-(-np.array(read_shape) // chunk) * chunk, shape).tolist())


def iterate_nonempty_chunks(volume: Volume, chunk: Triple, fill: float) -> Iterator[Block]:
    """Yield each chunk that differs from `fill`, with its index. Edge chunks are clipped."""
    size = _compute_block_shape(volume, chunk)
    read_blocks: Any = (
        _read_chunked_blocks if isinstance(volume, ChunkedVolume) else _read_stream_blocks
    )
    for channel, origin, block in read_blocks(volume, size):
        for z in range(0, len(block), chunk[0]):
            slab = block[z : z + chunk[0]]
            is_occupied = (slab.min(axis=0) != fill) | (slab.max(axis=0) != fill)
            for axis in (0, 1):
                starts = np.arange(0, is_occupied.shape[axis], chunk[axis + 1])
                is_occupied = np.logical_or.reduceat(is_occupied, starts, axis)
            for y, x in (np.argwhere(is_occupied) * chunk[1:]).tolist():
                index = to_triple((np.add(origin, (z, y, x)) // chunk).tolist())
                yield channel, index, slab[:, y : y + chunk[1], x : x + chunk[2]]


def _read_stream_blocks(volume: StreamVolume, size: Triple) -> Iterator[Block]:
    shape = volume.grid.shape
    buffer = np.empty(math.prod(size), volume.dtype.newbyteorder("="))
    source_buffers, remaining = volume.iterate_buffers(), buffer[:0]
    starts = [range(0, n, step) for n, step in zip(shape, size, strict=True)]
    for channel, *origin in itertools.product(range(volume.channels), *starts):
        extent = _clip_block_shape(origin, size, shape)
        offset, voxel_count = 0, math.prod(extent)
        while offset < voxel_count:
            remaining = remaining if len(remaining) else next(source_buffers)
            copied, remaining = remaining[: voxel_count - offset], remaining[voxel_count - offset :]
            buffer[offset : offset + len(copied)] = copied
            offset += len(copied)
        yield channel, to_triple(origin), buffer[:voxel_count].reshape(extent)
    for _ in source_buffers:  # the checksum is verified at the end
        pass


def _read_chunked_blocks(volume: ChunkedVolume, size: Triple) -> Iterator[Block]:
    shape, source_chunk_shape = volume.grid.shape, volume.chunk_shape
    for channel in range(volume.channels):
        sources = defaultdict(list)
        for index in volume.list_stored_chunks(channel).tolist():
            origin_ranges = [
                range(position * length // step * step, min((position + 1) * length, end), step)
                for position, length, step, end in zip(
                    index, source_chunk_shape, size, shape, strict=True
                )
            ]
            for origin in itertools.product(*origin_ranges):
                sources[origin].append(index)
        for origin, indices in sources.items():
            block = np.full(
                _clip_block_shape(origin, size, shape), volume.fill, volume.dtype.newbyteorder("=")
            )
            for index, source_chunk in volume.read(np.array(indices), channel):
                shift = np.multiply(index, source_chunk_shape) - origin
                low = np.maximum(shift, 0)
                high = np.minimum(shift + source_chunk.shape, block.shape)
                source_slices = tuple(map(slice, low - shift, high - shift))
                block[tuple(map(slice, low, high))] = source_chunk[source_slices]
            yield channel, to_triple(origin), block


def _clip_block_shape(origin: Iterable[int], size: Triple, shape: Triple) -> Triple:
    return to_triple(
        min(step, n - position) for position, step, n in zip(origin, size, shape, strict=True)
    )
