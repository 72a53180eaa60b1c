"""Rasterizes one structure on a grid, and records where its contours do not fit that grid."""

import math
from enum import Enum, auto

import numpy as np

from fastseg.errors import InputError
from fastseg.rle.box import to_int_triple
from fastseg.rle.polygons import fill_polygons, list_successors, trace_polygons, unite_masks
from fastseg.rle.runs import reorient_runs
from fastseg.volumes.contours import ContourVolume
from fastseg.volumes.grid_matching import list_corners
from fastseg.volumes.model import Grid
from fastseg.volumes.run_volume import RunVolume

PLANE_TOLERANCE_MM = 0.11  # planning systems round coordinates to 0.01 or 0.1 mm
# In voxels.
_FLATNESS_TOLERANCE = 0.2
_SLICE_TOLERANCE = 0.1
_RT_UTILS_TOLERANCE = 0.01  # its matrix is float32
_FLOAT32_ROUNDING = 2.0**-24  # relative; NIfTI stores its affine as float32
_TIE_OFFSETS = (1e-12, 1e-9)  # along the patient's second and first in-plane axis
MAX_PERIMETER = 1 << 24  # of one structure, in pixels; a body outline has about 2^19


class Finding(Enum):
    NOT_FLAT = auto()
    OUTSIDE_GRID = auto()
    BETWEEN_SLICES = auto()
    SHARES_SLICES = auto()
    SKIPS_SLICES = auto()
    SKIPS_MOST_SLICES = auto()


class RasterizedVolume(RunVolume):
    findings: set[Finding]


def to_indices(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Convert (n, 3) RAS points to continuous indices of `grid`."""
    assert grid.affine is not None
    return (points - grid.affine[:3, 3]) @ np.linalg.inv(grid.affine[:3, :3]).T


def rasterize_contours(
    volume: ContourVolume, grid: Grid, includes_boundary: bool
) -> RasterizedVolume:
    """`includes_boundary` reads vertices as the centers of boundary pixels, as rt-utils writes."""
    masks: list[np.ndarray] = []
    findings: set[Finding] = set()
    if len(point_counts := volume.point_counts):
        indices = _snap_indices(to_indices(volume.points, grid), grid)
        perimeter = np.abs(indices[list_successors(point_counts)] - indices).sum()
        if perimeter > MAX_PERIMETER:
            cause = (
                f"the contours of one structure are {perimeter:,.0f} pixels long, past the limit of"
                f" {MAX_PERIMETER:,}"
            )
            raise InputError(volume.name, cause, "Check the coordinates and the grid's spacing")
        starts = np.cumsum(point_counts) - point_counts
        low, high = np.minimum.reduceat(indices, starts), np.maximum.reduceat(indices, starts)
        is_flat = high - low <= _FLATNESS_TOLERANCE
        # A tiny contour is flat along every axis, so the structure's main axis is preferred.
        main_axis = (high - low).sum(axis=0).argmin()
        if volume.is_from_rt_utils:
            _check_pixel_spacing(indices, main_axis, grid, volume.name)
        axes = np.where(is_flat[:, main_axis], main_axis, (high - low).argmin(axis=1))
        if not is_flat.any(axis=1).all():
            findings.add(Finding.NOT_FLAT)
        if (low < -1).any() or (high > grid.shape).any():  # past the next pixel center
            findings.add(Finding.OUTSIDE_GRID)
        for axis in np.unique(axes).tolist():
            positions = (low[:, axis] + high[:, axis]) / 2
            slices = _round_to_slices(positions, grid.shape[axis])
            is_selected = axes == axis
            tolerance = _compute_plane_tolerance(low[is_selected], high[is_selected], axis, grid)
            is_selected[is_selected] = _select_contours(
                positions[is_selected], grid.shape[axis], tolerance, findings
            )
            vertices = indices.copy()
            vertices[:, axis] = np.repeat(slices, point_counts)
            # rt-utils gives a thin ring's hole the outer contour's vertices in reverse order.
            is_selected &= ~_find_duplicates(vertices, starts, is_selected, includes_boundary)
            vertices = vertices[np.repeat(is_selected, point_counts)]
            counts = point_counts[is_selected]
            masks.append(_fill_slices(vertices, counts, axis, grid, includes_boundary))
    rasterized = RasterizedVolume(unite_masks(masks), grid, volume.name)
    rasterized.findings, rasterized.frame_of_reference = findings, volume.frame_of_reference
    return rasterized


def _snap_indices(indices: np.ndarray, grid: Grid) -> np.ndarray:
    """Move indices to the voxel centers and edges that lie within the affine's rounding error.

    The bound must be tight: real contours pass within 1e-4 mm of centers that they do not touch.
    """
    assert grid.affine is not None
    steps = grid.affine[:3, :3]
    # The origin is rounded a second time if the volume is reoriented.
    origin_mm = np.abs(grid.affine[:3] @ list_corners(grid.shape)).max(axis=1)
    errors_mm = _FLOAT32_ROUNDING * (2 * origin_mm + np.abs(steps) @ grid.shape)
    nearest = np.rint(2 * indices) / 2
    is_near = np.abs(indices - nearest) <= np.abs(np.linalg.inv(steps)) @ errors_mm
    return np.where(is_near, nearest, indices)


def _check_pixel_spacing(indices: np.ndarray, slice_axis: int, grid: Grid, name: str) -> None:
    """rt-utils 1.2.7 writes pixel centers, but exchanges the two values of PixelSpacing."""
    offsets = np.delete(indices - indices[0], slice_axis, axis=1)
    steps = np.delete(np.array(grid.steps), slice_axis)
    stated, exchanged = (
        np.abs(values - np.rint(values)).max()
        for values in (offsets, offsets * steps / steps[::-1])
    )
    if exchanged < _RT_UTILS_TOLERANCE and stated > _SLICE_TOLERANCE:
        raise InputError(
            name,
            "rt-utils wrote it for non-square pixels with the row and column spacing exchanged, so"
            " its contours are stretched and displaced",
            "Score the masks from which it was written, saved with the scan's geometry",
        )


def _round_to_slices(positions: np.ndarray, slice_count: int) -> np.ndarray:
    """Return the nearest slices. A position on an outer face of the grid is inside."""
    is_inside = np.abs(positions - (slice_count - 1) / 2) <= slice_count / 2 + 0.001
    return np.floor(np.where(is_inside, positions.clip(0, slice_count - 1), positions) + 0.5)


def _compute_plane_tolerance(low: np.ndarray, high: np.ndarray, axis: int, grid: Grid) -> float:
    """Return how many slices apart rounding and tilt can put the contours of one plane."""
    assert grid.steps is not None
    extents = high - low
    tilt = extents[:, axis].sum() / np.delete(extents, axis, axis=1).min(axis=1).clip(1).sum()
    width = np.delete(high.max(axis=0) - low.min(axis=0), axis).sum()
    return min(PLANE_TOLERANCE_MM / grid.steps[axis] + tilt * width, _FLATNESS_TOLERANCE)


def _find_duplicates(
    vertices: np.ndarray, starts: np.ndarray, is_selected: np.ndarray, is_directed: bool
) -> np.ndarray:
    """Return a mask of the selected contours that have the edges of an earlier one."""
    boxes = np.hstack([bound.reduceat(vertices, starts) for bound in (np.minimum, np.maximum)])
    _, groups, sizes = np.unique(boxes.round(3), axis=0, return_inverse=True, return_counts=True)
    stops = np.append(starts[1:], len(vertices))
    is_duplicate, first_indices = np.zeros(len(starts), bool), dict[frozenset, int]()
    for index in np.flatnonzero(is_selected & (sizes[groups.ravel()] > 1)).tolist():
        points = list(map(tuple, vertices[starts[index] : stops[index]].round(3).tolist()))
        edges = {(a, b) for a, b in zip(points, points[1:] + points[:1], strict=True) if a != b}
        key = frozenset(edges if is_directed else map(frozenset, edges)) or frozenset(points)
        is_duplicate[index] = first_indices.setdefault(key, index) != index
    return is_duplicate


def _select_contours(
    positions: np.ndarray, slice_count: int, tolerance: float, findings: set[Finding]
) -> np.ndarray:
    """Return a mask of the contours to fill, given their continuous slice indices."""
    slices = _round_to_slices(positions, slice_count)
    offsets = positions - slices
    is_inside = (slices >= 0) & (slices < slice_count)
    if not is_inside.all():
        findings.add(Finding.OUTSIDE_GRID)
    if (np.abs(offsets[is_inside]) > _SLICE_TOLERANCE).any():
        findings.add(Finding.BETWEEN_SLICES)
    # Two contour planes on one slice would cancel under the even-odd rule, so the nearest is used.
    by_distance = np.argsort(np.abs(offsets).round(3), kind="stable")
    drawn_slices, nearest = np.unique(slices[by_distance], return_index=True)
    nearest_offsets = offsets[by_distance][nearest][np.searchsorted(drawn_slices, slices)]
    is_gap = np.diff(drawn_slices) > 1
    if is_gap.any():
        is_systematic = is_gap.sum() > max(1, len(is_gap) / 2)
        findings.add(Finding.SKIPS_MOST_SLICES if is_systematic else Finding.SKIPS_SLICES)
    is_nearest = np.abs(offsets - nearest_offsets) <= tolerance
    if not is_nearest[is_inside].all():
        findings.add(Finding.SHARES_SLICES)
    return is_inside & is_nearest


def _fill_slices(
    vertices: np.ndarray, point_counts: np.ndarray, axis: int, grid: Grid, includes_boundary: bool
) -> np.ndarray:
    order = [axis, *(other for other in range(3) if other != axis)]
    shape = to_int_triple(grid.shape[other] for other in order)
    if includes_boundary:
        centers = np.rint(vertices)
        masks = [
            fill(centers[:, order], point_counts, shape) for fill in (fill_polygons, trace_polygons)
        ]
        runs = unite_masks(masks)
    else:
        vertices += _get_tie_offsets(grid, order[1:])
        runs = fill_polygons(vertices[:, order], point_counts, shape)
    return reorient_runs(runs, shape, to_int_triple(np.argsort(order)), (False,) * 3, math.inf)


def _get_tie_offsets(grid: Grid, in_plane_axes: list[int]) -> np.ndarray:
    """Return a shift that makes the half-open rule follow LPS, however the grid is stored."""
    assert grid.affine is not None
    directions = grid.affine[:3, :3] * [[-1], [-1], [1]]
    patient_axes = np.abs(directions).argmax(axis=0)
    offsets = np.zeros(3)
    ordered_axes = sorted(in_plane_axes, key=lambda axis: -patient_axes[axis])
    for axis, offset in zip(ordered_axes, _TIE_OFFSETS, strict=True):
        offsets[axis] = -offset * np.sign(directions[patient_axes[axis], axis])
    return offsets
