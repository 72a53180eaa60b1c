"""Sums and gradients of probabilities in memory, a tile at a time, in any memory order."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastseg.kernels import soft as kernels
from fastseg.kernels.sums import SUMS
from fastseg.measurements.probability_sums import (
    LossOptions,
    add_sums,
    make_label_error,
    to_floats,
    to_kernel_input,
)
from fastseg.parallel.resources import count_usable_cores
from fastseg.parallel.threads import map_in_threads

_TILE_VOXELS = 1 << 19  # amortizes the Python overhead, while the ids stay in cache
_CACHE_LINE_BYTES = 64

Tile = tuple[slice, ...]


@dataclass(frozen=True)
class ChannelArrays:
    """Probabilities, channels first, and either a mask for each channel or one label map."""

    reference: np.ndarray
    probabilities: np.ndarray

    def compute_sums(self, options: LossOptions) -> np.ndarray:
        """Return a row of sums for each channel."""
        ordered = self._transpose_axes(self._sort_axes())
        parts = ordered._map_tiles(lambda tile: ordered._sum_tile(tile, options))
        return sum(parts[1:], parts[0])

    def compute_gradient(self, slopes: np.ndarray, gamma: float) -> np.ndarray:
        """Return the gradient of a loss whose derivatives by each channel's sums are `slopes`."""
        axes = self._sort_axes()
        ordered = self._transpose_axes(axes)
        is_wide = self.probabilities.dtype.kind != "f" or self.probabilities.itemsize >= 8
        gradient = np.empty(ordered.probabilities.shape, np.float64 if is_wide else np.float32)

        def fill_tile(tile: Tile) -> None:
            for channel, (values, reference, label) in enumerate(ordered._iterate_channels(tile)):
                target, stored = gradient[channel][tile], to_kernel_input(values)
                out = np.ascontiguousarray(target)
                kernel = kernels.get_gradient_kernel(stored.dtype, reference.dtype, out.dtype)
                kernel(stored, reference, label, gamma, slopes[channel], out.reshape(-1))
                if out is not target:
                    target[...] = out

        ordered._map_tiles(fill_tile)
        return gradient.transpose(0, *(1 + np.argsort(axes)))

    @property
    def _has_mask_per_channel(self) -> bool:
        return self.reference.ndim == self.probabilities.ndim

    def _sort_axes(self) -> list[int]:
        """The axes of space, from the probabilities' slowest to their fastest."""
        strides = self.probabilities.strides[1:]
        return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))

    def _transpose_axes(self, axes: list[int]) -> "ChannelArrays":
        stacked = [0, *(axis + 1 for axis in axes)]
        reference = self.reference.transpose(stacked if self._has_mask_per_channel else axes)
        return ChannelArrays(reference, self.probabilities.transpose(stacked))

    def _sum_tile(self, tile: Tile, options: LossOptions) -> np.ndarray:
        sums = np.zeros((len(self.probabilities), SUMS))
        if options.gamma < 0 or options.off or self._has_mask_per_channel or len(sums) > 256:
            for row, inputs in zip(sums, self._iterate_channels(tile), strict=True):
                add_sums(row, *inputs, options)
            return sums
        # Only the true class's probability has a focal loss, so gather those first.
        for values, ids, label in self._iterate_channels(tile):
            add_sums(sums[label], values, ids, label, options._replace(gamma=-1.0))
            stored = to_kernel_input(values)
            if not label:
                picked = np.empty_like(stored)
            kernels.get_label_copy_kernel(stored.dtype)(stored, ids, label, picked)
        kernels.get_picked_losses_kernel(picked.dtype)(picked, ids, options.gamma, sums)
        return sums

    def _map_tiles(self, function: Callable[[Tile], Any]) -> list[Any]:
        if self.probabilities[0].size <= _TILE_VOXELS:
            return [function((slice(None),))]
        return map_in_threads(function, self._list_tiles(), count_usable_cores())

    def _list_tiles(self) -> list[Tile]:
        shape = self.probabilities.shape[1:]
        # Where the reference lies in another order, a tile takes whole cache lines of it too.
        strides = self.reference.strides[-len(shape) :]
        fastest = min(range(len(shape)), key=lambda a: (shape[a] == 1, abs(strides[a])))
        sizes = [1] * len(shape)
        sizes[fastest] = min(shape[fastest], _CACHE_LINE_BYTES)
        for axis in reversed(range(len(shape))):
            sizes[axis] = min(shape[axis], _TILE_VOXELS * sizes[axis] // math.prod(sizes))
        return list(itertools.product(*map(_split_evenly, shape, sizes)))

    def _iterate_channels(self, tile: Tile) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each channel's values, reference and label, as the kernels take them."""
        class_count = len(self.probabilities)
        ids = None if self._has_mask_per_channel else _to_ids(self.reference[tile], class_count)
        for channel, probabilities in enumerate(self.probabilities):
            values = to_floats(probabilities[tile]).reshape(-1)
            if ids is None:
                yield values, _to_targets(self.reference[channel][tile]), 1
            elif ids.dtype == np.uint8:
                yield values, ids, channel
            else:
                yield values, (ids == channel).view(np.uint8), 1


def _split_evenly(length: int, max_size: int) -> list[slice]:
    count = -(-length // max_size)
    return [slice(length * part // count, length * (part + 1) // count) for part in range(count)]


def _flatten_tile(tile: np.ndarray) -> np.ndarray:
    """A tile in C order and a native type that Numba knows."""
    kind, size = tile.dtype.kind, tile.itemsize
    dtype = f"f{min(max(size, 4), 8)}" if kind == "f" else f"{kind}{size}"
    if tile.strides[-1] > _CACHE_LINE_BYTES:  # transposing is quicker once the tile is compact
        tile = tile.copy(order="K")
    return np.ascontiguousarray(tile, dtype).reshape(-1)


def _to_targets(tile: np.ndarray) -> np.ndarray:
    return _flatten_tile(tile) if tile.dtype.kind == "f" else _to_ids(tile, 2)


def _to_ids(tile: np.ndarray, class_count: int) -> np.ndarray:
    """A label map's ids, all below `class_count`, as bytes where they fit."""
    values = _flatten_tile(tile)
    if values.dtype in (np.uint8, bool) and class_count <= 256:
        ids = values.view(np.uint8)
        if ids.max() < class_count:
            return ids
        if values.dtype == bool:  # Pillow stores True as 255
            return np.minimum(ids, 1)
    elif class_count <= 256:
        ids = np.empty(len(values), np.uint8)
        if kernels.get_narrowing_kernel(values.dtype)(values, class_count, ids):
            return ids
    invalid = values[~np.isin(values, np.arange(class_count))]
    if len(invalid):
        raise make_label_error("reference", invalid[0], class_count)
    return values.astype(np.int64)
