"""The pairs that benchmarks score: seeded synthetic ones, or real ones from a directory."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage, spatial

from fastseg.cohort.discovery.pairing import Case, pair_files
from fastseg.errors import FastsegError

Shape = tuple[int, int, int]
CT_SIZED = 20_000_000  # voxels


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    reference: np.ndarray
    prediction: np.ndarray
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    kind: str = "generated"  # or, from a directory, "real" or "synthetic"

    @functools.cached_property
    def labels(self) -> np.ndarray:
        ids = np.union1d(*(side[side != 0] for side in (self.reference, self.prediction)))
        return ids.astype(np.int64)

    @functools.cached_property
    def compact(self) -> tuple[np.ndarray, np.ndarray]:
        """Both sides as peers require them: C-ordered, with the ids 1 to n in a small type."""
        dtype = np.uint8 if len(self.labels) < 256 else np.int32
        table = np.zeros(self.labels.max(initial=0) + 1, dtype)
        table[self.labels] = np.arange(1, len(self.labels) + 1)
        reference, prediction = (
            np.ascontiguousarray(table[side if side.dtype.kind in "iu" else side.astype(np.int32)])
            for side in (self.reference, self.prediction)
        )
        return reference, prediction

    def save(self, reference: Path, prediction: Path) -> None:
        """Write both sides as NIfTI, whose axis order is the reverse of the arrays'."""
        for array, path in ((self.reference, reference), (self.prediction, prediction)):
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array.T, np.diag([*self.spacing[::-1], 1])), path)


def find_data_sets(directories: Iterable[Path]) -> dict[str, list[Case]]:
    """The NIfTI cases of each set: a directory with `reference` and `prediction`."""
    sets = {}
    for directory in map(Path.resolve, directories):
        roots = [
            path.parent for path in (*directory.glob("reference"), *directory.glob("*/reference"))
        ]
        if not roots:
            raise FastsegError(f"{directory} holds no set with reference/ and prediction/.")
        for root in sorted(root for root in roots if any(root.glob("reference/*.nii*"))):
            cases = pair_files(root / "reference", {"prediction": root / "prediction"}).cases
            sets[root.name] = [case for case in cases if case.predictions["prediction"]]
    return sets


def find_pair_loaders(
    directories: Iterable[Path], limit: int | None
) -> dict[str, Callable[[], Pair]]:
    return {
        f"{name}/{case.id}": functools.partial(_load_pair, f"{name}/{case.id}", case)
        for name, cases in find_data_sets(directories).items()
        for case in cases[:limit]
    }


def _load_pair(name: str, case: Case) -> Pair:
    images = [nibabel.load(path) for path in (case.reference, case.predictions["prediction"])]
    reference, prediction = (
        np.array(np.asanyarray(image.dataobj).T, order="C") for image in images
    )
    spacing = tuple(map(float, images[0].header.get_zooms()[::-1]))
    return Pair(
        name, reference, prediction, spacing, "synthetic" if "synthetic" in name else "real"
    )


def make_pair_generators(small: bool = False) -> dict[str, Callable[[], Pair]]:
    """Return generators of pairs that resemble the common kinds of real pair."""
    if small:
        return {"small": lambda: make_organ_pair("small", (24, 40, 40), 3, (2.5, 0.8, 0.8))}
    return {
        "ct": lambda: make_organ_pair(
            "CT, 21 organs", (160, 512, 512), 21, (2.5, 0.98, 0.98), fill=0.02
        ),
        "kidney": lambda: make_organ_pair(
            "CT, 2 labels", (240, 512, 512), 2, (1, 0.8, 0.8), fill=0.01
        ),
        "tumour": lambda: make_organ_pair(
            "MRI, 1 tumour", (80, 512, 512), 1, (2, 0.5, 0.5), fill=0.001
        ),
        "coarse": lambda: make_organ_pair(
            "3 mm CT, 40 organs", (110, 120, 120), 40, (3, 3, 3), fill=0.2
        ),
        "brain": lambda: make_folded_pair("brain, 4 tissues", (160, 192, 160), 4),
    }


def make_organ_pair(
    name: str,
    shape: Shape,
    count: int,
    spacing: tuple[float, ...],
    fill: float = 0.1,
    seed: int = 0,
) -> Pair:
    """Lumpy ellipsoids of unequal sizes, which take about `fill` of the volume."""
    random = np.random.default_rng(seed)
    sides = np.zeros((2, *shape), np.uint8)
    volume_fractions = np.sort(random.lognormal(0, 1.2, count))[::-1]
    extent = np.array(shape)
    for label, fraction in enumerate(volume_fractions / volume_fractions.sum(), 1):
        radii = np.maximum(
            2, extent * (fill * fraction / 4.2) ** (1 / 3) * random.uniform(0.8, 1.2, 3)
        )
        center = extent * random.uniform(0.2, 0.8, 3)
        low = np.maximum(center - 1.5 * radii, 0).astype(int)
        box = tuple(map(slice, low, np.minimum(center + 1.5 * radii + 1, extent).astype(int)))
        axes = [
            ((x - c) / r).astype("f4") for x, c, r in zip(np.ogrid[box], center, radii, strict=True)
        ]
        field = sum(x**2 for x in axes) + 0.25 * _make_wave_field(axes, random, 4)
        sides[0][box][field < 1] = label
        sides[1][box][field + 0.15 * _make_wave_field(axes, random, 7) < 1] = label
    return Pair(name, sides[0], sides[1], tuple(map(float, spacing)))


def _make_wave_field(
    axes: list[np.ndarray], random: np.random.Generator, rate: float
) -> np.ndarray:
    z, y, x = (np.sin(rate * axis + random.uniform(0, 7)) for axis in axes)
    return z * y * x


def make_folded_pair(name: str, shape: Shape, count: int) -> Pair:
    """A ball of thin folded sheets, cut into parcels as a brain atlas is."""
    random = np.random.default_rng(0)
    smooth = [ndimage.gaussian_filter(random.normal(size=shape).astype("f4"), 3) for _ in range(2)]
    inside = _compute_radii(shape) < 0.9
    seeds = random.permutation(np.argwhere(inside))[: max(1, count // 4)]
    parcels = spatial.KDTree(seeds).query(np.argwhere(inside))[1]
    sides = np.zeros((2, *shape), np.int16)
    for side, field in zip(sides, (smooth[0], smooth[0] + 0.3 * smooth[1]), strict=True):
        side[inside] = 1 + 4 * parcels + np.digitize(field[inside] / field.std(), [-0.7, 0, 0.7])
    return Pair(name, sides[0], sides[1])


def make_noise_pair(shape: Shape) -> Pair:
    reference, prediction = np.random.default_rng(0).integers(0, 2, (2, *shape), np.uint8)
    return Pair("uniform noise", reference, prediction)


def make_nested_pair(shape: Shape) -> Pair:
    """Every surface point is far from the other surface, and about equally far from much of it."""
    large, small = ((_compute_radii(shape) < radius).astype(np.uint8) for radius in (0.9, 0.15))
    return Pair("a small ball in a large one", large, small)


def make_speckled_pair(shape: Shape) -> Pair:
    ball = _compute_radii(shape) < 0.5
    specks = np.random.default_rng(0).random(shape) < 0.01
    return Pair("1% speckle", ball.astype(np.uint8), (ball ^ specks).astype(np.uint8))


def make_lesion_pair(count: int) -> Pair:
    """`count` separate boxes on a lattice; some are missed, some shifted and some spurious."""
    random = np.random.default_rng(0)
    cells = int(np.ceil(count ** (1 / 3)))
    sides = np.zeros((2, cells, 8, cells, 8, cells, 8), np.uint8)
    z, y, x = np.unravel_index(np.arange(count), (cells,) * 3)
    outcomes = random.choice(5, count, p=[0.5, 0.2, 0.1, 0.1, 0.1])
    sides[0][z[outcomes != 4], 1:5, y[outcomes != 4], 1:5, x[outcomes != 4], 1:5] = 1
    for kind, shift in ((0, 0), (1, 1), (2, 2), (4, 0)):
        is_selected = outcomes == kind
        sides[1][
            z[is_selected], 1:5, y[is_selected], 1:5, x[is_selected], 1 + shift : 5 + shift
        ] = 1
    reference, prediction = sides.reshape(2, *(8 * cells,) * 3)
    return Pair(f"{count} lesions", reference, prediction)


def _compute_radii(shape: Shape) -> np.ndarray:
    """The distance from the center, which is 1 at the middle of each face."""
    axes = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in shape), indexing="ij", sparse=True
    )
    return np.sqrt(sum(axis**2 for axis in axes))
