"""Chooses the grid for each side's contours, and rasterizes them on it."""

from dataclasses import replace

import numpy as np

from fastseg.engine.contours.rasterization import (
    PLANE_TOLERANCE_MM,
    RasterizedVolume,
    rasterize_contours,
    to_indices,
)
from fastseg.errors import InputError
from fastseg.rle.box import to_int_triple
from fastseg.settings.model import Settings
from fastseg.volumes.contours import ContourVolume, list_contour_volumes
from fastseg.volumes.formats.grids import add_normal_axis, make_xyz_grid
from fastseg.volumes.grid_matching import select_zarr_affine
from fastseg.volumes.limits import check_shape
from fastseg.volumes.model import Grid, Segmentation, Volume
from fastseg.volumes.scans import attach_scan

IMAGES_REMEDY = "Give --images with the scan: a DICOM series, or any volume on the scan's grid"
NO_GRID_CAUSE = "a structure set has no grid, and neither a scan nor the other side supplies one"
_ESTIMATED_GRID_NOTE = (
    "a structure set has neither a scan nor a usable prediction: its voxel counts are estimates,"
    " on pixels of 1 mm"
)


def rasterize_reference(reference: Segmentation, settings: Settings) -> Segmentation:
    """Rasterize a structure set on its scan. Without a scan, it is left for `rasterize_pair`."""
    if reference.scan is None or not list_contour_volumes(reference):
        return reference
    return _rasterize_side(reference, _fit_grid(reference.scan, reference), settings, "reference")


def rasterize_pair(
    reference: Segmentation, prediction: Segmentation | None, settings: Settings
) -> tuple[Segmentation, Segmentation | None]:
    """Rasterize the contours that remain after `rasterize_reference`."""
    if list_contour_volumes(reference):
        reference, prediction = _borrow_grid(reference, prediction, settings)
    if prediction and list_contour_volumes(prediction):
        uncropped = (layer.volume for layer in reference.layers if not layer.cropped)
        volume = reference.scan or next(uncropped, None)
        is_cropped, volume = volume is None, volume or reference.layers[0].volume
        if not _has_position(volume.grid) and (scan := attach_scan(prediction).scan):
            is_cropped, volume = False, scan
        grid = _fit_grid(volume, prediction)
        grid = _widen_grid(grid, prediction) if is_cropped else grid
        prediction = _rasterize_side(prediction, grid, settings, "prediction", is_cropped)
    return reference, prediction


def find_grid_source(prediction: Segmentation) -> Volume | None:
    """Return the volume whose grid a reference without a scan can borrow from `prediction`."""
    if list_contour_volumes(prediction):
        return attach_scan(prediction).scan
    return next((x.volume for x in prediction.layers if _has_position(x.volume.grid)), None)


def get_positioned_grid(volume: Volume) -> Grid:
    if not _has_position(volume.grid):
        cause = "it has no position and orientation in the patient, so contours cannot be placed"
        raise InputError(volume.name, cause, IMAGES_REMEDY)
    return volume.grid


def _fit_grid(volume: Volume, side: Segmentation) -> Grid:
    """Return the grid of `volume`. The contours of `side` settle what its header leaves open."""
    contours = list_contour_volumes(side)
    if volume.has_estimated_step:
        _fit_step_to_contours(volume, contours)
    return select_zarr_affine(get_positioned_grid(volume), _list_points(contours), volume.name)


def _fit_step_to_contours(volume: Volume, contours: list[ContourVolume]) -> None:
    """Replace the estimated step of storage axis 0 by that of the contours, if the slices fit."""
    volume.fit_slice_step(None)
    grid = volume.grid
    assert grid.affine is not None and grid.spacing is not None
    first_points = [x.points[np.cumsum(x.point_counts) - x.point_counts] for x in contours]
    positions = to_indices(np.concatenate(first_points), grid)[:, 0] * grid.spacing[0]
    gaps = np.diff(np.sort(positions))
    if not len(gaps := gaps[gaps > PLANE_TOLERANCE_MM]):
        return
    step = gaps[np.abs(gaps / np.quantile(gaps, 0.5, method="lower") - 1) < 0.25].mean()
    ratio = grid.spacing[0] / step
    if abs(ratio - round(ratio)) < 0.05 * ratio:  # the frames' positions are the more precise
        ratio = round(ratio)
    spacing = (float(grid.spacing[0] / ratio), *grid.spacing[1:])
    volume.fit_slice_step(replace(grid, spacing=spacing, affine=grid.affine / [ratio, 1, 1, 1]))


def _has_position(grid: Grid) -> bool:
    return grid.affine is not None and grid.spacing is not None and grid.oriented


def _borrow_grid(
    reference: Segmentation, prediction: Segmentation | None, settings: Settings
) -> tuple[Segmentation, Segmentation | None]:
    """The reference counts as cropped, so that no diagonal comes from the prediction's grid."""
    if prediction is None:
        grid = _widen_grid(_estimate_grid(reference), reference)
        reference = replace(reference, notes=(*reference.notes, _ESTIMATED_GRID_NOTE))
        return _rasterize_side(reference, grid, settings, "reference", True, is_estimate=True), None
    if (volume := find_grid_source(prediction)) is None:
        raise InputError(reference.name, NO_GRID_CAUSE, IMAGES_REMEDY)
    # Otherwise a method could remove parts of the reference by cropping its own volume.
    borrowed = _fit_grid(volume, reference)
    grid = _widen_grid(borrowed, reference)
    rasterized = _rasterize_side(reference, grid, settings, "reference", is_cropped=True)
    if grid is not borrowed and not prediction.layers[0].cropped:
        for contours, layer in zip(list_contour_volumes(reference), rasterized.layers, strict=True):
            assert isinstance(layer.volume, RasterizedVolume)
            layer.volume.findings |= rasterize_contours(contours, borrowed, False).findings
        layers = tuple(replace(layer, cropped=True) for layer in prediction.layers)
        prediction = replace(prediction, layers=layers)
    return rasterized, prediction


def _rasterize_side(
    side: Segmentation,
    grid: Grid,
    settings: Settings,
    role: str,
    is_cropped: bool = False,
    is_estimate: bool = False,
) -> Segmentation:
    includes_boundary = settings.rt_utils_contours in (role, "both")
    volumes, notes = list_contour_volumes(side), side.notes
    if volumes[0].is_from_rt_utils and not includes_boundary:
        notes += (
            f"the {role} was written by rt-utils, whose contours run through the centers of"
            f" boundary pixels; --rt-utils-contours {role} includes those pixels",
        )
    layers = []
    for layer, volume in zip(side.layers, volumes, strict=True):
        rasterized = rasterize_contours(volume, grid, includes_boundary)
        if is_estimate:
            rasterized.findings.clear()
        layers.append(replace(layer, volume=rasterized, cropped=is_cropped, is_rasterized=True))
    return replace(side, layers=tuple(layers), notes=notes)


def _widen_grid(grid: Grid, side: Segmentation) -> Grid:
    """Return `grid`, or a copy that is extended by whole voxels to hold the contours of `side`."""
    indices = to_indices(_list_points(list_contour_volumes(side)), grid)
    low = np.floor(indices.min(axis=0, initial=0) + 0.501)
    high = np.maximum(np.floor(indices.max(axis=0, initial=0) + 0.499) + 1, grid.shape)
    if (shape := to_int_triple(high - low)) == grid.shape:
        return grid
    check_shape(shape, side.name)
    affine = np.array(grid.affine)
    affine[:3, 3] += affine[:3, :3] @ low
    return replace(grid, shape=shape, affine=affine, alternate_affines=())


def _list_points(volumes: list[ContourVolume]) -> np.ndarray:
    return np.concatenate([volume.points for volume in volumes])


def _estimate_grid(side: Segmentation) -> Grid:
    """Return a one-voxel grid of 1 mm pixels, whose slices are the planes of the contours.

    It serves only to give a missing or invalid prediction its rows of worst scores.
    """
    volumes = list_contour_volumes(side)
    contours = [
        contour
        for volume in volumes
        for contour in np.split(volume.points, np.cumsum(volume.point_counts))[:-1]
    ]
    affine = np.eye(4)
    if contours:
        largest = max(contours, key=lambda contour: np.ptp(contour, axis=0).sum())
        offsets = largest - largest.mean(axis=0)
        affine[:3, :2] = np.linalg.eigh(offsets.T @ offsets)[1][:, 1:]
        affine = add_normal_axis(affine)
        gaps = np.diff(np.sort([contour.mean(axis=0) @ affine[:3, 2] for contour in contours]))
        affine[:3, 2] *= np.median(gaps[gaps > 0.2]) if (gaps > 0.2).any() else 1
        affine[:3, 3] = largest.mean(axis=0)
    return make_xyz_grid(side.name, (1, 1, 1), affine=affine)
