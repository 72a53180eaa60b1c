"""The dense distance transform against edt, SciPy and SimpleITK, each on all cores it can use."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import fastseg
from bench import peers
from bench.saving import Target
from fastseg.parallel.resources import count_usable_cores

# SciPy needs about 50 bytes per voxel, and is never the fastest on volumes this large.
MAX_SCIPY_VOXELS = 20_000_000


def transform_with_simpleitk(background, spacing):
    """Maurer's map is negative inside its object, where the others give 0."""
    import SimpleITK

    background.SetSpacing(spacing[::-1])
    return SimpleITK.SignedMaurerDistanceMap(
        background, squaredDistance=False, useImageSpacing=True
    )


def are_distances_close(distances, expected):
    if not isinstance(expected, np.ndarray):
        import SimpleITK

        expected = SimpleITK.GetArrayViewFromImage(expected).clip(0)
    # edt and SimpleITK compute in float32.
    return all(map(partial(np.allclose, rtol=1e-3), distances, expected))


def compare_transforms(compare, job, case, mask, spacing):
    calls = {"fastseg": partial(fastseg.distance_transform, mask, spacing)}
    if mask.size <= MAX_SCIPY_VOXELS:
        calls["SciPy"] = partial(ndimage.distance_transform_edt, mask, spacing)
    if peers.is_installed("edt"):
        import edt

        calls["edt"] = partial(edt.edt, mask, anisotropy=spacing, parallel=count_usable_cores())
    if peers.is_installed("SimpleITK"):
        import SimpleITK

        background = SimpleITK.GetImageFromArray((~mask).view(np.uint8))
        calls["SimpleITK"] = partial(transform_with_simpleitk, background, spacing)
    compare(
        f"Distance transform, {job}",
        case,
        calls,
        agree=are_distances_close,
        voxels=mask.size,
        targets=[Target(3)],
    )


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_masks(compare, pair, side):
    mask = pair.reference != 0
    if not mask.any():
        pytest.skip("the reference is empty")
    compare_transforms(
        compare,
        # Inside, only fastseg crops to the mask, so the two sides are reported apart.
        f"{side} {pair.kind} masks",
        pair.name,
        mask if side == "inside" else ~mask,
        pair.spacing,
    )


@pytest.mark.parametrize("background", [0.5, 0.001])
@pytest.mark.parametrize(
    "shape", [(200, 200, 200), (32, 32, 32), (2000, 2000), (128, 128)], ids=str
)
def test_noise(compare, smoke, shape, background):
    mask = np.random.default_rng(0).random(np.minimum(shape, 32) if smoke else shape) > background
    mask.flat[0] = False
    case = f"{' x '.join(map(str, shape))}, {background:.1%} background"
    compare_transforms(compare, "noise", case, mask, (2.5, 0.8, 0.8)[: mask.ndim])
