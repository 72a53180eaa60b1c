"""The argmax over channels, and flags from which their encoding is inferred."""

from typing import Any

import numba
import numpy as np
from numba import int64, uint16

from fastseg.kernels.columns import HAS_NAN, NONZERO, NOT_IDS, OUT_OF_RANGE
from fastseg.kernels.compiler import (
    Kernel,
    kernel,
    kernel_factory,
    make_readonly_type,
    make_writable_type,
)
from fastseg.kernels.soft import PROBABILITY_DTYPES, to_float64

FLOAT16_INFINITY = 65536  # as `to_float64` decodes it; NaN is larger


def _accumulate_channel(
    values: Any, channel: int, totals: Any, maxima: Any, argmax: np.ndarray
) -> int:
    """Add one channel to `totals`, and to the running argmax unless that is empty."""
    has_nan = out_of_range = not_ids = nonzero = False
    for i in range(len(values)):
        value = totals.dtype.type(to_float64(values[i]))
        has_nan |= (value != value) | ((values.itemsize == 2) & (abs(value) > FLOAT16_INFINITY))
        out_of_range |= (value < 0) | (value > 1)
        not_ids |= np.floor(abs(value)) != value
        nonzero |= value != 0
        totals[i] = totals[i] + value if channel else value
    for i in range(len(argmax)):
        value = maxima.dtype.type(to_float64(values[i]))
        is_larger = (channel == 0) | (value > maxima[i])
        maxima[i] = value if is_larger else maxima[i]
        argmax[i] = np.uint16(channel) if is_larger else argmax[i]
    return has_nan * HAS_NAN + out_of_range * OUT_OF_RANGE + not_ids * NOT_IDS + nonzero * NONZERO


@kernel_factory(PROBABILITY_DTYPES, ("f4", "f8"))
def get_accumulate_kernel(value_dtype: np.dtype, state_dtype: np.dtype) -> Kernel:
    values, state = (
        make_readonly_type(numba.from_dtype(value_dtype)),
        make_writable_type(numba.from_dtype(state_dtype)),
    )
    return kernel(values, int64, state, state, make_writable_type(uint16))(_accumulate_channel)
