"""A synthetic abdominal CT cohort: warped ellipsoids, two methods and a few typical failures."""

from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np

from fastseg.cohort.store_conversion import LabelTable, convert_volume

METHODS = ("ours", "baseline")
CASES = 12

_SHAPE = (160, 120, 72)
_SPACING = np.array([2.0, 2.0, 3.0])
# Positions are in mm from the volume's middle: to the right, to the front and upwards.
_AXES = [(np.arange(size) - size / 2) * mm for size, mm in zip(_SHAPE, _SPACING, strict=True)]
_Blob = tuple[float, float, float, float, float, float]  # a center, then three radii


class _Organ(NamedTuple):
    name: str
    density: int  # Hounsfield units
    difficulty: float
    blobs: list[_Blob]


# Where two overlap, the later one overwrites the earlier.
_ORGANS = {
    1: _Organ("liver", 110, 0.7, [(76, 6, 36, 50, 62, 54), (18, 46, 54, 54, 26, 28)]),
    2: _Organ("spleen", 125, 0.7, [(-100, -30, 44, 22, 36, 40), (-84, -54, 54, 24, 17, 28)]),
    3: _Organ("stomach", 10, 1.5, [(-58, 26, 52, 28, 30, 34), (-34, 58, 10, 36, 18, 19)]),
    4: _Organ("right kidney", 185, 0.7, [(66, -42, -48, 23, 22, 42), (56, -44, -28, 21, 19, 24)]),
    5: _Organ("left kidney", 185, 0.7, [(-66, -42, -40, 23, 22, 42), (-56, -44, -20, 21, 19, 24)]),
    6: _Organ("pancreas", 85, 2.0, [(14, 20, -26, 16, 14, 21), (-28, 18, -12, 44, 11, 12)]),
    7: _Organ("aorta", 250, 1.0, [(-12, -14, 0, 12, 12, 400)]),
    8: _Organ("tumour", 45, 2.4, [(80, 14, 40, 15, 13, 14)]),
}
NAMES = {label: organ.name for label, organ in _ORGANS.items()}
_TUMOR = 8
_WITHOUT_TUMOR = (2, 9)
_ERRORS = {"ours": 0.035, "baseline": 0.06}


def write_cohort(directory: Path) -> None:
    """Write `scans`, `reference` and a directory for each method. Existing stores are kept."""
    affine = np.diag([*_SPACING, 1.0])
    for case in range(CASES):
        paths = {
            side: directory / side / f"case_{case + 1:02}.ome.zarr"
            for side in ("scans", "reference", *METHODS)
        }
        if not all(path.exists() for path in paths.values()):
            for side, voxels in _make_case(case).items():
                if not paths[side].exists():
                    table = LabelTable({} if side == "scans" else NAMES)
                    convert_volume(nibabel.Nifti1Image(voxels, affine), paths[side], table=table)


def _make_case(case: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(case)
    volumes = {side: np.zeros(_SHAPE, np.uint8, order="F") for side in ("reference", *METHODS)}
    case_difficulty = rng.lognormal(0, 0.25)
    for label, organ in _ORGANS.items():
        if label == _TUMOR and case in _WITHOUT_TUMOR:
            continue
        size = rng.uniform(0.5, 1.5) if label == _TUMOR else rng.uniform(0.9, 1.08)
        blobs = np.array(organ.blobs) * [1, 1, 1, size, size, size]
        box, depth = _compute_depth_field(blobs + np.append(rng.normal(0, 2, 3), [0, 0, 0]))
        depth += 0.08 * _generate_smooth_noise(rng, box, 90)
        volumes["reference"][box][depth > 0] = label
        for method in METHODS:
            error = _ERRORS[method] * organ.difficulty * case_difficulty
            noise = _generate_smooth_noise(rng, box, 45) + rng.normal(0, 0.5)
            volumes[method][box][depth + error * noise > 0] = label
    _add_failures(case, volumes["ours"], volumes["baseline"])
    return volumes | {"scans": _generate_scan(rng, volumes["reference"])}


def _add_failures(case: int, ours: np.ndarray, baseline: np.ndarray) -> None:
    if case == 2:  # a tumor where there is none
        box, depth = _compute_depth_field(np.array([(66, 30, 30, 9, 8, 8)]))
        baseline[box][depth > 0] = _TUMOR
    if case == 4:  # a far island, which Dice hardly sees and the distances do
        box, depth = _compute_depth_field(np.array([(70, 44, -70, 15, 13, 14)]))
        ours[box][depth > 0] = 2
    if case == 6:  # left and right confused
        baseline[(baseline == 5) & (_AXES[2] < -36)] = 4
    if case == 10:  # a missed tumor
        baseline[baseline == _TUMOR] = 1


def _compute_depth_field(blobs: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return a box around the blobs, and in it a smooth field that is positive inside them."""
    centers, radii = blobs[:, :3], blobs[:, 3:]
    ends = zip(_AXES, (centers - 1.6 * radii).min(0), (centers + 1.6 * radii).max(0), strict=True)
    box = tuple(slice(*np.searchsorted(axis, [low, high])) for axis, low, high in ends)
    mm = _get_coordinates(box)
    closeness = np.zeros(1, np.float32)
    for blob in blobs.astype(np.float32):
        x, y, z = (((mm[axis] - blob[axis]) / blob[3 + axis]) ** 2 for axis in range(3))
        closeness = closeness + np.exp(-6 * np.sqrt(x + y + z))
    return box, 1 + np.log(closeness + 1e-30) / 6


def _generate_smooth_noise(
    rng: np.random.Generator, box: tuple[slice, ...], length: float
) -> np.ndarray:
    """Smooth noise of about unit size, with waves of about this length in mm."""
    x, y, z = _get_coordinates(box)
    numbers = rng.normal(0, 3.6 / length, (5, 3)).tolist()
    waves = [np.sin(a * x + b * y + (c * z + rng.uniform(0, 6.3))) for a, b, c in numbers]
    return sum(waves[1:], waves[0]) / 1.6


def _get_coordinates(box: tuple[slice, ...]) -> tuple[np.ndarray, ...]:
    return np.ix_(*(axis[part].astype(np.float32) for axis, part in zip(_AXES, box, strict=True)))


def _generate_scan(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    x, y, z = np.ix_(*_AXES)
    girth = (abs(x / 152) ** 2.6 + abs(y / 108) ** 2.6) ** (1 / 2.6)
    layers = np.select([girth < 0.86, girth < 0.92, girth < 1], [-70, 50, -100], -1000)
    spine = (x**2 + (y + 50) ** 2 < 19**2) & (z % 33 > 6)
    scan = np.where(spine, 350, layers)
    densities = np.array([0, *(organ.density for organ in _ORGANS.values())])
    scan = np.where(labels > 0, densities[labels], scan)
    return (scan + 8 * rng.integers(-1, 2, _SHAPE) * (scan > -1000)).astype(np.int16, order="F")
