import itertools

import nibabel
import numpy as np
import pytest
import zarr

from fastseg.engine.error_masks import read_pair_masks
from fastseg.report.figures import planes
from fastseg.report.figures.scans import read_intensities
from fastseg.report.figures.selection import find_worst_rows, select_worst_rows
from fastseg.rle.box import Box
from fastseg.settings.model import Settings
from fastseg.stats.rows import read_rows
from fastseg.volumes.model import Grid
from tests.report.runs import make_random_results, make_results_from_rows

AFFINE = np.diag([1.0, 2.0, 3.0, 1.0])
SHAPE = (20, 12, 10)
ORIENTATIONS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product([1, -1], repeat=3)
]


def make_nifti(array, orientation=ORIENTATIONS[0]):
    return nibabel.Nifti1Image(array, AFFINE).as_reoriented(orientation)


def read_masks(reference, prediction):
    pair = read_pair_masks(reference, prediction, Settings(metrics=("dice",)), [1])
    return planes.Masks.from_pair(pair, 1)


def make_cube_masks(orientation):
    """In RAS order: a shared box, and an extra one to the patient's right, front and top."""
    reference = np.zeros(SHAPE, np.uint8)
    reference[1:14, 1:10, 1:8] = 1
    prediction = reference.copy()
    prediction[14:19, 7:10, 6:9] = 1
    pair = (make_nifti(array, orientation) for array in (reference, prediction))
    return read_masks(*pair), reference + 2 * prediction


def compute_views(masks):
    return planes.compute_planes(masks, planes.find_largest_error(masks), min_voxel_count=64)


def test_planes_are_radiological_for_every_storage_order():
    for orientation in ORIENTATIONS:
        masks, codes = make_cube_masks(orientation)
        axial, coronal, sagittal = compute_views(masks)
        # Right at the left of the screen, anterior or superior at its top; sagittal faces left.
        assert (masks.sample_codes(axial.voxels) == codes[::-1, ::-1, 7].T).all()
        assert (masks.sample_codes(coronal.voxels) == codes[::-1, 8, ::-1].T).all()
        assert (masks.sample_codes(sagittal.voxels) == codes[16, ::-1, ::-1].T).all()
        assert [view.size for view in (axial, coronal, sagittal)] == [(20, 24), (20, 30), (24, 30)]
        assert [view.letters for view in (axial, coronal, sagittal)] == ["RA", "RS", "AS"]
        assert axial.crossing == (-6.5, -5)


@pytest.mark.parametrize("budget", [10**6, 3000])
def test_largest_error_is_the_deepest_voxel_that_the_baseline_has_right(monkeypatch, budget):
    monkeypatch.setattr(planes, "_MAX_SEARCH_VOXELS", budget)
    reference = np.zeros((30, 30, 60), bool)
    reference[2:20, 2:20, 2:20] = True
    prediction = reference.copy()
    prediction[5:14, 5:14, 5:14] = False
    prediction[24:27, 24:27, 55:58] = True
    box = Box((100, 0, 0), (130, 30, 60))
    masks = planes.Masks(Grid((200, 30, 60)), box, reference, prediction)
    assert planes.find_largest_error(masks) == pytest.approx([109, 9, 9], abs=2)
    baseline = planes.Masks(masks.grid, box, reference, prediction & reference)
    assert planes.find_largest_error(masks, baseline) == pytest.approx([125, 25, 56], abs=1)


def test_projection_circles_the_farthest_voxel_in_every_storage_order():
    reference = np.zeros(SHAPE, np.uint8)
    reference[1:4, 1:4, 1:3] = 1
    prediction = reference.copy()
    prediction[18, 10, 8] = 1
    for orientation in ORIENTATIONS[::5]:
        images = [make_nifti(array, orientation) for array in (reference, prediction)]
        pair = read_pair_masks(*images, Settings(), [1])
        error = planes.find_farthest_error(pair, 1)
        assert error.distance_mm == pytest.approx(np.hypot(15, np.hypot(14, 18)))
        axial, _, _ = planes.compute_projections(planes.Masks.from_pair(pair, 1), error)
        assert (axial.codes == (reference + 2 * prediction).max(axis=2)[::-1, ::-1].T).all()
        assert axial.circle[:2] == (-8.5, -9)


def test_subsampled_search_finds_a_single_error_voxel(monkeypatch):
    monkeypatch.setattr(planes, "_MAX_SEARCH_VOXELS", 100)
    reference = np.ones((20, 20, 20), bool)
    prediction = reference.copy()
    prediction[7, 13, 2] = False
    masks = planes.Masks(Grid((20, 20, 20)), Box.from_shape((20, 20, 20)), reference, prediction)
    assert list(planes.find_largest_error(masks)) == [7, 13, 2]


def test_2d_image_has_one_plane_in_storage_order():
    reference = np.zeros((6, 9), np.uint8)
    reference[1:3, 2:8] = 1
    masks = read_masks(reference, reference * 0)
    (view,) = compute_views(masks)
    assert (masks.sample_codes(view.voxels) == reference).all()


@pytest.mark.parametrize("form", ["reoriented", "zarr", "finer and shorter"])
def test_scan_intensities_are_aligned_with_the_masks(tmp_path, form):
    scan = np.random.default_rng(0).integers(-1000, 1000, SHAPE).astype(np.int16)
    path, expected = tmp_path / "scan.nii.gz", scan.astype(float)
    if form == "reoriented":
        make_nifti(scan, ORIENTATIONS[29]).to_filename(path)
    elif form == "zarr":
        scan[:8], expected[:8] = -7, -7  # chunks that are not stored
        zarr.create_array(
            path := tmp_path / "scan.zarr", data=scan, chunks=(8, 5, 4), fill_value=-7
        )
    else:
        affine = np.diag([1 / 3, 2, 3, 1])
        affine[0, 3] = -1 / 3
        nibabel.Nifti1Image(scan[:15].repeat(3, axis=0), affine).to_filename(path)
        expected[15:] = np.nan
    masks, _ = make_cube_masks(ORIENTATIONS[0])
    voxels = compute_views(masks)[0].voxels
    values = read_intensities(str(path), masks.grid, voxels.reshape(3, -1), Settings())
    np.testing.assert_equal(values.reshape(voxels.shape[1:]), expected[::-1, ::-1, 7].T)


def test_worst_rows_include_misses_and_low_overlaps_of_distinct_cases():
    def make_row(case, label, status, tp, fn, hd95):
        keys = {"method": "m", "case": case, "label": label, "status": status}
        return keys | {"tp": tp, "fp": 0, "fn": fn, "hd95": hd95}

    rows = [make_row(f"miss{size}", 1, "missed", 0, size, np.inf) for size in (1, 3, 2)]
    rows += [
        make_row("a", 1, "ok", 1, 9, 1),
        make_row("a", 2, "ok", 2, 8, 2),
        make_row("b", 1, "ok", 5, 5, 9),
    ]
    rows += [make_row("perfect", 1, "ok", 5, 0, 0), make_row("gone", 1, "missing", 0, 9, np.inf)]
    rows = read_rows(make_results_from_rows(rows, ["hd95"]))
    assert find_worst_rows(rows, 0, None, 4) == [1, 2, 3, 5]
    assert find_worst_rows(rows, 0, "hd95", 3) == [1, 2, 5]
    assert find_worst_rows(rows, 0, None, 9) == [1, 2, 0, 3, 4, 5]
    assert find_worst_rows(rows, 0, None, 0) == []


def test_worst_rows_are_divided_among_methods():
    rows = read_rows(make_random_results(methods=3))
    assert list(rows.method[select_worst_rows(rows, [2, 0], None, 5)]) == [2, 2, 2, 0, 0]
