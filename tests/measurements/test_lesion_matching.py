"""Matching rules and lesion metrics, against SciPy on dense arrays."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import fastseg
from fastseg.errors import FastsegError
from fastseg.measurements import assignment

CUBE = np.ones((3, 3, 3))


def make_blobs(rng, shape=(6, 30, 30), share=0.1):
    noise = ndimage.gaussian_filter(rng.random(shape), 0.9)
    return (noise > np.quantile(noise, 1 - share)).astype(np.uint8)


def compute_iou_matrix(reference, prediction, structure=CUBE):
    (lesions, lesion_count), (components, count) = (
        ndimage.label(mask, structure) for mask in (reference, prediction)
    )
    shared = np.zeros((lesion_count + 1, count + 1))
    np.add.at(shared, (lesions, components), 1)
    unions = shared.sum(axis=1, keepdims=True) + shared.sum(axis=0) - shared
    return (shared / unions)[1:, 1:], lesions, components


@pytest.mark.parametrize("max_dense_cells", [0, 1 << 16])
def test_selected_edges_have_the_maximum_weight(monkeypatch, max_dense_cells):
    monkeypatch.setattr(assignment, "_MAX_DENSE_CELLS", max_dense_cells)
    rng = np.random.default_rng(0)
    for trial in range(60):
        shape = rng.integers(1, 40, 2)
        weights = 1 + (rng.random(shape) if trial % 2 else rng.integers(3, size=shape) / 2)
        weights *= rng.random(shape) < rng.uniform(0.02, 0.2)
        rows, columns = np.nonzero(weights)
        selected = assignment.select_optimal_edges(rows, columns, weights[rows, columns])
        assert len(set(rows[selected])) == len(set(columns[selected])) == len(selected)
        expected = weights[linear_sum_assignment(weights, maximize=True)].sum()
        assert weights[rows, columns][selected].sum() == pytest.approx(expected)


def test_optimal_matching_finds_a_lesion_that_greedy_matching_loses():
    reference, prediction = [[1] * 8 + [0] + [1] * 3], [[1, 1, 0] + [1] * 9]
    options = {"metrics": "lesion_tp", "lesion_iou": 0.1}
    assert fastseg.score(reference, prediction, **options).lesion_tp[0] == 1
    optimal = fastseg.score(reference, prediction, lesion_matching="optimal", **options)
    assert optimal.lesion_tp[0] == 2


@pytest.mark.parametrize("memory", ["1GB", "30kB"])
def test_overlap_matching_and_lesion_volumes(memory):
    rng = np.random.default_rng(1)
    reference, prediction = make_blobs(rng), make_blobs(rng, share=0.05)
    iou, lesions, components = compute_iou_matrix(
        reference, prediction, ndimage.generate_binary_structure(3, 2)
    )
    is_found, is_true = iou.any(axis=1), iou.any(axis=0)
    expected = {
        "lesion_tp": is_found.sum(),
        "lesion_fn": (~is_found).sum(),
        "lesion_fp": (~is_true).sum(),
        "lesion_count_error": abs(len(is_found) - len(is_true)),
        "lesion_fn_ml": np.isin(lesions, 1 + np.flatnonzero(~is_found)).sum() * 0.008,
        "lesion_fp_ml": np.isin(components, 1 + np.flatnonzero(~is_true)).sum() * 0.008,
        "volume_error_ml": abs(int(reference.sum()) - int(prediction.sum())) * 0.008,
    }
    assert min(expected.values()) > 0
    options = {"lesion_matching": "overlap", "connectivity": 18, "memory": memory, "workers": 1}
    table = fastseg.score(reference, prediction, 2, metrics=list(expected), **options)
    assert table.iloc[0][list(expected)].to_dict() == pytest.approx(expected)


def test_lesion_count_error_counts_components_under_dilation():
    table = fastseg.score(
        [[3, 0, 3, 0, 3]], [[3, 3, 0, 0, 0]], 9, protocol="brats2023-gli",
        metrics="lesion_tp,lesion_count_error",
    )  # fmt: skip
    assert table.iloc[0, -2:].tolist() == [1, 2]


def test_lesion_nsd_averages_matches_misses_and_false_lesions():
    reference, prediction = np.zeros((2, 8, 8, 40), np.uint8)
    reference[1:7, 1:7, 1:9], prediction[1:7, 1:7, 3:11] = 1, 1
    matched = fastseg.score(reference, prediction, 1, metrics="nsd@1")["nsd@1"][0]
    reference[2, 2, 20], prediction[2, 2, 30] = 1, 1
    table = fastseg.score(reference, prediction, 1, metrics="lesion_nsd@1")
    assert 0 < matched < 1
    assert table["lesion_nsd@1"][0] == pytest.approx(matched / 3)


def test_asd_leads_from_the_prediction_to_the_reference():
    rng = np.random.default_rng(2)
    reference, prediction = make_blobs(rng, share=0.3) > 0, make_blobs(rng) > 0
    surfaces = [mask & ~ndimage.binary_erosion(mask) for mask in (reference, prediction)]
    expected = ndimage.distance_transform_edt(~surfaces[0], (3, 1, 2))[surfaces[1]].mean()
    options = {"spacing": (3, 1, 2), "metrics": "asd", "convention": "medpy"}
    assert fastseg.score(reference, prediction, **options).asd[0] == pytest.approx(expected)
    assert fastseg.score(reference, prediction & False, **options).asd[0] == np.inf
    assert fastseg.score(reference & False, prediction, **options).asd[0] == np.inf


def test_tversky_weights_false_positives_by_its_parameter():
    table = fastseg.score([[1, 1, 1, 1, 0]], [[1, 0, 0, 0, 1]], metrics="tversky@0.3")
    assert table["tversky@0.3"][0] == pytest.approx(1 / (1 + 0.3 + 0.7 * 3))
    with pytest.raises(FastsegError, match="up to 1"):
        fastseg.score([[1]], [[1]], metrics="tversky@2")
