"""Map a chunked array with any number of axes to a 3D volume with channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastseg.volumes.arrays import split_channels
from fastseg.volumes.model import Grid, Triple, to_triple


def infer_axes(shape: tuple[int, ...], name: str) -> tuple[list[int], int | None]:
    """Return the spatial axes and the channel axis that `split_channels` keeps."""
    channels, sizes = split_channels(shape, name)
    kept = (channels, *sizes) if channels > 1 else sizes
    last = max(axis for axis in range(len(shape)) if shape[axis : axis + len(kept)] == kept)
    first = last + (channels > 1)
    return list(range(first, first + len(sizes))), last if channels > 1 else None


class AxisMap:
    """Two or three axes are spatial. One more may hold channels, and the rest have length 1."""

    def __init__(
        self, order: Sequence[int], space: list[int], channel_axis: int | None, chunk: Sequence[int]
    ) -> None:
        self._order = order  # the array's axes, slowest in storage first
        self._space = [axis for axis in order if axis in space]
        self._leading_axis_count = 3 - len(space)  # the leading axis that a 2D image gains
        self._channel_axis = channel_axis
        self._channels_per_chunk = 1 if channel_axis is None else chunk[channel_axis]

    def select_spatial(self, lengths: Sequence[int]) -> Triple:
        spatial_lengths = [int(lengths[axis]) for axis in self._space]
        return to_triple([1] * self._leading_axis_count + spatial_lengths)

    def make_grid(self, shape: Sequence[int]) -> Grid:
        axes = (self._leading_axis_count + self._space.index(axis) for axis in sorted(self._space))
        return Grid(self.select_spatial(shape), tuple(axes))

    def count_channels(self, shape: Sequence[int]) -> int:
        return 1 if self._channel_axis is None else shape[self._channel_axis]

    def to_volume_indices(self, indices: np.ndarray, channel: int) -> np.ndarray:
        """Return the 3D indices of those chunks among `indices` that contain `channel`."""
        if self._channel_axis is not None:
            indices = indices[indices[:, self._channel_axis] == channel // self._channels_per_chunk]
        triples = np.zeros((len(indices), 3), np.int64)
        triples[:, self._leading_axis_count :] = indices[:, self._space]
        return triples

    def to_array_indices(self, triples: np.ndarray, channel: int) -> list[list[int]]:
        indices = np.zeros((len(triples), len(self._order)), np.int64)
        indices[:, self._space] = triples[:, self._leading_axis_count :]
        if self._channel_axis is not None:
            indices[:, self._channel_axis] = channel // self._channels_per_chunk
        return indices.tolist()

    def make_channel_index(self, channel: int) -> tuple[Any, ...]:
        """Return the index that takes a channel's 3D part from a chunk in storage order."""
        selections: dict[int | None, Any] = dict.fromkeys(self._space, slice(None))
        selections[self._channel_axis] = channel % self._channels_per_chunk
        return (None,) * self._leading_axis_count + tuple(
            selections.get(axis, 0) for axis in self._order
        )
