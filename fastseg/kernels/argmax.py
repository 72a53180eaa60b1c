"""The argmax over the channels of an array in memory, in one pass over its values."""

from typing import Any

import numba
import numpy as np
from numba import types, uint16
from numba.extending import overload

from fastseg.kernels.channels import FLOAT16_INFINITY
from fastseg.kernels.columns import HAS_NAN, NONZERO, NOT_IDS, OUT_OF_RANGE
from fastseg.kernels.compiler import (
    Kernel,
    inline_helper,
    kernel,
    kernel_factory,
    make_readonly_type,
    make_writable_type,
)
from fastseg.kernels.runs import TRIPLE
from fastseg.kernels.soft import to_float64

# Numba has no 16-bit floats: "u2" holds the bits of float16, and "i2" those of bfloat16.
ARGMAX_DTYPES = ("u1", "i8", "u2", "i2", "f4", "f8")
_TILE_VOXELS = 4096  # long enough for prefetching, while their running state stays in cache


def _decode_value(stored: Any) -> Any:
    raise NotImplementedError("_decode_value can only be called from compiled code")


@overload(_decode_value, jit_options={"forceinline": True})
def _overload_decode_value(stored: Any) -> Any:
    def decode_float16(stored: Any) -> Any:
        value = np.float32(to_float64(stored))
        return np.float32(np.nan) if abs(value) > np.float32(FLOAT16_INFINITY) else value

    def decode_bfloat16(stored: Any) -> Any:
        return np.int32(stored << 16).view(np.float32)

    def cast_to_float32(stored: Any) -> Any:
        return np.float32(stored)

    def cast_to_float64(stored: Any) -> Any:
        return np.float64(stored)

    decoders = {types.uint16: decode_float16, types.int16: decode_bfloat16}
    return decoders.get(stored, cast_to_float64 if stored == types.float64 else cast_to_float32)


@inline_helper
def _add_channel(values: Any, channel: Any, totals: Any, maxima: Any, argmax: Any) -> int:
    """Add `values` to `totals` and to the running argmax, and return their range flags."""
    has_nan = out_of_range = False
    for i in range(len(values)):
        value, maximum, index = _decode_value(values[i]), maxima[i], argmax[i]
        has_nan |= value != value
        out_of_range |= (value < np.float32(0)) | (value > np.float32(1))
        totals[i] += value
        # Arithmetic in place of a selection avoids masked stores, which are slow.
        argmax[i] = max(index, np.int32(channel & -np.int32(value > maximum)))
        maxima[i] = max(maximum, value)
    return has_nan * HAS_NAN + out_of_range * OUT_OF_RANGE


@inline_helper
def _find_value_flags(values: Any) -> int:
    not_ids = nonzero = False
    for i in range(len(values)):
        value = _decode_value(values[i])
        not_ids |= np.floor(abs(value)) != value
        nonzero |= value != np.float32(0)
    return not_ids * NOT_IDS + nonzero * NONZERO


def _reduce_channels(data: Any, shape: Any, strides: Any, labels: np.ndarray) -> tuple[int, float]:
    """Write the argmax of a (channels, planes, voxels) view of `data` to `labels`.

    `strides` count elements. Returns the flags, and the largest difference of a sum from 1.
    """
    channel_count, plane_count, plane_voxels = shape
    totals = np.full(_TILE_VOXELS, _decode_value(data[0]))
    maxima, errors = np.empty_like(totals), np.zeros_like(totals)
    argmax, gathered = np.empty(_TILE_VOXELS, np.int32), np.empty(_TILE_VOXELS, data.dtype)
    flags = 0
    for plane in range(plane_count):
        for start in range(0, plane_voxels, _TILE_VOXELS):
            count = min(_TILE_VOXELS, plane_voxels - start)
            for i in range(count):
                totals[i], maxima[i], argmax[i] = 0, -np.inf, 0
            for channel in range(channel_count):
                offset = channel * strides[0] + plane * strides[1] + start * strides[2]
                values = data[offset : offset + count]
                if strides[2] != 1:
                    for i in range(count):
                        gathered[i] = data[np.uint64(offset + i * strides[2])]
                    values = gathered[:count]
                flags |= _add_channel(values, np.int32(channel), totals, maxima, argmax)
                if not flags & NOT_IDS:
                    flags |= _find_value_flags(values)
            output = labels[plane * plane_voxels + start :]
            for i in range(count):
                output[i] = argmax[i]
                errors[i] = max(errors[i], abs(totals[i] - np.float32(1)))
    sum_error = 0.0
    for error in errors:
        sum_error = max(sum_error, error)
    return flags, sum_error


@kernel_factory(ARGMAX_DTYPES)
def get_argmax_kernel(dtype: np.dtype) -> Kernel:
    data = make_readonly_type(numba.from_dtype(dtype))
    return kernel(data, TRIPLE, TRIPLE, make_writable_type(uint16))(_reduce_channels)
