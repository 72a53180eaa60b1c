"""Derive the index transform between two grids from their headers."""

import contextlib
import dataclasses
import itertools

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.axis_matching import find_shared_axes, get_xyz, match_axes
from fastseg.volumes.descriptions import describe_difference, find_orientation
from fastseg.volumes.formats.grids import LPS
from fastseg.volumes.model import (
    Grid,
    GridTransform,
    Triple,
    to_triple,
)

TOLERANCE = 0.02  # voxels, at the volume's corners: the rounding error of a header
SAME_GRID_TOLERANCE = 0.499  # voxels: below it, nearest-neighbor resampling would change nothing
_REORIENTED_NOTE = "reoriented to the reference's axes, without loss"
_SAME_GRID_NOTE = "the grids differ by less than half a voxel: compared voxel for voxel"
_AMBIGUOUS_CAUSE = (
    "a header allows several positions (OME-Zarr's translation along the axes, in RAS or in LPS, "
    "or NIfTI's sform and qform), and more than one overlaps the other side"
)
_AMBIGUOUS_REMEDY = "Save that volume as NIfTI or NRRD with one affine"
MISMATCH_REMEDY = (
    "Use --resample nearest if both headers are right, or --ignore-geometry if the arrays match "
    "voxel for voxel and a header is wrong"
)


class GridMismatchError(Exception):
    """Two grids differ. Its arguments are the cause and the remedy."""


def match_by_header(target: Grid, source: Grid, cropped: bool, resample: bool) -> GridTransform:
    target, source = _adopt_unit(target, source), _adopt_unit(source, target)
    if target.alternate_affines or source.alternate_affines:
        for first, second in _list_affine_pairs(target, source):
            with contextlib.suppress(GridMismatchError):
                return _match_by_affine(first, second, cropped)
    if target.affine is None or source.affine is None:
        return _match_by_index(target, source)
    if target.oriented != source.oriented:
        transform = _match_by_index(target, source)
        _check_first_voxel(*((target, source) if target.oriented else (source, target)))
        return transform
    if not target.oriented and find_shared_axes(target, source):
        source = _align_world_axes(target, source)
    has_placeholder = any(_is_identity(grid) and not grid.coordinates for grid in (target, source))
    if has_placeholder and find_axis_order(target, source):
        with contextlib.suppress(GridMismatchError):
            if not any((transform := _match_by_affine(target, source, cropped)).flips):
                return transform
        raise GridMismatchError(
            "the unitless scales or offsets differ, and one side's 1 and 0 may be placeholders",
            "Use --ignore-geometry if the arrays match voxel for voxel, or give both a unit",
        )
    try:
        return _match_by_affine(target, source, cropped)
    except GridMismatchError:
        if not resample:
            raise
    target, source = _select_resampled_pair(target, source)
    note = "resampled to the reference's grid by nearest neighbor"
    return GridTransform(resample=compute_index_map(source, target), note=note)


def _select_resampled_pair(target: Grid, source: Grid) -> tuple[Grid, Grid]:
    """Return the only pair of affines that overlaps, covers one field of view, or is a crop."""
    candidates = _list_affine_pairs(target, source) or [(target, source)]
    pairs = [pair for pair in candidates if _has_overlap(*pair)]
    if not pairs:
        raise GridMismatchError(
            "it lies wholly outside the reference, so there is nothing to resample",
            "Correct its header, or use --ignore-geometry if the arrays match voxel for voxel",
        )
    for tolerance in (1, TOLERANCE):
        pairs = [pair for pair in pairs if _compute_extent_error(*pair) < tolerance] or pairs
    pairs = [pair for pair in pairs if _is_crop(*pair)] or pairs
    corners = [compute_index_map(*pair) @ list_corners(source.shape) for pair in pairs]
    if np.ptp(corners, axis=0).max() > TOLERANCE:
        raise GridMismatchError(_AMBIGUOUS_CAUSE, _AMBIGUOUS_REMEDY)
    return pairs[0]


def _compute_bounds(target: Grid, source: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest continuous indices of `target` that `source` covers."""
    corners = (compute_index_map(target, source) @ list_corners(source.shape, margin=0.5))[:3]
    return corners.min(axis=1), corners.max(axis=1)


def _has_overlap(target: Grid, source: Grid) -> bool:
    low, high = _compute_bounds(target, source)
    return bool((high >= 0).all() and (low + 1 <= target.shape).all())


def _compute_extent_error(target: Grid, source: Grid) -> float:
    """Return the largest distance between the two grids' faces, in voxels of the coarser."""
    low, high = _compute_bounds(target, source)
    steps = np.abs(compute_index_map(target, source)[:3, :3]).max(axis=1).clip(1)
    return float((np.abs([low + 0.5, high + 0.5 - target.shape]) / steps).max())


def _is_crop(target: Grid, source: Grid) -> bool:
    with contextlib.suppress(GridMismatchError):
        return bool(_match_by_affine(target, source, cropped=True))
    return False


def select_zarr_affine(grid: Grid, points: np.ndarray, name: str) -> Grid:
    """Give an OME-Zarr grid the only one of its affines under which it holds any RAS `points`."""
    if grid.affine is None or not grid.alternate_affines or grid.axis_names is None:
        return grid
    affines = []
    for affine in (grid.affine, *grid.alternate_affines):
        indices = (points - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T + 0.5
        if ((indices >= 0) & (indices <= grid.shape)).all(axis=1).any():
            affines.append(affine)
    if not affines:
        return grid
    if np.ptp(affines, axis=0).max() > TOLERANCE * _find_min_step(grid):
        raise InputError(name, _AMBIGUOUS_CAUSE, _AMBIGUOUS_REMEDY)
    return dataclasses.replace(grid, affine=affines[0], alternate_affines=())


def _list_affine_pairs(target: Grid, source: Grid) -> list[tuple[Grid, Grid]]:
    """Return the pairs of oriented affines that the two headers allow, the preferred first."""
    first, second = (
        [grid, *(dataclasses.replace(grid, affine=affine) for affine in grid.alternate_affines)]
        for grid in (target, source)
    )
    if first[1:] and second[1:] and bool(target.axis_names) == bool(source.axis_names):
        # Both have one format's ambiguity, so one convention must explain both, at their spacings.
        steps = [sorted(grid.steps or (1, 1, 1)) for grid in (target, source)]
        is_comparable = np.allclose(steps[0], steps[1], rtol=1e-3)
        pairs = [
            pair
            for pair in zip(first, second, strict=False)
            if is_comparable or all(map(_has_stated_spacing, pair))
        ]
    else:
        pairs = list(itertools.product(first, second))
    return [
        pair
        for pair in pairs
        if all(candidate.affine is not None and candidate.oriented for candidate in pair)
    ]


def _has_stated_spacing(grid: Grid) -> bool:
    steps = dataclasses.replace(grid, spacing=None).steps
    return not (steps and grid.spacing) or np.allclose(steps, grid.spacing, rtol=1e-3)


def _is_identity(grid: Grid) -> bool:
    """Whether `grid` has unitless steps of 1 from 0, which writers give an unknown geometry."""
    if grid.affine is None or grid.spacing is not None or grid.oriented:
        return False
    return bool(np.isin(grid.affine, (0, 1)).all() and not grid.affine[:3, 3].any())


def _adopt_unit(grid: Grid, other: Grid) -> Grid:
    """Scale an affine in an unknown unit by the power of ten that best fits the mm of `other`."""
    if _is_identity(grid) and (other.affine is None or other.spacing or _is_identity(other)):
        return dataclasses.replace(grid, affine=None)  # only other unitless values contradict it
    if grid.affine is None or grid.spacing is not None or other.spacing is None:
        return grid
    factor = 10.0 ** np.rint(np.log10(_find_min_step(other) / _find_min_step(grid)))
    affine, *alternates = np.diag([*[factor] * 3, 1]) @ [grid.affine, *grid.alternate_affines]
    return dataclasses.replace(grid, affine=affine, alternate_affines=tuple(alternates))


def _find_min_step(grid: Grid) -> float:
    steps = zip(grid.steps or (), grid.shape, strict=True)
    return min((step for step, size in steps if size > 1), default=1)


def _align_world_axes(target: Grid, source: Grid) -> Grid:
    """Reorder the rows of an unoriented affine so that axes of one name share a world axis."""
    assert target.affine is not None and source.affine is not None
    target_rows, source_rows = (
        np.abs(a[:3, :3]).argmax(axis=0) for a in (target.affine, source.affine)
    )
    affine = source.affine.copy()
    affine[target_rows] = source.affine[source_rows[list(match_axes(target, source))]]
    return dataclasses.replace(source, affine=affine)


def _match_by_affine(target: Grid, source: Grid, cropped: bool) -> GridTransform:
    """Return the permutation, flips and integer offset that reproduce the source affine."""
    mapping = compute_index_map(target, source)
    steps = mapping[:3, :3]
    # An axis of length 1 has no extent, so its direction only breaks ties.
    weights = np.abs(steps) / np.linalg.norm(steps, axis=0)
    scores = (weights * np.where(np.array(source.shape) > 1, 1, 1e-3)).tolist()
    order = max(
        itertools.permutations(range(3)),
        key=lambda order: scores[0][order[0]] + scores[1][order[1]] + scores[2][order[2]],
    )
    shape = np.array(source.shape)[list(order)]
    flips = (steps[range(3), order] < 0) & (shape > 1)
    if not cropped and tuple(shape) != target.shape:
        raise GridMismatchError("its shape differs from the reference's", MISMATCH_REMEDY)
    exact = np.eye(4)
    exact[:3, :3] = 0
    exact[range(3), order] = np.where(flips, -1, 1)
    exact[:3, 3] = flips * (shape - 1)
    errors = ((mapping - exact) @ list_corners(source.shape))[:3]
    offset = np.rint(errors.mean(axis=1)) if cropped else np.zeros(3)
    error = np.abs(errors - offset[:, None]).max()
    tolerance = SAME_GRID_TOLERANCE if tuple(shape) == target.shape else TOLERANCE
    if not error < tolerance:
        assert target.affine is not None
        exact[:3, 3] += offset
        unit = " mm" if target.spacing else ""
        parts = describe_difference(
            target.affine @ exact, target.affine @ mapping, source.shape, unit
        )
        raise GridMismatchError(
            f"its corners lie up to {error:.3g} voxels off the reference's grid "
            f"(less than {tolerance} is accepted; {parts})",
            MISMATCH_REMEDY,
        )
    if (offset < 0).any() or (offset + shape > target.shape).any():
        raise GridMismatchError("it reaches outside the reference's grid", MISMATCH_REMEDY)
    notes = [_SAME_GRID_NOTE] if error > TOLERANCE else []
    if flips.any() or order != match_axes(target, source):
        notes.insert(0, _REORIENTED_NOTE)
    return GridTransform(
        to_triple(order),
        to_triple(flips.tolist()),
        to_triple(offset.astype(int).tolist()),
        note="; ".join(notes),
    )


def find_axis_order(target: Grid, source: Grid) -> Triple | None:
    order = match_axes(target, source)
    return order if to_triple(source.shape[axis] for axis in order) == target.shape else None


def _match_by_index(target: Grid, source: Grid) -> GridTransform:
    """Match two grids of which at least one has no orientation."""
    order = find_axis_order(target, source)
    if order is None:
        remedy = (
            "Put both on one grid; --resample nearest needs a position and orientation on both "
            "sides, and --ignore-geometry needs equal shapes"
        )
        if sorted(target.shape) == sorted(source.shape):
            remedy = (
                "Transpose the array to the reference's axis order (SimpleITK gives z, y, x, "
                "where a file's order is x, y, z), or save it with its geometry"
            )
        raise GridMismatchError("its shape differs from the reference's", remedy)
    notes = []
    if (target_steps := target.steps) and (source_steps := source.steps):
        error = max(
            abs(source_steps[axis] / step - 1) * (size - 1)
            for size, step, axis in zip(target.shape, target_steps, order, strict=True)
        )
        if not error < SAME_GRID_TOLERANCE:
            raise GridMismatchError(
                f"its spacing differs from the reference's, by {error:.3g} voxels over its extent",
                "Use --ignore-geometry if the arrays match voxel for voxel; --resample "
                "nearest needs a position and orientation on both sides",
            )
        if error > TOLERANCE:
            notes.append(_SAME_GRID_NOTE)
    if target.coordinates and source.coordinates:
        pairs = zip(target.coordinates, (source.coordinates[axis] for axis in order), strict=True)
        flips = to_triple(itertools.starmap(_is_reversed, pairs))
        return GridTransform(order, flips, note=_REORIENTED_NOTE if any(flips) else "")
    if target.affine is not None or source.affine is not None:
        if target.axis_names and find_shared_axes(target, source):
            criterion = "their names"
        elif get_xyz(target) and get_xyz(source):
            criterion = "their names x, y and z"
        else:
            criterion = "their order"
        notes.append(f"one side has no orientation, so axes were matched by {criterion}")
    return GridTransform(order, note="; ".join(notes))


def _is_reversed(target: np.ndarray | None, source: np.ndarray | None) -> bool:
    """Whether the coordinates of one axis are equal in reverse order; raise if unequal."""
    if target is None or source is None:
        return False
    is_numeric = len(target) > 1 and target.dtype.kind == source.dtype.kind == "f"
    tolerance = SAME_GRID_TOLERANCE * np.abs(np.diff(target)).min() if is_numeric else 0
    for is_reversed, values in ((False, source), (True, source[::-1])):
        if np.array_equal(target, values) or (
            is_numeric and np.abs(target - values).max() < tolerance
        ):
            return is_reversed
    index = int(np.argmax(target != source))
    raise GridMismatchError(
        f"its coordinates differ from the reference's ({source[index]} against {target[index]})",
        "Use --ignore-geometry if the arrays match voxel for voxel",
    )


def _check_first_voxel(oriented: Grid, unoriented: Grid) -> None:
    """Raise if the writer of `unoriented` may have flipped or swapped the axes.

    Its offset, read as RAS or LPS, must equal the position of the first voxel of `oriented`.
    If it has no offset, `oriented` must have a standard orientation, RAS or LPS.
    """
    assert oriented.affine is not None and unoriented.affine is not None
    offset = unoriented.affine[:3, 3]
    ndim = min(oriented.ndim, unoriented.ndim)
    corners = (oriented.affine @ list_corners(oriented.shape))[:ndim].T
    tolerance = TOLERANCE * np.linalg.norm(oriented.affine[:3, :3], axis=0).min()
    distances = [
        np.abs(corners - (offset * signs)[:ndim]).max(axis=1) for signs in (1, np.array(LPS))
    ]
    matches = np.minimum(*distances) <= tolerance
    matches_other_corner = (matches & (np.abs(corners - corners[0]).max(axis=1) > tolerance)).any()
    letters = find_orientation(oriented.affine, oriented.xyz or oriented.axes)[0][:ndim]
    is_standard = letters in ("RAS"[:ndim], "LPS"[:ndim])
    is_xyz_order = all(
        letter in pair for letter, pair in zip(letters, ("RL", "AP", "SI"), strict=False)
    )
    if (unoriented.affine[:3, :3] < 0).any():
        # Descending coordinates state a direction, so all of it must be the other side's.
        has_extent = np.array(unoriented.shape) > 1
        expected = oriented.affine[:ndim, match_axes(unoriented, oriented)] * has_extent
        for distance, signs in zip(distances, np.array([(1, 1, 1), LPS]), strict=True):
            if (
                distance[0] <= tolerance
                and (expected * (signs[:, None] * unoriented.affine[:3, :3])[:ndim] >= 0).all()
                and is_xyz_order
            ):
                return
    elif (matches[0] and (is_standard or (is_xyz_order and not matches_other_corner))) or (
        is_standard and not offset.any() and not matches.any()
    ):
        return
    raise GridMismatchError(
        "one side has no orientation, and its offset does not show that both start at one corner",
        "Write the Zarr side with fastseg convert, which keeps the orientation, or use "
        "--ignore-geometry if the arrays match voxel for voxel along x, y and z",
    )


def compute_index_map(target: Grid, source: Grid) -> np.ndarray:
    """Return the 4x4 matrix from an index of `source` to a continuous index of `target`."""
    assert target.affine is not None and source.affine is not None
    affine = source.affine
    if _lacks_z_origin(target) or _lacks_z_origin(source):
        affine = affine.copy()
        affine[2, 3] = target.affine[2, 3]
    return np.linalg.solve(target.affine, affine)


def _lacks_z_origin(grid: Grid) -> bool:
    """Whether `grid` is a 2D image with only an in-plane position, as most formats store."""
    return grid.ndim == 2 and grid.affine is not None and not grid.affine[2, 1:].any()


def list_corners(shape: Triple, margin: float = 0.0) -> np.ndarray:
    """Return the corner voxels' homogeneous indices as columns, the first voxel first."""
    return np.array(list(itertools.product(*((-margin, n - 1 + margin) for n in shape), [1]))).T
