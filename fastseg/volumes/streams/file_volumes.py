"""Volumes that stream their voxels from a `Payload`."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from zlib_ng import zlib_ng

from fastseg.volumes.limits import (
    MAX_LAYERS,
    check_dtype,
    check_limit,
    check_shape,
)
from fastseg.volumes.model import Grid, StreamVolume
from fastseg.volumes.streams.payload import Payload


class FileVolume(StreamVolume):
    """A volume stored contiguously in a file, one channel after another."""

    def __init__(
        self, name: str, grid: Grid, dtype: np.dtype, payload: Payload, channels: int = 1
    ) -> None:
        check_dtype(dtype, name)
        check_shape((channels, *grid.shape), name)
        check_limit(channels, MAX_LAYERS, "channels", name)
        payload.check_size(channels * grid.voxels * dtype.itemsize, name)
        self.name = name
        self.grid = grid
        self.dtype = dtype
        self.channels = channels
        self.payload = payload

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        return self.payload.read_values(self.dtype, self.channels * self.grid.voxels, self.name)


class InterleavedVolume(FileVolume):
    """A volume stored with the channel as its fastest axis."""

    @cached_property
    def _compressed_channels(self) -> list[list[bytes]]:
        """Each channel's buffers, compressed, so that n channels cost one pass and not n."""
        compressed_channels: list[list[bytes]] = [[] for _ in range(self.channels)]
        count = self.channels * self.grid.voxels
        step = self.channels * (1 << 12)
        for buffer in self.payload.read_values(self.dtype, count, self.name, step):
            for channel, buffers in enumerate(compressed_channels):
                buffers.append(zlib_ng.compress(buffer[channel :: self.channels].tobytes(), 1))
        return compressed_channels

    def iterate_channel(self, channel: int) -> Iterator[np.ndarray]:
        if self.channels == 1:
            return super().iterate_buffers()
        buffers = map(zlib_ng.decompress, self._compressed_channels[channel])
        return (np.frombuffer(buffer, self.dtype) for buffer in buffers)

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        for channel in range(self.channels):
            yield from self.iterate_channel(channel)


class ChannelVolume(StreamVolume):
    """One channel of an interleaved file."""

    def __init__(self, source: InterleavedVolume, channel: int) -> None:
        self.name, self.grid, self.dtype = source.name, source.grid, source.dtype
        self._source = source
        self._channel = channel

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        return self._source.iterate_channel(self._channel)
