"""Ignored voxels leave every count and make no surface."""

import numpy as np
import pytest
from scipy import ndimage

import fastseg
from tests import brute
from tests.brute import SURFACE_METRICS, make_blobs

SPACING = (2, 0.7, 1)


@pytest.mark.parametrize("convention", brute.CONVENTIONS)
@pytest.mark.parametrize("memory", ["1GB", "150kB"])
@pytest.mark.parametrize("seed", range(2))
def test_surfaces_exclude_points_next_to_ignored_voxels(seed, memory, convention):
    reference, prediction, ignored = (
        make_blobs(3 * seed + i, (22, 30, 70), 1) > 0 for i in range(3)
    )
    prediction[:, :, 20:] = False  # distances that reach past a block's margin
    stored = np.where(ignored, 9, reference)
    options = {"metrics": SURFACE_METRICS, "convention": convention, "memory": memory}
    table = fastseg.score(stored, prediction, SPACING, ignore=9, **options)
    expected = brute.compute_surface_scores(reference, prediction, SPACING, convention, ignored)
    assert table[SURFACE_METRICS].iloc[0].tolist() == pytest.approx(expected)


def test_a_boundary_band_does_not_follow_ignored_voxels():
    reference, prediction, ignored = (
        make_blobs(seed, (12, 20, 24), 1, share=0.5) > 0 for seed in range(3)
    )
    bands, padded_ignored = [], np.pad(ignored, 1)
    for mask in np.pad(reference & ~ignored, 1), np.pad(prediction & ~ignored, 1):
        shell = ndimage.binary_dilation(mask) & ~mask & ~padded_ignored
        bands.append(mask & (ndimage.distance_transform_edt(~shell) <= 2))
    table = fastseg.score(
        np.where(ignored, 9, reference), prediction, 1, ignore=9, metrics="boundary_iou@2"
    )
    assert table["boundary_iou@2"][0] == pytest.approx(
        np.logical_and(*bands).sum() / np.logical_or(*bands).sum()
    )


def make_sparse_annotation(first_slice):
    reference, prediction = np.zeros((2, 20, 20, 20), np.uint8)
    reference[4:12, 4:12], prediction[6:14, 4:12] = 1, 1
    reference[:, :, np.arange(20) % 5 != first_slice] = 2
    return reference, prediction


@pytest.mark.parametrize("first_slice", [0, 2])
def test_distances_are_blank_where_the_reference_has_no_surface_left(first_slice):
    metrics = [*SURFACE_METRICS, *["lesion_hd95"] * (first_slice > 0)]
    with pytest.warns(UserWarning, match="next to ignored voxels"):
        table = fastseg.score(
            *make_sparse_annotation(first_slice), 1, ignore=2, metrics=["dice", *metrics]
        )
    assert table.dice[0] == 0.75
    assert table[metrics].isna().all(axis=None)


def test_a_prediction_without_surface_has_the_distances_of_a_miss():
    reference, prediction = np.zeros((2, 9, 9, 20), np.uint8)
    reference[2:5, 2:5, 2:5], reference[2:7, 2:7, 10:15], reference[4, 4, 12] = 1, 9, 0
    prediction[4, 4, 12] = 1
    for labels in reference, reference * (reference == 9):
        table = fastseg.score(labels, prediction, 1, ignore=9, metrics=SURFACE_METRICS)
        assert table[SURFACE_METRICS].iloc[0].tolist() == [np.inf] * 6 + [0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ignore", {}),
        ("Ignore", {"labels": {"liver": 1, "ignore": 2}}),
        ("unsure", {"labels": {"liver": 1, "unsure": 2}, "ignore": 2}),
    ],
)
def test_one_file_per_structure_has_an_ignore_label(name, options):
    liver, unsure = np.array([[1, 1, 0, 0]]), np.array([[0, 0, 0, 1]])
    table = fastseg.score(
        {"liver": liver, name: unsure}, {"liver": liver + unsure}, metrics="dice", **options
    )
    assert table[["name", "tp", "fp", "fn"]].to_numpy().tolist() == [["liver", 2, 0, 0]]


def test_a_predicted_instance_may_have_the_ignored_id():
    options = {"ignore": 2, "instances": True, "metrics": "dice,lesion_f1"}
    table = fastseg.score([[1, 1, 0, 2]], [[2, 2, 0, 0]], **options)
    assert table[["dice", "lesion_f1"]].to_numpy().tolist() == [[1, 1]]
