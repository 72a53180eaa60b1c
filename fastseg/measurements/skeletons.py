"""The skeleton of a mask, computed on one bit per voxel of its bounding box."""

import math
from typing import Any

import numpy as np

from fastseg import kernels
from fastseg.rle.box import Box
from fastseg.rle.runs import move_runs
from fastseg.volumes.model import Grid

PACKED_COPY_COUNT = 6  # the two masks, the skeleton, and the scratch arrays of thinning
_BYTES_PER_PIXEL = 6  # of a 2D box, which is unpacked for scikit-image
Bits = Any  # 64-bit words that are read and written in slices


class PackedVolume:
    """A box as one string of bits, with its axes in x, y, z order and a border of background."""

    def __init__(self, box: Box, grid: Grid) -> None:
        self.box, self.is_planar = box, grid.shape[0] == 1
        axes = list(grid.xyz or grid.axes)
        if self.is_planar:
            axes = [0, *(axis for axis in axes if axis)]
        self.shape = tuple(box.shape[axis] + 2 for axis in axes)
        self._steps = plane_step, row_step = self.shape[1] * self.shape[2], self.shape[2]
        self._side_steps = -row_step, row_step, 1, -1, plane_step, -plane_step  # as in scikit-image
        self._strides = tuple((*self._steps, 1)[axes.index(axis)] for axis in range(3))
        # Words are compared with their neighbors, so that distance is spare at both ends.
        self._spare_count = sum(self._strides) // 64 + 2
        self._word_count = math.prod(self.shape) // 64 + 1 + 2 * self._spare_count
        self._windows = [slice(None)]  # the words that are in memory together

    @property
    def required_bytes(self) -> int:
        unpacked_bytes = self.is_planar * _BYTES_PER_PIXEL * self._steps[0]
        return PACKED_COPY_COUNT * 8 * self._word_count + unpacked_bytes

    def allocate_bits(self) -> Bits:
        return np.zeros(self._word_count, np.int64)

    def add_mask(self, bits: np.ndarray, mask: np.ndarray, mask_box: Box) -> None:
        """Set the bits of the voxels of `mask`, which is on the grid of `mask_box`."""
        runs = move_runs(mask, mask_box, self.box)
        offset = 64 * self._spare_count + sum(self._strides)
        kernels.thinning.set_bits(runs, self.box.shape, self._strides, offset, bits)

    def compute_skeleton(self, bits: Bits) -> Bits:
        """Return scikit-image's skeleton. A component that it would erase is thinned strictly."""
        skeleton = self.allocate_bits()
        if self.is_planar:
            from skimage.morphology import skeletonize

            voxels = self.unpack_bits(bits)
            voxels[1] = skeletonize(voxels[1])
            packed = np.packbits(voxels, bitorder="little")
            skeleton[self._spare_count :].view(np.uint8)[: len(packed)] = packed
        elif not self._thin_bits(self._toggle_bits(skeleton, bits), is_strict=False):
            return skeleton
        erased = self._toggle_bits(self.allocate_bits(), skeleton)
        self._fill_components(erased, bits)
        self._thin_bits(self._toggle_bits(erased, bits), is_strict=True)
        return self._toggle_bits(skeleton, erased)

    def count_shared_voxels(self, first: Bits, second: Bits) -> int:
        shared = ((first[x] & second[x]).view(np.uint64) for x in self._windows)
        return sum(int(np.bitwise_count(words).sum()) for words in shared)

    def unpack_bits(self, bits: Bits) -> np.ndarray:
        data, count = bits[self._spare_count :].view(np.uint8), math.prod(self.shape)
        return np.unpackbits(data, count=count, bitorder="little").view(bool).reshape(self.shape)

    def _toggle_bits(self, target: Bits, source: Bits) -> Bits:
        for window in self._windows:
            target[window] ^= source[window]
        return target

    def _thin_bits(self, bits: Bits, is_strict: bool) -> bool:
        """Thin in place, and return whether a whole component was erased."""
        arguments = np.flatnonzero(bits), np.array(self._side_steps), *self._steps, is_strict
        is_changed, has_erased = True, False
        while is_changed:
            is_changed, is_erased = kernels.thinning.remove_borders(bits, bits, *arguments)
            has_erased |= is_erased
        return has_erased

    def _fill_components(self, seeds: Bits, bits: Bits) -> None:
        """Grow `seeds` in place to the 26-connected components of `bits` that contain one."""
        kernels.thinning.fill_components(seeds, bits, np.flatnonzero(bits), *self._steps)
