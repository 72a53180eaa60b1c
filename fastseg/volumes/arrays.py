"""In-memory arrays as volumes, viewed in storage order without a copy."""

from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.limits import check_dtype, check_shape
from fastseg.volumes.model import ArrayVolume, Grid


def split_channels(shape: tuple[int, ...], name: str) -> tuple[int, tuple[int, ...]]:
    """Return the channel count and spatial shape of an array whose channel axis is first.

    Extra axes of length 1 are dropped from either end, the front first.
    """
    squeezed = shape
    while len(squeezed) > 3 and 1 in (squeezed[0], squeezed[-1]):
        squeezed = squeezed[1:] if squeezed[0] == 1 else squeezed[:-1]
    if not 2 <= len(squeezed) <= 4:
        raise InputError(
            name,
            f"its shape is {shape}, but a volume has 2 or 3 axes",
            "Give one case at a time; probabilities may have a channel axis first",
        )
    check_shape(squeezed, name)
    return (squeezed[0], squeezed[1:]) if len(squeezed) == 4 else (1, squeezed)


def convert_to_array(source: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(source):
        raise InputError(name, "some of its voxels are masked", "Pass array.filled(0)")
    try:
        return np.asarray(source)
    except (TypeError, ValueError) as error:
        cause = f"the object cannot be converted to an array ({error})"
        raise InputError(name, cause, "Pass a NumPy array") from error


def make_array_volume(array: np.ndarray, name: str, has_channel_axis: bool = False) -> ArrayVolume:
    check_dtype(array.dtype, name)
    if has_channel_axis:
        channels, shape = len(array), array.shape[1:]
    else:
        channels, shape = split_channels(array.shape, name)
    view, axes = make_storage_view(array.reshape(channels, *shape))
    volume = ArrayVolume(view, Grid(view.shape[1:], axes), name)
    volume.has_batch_axis = not has_channel_axis and array.shape[-4:-3] == (1,)
    return volume


def make_storage_view(array: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return a (channels, slow, middle, fast) view, and the storage axis of each array axis."""
    flags, strides = array.flags, array.strides
    if array.ndim == 3:
        if flags.c_contiguous or (not flags.f_contiguous and abs(strides[1]) >= abs(strides[2])):
            return array[:, None], (1, 2)
        return array.transpose(0, 2, 1)[:, None], (2, 1)
    if flags.c_contiguous:
        return array, (0, 1, 2)
    if flags.f_contiguous:
        return array.transpose(0, 3, 2, 1), (2, 1, 0)
    # An axis of length 1 has an arbitrary stride, and is best put first: rows should be long.
    order = sorted((1, 2, 3), key=lambda axis: (array.shape[axis] > 1, -abs(strides[axis])))
    return array.transpose(0, *order), (order.index(1), order.index(2), order.index(3))
