"""Image objects that carry their geometry, recognized by their attributes and never imported.

These are MONAI's MetaTensor, the images of SimpleITK, ANTs and TorchIO, and any other array with
an `affine` from x, y, z indices to RAS.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.arrays import make_array_volume, make_storage_view
from fastseg.volumes.formats.grids import LPS, make_affine, make_xyz_grid
from fastseg.volumes.formats.tensors import build_volume, open_tensor, read_array
from fastseg.volumes.limits import MAX_LAYERS, check_dtype, check_limit
from fastseg.volumes.model import ArrayVolume, Grid, Layer, Segmentation, to_triple

_ANTS_ATTRIBUTES = "direction", "origin", "spacing", "numpy"


def has_geometry(source: Any) -> bool:
    """Whether `read_image_object` reads it. nibabel's images have a reader of their own."""
    if hasattr(source, "affine"):
        is_array = hasattr(source, "__array__") and not hasattr(source, "dataobj")
        return is_array and source.affine is not None and hasattr(source.affine, "shape")
    return hasattr(source, "GetDirection") or all(hasattr(source, key) for key in _ANTS_ATTRIBUTES)


def read_image_object(image: Any, name: str) -> Segmentation:
    if hasattr(image, "affine"):
        volume = _read_with_affine(image, name)
    elif hasattr(image, "GetDirection"):
        volume = _read_simpleitk(image, name)
    else:
        array = image.numpy()
        grid = _make_lps_grid(
            array.shape[: len(image.spacing)], image.spacing, image.origin, image.direction, name
        )
        volume = make_volume(move_components_first(array, grid.ndim), grid, name)
    return Segmentation(name, (Layer(volume),))


def make_volume(array: np.ndarray, grid: Grid, name: str) -> ArrayVolume:
    """View a (channels, *axes) array, in any memory order, on a grid with the same `axes`."""
    check_dtype(array.dtype, name)
    check_limit(len(array), MAX_LAYERS, "channels", name)
    view, axes = make_storage_view(array)
    # The storage axis of `grid` for each axis of the view.
    source_axes = [grid.axes[axes.index(axis)] if axis in axes else 0 for axis in range(3)]
    grid = dataclasses.replace(
        grid,
        shape=view.shape[1:],
        axes=axes,
        xyz=grid.xyz and tuple(source_axes.index(axis) for axis in grid.xyz),
        spacing=grid.spacing and to_triple(grid.spacing[axis] for axis in source_axes),
        affine=None if grid.affine is None else grid.affine[:, [*source_axes, 3]],
        coordinates=grid.coordinates and tuple(grid.coordinates[axis] for axis in source_axes),
        alternate_affines=tuple(affine[:, [*source_axes, 3]] for affine in grid.alternate_affines),
    )
    return ArrayVolume(view, grid, name)


def move_components_first(array: np.ndarray, ndim: int) -> np.ndarray:
    return np.moveaxis(array.reshape(*array.shape[:ndim], -1), -1, 0)


def _make_lps_grid(sizes: Any, spacing: Any, origin: Any, direction: Any, name: str) -> Grid:
    directions = np.reshape(direction, (len(spacing), -1)).T * np.array(spacing)[:, None]
    affine = make_affine(directions[:3], list(origin), LPS)
    return make_xyz_grid(name, sizes[:3], affine=affine, spacing=list(spacing)[:3])


def _read_simpleitk(image: Any, name: str) -> ArrayVolume:
    if type(image).__module__.partition(".")[0] == "itk":
        remedy = "Save it with itk.imwrite and give the path, or pass a SimpleITK image"
        raise InputError(name, "the geometry of an itk.Image is not read", remedy)
    import SimpleITK

    sizes = image.GetSize()
    grid = _make_lps_grid(sizes, image.GetSpacing(), image.GetOrigin(), image.GetDirection(), name)
    frame_count = math.prod(sizes[3:])
    if frame_count > 1 and image.GetNumberOfComponentsPerPixel() > 1:
        raise InputError(name, "it has both channels and a fourth axis", "Give one time point")
    # A view would not keep the image alive.
    array = SimpleITK.GetArrayFromImage(image)
    if frame_count > 1:
        array = array.reshape(frame_count, *sizes[2::-1])
    else:
        array = np.moveaxis(array.reshape(*sizes[:3][::-1], -1), -1, 0)
    # SimpleITK's arrays are indexed z, y, x, so a NumPy array is matched in that order.
    return make_volume(array, dataclasses.replace(grid, axes=grid.axes[::-1]), name)


def _read_with_affine(image: Any, name: str) -> ArrayVolume:
    array = open_tensor(image, name) if hasattr(image, "detach") else np.asarray(image)
    affine = np.array(read_array(image.affine, name), float)
    metadata = getattr(image, "meta", None) or {}
    is_batch = affine.ndim == 3 or getattr(image, "is_batch", False) or array.ndim == 5
    if is_batch:
        if len(array) != 1:
            cause = f"it is a batch of {len(array)} images"
            raise InputError(name, cause, "Pass one image at a time, as in batch[0]")
        array, affine = array[0], affine[0] if affine.ndim == 3 else affine
    if affine.shape not in ((3, 3), (4, 4)):
        raise InputError(name, f"its affine has the shape {affine.shape}", "Give it a 4 x 4 affine")
    is_default = np.array_equal(affine, np.eye(4)) and "spatial_shape" not in metadata
    if (
        is_default
        and not is_batch
        and array.ndim == 4
        and len(array) == 1
        and _sums_to_one(array[0])
    ):
        # Possibly a 2D batch, so the rule for arrays without geometry applies.
        return build_volume(array, partial(make_array_volume, name=name))
    signs = LPS if metadata.get("space") == "LPS" else (1, 1, 1)
    array = _add_channel_axis(array, len(affine) - 1, metadata, is_batch)
    affine = make_affine(affine[:-1, :-1].T, affine[:-1, -1].tolist(), signs)
    grid = make_xyz_grid(name, array.shape[1:], affine=affine)
    return build_volume(array, partial(make_volume, grid=grid, name=name))


def _add_channel_axis(array: Any, ndim: int, metadata: Any, is_batch: bool) -> Any:
    """Return the array as (channels, x, y[, z]). MONAI's loader alone leaves channels last."""
    loaded_shape = tuple(np.ravel(metadata.get("spatial_shape", ())).tolist())
    if array.ndim == 2:
        return array[None]
    if not is_batch and loaded_shape and array.shape[:-1] == loaded_shape != array.shape[1:]:
        return array[None].swapaxes(0, -1)[..., 0]
    if array.ndim != 3 or is_batch or 2 in (ndim, len(loaded_shape)):
        return array
    # Three axes under a 3D affine: a volume, unless the first axis is evidently the channels.
    is_channel_first = array.shape != loaded_shape and (len(array) == 1 or _sums_to_one(array))
    return array if is_channel_first else array[None]


def _sums_to_one(array: Any) -> bool:
    """Whether the first axis holds several channels that are one-hot or a softmax."""
    if len(array) < 2 or abs(sum(array[:, 0, 0].tolist()) - 1) > 0.01:
        return False
    return bool(np.allclose(read_array(array).sum(axis=0, dtype=np.float32), 1, atol=0.01))
