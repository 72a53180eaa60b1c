"""Detection maps, against a direct evaluation of the definitions on dense arrays."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import fastseg
from fastseg.errors import FastsegError, InputError
from fastseg.stats.pooling import compute_froc_curve, compute_pooled_values
from fastseg.stats.rows import read_rows
from tests.measurements.test_lesion_matching import compute_iou_matrix, make_blobs

METRICS = ["lesion_ap", "case_auroc", "froc@2.5"]


def make_cases(seed, case_count=9):
    rng, cases = np.random.default_rng(seed), []
    for index in range(case_count):
        mask = make_blobs(rng, (5, 16, 18))
        noisy = np.roll(mask, index % 2, 2) * (index % 4 != 3)
        confidences = noisy * rng.integers(1, 5, mask.shape) * rng.integers(1, 4) / np.float32(12)
        cases.append((mask * rng.integers(2, 6) * (index % 3 > 0), confidences.astype(np.float32)))
    return cases


def evaluate_directly(cases):
    outcomes, case_scores = [], {True: [], False: []}
    for reference, detections in cases:
        iou, _, components = compute_iou_matrix(reference > 0, detections > 0)
        confidences = [detections[components == n + 1].max() for n in range(iou.shape[1])]
        weights = np.where(iou >= 0.1, 1 + iou, 0)
        pairs = zip(*linear_sum_assignment(weights, maximize=True), strict=True)
        found = [(True, confidences[j]) for i, j in pairs if weights[i, j]]
        outcomes += found + [(True, 0)] * (len(iou) - len(found))
        outcomes += [(False, confidences[j]) for j in np.flatnonzero(~weights.any(axis=0))]
        case_scores[bool(reference.any())].append(detections.max())
    is_lesion, confidences = map(np.array, zip(*outcomes, strict=True))
    ap = recall = sensitivity = 0
    for threshold in sorted(set(confidences) - {0}, reverse=True):
        selected = is_lesion[confidences >= threshold]
        ap += (selected.sum() / is_lesion.sum() - recall) * selected.mean()
        recall = selected.sum() / is_lesion.sum()
        sensitivity = recall if (~selected).sum() <= 2.5 * len(cases) else sensitivity
    signs = np.sign(np.subtract.outer(case_scores[True], case_scores[False]))
    return [ap, (signs.mean() + 1) / 2 if signs.size else np.nan, sensitivity]


def save_cases(directory, cases):
    """The maps are stored with a flipped axis, which must not change any score."""
    for name in ("gt", "maps"):
        (directory / name).mkdir()
    for index, (reference, detections) in enumerate(cases):
        flipped = np.diag([-1.0, 1, 1, 1])
        flipped[0, 3] = len(reference) - 1
        images = {
            "gt": (reference.astype(np.uint8), np.eye(4)),
            "maps": (detections[::-1], flipped),
        }
        for name, arguments in images.items():
            nibabel.Nifti1Image(*arguments).to_filename(directory / name / f"c{index}.nii")
    return directory / "gt", directory / "maps"


def test_pooled_scores_survive_storage_and_resampling(tmp_path):
    cases = make_cases(0)
    options = {"protocol": "picai", "metrics": METRICS, "workers": 1, "out": tmp_path / "run"}
    inputs = save_cases(tmp_path, cases)
    summary = fastseg.score_cohort(*inputs, **options).summary()
    overall = summary.query("label == 'all'")
    assert overall.pooled.tolist() == pytest.approx(evaluate_directly(cases))
    assert ((overall.ci_low <= overall.pooled) & (overall.pooled < overall.ci_high)).all()
    assert overall.pooled.between(0, 1, inclusive="neither").all()
    pd.testing.assert_frame_equal(fastseg.score_cohort(*inputs, **options).summary(), summary)
    run = fastseg.open_run(tmp_path / "run")
    pd.testing.assert_frame_equal(run.summary(), summary)

    rows, draws = read_rows(run.results), np.array([2, 0, 1, 3, 1, 0, 0, 2, 0])
    actual = [compute_pooled_values(rows, 0, name, draws[:, None])[0, 0] for name in METRICS]
    resample = [cases[index] for index in np.repeat(range(len(cases)), draws)]
    assert actual == pytest.approx(evaluate_directly(resample))
    curve = compute_froc_curve(rows, 0, 0)
    assert curve.query("false_per_case <= 2.5").sensitivity.iloc[-1] == overall.pooled.iloc[-1]

    meta = pd.DataFrame({"case": [f"c{index}" for index in range(9)], "site": list("aaaaabbbb")})
    by_site = run.summary(by="site", meta=meta).query("label == 'all' and site == 'b'")
    assert by_site.pooled.tolist() == pytest.approx(evaluate_directly(cases[5:]))


def test_cases_without_a_row_are_negatives_and_a_missing_map_is_empty(tmp_path):
    cases = make_cases(1)
    inputs = save_cases(tmp_path, cases)
    (tmp_path / "maps" / "c1.nii").unlink()
    options = {"metrics": METRICS, "lesion_matching": "optimal", "lesion_iou": 0.1, "workers": 1}
    with pytest.warns(UserWarning, match="Missing or invalid"):
        run = fastseg.score_cohort(*inputs, **options)
    assert "c3" not in set(run.scores.case)
    cases[1] = cases[1][0], 0 * cases[1][1]
    auroc = run.summary(metrics="case_auroc").pooled.tolist()
    assert auroc == pytest.approx([evaluate_directly(cases)[1]] * 2)


@pytest.mark.parametrize("memory", ["1GB", "10kB"])
def test_one_pair_is_a_cohort_of_one(memory):
    case = make_cases(2)[1]
    table = fastseg.score(*case, protocol="picai", metrics=METRICS, memory=memory, workers=1)
    np.testing.assert_allclose(table[METRICS].iloc[0], evaluate_directly([case]))


def test_a_duplicate_candidate_is_dropped_only_under_its_rule():
    reference, detections = [[1] * 8], np.array([[0.5] * 4 + [0] + [0.9] * 3])
    options = {"metrics": "lesion_ap", "lesion_matching": "optimal", "lesion_iou": 0.1}
    assert fastseg.score(reference, detections, **options).lesion_ap[0] == 0.5
    assert fastseg.score(reference, detections, protocol="picai", **options).lesion_ap[0] == 1


def test_other_metrics_score_the_non_zero_or_thresholded_voxels():
    reference, detections = [[1, 1, 0, 0]], np.array([[0.7, 0.2, 0, 0.7]], np.float32)
    assert fastseg.score(reference, detections, metrics="lesion_ap,dice").dice[0] == 0.8
    table = fastseg.score(reference, detections, metrics="lesion_ap,dice,brier", threshold=0.7)
    assert table.iloc[0, -3:].tolist() == pytest.approx([0.5, 0.5, (0.09 + 0.64 + 0.49) / 4])


def test_each_listed_label_has_its_own_map():
    reference = np.zeros((3, 4, 9), np.uint8)
    reference[..., :2], reference[..., 6:] = 1, 2
    maps = np.stack([0.3 * (reference == 1), 0.8 * ndimage.shift(reference == 1, (0, 0, 3))])
    assert fastseg.score(reference, maps, labels="1,2", metrics="lesion_ap").lesion_ap.tolist() == [
        1,
        0,
    ]
    for prediction, labels in (maps, None), (maps[0], "1,2"):
        with pytest.raises(InputError, match="one for each label"):
            fastseg.score(reference, prediction, labels=labels, metrics="lesion_ap")
    merged = fastseg.score(reference, maps[0], labels="lesion=1+2", metrics="lesion_ap")
    assert merged.lesion_ap.tolist() == [0.5]


def test_instances_of_the_reference_stay_apart():
    inputs = [[1, 1, 1, 2]], np.array([[0.5, 0.5, 0.5, 0]])
    assert fastseg.score(*inputs, metrics="lesion_ap", instances=True).lesion_ap[0] == 0.5
    with pytest.raises(FastsegError, match="instance ids"):
        fastseg.score(*inputs, metrics="lesion_ap,lesion_f1", instances=True)


@pytest.mark.parametrize("value", [-0.5, np.nan, np.inf])
def test_an_impossible_confidence_is_invalid(value):
    with pytest.raises(InputError, match="finite and not negative"):
        fastseg.score([[1, 0]], np.array([[value, 0]]), metrics="lesion_ap")
