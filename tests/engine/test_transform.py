import itertools

import nibabel
import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from fastseg import FastsegError
from fastseg.engine import transform
from fastseg.engine.transform import distance_transform


def assert_matches_scipy(mask, spacing=None):
    ours = distance_transform(mask, spacing)
    assert ours.dtype == np.float64
    np.testing.assert_allclose(ours, distance_transform_edt(mask != 0, spacing), rtol=1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_random_masks_match_scipy(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        shape = random.integers(1, random.choice([4, 20, 70]), random.integers(1, 4))
        mask = random.random(shape) > random.choice([0.999, 0.9, 0.5, 0.02, 0])
        mask.flat[random.integers(mask.size)] = False
        assert_matches_scipy(mask, 10 ** random.uniform(-1, 1, len(shape)))


def test_unit_spacing_is_exact_to_the_last_bit():
    mask = np.random.default_rng(0).random((40, 70, 90)) > 0.0005
    assert np.array_equal(distance_transform(mask), distance_transform_edt(mask))


def test_brute_force():
    mask = np.random.default_rng(1).random((9, 11, 27)) > 0.01
    spacing = np.array([2.5, 0.7, 0.9])
    steps = np.indices(mask.shape).reshape(3, -1).T[:, None] - np.argwhere(~mask)
    expected = np.linalg.norm(steps * spacing, axis=2).min(axis=1)
    np.testing.assert_allclose(distance_transform(mask, spacing).ravel(), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("low", "high"), list(itertools.combinations([0, 1, 7, 8, 9, 16, 24, 29], 2))
)
def test_a_box_at_every_alignment(low, high):
    mask = np.zeros((29, 29, 29), bool)
    mask[low:high, 2:28, low:high] = True
    assert_matches_scipy(mask, (3, 3, 0.5))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(700, 600), (70, 90, 75), (300, 3, 400), (9000, 40)])
def test_balls_and_complements_match_scipy_for_any_thread_count(shape, threads, monkeypatch):
    monkeypatch.setattr(transform, "count_usable_cores", lambda: threads)
    axes = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in shape)]
    ball = sum(axis**2 for axis in axes) < 0.8
    assert_matches_scipy(ball, (1.1, 0.8, 2.0)[: len(shape)])
    assert_matches_scipy(~ball)


@pytest.mark.parametrize("spacing", [(1e-6, 1, 1e6), (1e6, 1e-6, 1), (1, 1e9, 1e-9)])
def test_extreme_spacing(spacing):
    assert_matches_scipy(np.random.default_rng(2).random((50, 60, 70)) > 0.0003, spacing)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", ">i2", "u8", "f2", ">f4", "f8"])
def test_types_and_memory_orders(dtype):
    mask = ((np.random.default_rng(3).random((26, 30, 33)) > 0.02) * 64).astype(dtype)
    for view in mask, mask.T, mask.transpose(1, 0, 2), mask[::-1, ::2, ::-1], mask[:, 3]:
        assert_matches_scipy(view, (0.5, 1, 2)[: view.ndim])


def test_file_spacing_is_the_default(tmp_path):
    labels = np.random.default_rng(4).integers(0, 30, (9, 12, 14), np.uint8)
    nibabel.save(nibabel.Nifti1Image(labels, np.diag([1, 2, 3, 1])), path := tmp_path / "a.nii.gz")
    assert np.array_equal(distance_transform(path), distance_transform_edt(labels, (1, 2, 3)))
    assert np.array_equal(distance_transform(path, 1), distance_transform_edt(labels))


def test_empty_full_and_no_voxels():
    assert np.array_equal(distance_transform(np.zeros((3, 4, 5))), np.zeros((3, 4, 5)))
    assert np.array_equal(distance_transform(np.ones((3, 41))), np.full((3, 41), np.inf))
    assert distance_transform(np.ones((0, 4))).shape == (0, 4)


@pytest.mark.parametrize("spacing", [0, -1, (1, 2, 3), (1, np.nan), np.inf, "wide"])
def test_invalid_spacing_is_refused(spacing):
    with pytest.raises(FastsegError, match="spacing"):
        distance_transform(np.eye(3), spacing)


def test_four_axes_are_refused():
    with pytest.raises(FastsegError, match="1 to 3 axes"):
        distance_transform(np.ones((2, 2, 2, 2)))
