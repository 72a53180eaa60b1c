"""Reduces a tensor on an accelerator to labels there, so that only bytes are copied."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastseg.kernels.columns import HAS_NAN, NONZERO, NOT_IDS, OUT_OF_RANGE
from fastseg.measurements.probability_sums import check_probabilities
from fastseg.rle.box import Box
from fastseg.volumes.formats.tensors import TensorVolume, copy_to_host, get_dtype_name

_BUFFER_VOXELS = 1 << 20


def compute_device_argmax(volume: TensorVolume, box: Box) -> np.ndarray:
    """Return the flat index of each voxel's largest channel. Ties go to the lowest channel."""
    labels = _select_box(volume, box).argmax(0)
    return (labels.byte() if volume.channels <= 256 else labels.int()).reshape(-1).cpu().numpy()


def compute_device_evidence(volume: TensorVolume, box: Box) -> tuple[int, float]:
    """Return the fields of `ChannelEvidence`, as far as `check_channels` reads them."""
    values = _select_box(volume, box)
    low, high = _get_range(values)
    if np.isnan(low):
        return HAS_NAN | NONZERO, 0.0
    if low < 0 or high > 1:
        not_ids = low < 0 or (values.is_floating_point() and bool((values.floor() != values).any()))
        return NONZERO | OUT_OF_RANGE | NOT_IDS * not_ids, 0.0
    lowest_sum, highest_sum = _get_range(values.sum(0, dtype=values[:0].float().dtype))
    return NONZERO * (high > 0), max(highest_sum - 1, 1 - lowest_sum)


def iterate_device_masks(
    volume: TensorVolume, box: Box, threshold: float, needs_sigmoid: bool
) -> Iterator[np.ndarray]:
    """Yield each channel's flat uint8 mask of the values at or above `threshold`."""
    values = _select_box(volume, box)
    keeps_dtype = ("float64",) if needs_sigmoid else ("float16", "float64")
    values = values if get_dtype_name(values) in keeps_dtype else values.float()
    if needs_sigmoid:
        values = 0.5 + 0.5 * (values / 2).tanh()
    dtype = np.dtype(get_dtype_name(values))
    check_probabilities(np.array(_get_range(values), dtype), volume.name)
    minimum = max(dtype.type(threshold), np.finfo(dtype).smallest_subnormal)
    masks = (values >= float(minimum)).reshape(len(values), -1).cpu().numpy()
    return iter(np.ascontiguousarray(masks).view(np.uint8))


def iterate_tensor_buffers(volume: TensorVolume, box: Box, channel: int) -> Iterator[np.ndarray]:
    """Copy one channel in buffers, so that a caller that stops early copies little."""
    for buffer in volume.tensor[channel][box.slices].reshape(-1).split(_BUFFER_VOXELS):
        yield np.ascontiguousarray(copy_to_host(buffer), volume.dtype)


def _select_box(volume: TensorVolume, box: Box) -> Any:
    values = volume.tensor[(slice(None), *box.slices)]
    return values.byte() if volume.dtype == bool else values


def _get_range(values: Any) -> tuple[float, float]:
    """Return the minimum and the maximum. Both are NaN if any value is."""
    low, high = values.aminmax()
    return float(low), float(high)
