"""Grids of the formats that store x fastest, then y, then z."""

import math
from collections.abc import Sequence

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.limits import check_shape
from fastseg.volumes.model import Grid

LPS = (-1, -1, 1)
_PREFIX_EXPONENTS = {
    "kilo": 3,
    "": 0,
    "deci": -1,
    "centi": -2,
    "milli": -3,
    "micro": -6,
    "nano": -9,
}
_UNIT_LENGTHS_MM = (
    {f"{prefix}meter": 10.0 ** (power + 3) for prefix, power in _PREFIX_EXPONENTS.items()}
    | {"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
    | dict.fromkeys(("um", "μm", "\\u00b5m", "micron"), 1e-3)  # ImageJ writes the escape
    | {"picometer": 1e-9, "angstrom": 1e-7, "inch": 25.4, "foot": 304.8, "yard": 914.4}
)


def is_usable_affine(affine: np.ndarray) -> bool:
    """Whether an affine is finite, has entries below 1e30, and spans three dimensions."""
    if not np.abs(affine).max() < 1e30:
        return False
    axes = affine[:3, :3]
    return abs(np.linalg.det(axes)) > 1e-3 * math.prod(map(math.hypot, *axes.tolist())) > 1e-90


def add_normal_axis(affine: np.ndarray) -> np.ndarray:
    """Return a 2D image's affine with the unit normal of x and y as its third axis."""
    affine = affine.copy()
    with np.errstate(all="ignore"):
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def make_xyz_grid(
    name: str,
    sizes: Sequence[int],
    *,
    affine: np.ndarray | None = None,
    spacing: Sequence[float] | None = None,
) -> Grid:
    """Make a grid from 2 or 3 `sizes` and a `spacing`, x first, and an (x, y, z) to RAS `affine`.

    If both are given, `spacing` is used only if it equals the affine's scales up to rounding,
    since it is then the more precise of the two.
    """
    ndim = len(sizes)
    if ndim not in (2, 3):
        raise InputError(name, f"expected 2 or 3 spatial axes, got {ndim}", "Give a 2D or 3D image")
    check_shape(sizes, name)
    if affine is not None:
        affine = add_normal_axis(affine) if ndim == 2 else affine
        if not is_usable_affine(affine):
            raise InputError(
                name,
                "its header's axis directions are zero, parallel or not finite",
                "Save it again with the geometry of its scan",
            )
        lengths = np.linalg.norm(affine[:3, :ndim], axis=0).tolist()
        if spacing is None or not is_same_spacing(spacing, lengths):
            spacing = lengths
        affine = affine[:, [2, 1, 0, 3]]
    steps = None
    if spacing is not None and all(1e-30 < step < 1e30 for step in spacing):
        steps = (float(spacing[2]) if ndim == 3 else 1.0, float(spacing[1]), float(spacing[0]))
    shape = (int(sizes[2]) if ndim == 3 else 1, int(sizes[1]), int(sizes[0]))
    axes = (2, 1, 0)[:ndim]
    return Grid(shape, axes, steps, affine, xyz=axes)


def is_same_spacing(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=True))


def make_affine(
    directions: np.ndarray, origin: Sequence[float], signs: Sequence[int]
) -> np.ndarray:
    """Make an affine from step vectors (rows) and an origin; `signs` convert them to RAS."""
    directions = directions[:, :3]
    axis_count, world_ndim = directions.shape
    affine = np.eye(4)
    affine[:world_ndim, :axis_count] = directions.T
    affine[:world_ndim, 3] = origin[:world_ndim]
    affine[:3] *= np.array(signs)[:, None]
    return affine


def get_unit_length_mm(unit: str) -> float:
    """Return the length of `unit` in mm, or 0 if it is not a unit of length, such as `pixel`."""
    spelling = unit.strip().casefold().removesuffix("s").replace("metre", "meter")
    return _UNIT_LENGTHS_MM.get(spelling, 0.0)
