"""Raters who lack cases or structures, and references that a consensus must not change."""

import nibabel
import numpy as np
import pytest

import fastseg
from tests.helpers import make_cube, save_nifti

pytestmark = pytest.mark.usefixtures("working_directory")


def test_a_case_that_a_rater_lacks_is_in_no_statistic_of_that_raters_pairs():
    for rater, size, case_count in [("a", 8, 6), ("b", 7, 6), ("c", 5, 2)]:
        for index in range(case_count):
            save_nifti(f"{rater}/{index}.nii", make_cube(size))
    options = {"metrics": "dice,volume_error_ml", "skip_missing": True, "workers": 1}
    run = fastseg.compare_raters(["a", "b", "c"], **options).run
    row = run.summary(metrics="volume_error_ml").query("method == 'a vs c'").iloc[-1]
    assert (row["n"], row["mean"]) == (2, pytest.approx((8**3 - 5**3) / 1000))
    comparison = run.compare("a vs b", metrics="dice")
    assert set(comparison["loss_count"]) == {2}
    assert not comparison["win_count"].any()
    assert run.rank(metrics="dice", scheme="rank-then-mean")["method"][0] == "a vs b"
    assert len(run.nnunet_summary("a vs c")["metric_per_case"]) == 2


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_structure_that_either_rater_lacks_is_unannotated(order):
    for path in ["a/0/liver", "a/0/spleen", "a/1/liver", "a/1/spleen", "b/0/liver", "b/0/spleen"]:
        save_nifti(f"{path}.nii", make_cube())
    save_nifti("b/1/liver.nii", make_cube(value=0))
    raters = {rater: rater + "/{case}/{label}.nii" for rater in order}
    run = fastseg.compare_raters(raters, metrics="dice,lesion_f1", workers=1).run
    assert run.scores["status"][3] == "unannotated"
    assert run.summary(metrics="dice")["mean"].tolist() == [0.5, 1, 0.75]
    assert len(run.lesions) == 3


@pytest.mark.parametrize("labels", [None, {"cube": [1, 2]}])
def test_the_consensus_keeps_the_ignored_voxels(labels):
    drawn = make_cube(10)
    drawn[:, :, 8:] = 3
    for rater in "abc":
        save_nifti(f"raters/{rater}/0.nii", drawn)
    save_nifti("model/0.nii", make_cube(10))
    options = {"ignore": 3, "labels": labels, "metrics": "dice", "workers": 1}
    fastseg.compare_raters("raters/{method}", consensus_out="staple", **options)
    consensus = "staple/{case}/{label}.nii.gz" if labels else "staple"
    assert fastseg.score_cohort(consensus, "model", **options).scores["dice"].tolist() == [1]


def test_the_consensus_is_not_cropped_by_the_protocol():
    for rater in "abc":
        save_nifti(f"raters/{rater}/0.nii", make_cube(value=5))
    options = {"protocol": "flare22", "consensus_out": "staple", "workers": 1}
    (path,) = fastseg.compare_raters("raters/{method}", **options).consensus
    np.testing.assert_array_equal(nibabel.load(path).dataobj, make_cube(value=5))
