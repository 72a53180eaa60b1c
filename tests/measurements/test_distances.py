import numpy as np
import pytest
import SimpleITK as sitk
import surface_distance
from medpy.metric import binary as medpy
from skimage.measure import marching_cubes, mesh_surface_area

import fastseg
from fastseg.measurements.areas import LOW_WEIGHT_BITS, compute_area_weights
from tests import brute
from tests.brute import CONVENTIONS, SURFACE_METRICS, make_blobs

SHAPES = [(9, 14, 17), (5, 7, 63), (4, 9, 64), (3, 6, 65), (6, 5, 200), (1, 20, 30), (12, 1, 9)]
SHAPES += [(13, 11, 1), (40, 37, 5), (31, 130), (1, 70), (90, 3)]


def assert_matches_brute_force(reference, prediction, spacing, convention):
    table = fastseg.score(reference, prediction, spacing, None, SURFACE_METRICS, convention)
    assert list(table.label) == sorted({*np.unique(reference), *np.unique(prediction)} - {0})
    for row in table.to_dict("records"):
        a, b = reference == row["label"], prediction == row["label"]
        assert [row["tp"], row["fp"], row["fn"]] == brute.count_overlap(a, b)
        expected = brute.compute_surface_scores(a, b, spacing, convention)
        assert [row[name] for name in SURFACE_METRICS] == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_random_shapes_match_brute_force(shape, convention):
    for seed, (smooth, share) in enumerate([(2, 0.4), (0.1, 0.5), (1, 0.03), (4, 0.9)]):
        spacing = np.random.default_rng(seed).uniform(0.3, 3, len(shape))
        pair = (make_blobs([seed, side], shape, 3, smooth, share) for side in (0, 1))
        assert_matches_brute_force(*pair, spacing, convention)


def make_edge_case_masks():
    masks = np.zeros((7, 11, 21, 140), bool)
    masks[1] = True
    masks[2, 0, 0, 0] = masks[3, -1, -1, -1] = True
    masks[4, 4:7, 9:12, 60:70] = True
    masks[5, :, :, :3] = masks[5, :, :, -2:] = True
    masks[6, ::5, ::10, ::64] = True
    return masks


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_empty_full_single_and_far_masks(convention):
    masks = make_edge_case_masks()
    for first in range(len(masks)):
        for second in range(first, len(masks)):
            assert_matches_brute_force(masks[first], masks[second], (2.5, 0.7, 0.9), convention)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.5, 0.7), (1, 2, 0.1), (0.4, 3, 5)])
def test_distances_around_the_reach_of_the_neighborhood_search(spacing):
    rng = np.random.default_rng(0)
    for density in 0.0003, 0.002, 0.02:
        reference = rng.random((26, 30, 150)) < 0.05
        prediction = rng.random(reference.shape) < density
        prediction[:3] = prediction[:, -4:] = prediction[..., 120:] = False
        assert_matches_brute_force(reference, prediction, spacing, "monai")


@pytest.mark.parametrize("convention", ["deepmind", "itk"])
def test_a_surface_too_large_for_one_slab(convention):
    reference, prediction = np.random.default_rng(0).random((2, 70, 90, 100)) < 0.45
    assert_matches_brute_force(reference, prediction, (1.1, 0.8, 1.3), convention)


def test_more_distinct_distances_than_are_held_unmerged():
    full, corner = np.ones((2, 120, 130, 140), bool)
    corner[:] = False
    corner[0, 0, 0] = True
    spacing = (1.1, 0.83, 1.37)
    mm = brute.ndimage.distance_transform_edt(~corner, spacing)
    table = fastseg.score(full, corner, spacing, None, "hd,hd95,masd", "itk", workers=1)
    expected = [mm.max(), np.percentile(mm, 95), mm.mean() / 2]
    assert table.iloc[0, 6:].tolist() == pytest.approx(expected, rel=1e-12)


def test_conventions_give_distinct_known_values():
    cube = np.ones((7, 7, 7), bool)
    hollow = cube.copy()
    hollow[3, 3, 3] = False
    assert [fastseg.hausdorff(cube, hollow, 1, convention=c) for c in CONVENTIONS] == [3, 2, 2, 1]
    line = np.zeros((3, 3, 30), bool)
    line[1, 1, :20] = True
    longer = line.copy()
    longer[1, 1, 28:] = True
    found = [fastseg.hausdorff(line, longer, 1, 95, convention=c) for c in CONVENTIONS[:3]]
    assert found == pytest.approx([9, 8.55, 0])


def test_areas_are_those_of_marching_cubes():
    spacing = (1.3, 0.7, 2.9)
    expected = np.zeros(256)
    for pattern in range(1, 255):
        cell = (pattern >> np.arange(8) & 1).reshape(2, 2, 2)
        cell = 1 - cell if cell.sum() > 4 else cell
        vertices, faces, *_ = marching_cubes(cell, 0.5, spacing=spacing, method="lorensen")
        expected[pattern] = mesh_surface_area(vertices, faces)
    reference_items = compute_area_weights(spacing, 3) @ [2.0**LOW_WEIGHT_BITS, 1]
    assert reference_items / reference_items.max() == pytest.approx(
        expected / expected.max(), rel=1e-6
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shape", [(18, 30, 70), (50, 70)])
def test_scores_match_peer_libraries(shape):
    a, b = (make_blobs(seed, shape, 1, 3) > 0 for seed in (1, 2))
    spacing = (2.5, 0.8, 0.6)[-len(shape) :]

    def reference_items(metrics, convention):
        return fastseg.score(a, b, spacing, None, metrics, convention).iloc[0, 6:].tolist()

    prediction_items = surface_distance.compute_surface_distances(a, b, spacing)
    assert reference_items("hd95,masd,nsd@2.1", "deepmind") == pytest.approx(
        [
            surface_distance.compute_robust_hausdorff(prediction_items, 95),
            np.mean(surface_distance.compute_average_surface_distance(prediction_items)),
            surface_distance.compute_surface_dice_at_tolerance(prediction_items, 2.1),
        ]
    )
    assert reference_items("hd,hd95,assd", "medpy") == pytest.approx(
        [measure(b, a, spacing) for measure in (medpy.hd, medpy.hd95, medpy.assd)]
    )
    images = [sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in (a, b)]
    for image in images:
        image.SetSpacing(spacing[::-1])
    itk = sitk.HausdorffDistanceImageFilter()
    itk.Execute(*images)
    expected = [itk.GetHausdorffDistance(), itk.GetAverageHausdorffDistance()]
    assert reference_items("hd,masd", "itk") == pytest.approx(expected, rel=1e-6)


def test_nsd_tolerates_float32_rounding_of_spacing():
    a, b = np.zeros((2, 1, 9), bool)
    a[0, 0] = b[0, 5] = True
    spacing = float(np.float32(0.4))
    assert 5 * spacing > 2
    assert fastseg.surface_dice(a, b, spacing, 2, convention="monai") == 1
    assert fastseg.surface_dice(a, b, spacing, 1.9999, convention="monai") == 0


@pytest.mark.parametrize("shape", [(14, 20, 70), (40, 66), (1, 30, 30)])
@pytest.mark.parametrize("width", [1.2, 2.4, 50])
def test_boundary_iou(shape, width):
    spacing = (1.2, 0.8, 0.6)[-len(shape) :]
    a, b = (make_blobs(seed, shape, 2, 4, 0.7) for seed in (3, 4))
    table = fastseg.score(a, b, spacing, metrics=f"boundary_iou@{width}")
    expected = [brute.compute_boundary_iou(a == i, b == i, spacing, width) for i in (1, 2)]
    assert table.iloc[:, -1].tolist() == pytest.approx(expected)


def test_a_band_thinner_than_a_voxel_is_blank():
    table = fastseg.score([[1, 1, 2]], [[1, 1, 0]], 3, metrics="boundary_iou@2")
    np.testing.assert_equal(table.iloc[:, -1].to_numpy(), [np.nan, 0])
