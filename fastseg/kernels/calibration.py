"""Sums of probabilities and targets in equal bins of probability."""

import numpy as np
from numba import float64, from_dtype, uint8

from fastseg.kernels.compiler import (
    Kernel,
    kernel,
    kernel_factory,
    make_readonly_type,
    make_writable_type,
)
from fastseg.kernels.soft import PROBABILITY_DTYPES, to_float64

_BLOCK_VOXELS = 256
# As in MONAI, the edges lie one float32 epsilon high, which closes the bins on the right for
# every dtype's rounding of an edge such as 0.1.
_EDGE_FACTOR = 1 + 2.0**-23


def _add_bin_sums(values: np.ndarray, targets: np.ndarray, sums: np.ndarray) -> float:
    """Add each bin's voxel count, Σp and Σt to the rows of `sums`, and return Σ(p − t)²."""
    last_bin = np.uint32(sums.shape[1] - 1)
    scale, squared_error = sums.shape[1] / _EDGE_FACTOR, 0.0
    bins = np.empty(_BLOCK_VOXELS, np.uint32)
    for start in range(0, len(values), _BLOCK_VOXELS):
        block = values[start : start + _BLOCK_VOXELS]
        block_targets = targets[start : start + _BLOCK_VOXELS]
        probability_sum = target_sum = 0.0
        for i in range(len(block)):
            probability, target = to_float64(block[i]), np.float64(block_targets[i])
            bins[i] = min(np.uint32(np.int32(probability * scale)), last_bin)
            probability_sum += probability
            target_sum += target
            squared_error += (probability - target) ** 2
        differing_bits = 0
        for i in range(len(block)):
            differing_bits |= bins[i] ^ bins[0]
        if not differing_bits:  # the usual case: confident background
            sums[0, bins[0]] += len(block)
            sums[1, bins[0]] += probability_sum
            sums[2, bins[0]] += target_sum
            continue
        for i in range(len(block)):
            sums[0, bins[i]] += 1
            sums[1, bins[i]] += to_float64(block[i])
            sums[2, bins[i]] += block_targets[i]
    return squared_error


@kernel_factory(PROBABILITY_DTYPES)
def get_bin_sums_kernel(values: np.dtype) -> Kernel:
    signature = (
        make_readonly_type(from_dtype(values)),
        make_readonly_type(uint8),
        make_writable_type(float64, 2),
    )
    return kernel(*signature, fastmath={"reassoc", "contract", "nsz"})(_add_bin_sums)
