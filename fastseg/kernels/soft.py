"""Sums over probabilities, and the gradients of losses that are made of them.

A reference is either uint8 ids, where the target is `id == label`, or the float targets
themselves. Float16 probabilities arrive as their uint16 bits, since Numba has no such float.
"""

import functools
import math
from typing import Any

import numba
import numpy as np
from numba import boolean, float64, int64, types, uint8
from numba.extending import overload

from fastseg.kernels.compiler import (
    Kernel,
    inline_helper,
    kernel,
    kernel_factory,
    kernel_helper,
    make_readonly_type,
    make_writable_type,
)
from fastseg.kernels.intrinsics import to_int64
from fastseg.kernels.sums import (
    FOCAL_OFF,
    FOCAL_ON,
    LARGEST_LOSS,
    LOG_OFF,
    LOG_ON,
    PP,
    TP,
    TT,
    VOXELS,
    P,
    T,
)

PROBABILITY_DTYPES = ("u2", "f4", "f8")
_TARGET_DTYPES = ("u1", "f4", "f8")
_MIN_PROBABILITY = math.exp(-LARGEST_LOSS)
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_BLOCK_VOXELS = 4096  # voxels that stay in the first-level cache between loops
_FACTOR_COUNT = 512  # probabilities multiplied for one logarithm
_LN2 = math.log(2)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))

# Sums may be reordered, which lets them vectorize. NaN keeps its meaning.
_REORDER = {"reassoc", "contract", "nsz"}
_fastmath_helper = functools.partial(inline_helper, fastmath=_REORDER)


def to_float64(stored: Any) -> float:
    raise NotImplementedError("to_float64 can only be called from compiled code")


@overload(to_float64, jit_options={"forceinline": True})
def _overload_to_float64(stored: Any) -> Any:
    def decode_float16(stored: Any) -> Any:
        size = np.int32(stored & 0x7FFF)
        normal = np.int32((size << 13) + (112 << 23)).view(np.float32)
        value = normal if size >= 0x400 else np.float32(size) * np.float32(2.0**-24)
        return np.float64(-value if stored & 0x8000 else value)

    def cast_to_float64(stored: Any) -> Any:
        return np.float64(stored)

    return decode_float16 if stored == types.uint16 else cast_to_float64


@_fastmath_helper
def _get_target(stored: Any, label: int) -> Any:
    if isinstance(stored, (np.float32, np.float64)):
        return np.float64(stored)
    return stored == np.uint8(label)


@_fastmath_helper
def _multiply_by_target(target: Any, value: float) -> float:
    """Return `target * value`, as one masked instruction for a hard target."""
    if isinstance(target, bool):
        return value if target else 0.0
    return target * value


@_fastmath_helper
def _evaluate_polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@_fastmath_helper
def _compute_log(x: float) -> float:
    """Return the logarithm, at least -LARGEST_LOSS. Unlike the C library's, it vectorizes."""
    bits = np.float64(x if x > _MIN_PROBABILITY else _MIN_PROBABILITY).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return np.int32(exponent) * _LN2 + ratio * _evaluate_polynomial(ratio * ratio, _ATANH_SERIES)


@_fastmath_helper
def _compute_power(x: float, gamma: float | None) -> float:
    """Return `x ** gamma` for x in [0, 1]. None means 2, and compiles to a product."""
    if gamma is None:
        return x * x
    logarithm = max(gamma * _compute_log(x), -700.0)
    exponent = np.int32(logarithm / _LN2 - 0.5)
    scale = np.int64((exponent + 1023) << 52).view(np.float64)
    return scale * _evaluate_polynomial(logarithm - exponent * _LN2, _EXP_SERIES)


@_fastmath_helper
def _compute_focal_loss(true_probability: float, gamma: float | None) -> float:
    return -_compute_log(true_probability) * _compute_power(1 - true_probability, gamma)


@_fastmath_helper
def _differentiate_log(x: float) -> float:
    """Return the derivative of `_compute_log`, which is constant below its cap."""
    return 1 / x if x > _MIN_PROBABILITY else 0.0


@_fastmath_helper
def _clip_gradient(gradient: float, out: Any) -> float:
    """Keep a gradient finite in float32."""
    return gradient if out.itemsize == 8 else min(max(gradient, -_FLOAT32_MAX), _FLOAT32_MAX)


@_fastmath_helper
def _differentiate_focal_loss(true_probability: float, gamma: float | None) -> float:
    """Return the derivative of `_compute_focal_loss`."""
    complement = 1 - true_probability
    factor = 2.0 if gamma is None else gamma
    focal = factor * _compute_log(true_probability) / max(complement, _MIN_PROBABILITY)
    return _compute_power(complement, gamma) * (focal - _differentiate_log(true_probability))


@_fastmath_helper
def _add_moments(values: Any, reference: Any, label: int, sums: np.ndarray) -> tuple[bool, float]:
    """Also returns whether all values are in [0, 1], and the sum of the targets."""
    t_sum = tt_sum = p_sum = pp_sum = tp_sum = 0.0
    range_flags = 0
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        range_flags |= _flag_out_of_range(p)
        t_sum += _multiply_by_target(t, 1.0)
        p_sum += p
        pp_sum += p * p
        tp_sum += _multiply_by_target(t, p)
        if isinstance(t, float):
            range_flags |= _flag_out_of_range(t)
            tt_sum += t * t
    sums[T] += t_sum
    sums[TT] += tt_sum if reference.itemsize > 1 else t_sum
    sums[P] += p_sum
    sums[PP] += pp_sum
    sums[TP] += tp_sum
    return range_flags >= 0 or _are_in_range(values, reference, label), t_sum


@_fastmath_helper
def _flag_out_of_range(value: float) -> Any:
    """Return a negative number for NaN, -0.0 and values outside [0, 1]. Comparing is slower."""
    bits = np.float64(value).view(np.int64)
    return bits | (_ONE_BITS - bits)


@_fastmath_helper
def _are_in_range(values: Any, reference: Any, label: int) -> bool:
    inside = True
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        inside &= (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1)
    return inside


@_fastmath_helper
def _sum_losses(
    values: Any, reference: Any, label: int, gamma: float | None
) -> tuple[float, float]:
    on = off = 0.0
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        if isinstance(t, bool):
            loss = _compute_focal_loss(p if t else 1 - p, gamma)
            on += _multiply_by_target(t, loss)
            off += _multiply_by_target(not t, loss)
        else:
            on += t * _compute_focal_loss(p, gamma)
            off += (1 - t) * _compute_focal_loss(1 - p, gamma)
    return on, off


@functools.partial(kernel_helper, fastmath=_REORDER)
def _sum_focal_losses(values: Any, reference: Any, label: int, gamma: float) -> tuple[float, float]:
    if gamma == 2:
        return _sum_losses(values, reference, label, None)
    return _sum_losses(values, reference, label, gamma)


@_fastmath_helper
def _sum_log_losses(values: Any, reference: Any, label: int) -> tuple[float, float]:
    """Take the logarithms of two products, unless a target is fractional or one underflows."""
    on = off = 1.0
    fractional = False
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        fractional |= (t != 0) & (t != 1)
        on *= max(p, _MIN_PROBABILITY) if t else 1.0
        off *= 1.0 if t else max(1 - p, _MIN_PROBABILITY)
    if fractional or min(on, off) < 1e-300:
        return _sum_focal_losses(values, reference, label, 0.0)
    return -math.log(on), -math.log(off)


def _add_sums(
    values: Any, reference: Any, label: int, logs: bool, gamma: float, off: bool, sums: np.ndarray
) -> bool:
    """Add to `sums`; False if a value is outside [0, 1].

    The losses are summed only for `logs` and for `gamma >= 0`, and those of the background are
    complete only for `off`.
    """
    sums[VOXELS] += len(values)
    for first in range(0, len(values), _BLOCK_VOXELS):
        block, ids = values[first : first + _BLOCK_VOXELS], reference[first : first + _BLOCK_VOXELS]
        valid, targets = _add_moments(block, ids, label, sums)
        if not valid:
            return False
        if targets == 0 and not off:
            continue
        for offset in range(0, len(block) if logs else 0, _FACTOR_COUNT):
            losses = _sum_log_losses(
                block[offset : offset + _FACTOR_COUNT], ids[offset : offset + _FACTOR_COUNT], label
            )
            sums[LOG_ON] += losses[0]
            sums[LOG_OFF] += losses[1]
        if gamma >= 0:
            losses = _sum_focal_losses(block, ids, label, gamma)
            sums[FOCAL_ON] += losses[0]
            sums[FOCAL_OFF] += losses[1]
    return True


@_fastmath_helper
def _add_focal_slopes(
    values: Any, reference: Any, label: int, gamma: float | None, slopes: np.ndarray, out: Any
) -> None:
    on, off = slopes[FOCAL_ON], slopes[FOCAL_OFF]
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        if isinstance(t, bool):
            slope = (on if t else -off) * _differentiate_focal_loss(p if t else 1 - p, gamma)
        else:
            slope = on * t * _differentiate_focal_loss(p, gamma) - off * (
                1 - t
            ) * _differentiate_focal_loss(1 - p, gamma)
        out[i] = _clip_gradient(out[i] + slope, out)


def _fill_gradient(
    values: Any, reference: Any, label: int, gamma: float, slopes: np.ndarray, out: Any
) -> None:
    """Apply the chain rule, given a loss's derivative by each of the sums."""
    by_p, by_pp, by_tp, on, off = slopes[P], slopes[PP], slopes[TP], slopes[LOG_ON], slopes[LOG_OFF]
    for i in range(len(values)):
        p, t = to_float64(values[i]), _get_target(reference[i], label)
        if isinstance(t, bool):
            logs = (-on if t else off) * _differentiate_log(p if t else 1 - p)
        else:
            logs = off * (1 - t) * _differentiate_log(1 - p) - on * t * _differentiate_log(p)
        out[i] = _clip_gradient(by_p + 2 * by_pp * p + _multiply_by_target(t, by_tp) + logs, out)
    if gamma == 2:
        _add_focal_slopes(values, reference, label, None, slopes, out)
    elif gamma >= 0:
        _add_focal_slopes(values, reference, label, gamma, slopes, out)


def _copy_label_probabilities(values: Any, ids: Any, label: int, picked: Any) -> None:
    """Copy the probabilities of the voxels that are `label`."""
    for i in range(len(values)):
        if ids[i] == np.uint8(label):
            picked[i] = values[i]


def _add_picked_losses(picked: Any, ids: Any, gamma: float, sums: np.ndarray) -> None:
    """Add each class's focal loss to its row of `sums`, with one logarithm per voxel."""
    losses = np.empty(_BLOCK_VOXELS)
    for first in range(0, len(picked), _BLOCK_VOXELS):
        block, labels = picked[first : first + _BLOCK_VOXELS], ids[first : first + _BLOCK_VOXELS]
        if gamma == 2:
            _fill_losses(block, None, losses)
        else:
            _fill_losses(block, gamma, losses)
        label = _find_next_label(labels, 0)
        while label < 256:
            total = 0.0
            for i in range(len(labels)):
                total += _multiply_by_target(_get_target(labels[i], label), losses[i])
            sums[label, FOCAL_ON] += total
            label = _find_next_label(labels, label + 1)


@_fastmath_helper
def _find_next_label(ids: Any, min_label: int) -> int:
    """Return the lowest id from `min_label` up, or at least 256 if there is none."""
    gap = np.uint8(255)
    for i in range(len(ids)):
        gap = min(gap, np.uint8(ids[i] - np.uint8(min_label)))
    return min_label + to_int64(gap)


@_fastmath_helper
def _fill_losses(values: Any, gamma: float | None, losses: np.ndarray) -> None:
    for i in range(len(values)):
        losses[i] = _compute_focal_loss(to_float64(values[i]), gamma)


def _narrow_to_uint8(reference: Any, classes: int, ids: np.ndarray) -> bool:
    """Copy ids to bytes; False unless all are whole numbers below `classes`."""
    has_invalid_id = False
    for i in range(len(reference)):
        value = reference[i]
        inside = (value >= 0) & (value < classes)
        integer = np.int32(value if inside else reference.dtype.type(0))
        has_invalid_id |= integer != value
        ids[i] = integer
    return not has_invalid_id


def _make_input_types(*dtypes: np.dtype) -> list[types.Array]:
    return [make_readonly_type(numba.from_dtype(dtype)) for dtype in dtypes]


@kernel_factory(PROBABILITY_DTYPES, _TARGET_DTYPES)
def get_sums_kernel(values: np.dtype, reference: np.dtype) -> Kernel:
    options = int64, boolean, float64, boolean, make_writable_type(float64)
    return kernel(*_make_input_types(values, reference), *options, fastmath=_REORDER)(_add_sums)


@kernel_factory(PROBABILITY_DTYPES, _TARGET_DTYPES, ("f4", "f8"))
def get_gradient_kernel(values: np.dtype, reference: np.dtype, out: np.dtype) -> Kernel:
    options = int64, float64, make_readonly_type(float64), make_writable_type(numba.from_dtype(out))
    return kernel(*_make_input_types(values, reference), *options, fastmath=_REORDER)(
        _fill_gradient
    )


@kernel_factory(PROBABILITY_DTYPES)
def get_label_copy_kernel(values: np.dtype) -> Kernel:
    return kernel(
        *_make_input_types(values),
        make_readonly_type(uint8),
        int64,
        make_writable_type(numba.from_dtype(values)),
    )(_copy_label_probabilities)


@kernel_factory(PROBABILITY_DTYPES)
def get_picked_losses_kernel(values: np.dtype) -> Kernel:
    options = make_readonly_type(uint8), float64, make_writable_type(float64, 2)
    return kernel(*_make_input_types(values), *options, fastmath=_REORDER)(_add_picked_losses)


@kernel_factory(("i1", "i2", "i4", "i8", "u2", "u4", "u8", "f4", "f8"))
def get_narrowing_kernel(reference: np.dtype) -> Kernel:
    return kernel(*_make_input_types(reference), int64, make_writable_type(uint8))(_narrow_to_uint8)


@kernel(make_readonly_type(int64), make_readonly_type(int64), int64, make_writable_type(uint8))
def mark_intervals(starts: np.ndarray, stops: np.ndarray, offset: int, marks: np.ndarray) -> None:
    """Set `marks[i]` to whether `offset + i` lies in one of the sorted, disjoint intervals."""
    marks[:] = 0
    for i in range(np.searchsorted(stops, offset), len(starts)):
        if starts[i] >= offset + len(marks):
            break
        marks[max(starts[i] - offset, 0) : stops[i] - offset] = 1
