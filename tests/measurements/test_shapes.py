"""clDice, Betti errors and added path length, against scikit-image and SciPy."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import euler_number
from skimage.morphology import skeletonize

import fastseg
from fastseg.measurements.skeletons import PackedVolume
from fastseg.measurements.spooled_skeletons import SpooledVolume
from fastseg.rle.box import Box
from fastseg.volumes.model import Grid
from tests.brute import make_blobs

BETTI_ERRORS = ["betti0_error", "betti1_error", "betti2_error"]


def count_components(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[1]


def pack_mask(volume, mask):
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)).reshape(-1, 2)
    volume.add_mask(bits := volume.allocate_bits(), edges, Box.from_shape(mask.shape))
    return bits


def compute_skeleton(mask):
    volume = PackedVolume(Box.from_shape(mask.shape), Grid(mask.shape))
    return volume.unpack_bits(volume.compute_skeleton(pack_mask(volume, mask)))[1:-1, 1:-1, 1:-1]


@pytest.mark.parametrize("seed", range(24))
def test_spooled_skeleton_equals_the_one_in_memory(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(12, 50, 3).tolist())
    mask = make_blobs(seed, shape, 1, 0.3 + seed / 6, random.uniform(0.1, 0.7)) > 0
    if seed % 2:  # a bar that scikit-image erases, through all windows
        mask[:, :6, :6], mask[:, :4, :4] = False, True
    box = Box((0, 0, seed % 4 // 3), shape)
    grid = Grid(shape, axes=tuple(random.permutation(3).tolist()))
    whole, spooled = PackedVolume(box, grid), SpooledVolume(box, grid, seed * 150)
    bits = spooled.allocate_bits()
    for slab in spooled.iterate_slabs():
        spooled.add_slab(bits, slab, pack_mask(slab, mask))
    np.testing.assert_array_equal(bits[:], pack_mask(whole, mask))
    expected, skeleton = whole.compute_skeleton(bits[:]), spooled.compute_skeleton(bits)
    np.testing.assert_array_equal(skeleton[:], expected)
    assert spooled.count_shared_voxels(skeleton, bits) == whole.unpack_bits(expected).sum() > 0


@pytest.mark.parametrize("seed", range(12))
def test_skeleton_equals_scikit_image_and_keeps_every_component(seed):
    mask = make_blobs(seed, (14, 19, 70), 1, 0.5 + seed / 4, 0.2 + seed / 24) > 0
    expected, skeleton = skeletonize(mask), compute_skeleton(mask)
    components, count = ndimage.label(mask, np.ones((3, 3, 3)))
    is_kept = np.isin(components, components[expected])
    assert np.array_equal(skeleton & is_kept, expected)
    assert count_components(skeleton) == count


@pytest.mark.parametrize("width", [2, 4])
def test_bar_that_scikit_image_erases_keeps_a_centerline(width):
    bar = np.pad(np.ones((width, width, 30), bool), 2)
    assert not skeletonize(bar).any()
    assert compute_skeleton(bar).sum() >= 24
    assert fastseg.score(bar, bar, metrics="cldice").cldice[0] == 1


@pytest.mark.parametrize("shape", [(20, 24, 28), (50, 60)])
@pytest.mark.parametrize("container", ["array", "fortran", "image", "blocks"])
def test_cldice_matches_scikit_image(shape, container):
    a, b = (make_blobs(seed, shape, 1, 2.5, 0.5) > 0 for seed in (3, 4))
    shares = [other[skeletonize(mask)].mean() for mask, other in ((a, b), (b, a))]
    sides = [np.asfortranarray(mask) if container == "fortran" else mask for mask in (a, b)]
    if container == "image":
        sides = [nibabel.Nifti1Image(np.uint8(mask), np.eye(4)) for mask in sides]
    table = fastseg.score(*sides, metrics="cldice", memory="9kB" if container == "blocks" else None)
    assert table.cldice[0] == pytest.approx(2 * np.prod(shares) / sum(shares))


def count_betti_numbers(mask):
    mask = mask.reshape(-1, *mask.shape[-2:])
    b0, b2 = count_components(mask), ndimage.label(~np.pad(mask, 1))[1] - 1
    return np.array([b0, b0 + b2 - euler_number(mask, connectivity=3), b2])


@pytest.mark.parametrize("memory", ["1GB", "30kB"])
@pytest.mark.parametrize("shape", [(16, 22, 30), (50, 60)])
@pytest.mark.parametrize("smooth", [0.1, 1])
def test_betti_errors_match_scipy(smooth, shape, memory):
    a, b = (np.minimum(make_blobs(seed, shape, 5, smooth, 0.9), 3) for seed in range(2))
    b[b == 2] = 0
    table = fastseg.score(a, b, metrics=BETTI_ERRORS, memory=memory)
    expected = [
        abs(count_betti_numbers(a == id) - count_betti_numbers(b == id)) for id in (1, 2, 3)
    ]
    assert table[BETTI_ERRORS].to_numpy().tolist() == np.array(expected).tolist()


def compute_added_path_length(a, b, pixel_mm, tolerance_mm):
    """The last axis runs across the slices."""
    cross = ndimage.generate_binary_structure(2, 1)[..., None]
    a, b = (mask & ~ndimage.binary_erosion(mask, cross, border_value=1) for mask in (a, b))
    radius = int(np.ceil(tolerance_mm / pixel_mm))
    disc = np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius + 0.5
    return (a & ~ndimage.binary_dilation(b, disc[..., None])).sum() * pixel_mm


@pytest.mark.parametrize("tolerance_mm", [0, 1, 3.2])
@pytest.mark.parametrize("layout", ["array", "slices first", "reoriented", "blocks"])
def test_added_path_length_matches_scipy(tolerance_mm, layout):
    a, b = (make_blobs(seed, (60, 50, 7), 3, 3, 0.6) for seed in range(2))
    b[b == 3] = 0
    sides, spacing = [a, b], (0.5, 1, 2)
    if layout == "slices first":
        sides, spacing = [a.T.copy(), b.T.copy()], spacing[::-1]
    elif layout == "reoriented":
        images = (nibabel.Nifti1Image(side, np.diag([0.5, 1, 0.25, 1])) for side in sides)
        sides, spacing = [image.as_reoriented([[2, 1], [1, -1], [0, 1]]) for image in images], None
    metric, memory = f"apl@{tolerance_mm}", "40kB" if layout == "blocks" else None
    table = fastseg.score(*sides, spacing, metrics=metric, memory=memory)
    expected = [compute_added_path_length(a == id, b == id, 0.75, tolerance_mm) for id in (1, 2, 3)]
    assert table[metric].tolist() == pytest.approx(expected)
