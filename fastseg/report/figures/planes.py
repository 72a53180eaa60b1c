"""Locate the errors of two masks, and slice or project them in radiological view."""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.orientations import io_orientation
from scipy import ndimage

from fastseg.engine.error_masks import PairMasks
from fastseg.errors import FastsegError
from fastseg.report.figures.panels import Panel
from fastseg.report.figures.scans import is_in_bounds
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.rle.runs import decode_runs, to_runs
from fastseg.volumes.model import Grid

# (name, normal RAS axis, vertical axis, horizontal axis, letters at the left and top)
_VIEWS = (("Axial", 2, 1, 0, "RA"), ("Coronal", 1, 2, 0, "RS"), ("Sagittal", 0, 2, 1, "AS"))
_MAX_SAMPLES = 512  # per image axis
_MAX_SEARCH_VOXELS = 1_000_000
_MAX_DENSE_VOXELS = 1 << 29
_COMPONENT_RADIUS = 32  # voxels; a circle encloses at most this much around the farthest error


@dataclass(frozen=True)
class Masks:
    grid: Grid
    box: Box  # the part of the grid that the two arrays cover
    reference: np.ndarray
    prediction: np.ndarray

    @classmethod
    def from_pair(cls, pair: PairMasks, label: LabelKey) -> "Masks":
        if (voxel_count := pair.box.voxel_count) > _MAX_DENSE_VOXELS:
            raise FastsegError(f"The label {label} spans too many voxels to draw: {voxel_count:,}.")
        reference, prediction = (
            decode_runs(to_runs(pair.get_mask(side, label)), pair.box.shape, bool)
            for side in (REFERENCE, PREDICTION)
        )
        return cls(pair.context.grid, pair.box, reference, prediction)

    def move_to_grid(self, grid: Grid) -> "Masks":
        """Return the masks on `grid`: the same lattice, as widened for another prediction."""
        if grid.affine is None or self.grid.affine is None:
            return self
        offset = np.linalg.solve(grid.affine, self.grid.affine[:, 3])[:3].round()
        box = Box(*(to_int_triple(corner + offset) for corner in self.box))
        return replace(self, grid=grid, box=box)

    @property
    def spacing(self) -> np.ndarray:
        return np.array(self.grid.spacing or (1.0, 1.0, 1.0))

    @property
    def corner(self) -> np.ndarray:
        return np.array(self.box.low)

    def sample_codes(self, voxels: np.ndarray) -> np.ndarray:
        """Return `reference + 2 * prediction` at the (3, ...) grid indices `voxels`."""
        local = (voxels.T - self.corner).T
        inside = is_in_bounds(local, self.reference.shape)
        codes, position = np.zeros(inside.shape, int), tuple(local[:, inside])
        codes[inside] = self.reference[position] + 2 * self.prediction[position]
        return codes


@dataclass(frozen=True)
class Plane:
    title: str
    letters: str  # the patient's sides at the left and at the top, where they are known
    voxels: np.ndarray  # (3, rows, columns): the grid index of each pixel, from the top left
    size: tuple[float, float]  # width and height, in mm
    crossing: tuple[float, float] | None  # position of the other two planes, in mm from the center


@dataclass(frozen=True)
class FarthestError:
    side: int  # the mask that holds `voxel`
    voxel: np.ndarray
    distance_mm: float

    def format_distance(self) -> str:
        return f"{self.distance_mm:.2f} mm"


def find_farthest_error(pair: PairMasks, label: LabelKey) -> FarthestError | None:
    """Return the surface voxel that sets the Hausdorff distance; None if that is 0 or infinite."""
    errors = []
    for side in (PREDICTION, REFERENCE):
        voxels, distances = pair.measure_distances(side, label)
        if 0 < distances.max(initial=0) < np.inf:
            errors.append(FarthestError(side, voxels[distances.argmax()], float(distances.max())))
    return max(errors, key=lambda error: error.distance_mm, default=None)


def find_largest_error(masks: Masks, baseline: Masks | None = None) -> np.ndarray:
    """Return the index of the deepest error voxel, preferring those that `baseline` has right."""
    is_error = masks.reference != masks.prediction
    if baseline and (common := masks.box.intersect(baseline.box)).voxel_count:
        is_new, window = is_error.copy(), common.get_slices_in(baseline.box)
        is_new[common.get_slices_in(masks.box)] &= (
            baseline.reference[window] == baseline.prediction[window]
        )
        is_error = is_new if is_new.any() else is_error
    shape, spacing = np.array(masks.reference.shape), masks.spacing
    steps = np.ones(3, int)
    while np.prod(shape / steps) > _MAX_SEARCH_VOXELS:
        steps[np.argmin(np.where(shape > steps, steps * spacing, np.inf))] += 1
    # The subsampled grid includes one misclassified voxel, so it always contains an error.
    offset = np.unravel_index(is_error.argmax(), tuple(shape)) % steps
    subsample = tuple(slice(start, None, step) for start, step in zip(offset, steps, strict=True))
    margin = [(int(size > 1),) * 2 for size in masks.grid.shape]
    reference, is_error = (np.pad(mask[subsample], margin) for mask in (masks.reference, is_error))
    depth = np.zeros(reference.shape)
    for error_mask in (is_error & reference, is_error & ~reference):
        if error_mask.any():
            depth += ndimage.distance_transform_edt(error_mask, steps * spacing)
    # An elongated error has many deepest voxels; use the one nearest their centroid.
    deepest = np.argwhere(depth == depth.max())
    point = deepest[np.abs(deepest - deepest.mean(axis=0)).sum(axis=1).argmin()]
    return (point - np.array(margin)[:, 0]) * steps + offset + masks.corner


def compute_planes(masks: Masks, point: np.ndarray, min_voxel_count: int) -> list[Plane]:
    """Return the planes through `point`, at least `min_voxel_count` wide; one for a 2D grid."""
    grid, spacing = masks.grid, masks.spacing
    views = _select_views(grid)
    bounding_boxes = [_compute_bounding_box(masks, point, view[1]) for view in views]
    field_of_view = max(
        max(((high - low) * spacing).max() for low, high in bounding_boxes) * 1.35,
        min_voxel_count * spacing.min(),
    )
    flipped_axes = _get_flipped_axes(grid)
    planes = []
    for (name, normal_axis, vertical_axis, horizontal_axis, letters), (low, high) in zip(
        views, bounding_boxes, strict=True
    ):
        indices, size, crossing = [np.array([index]) for index in point], {}, {}
        for axis in (vertical_axis, horizontal_axis):
            count = min(int(np.ceil(field_of_view / spacing[axis])), grid.shape[axis])
            start = np.clip((low[axis] + high[axis] - count) // 2, 0, grid.shape[axis] - count)
            samples = min(count, _MAX_SAMPLES)
            indices[axis] = start + (2 * np.arange(samples) + 1) * count // (2 * samples)
            direction = -1 if flipped_axes[axis] else 1
            indices[axis], size[axis] = indices[axis][::direction], count * spacing[axis]
            crossing[axis] = direction * (point[axis] + 0.5 - start - count / 2) * spacing[axis]
        voxels = np.array(np.meshgrid(*indices, indexing="ij"))
        voxels = voxels.transpose(0, normal_axis + 1, vertical_axis + 1, horizontal_axis + 1)[:, 0]
        title = f"{name}, slice {point[normal_axis]}" if len(views) > 1 else ""
        crosshair = (crossing[horizontal_axis], crossing[vertical_axis]) if title else None
        planes.append(
            Plane(title, letters, voxels, (size[horizontal_axis], size[vertical_axis]), crosshair)
        )
    return planes


def requires_projection(masks: Masks, planes: list[Plane], error: FarthestError) -> bool:
    """Whether `planes` fail to show how far `error` lies from the other mask."""
    field_of_view = max(max(plane.size) for plane in planes)
    voxels = np.hstack([plane.voxels.reshape(3, -1) for plane in planes]).T
    if ((error.voxel < voxels.min(axis=0)) | (error.voxel > voxels.max(axis=0))).any():
        return True
    is_in_plane = (voxels == error.voxel).all(axis=1).any()
    return error.distance_mm > field_of_view * (0.5 if is_in_plane else 0.25)


def compute_projections(masks: Masks, error: FarthestError) -> list[Panel]:
    """Project both whole masks along each axis, and circle the component of `error`."""
    spacing, shape = masks.spacing, np.array(masks.reference.shape)
    low, high = _locate_component(masks, error)
    if ((high - low) * spacing).max() > (shape * spacing).max() / 4:
        # A circle around so large a component would not locate the error.
        low, high = error.voxel - masks.corner, error.voxel - masks.corner + 1
    center, radius = ((low + high - shape) / 2) * spacing, (high - low) / 2 * spacing
    flipped_axes = _get_flipped_axes(masks.grid)
    center[flipped_axes] *= -1
    projections = []
    for name, normal_axis, vertical_axis, horizontal_axis, letters in _select_views(masks.grid):
        axes, codes = [vertical_axis, horizontal_axis], np.zeros((), int)
        for bit, mask in ((1, masks.reference), (2, masks.prediction)):
            flipped = np.flip(mask, tuple(np.flatnonzero(flipped_axes)))
            image = np.asarray(flipped.transpose(normal_axis, *axes).any(axis=0))
            # Pooling keeps a single voxel visible, where subsampling would drop it.
            for axis, size in enumerate(image.shape):
                starts = np.linspace(0, size, min(size, _MAX_SAMPLES), endpoint=False).astype(int)
                image = np.logical_or.reduceat(image, starts, axis)
            codes = codes + bit * image
        height, width = (shape * spacing)[axes]
        circle = center[horizontal_axis], center[vertical_axis], np.hypot(*radius[axes])
        projections.append(
            Panel(
                f"{name} projection",
                letters,
                codes,
                (width, height),
                circle=circle,
                circle_text=error.format_distance(),
            )
        )
    return projections


def _locate_component(masks: Masks, error: FarthestError) -> tuple[np.ndarray, np.ndarray]:
    """Return the box, in the masks' indices, of the error component near `error.voxel`."""
    voxel = error.voxel - masks.corner
    low = np.maximum(voxel - _COMPONENT_RADIUS, 0)
    window = tuple(map(slice, low, voxel + _COMPONENT_RADIUS + 1))
    sides = masks.reference[window], masks.prediction[window]
    is_error = sides[error.side] & ~sides[1 - error.side]
    is_error[tuple(voxel - low)] = True  # the rim of a hole in the other mask is in both masks
    components, _ = ndimage.label(is_error, np.ones((3, 3, 3)))
    indices = np.argwhere(components == components[tuple(voxel - low)]) + low
    return indices.min(axis=0), indices.max(axis=0) + 1


def _select_views(grid: Grid) -> list[tuple[str, int, int, int, str]]:
    views = _get_views(grid)
    return [v for v in views if min(grid.shape[v[2]], grid.shape[v[3]]) > 1] or views[:1]


def _get_orientation(grid: Grid) -> np.ndarray | None:
    """Return each storage axis's nearest RAS axis and direction, or None if unoriented."""
    if grid.affine is None or not grid.oriented or grid.ndim < 3:
        return None
    return io_orientation(grid.affine).astype(int)


def _get_views(grid: Grid) -> list[tuple[str, int, int, int, str]]:
    """Return `_VIEWS` in storage axes. An unoriented array is shown in index order."""
    if (orientation := _get_orientation(grid)) is not None:
        axis = np.argsort(orientation[:, 0]).tolist()
        return [(name, axis[a], axis[b], axis[c], letters) for name, a, b, c, letters in _VIEWS]
    order = list(grid.xyz[::-1] if grid.xyz else grid.axes)
    order = [3 - sum(order), *order] if len(order) == 2 else order
    names = [f"Across {name}" for name in ("zyx" if grid.xyz else ("axis 0", "axis 1", "axis 2"))]
    permutations = ((0, 1, 2), (1, 0, 2), (2, 0, 1))
    return [(names[a], order[a], order[b], order[c], "") for a, b, c in permutations]


def _get_flipped_axes(grid: Grid) -> np.ndarray:
    """Return which axes to flip so that right, anterior and superior are at the left or top."""
    orientation = _get_orientation(grid)
    return np.zeros(3, bool) if orientation is None else orientation[:, 1] > 0


def _compute_bounding_box(
    masks: Masks, point: np.ndarray, normal_axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounding box of both masks in the plane through `point`."""
    position = [point[normal_axis] - masks.corner[normal_axis]]
    foreground = np.argwhere(
        masks.reference.take(position, normal_axis) | masks.prediction.take(position, normal_axis)
    )
    return foreground.min(axis=0) + masks.corner, foreground.max(axis=0) + masks.corner + 1
