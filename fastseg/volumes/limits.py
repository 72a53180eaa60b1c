"""The largest inputs that are accepted. Kernels do not check bounds, so readers check these."""

import math
from collections.abc import Sequence

import numpy as np

from fastseg.errors import InputError

MAX_AXIS = 2**31 - 1
MAX_VOXELS = 2**48 - 1
# A file that is read sequentially cannot be split into blocks, so its limit is lower.
MAX_FILE_BYTES = 2**36
# A PNG, a TIFF page or a DICOM frame, which its library decodes whole.
MAX_PLANE_BYTES = 2**30
MAX_DICOM_SLICES = 2**16  # between the first frame and the last, stored or not
MAX_LABELS = 2**22  # distinct ids in one volume
MAX_LAYERS = 2**12  # layers, segments or channels in one file
MAX_HEADER_BYTES = 2**24

DAMAGED_REMEDY = "Copy or export the file again"


def check_shape(shape: Sequence[int], name: str) -> None:
    """Raise InputError if `shape` is empty, or large enough to overflow an index."""
    if min(shape) < 1:
        raise InputError(
            name, f"its shape {_format_shape(shape)} has no voxels", "Give a non-empty volume"
        )
    if max(shape) > MAX_AXIS or math.prod(shape) > MAX_VOXELS:
        raise InputError(
            name,
            f"its shape {_format_shape(shape)} is past the limit of 2^31 voxels per axis "
            "or 2^48 in total",
            "Check that the header is intact, or split the volume",
        )


def check_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise InputError(
            name,
            f"its voxels have the data type {dtype}, which cannot hold labels",
            "Save it with an integer, boolean or float type of at most 64 bits",
        )


def check_limit(amount: int, limit: int, quantity: str, name: str) -> None:
    if amount > limit:
        raise InputError(
            name,
            f"it declares {amount:,} {quantity}, past the limit of {limit:,}",
            "Check that the header is intact; if the size is correct, store the volume as Zarr",
        )


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
