"""The common grid of a pair, and each layer's transform to it."""

import dataclasses

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.descriptions import describe_grid
from fastseg.volumes.grid_matching import (
    MISMATCH_REMEDY,
    GridMismatchError,
    compute_index_map,
    find_axis_order,
    list_corners,
    match_by_header,
    select_zarr_affine,
)
from fastseg.volumes.grid_remedies import find_channel_remedy, find_level_remedy
from fastseg.volumes.limits import check_shape
from fastseg.volumes.model import (
    Grid,
    GridTransform,
    Layer,
    Segmentation,
    Volume,
    to_triple,
)

MAX_SHEAR = 0.005  # the maximum relative error of a distance that shear may cause
_IDENTITY = GridTransform()


def compute_grid_transform(
    reference: Volume, layer: Layer, *, resample: bool, ignore_geometry: bool
) -> GridTransform:
    """Return the transform of `layer` to the grid of `reference`, or raise InputError."""
    target, source = reference.grid, layer.volume.grid
    if target is source or _are_identical(target, source):
        return _IDENTITY
    if layer.cropped and source.affine is None and source.voxels == 1:
        return _IDENTITY  # an empty segmentation, which has no position
    try:
        if ignore_geometry and (order := find_axis_order(target, source)):
            return GridTransform(order, note="geometry was ignored: compared voxel for voxel")
        return match_by_header(target, source, layer.cropped, resample)
    except GridMismatchError as mismatch:
        cause, remedy = mismatch.args
        if layer.volume.shape_advice and find_axis_order(target, source) is None:
            explanation, remedy = layer.volume.shape_advice
            cause += f" ({explanation})"
        elif level_remedy := find_level_remedy(reference, layer.volume):
            remedy = level_remedy
        elif channel_remedy := find_channel_remedy(target, layer.volume):
            remedy = channel_remedy
        elif ignore_geometry and remedy == MISMATCH_REMEDY:
            remedy = "--ignore-geometry needs equal shapes; use --resample nearest"
        channels = layer.volume.channels
        actual = (f"{channels} channels of " if channels > 1 else "") + describe_grid(source)
        raise InputError(
            layer.volume.name,
            f"{cause}: it has {actual}, but {reference.name} has {describe_grid(target)}",
            remedy,
        ) from None


def find_common_grid(
    reference: Segmentation,
    prediction: Segmentation | None = None,
    *,
    ignore_geometry: bool = False,
) -> Volume:
    """Return the volume that defines the grid to which all layers are aligned.

    It is the reference's first uncropped layer, or else its scan. Without either, it is the
    reference's grid widened to hold the prediction too, so that nothing predicted outside the crop
    is lost; that volume has no voxels to read.
    """
    layers = [*reference.layers, *(prediction.layers if prediction else ())]
    scans = [reference.scan] if reference.scan else []
    is_fitted = _fit_slice_steps([*scans, *(layer.volume for layer in layers)])
    for layer in reference.layers:
        if not layer.cropped:
            return layer.volume
    if reference.scan:
        return reference.scan
    positioned = [layer.volume for layer in layers if layer.volume.grid.affine is not None]
    if not positioned:
        return layers[-1].volume
    # The reference's grid, unless it is empty and has none: the reference is never resampled.
    base = positioned[0]
    grid = base.grid
    if not grid.oriented or (ignore_geometry and find_axis_order(grid, layers[-1].volume.grid)):
        return _make_grid_volume(base.name, base.dtype, grid) if is_fitted else base
    assert grid.affine is not None
    center = grid.affine[:3] @ list_corners(grid.shape).mean(axis=1)
    oriented = [
        select_zarr_affine(volume.grid, center[None], volume.name) if index else grid
        for index, volume in enumerate(positioned)
        if volume.grid.oriented
    ]
    corners = np.hstack(
        [compute_index_map(grid, other) @ list_corners(other.shape) for other in oriented]
    )
    low, high = np.rint(corners[:3].min(axis=1)), np.rint(corners[:3].max(axis=1))
    shape = to_triple(int(size) for size in high - low + 1)
    if shape == grid.shape and not is_fitted:
        return base
    check_shape(shape, layers[-1].volume.name)
    affine = np.array(grid.affine)
    affine[:3, 3] += affine[:3, :3] @ low
    grid = dataclasses.replace(grid, shape=shape, affine=affine, alternate_affines=())
    return _make_grid_volume(reference.name, base.dtype, grid)


def _make_grid_volume(name: str, dtype: np.dtype, grid: Grid) -> Volume:
    volume = Volume()
    volume.name, volume.dtype, volume.grid = name, dtype, grid
    return volume


def _fit_slice_steps(volumes: list[Volume]) -> bool:
    """Fit a common slice step to volumes that declare none; return whether any exist.

    Their grids then depend on the pair, so callers must not cache them as the common grid.
    """
    estimated = [volume for volume in volumes if volume.has_estimated_step]
    for volume in estimated:
        volume.fit_slice_step(None)
    # Declared steps come first, then estimates, that of a single slice last. None restores them.
    ranked = sorted(volumes, key=lambda volume: (volume.has_estimated_step, 1 in volume.grid.shape))
    for grid in (*[volume.grid for volume in ranked], None):
        if sum(volume.fit_slice_step(grid) for volume in estimated) == len(estimated):
            break
    return bool(estimated)


def find_shear_problem(volume: Volume) -> InputError | None:
    """Return an error if the shear of the grid of `volume` exceeds `MAX_SHEAR`."""
    if volume.distance_problem:
        return InputError(volume.name, *volume.distance_problem)
    grid = volume.grid
    if grid.affine is None:
        return None
    axes = grid.affine[:3, sorted(grid.axes)]
    singular_values = np.linalg.svd(axes / np.linalg.norm(axes, axis=0), compute_uv=False)
    error = np.abs(singular_values - 1).max()
    if error <= MAX_SHEAR:
        return None
    return InputError(
        volume.name,
        f"its axes are sheared, which would move distances by up to {error:.1%}, "
        "so only overlap was scored",
        "Resample both volumes to a grid with perpendicular axes",
    )


def _are_identical(target: Grid, source: Grid) -> bool:
    if target.shape != source.shape or target.axes != source.axes or target.xyz != source.xyz:
        return False
    if target.axis_names != source.axis_names or target.coordinates or source.coordinates:
        return False
    if target.affine is None or source.affine is None:
        return target.affine is source.affine and target.spacing == source.spacing
    if (target.spacing is None) != (source.spacing is None):
        return False
    return target.oriented == source.oriented and target.affine.tobytes() == source.affine.tobytes()
